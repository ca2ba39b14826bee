"""Reads attributes from a request. The check API never sees the request, so a policy's own sources find nothing."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http.cookies import SimpleCookie
from typing import Any, Protocol
from urllib.parse import parse_qsl

from ._client import as_text
from ._errors import UnreadableError

FORM = "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data"
UNREADABLE_BODY = "The request's body cannot be read."


class Request(Protocol):
    """Gives the same view of a request in every framework."""

    @property
    def native(self) -> object:
        """Returns what the application's own functions take."""

    @property
    def peer(self) -> str | None: ...
    @property
    def method(self) -> str: ...
    @property
    def host(self) -> str | None: ...
    @property
    def path(self) -> str:
        """Returns the decoded path, which begins with the prefix at which the application is mounted."""

    def header(self, name: str) -> Sequence[str]: ...
    def query(self, name: str) -> Sequence[str]: ...
    def body(self, name: str) -> Sequence[object]: ...


@dataclass(frozen=True)
class Header:
    """Reads a request header."""

    name: str

    def values(self, request: Request) -> Sequence[object]:
        # WSGI and ASGI give a header's bytes as Latin-1.
        return [value.encode("latin-1", "replace").strip() for value in request.header(self.name.lower())]


@dataclass(frozen=True)
class Query:
    """Reads a query parameter."""

    name: str

    def values(self, request: Request) -> Sequence[object]:
        return request.query(self.name)


@dataclass(frozen=True)
class Cookie:
    """Reads a cookie."""

    name: str

    def values(self, request: Request) -> Sequence[object]:
        pairs = (pair.partition("=") for pair in ";".join(request.header("cookie")).split(";"))
        return [SimpleCookie().value_decode(value.strip())[0] for name, _, value in pairs if name.strip() == self.name]


@dataclass(frozen=True)
class Body:
    """Reads a field of a form or of a JSON body. In JSON, `a.b` is a nested field."""

    name: str

    def values(self, request: Request) -> Sequence[object]:
        return request.body(self.name)


Source = Header | Query | Cookie | Body | Callable[[Any], object]
Sources = Source | Sequence[Source]


def as_list(sources: Sources) -> list[Source]:
    return list(sources) if isinstance(sources, Sequence) else [sources]


def read(name: str, sources: Sequence[Source], request: Request) -> str | None:
    """Returns the value on which all sources agree, since nobody knows which of several the application would use."""
    found: list[object] = []
    for source in sources:
        found += [source(request.native)] if callable(source) else source.values(request)
    if any(isinstance(value, list | dict) for value in found):
        raise UnreadableError(f"The value of {name} is unreadable.")
    texts = {as_text(value) for value in found if value is not None} - {""}
    if len(texts) > 1:
        raise UnreadableError(f"The request has several values for {name}.")
    return next(iter(texts), None)


def form_values(form: str, name: str) -> list[str]:
    return [value for field, value in parse_qsl(form) if field == name]


def body_values(body: bytes, content_type: str, name: str) -> list[object]:
    """Reads a field as JSON whatever the content type says, since many applications ignore it."""
    if MULTIPART in content_type:
        raise UnreadableError(UNREADABLE_BODY)
    # Some form parsers also split at a semicolon.
    form = body.decode(errors="replace") if FORM in content_type else ""
    return [*form_values(form, name), *form_values(form.replace(";", "&"), name), json_value(body, name)]


def json_value(body: bytes, name: str) -> object:
    """Of a repeated field this returns the last value, as Python's JSON parsers do."""
    try:
        text = body.decode(json.detect_encoding(body), "replace")
        value = json.loads(text, parse_int=str, parse_float=str, strict=False)
    except RecursionError as error:
        raise UnreadableError(UNREADABLE_BODY) from error
    except ValueError:
        return None
    for part in name.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    return value
