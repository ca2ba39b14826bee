"""Reads a Django request as its view will, and leaves the body readable."""

import codecs
from collections.abc import Sequence
from contextlib import suppress

from django.core.exceptions import DisallowedHost, RequestDataTooBig
from django.http import HttpRequest, RawPostDataException

from .._errors import UnreadableError
from .._sources import FORM, MULTIPART, UNREADABLE_BODY, body_values, json_value


class DjangoRequest:
    def __init__(self, request: HttpRequest) -> None:
        self.native = request
        self.peer: str | None = request.META.get("REMOTE_ADDR")
        self.method = request.method or ""
        # Under ASGI, `request.path` has the script name only if the client sent it, and Django routes both spellings.
        self.root_path: str = (request.META.get("SCRIPT_NAME") or "").rstrip("/")
        self.path = self.root_path + request.path_info

    @property
    def host(self) -> str | None:
        try:
            return self.native.get_host()
        except DisallowedHost:
            return self.native.headers.get("host")

    def header(self, name: str) -> Sequence[str]:
        return [self.native.headers.get(name, "")]

    def query(self, name: str) -> Sequence[str]:
        return self.native.GET.getlist(name)

    def body(self, name: str) -> Sequence[object]:
        request, content_type = self.native, self.native.content_type or ""
        # Django REST framework matches a type such as `*/*` to its first parser, whichever that is.
        if "*" in content_type:
            raise UnreadableError(UNREADABLE_BODY)
        is_form = request.method == "POST" and content_type in (FORM, MULTIPART)
        # The body is read before the form, because parsing a multipart form uses the body up.
        body = None
        with suppress(RequestDataTooBig, RawPostDataException):
            body = request.body
        if body is None and not is_form:
            # A view can still parse such a body as a stream. Other types are uploads, which have no fields.
            if "json" in content_type or content_type in (FORM, MULTIPART, ""):
                raise UnreadableError(UNREADABLE_BODY)
            return []
        # Django REST framework decodes JSON by the charset that the client names, which may be one like UTF-7.
        if "json" in content_type and codecs.lookup(request.encoding or "utf-8").name not in ("utf-8", "iso8859-1"):
            raise UnreadableError(UNREADABLE_BODY)
        if is_form:
            return [*request.POST.getlist(name), json_value(body or b"", name)]
        return body_values(body or b"", content_type, name)
