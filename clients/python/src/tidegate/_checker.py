"""Turns the options that all middleware shares into a check of one request."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from inspect import iscoroutinefunction
from typing import Any, NamedTuple, Unpack
from urllib.parse import quote

from ._address import AddressResolver
from ._client import DEFAULT_URL, AsyncClient, CheckOptions, ClientOptions
from ._decision import Decision
from ._errors import ConfigurationError, UnreadableError
from ._sources import Body, Cookie, Header, Query, Request, Sources, as_list, read

# Middleware and decorators with the same settings share their connections.
_shared_client = cache(AsyncClient)


class Options(ClientOptions, total=False):
    url: str
    domain: str
    attributes: Mapping[str, Sources]
    cost: int | Sources
    captcha_token: Sources
    paths: Sequence[str]
    trusted_proxies: Sequence[str]
    client_ip_header: str


class Check(NamedTuple):
    attributes: dict[str, str | None]
    options: CheckOptions


class Checker:
    def __init__(self, **options: Unpack[Options]) -> None:
        if unknown := sorted(options.keys() - Options.__optional_keys__):
            raise ConfigurationError(f"unknown Tidegate options: {', '.join(unknown)}")
        if not options.get("domain"):
            raise ConfigurationError("`domain` must name a Tidegate policy")
        self.domain = options["domain"]
        connection: dict[str, Any] = {
            key: value for key, value in options.items() if key in ClientOptions.__annotations__
        }
        self.client = _shared_client(options.get("url", DEFAULT_URL), **connection)
        self._addresses = AddressResolver(
            _strings(options.get("trusted_proxies", ())), options.get("client_ip_header", "x-forwarded-for")
        )
        self._paths = _path_pattern(_strings(options.get("paths", "*")))
        self._attributes = {name: as_list(sources) for name, sources in options.get("attributes", {}).items()}
        cost = options.get("cost", ())
        self._cost = as_list((lambda _: cost) if isinstance(cost, int) else cost)
        self._captcha_token = as_list(options.get("captcha_token", Header("x-captcha-token")))
        self.sources = [each for some in (*self._attributes.values(), self._cost, self._captcha_token) for each in some]
        if not all(callable(each) or isinstance(each, Header | Query | Cookie | Body) for each in self.sources):
            raise ConfigurationError("a value's source must be a Header, Query, Cookie, Body or function")
        if any(map(iscoroutinefunction, self.sources)):
            raise ConfigurationError("a value's source cannot be an asynchronous function")

    def covers(self, path: str, root_path: str = "") -> bool:
        """Returns whether `paths` lists the path, with or without the prefix at which the application is mounted."""
        return any(self._paths.fullmatch(each.rstrip("/") + "/") for each in (path, path.removeprefix(root_path)))

    def read(self, request: Request) -> Check | Decision:
        """Returns what to ask, or the refusal of a request that cannot be read."""
        attributes = {
            "ip": self._addresses.resolve(request.peer, ",".join(request.header(self._addresses.header))),
            "method": request.method,
            "host": request.host,
            # Tidegate decodes the path once, and would cut it at a `?` or `#`.
            "path": quote(request.path, errors="replace"),
        }
        try:
            attributes |= {name: read(name, sources, request) for name, sources in self._attributes.items()}
            options: CheckOptions = {
                "cost": read("cost", self._cost, request),
                "captcha_token": read("captcha_token", self._captcha_token, request),
                "request_id": ",".join(request.header("x-request-id")),
            }
        except UnreadableError as error:
            return Decision.invalid(str(error))
        return Check(attributes, options)

    def decide(self, check: Check | Decision) -> Decision:
        if isinstance(check, Decision):
            return check
        return self.client.sync.check(self.domain, check.attributes, **check.options)

    async def adecide(self, check: Check | Decision) -> Decision:
        if isinstance(check, Decision):
            return check
        return await self.client.check(self.domain, check.attributes, **check.options)


def _strings(values: Sequence[str]) -> Sequence[str]:
    return [values] if isinstance(values, str) else values


def _path_pattern(paths: Sequence[str]) -> re.Pattern[str]:
    """Compiles patterns for a path that ends in one slash. Letter case is ignored, as it is in a policy."""
    if not paths or not all(path.startswith(("/", "*")) for path in paths):
        raise ConfigurationError("`paths` must list patterns that start with `/` or `*`")
    # A route that ends in `$` also matches a path with a final line break.
    patterns = (re.escape(path.rstrip("/")).replace(r"\*", ".*") + r"(?:/?\n)?/?" for path in paths)
    return re.compile("|".join(patterns), re.IGNORECASE | re.DOTALL)
