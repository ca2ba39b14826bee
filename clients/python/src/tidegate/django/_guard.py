"""Runs a Django view between a check and the report of its outcome."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from asgiref.sync import sync_to_async
from django.core.exceptions import BadRequest, PermissionDenied, SuspiciousOperation
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.http.multipartparser import MultiPartParserError

from .._checker import Checker
from .._client import CLIENT_DISCONNECTED
from .._decision import Decision
from .._refusal import build_refusal
from .._reporter import OUTCOME_HEADER, Reporter
from .._sources import Body
from .._state import RequestState
from ._logins import watch_logins
from ._request import DjangoRequest
from ._streams import report_at_end

RefusalView = Callable[[HttpRequest, Decision], HttpResponseBase]

# These are the statuses that Django gives to exceptions. They must not earn the refund of a 5xx.
_EXCEPTION_STATUSES: list[tuple[type | tuple[type, ...], int]] = [
    (Http404, 404),
    (PermissionDenied, 403),
    ((BadRequest, SuspiciousOperation, MultiPartParserError), 400),
    (Exception, 500),
]


def state(request: HttpRequest) -> RequestState:
    """Returns a request's tags, and takes its outcome and usage."""
    # Django REST framework's request shares `META` with the one that it wraps.
    found: RequestState = request.META.setdefault("tidegate.state", RequestState())
    return found


class Guard:
    def __init__(self, refusal_view: RefusalView | None = None, logins: bool | None = None, **options: Any) -> None:
        self._checker, self._refusal_view = Checker(**options), refusal_view
        # Other policies give `failure` other meanings. The SMS starter refunds it.
        self._logins = "login" in options.get("attributes", ()) if logins is None else logins
        self._reading_blocks = any(callable(source) or isinstance(source, Body) for source in self._checker.sources)

    def run(self, request: HttpRequest, view: Callable[[], HttpResponseBase]) -> HttpResponseBase:
        readable = DjangoRequest(request)
        if not self._checker.covers(readable.path, readable.root_path):
            return view()
        decision = self._checker.decide(self._checker.read(readable))
        state(request).decisions.append(decision)
        if not decision.allowed:
            return self._refuse(request, decision)
        reporter = self._start(request, decision)
        try:
            with self._watch(reporter):
                response = view()
        except BaseException as error:
            reporter.finish(_status_of(error))
            raise
        if _prepare(response, decision, reporter):
            reporter.finish(response.status_code)
        return response

    async def arun(self, request: HttpRequest, view: Callable[[], Awaitable[HttpResponseBase]]) -> HttpResponseBase:
        readable = DjangoRequest(request)
        if not self._checker.covers(readable.path, readable.root_path):
            return await view()
        # The application's functions may use the database, as `request.user` does.
        read = self._checker.read
        check = await sync_to_async(read)(readable) if self._reading_blocks else read(readable)
        decision = await self._checker.adecide(check)
        state(request).decisions.append(decision)
        if not decision.allowed:
            return await sync_to_async(self._refuse)(request, decision)
        reporter = self._start(request, decision)
        try:
            with self._watch(reporter):
                response = await view()
        except BaseException as error:
            await reporter.afinish(_status_of(error))
            raise
        if _prepare(response, decision, reporter):
            await reporter.afinish(response.status_code)
        return response

    def _watch(self, reporter: Reporter) -> AbstractContextManager[None]:
        return watch_logins(reporter) if self._logins else nullcontext()

    def _start(self, request: HttpRequest, decision: Decision) -> Reporter:
        reporter = Reporter(self._checker.client, decision, state(request))
        with suppress(ValueError):
            reporter.bytes_received = min(max(int(request.META.get("CONTENT_LENGTH") or 0), 0), 10**15)
        return reporter

    def _refuse(self, request: HttpRequest, decision: Decision) -> HttpResponseBase:
        status, headers, body = build_refusal(decision, request.headers.get("accept", ""))
        if self._refusal_view is None:
            return HttpResponse(body, status=status, headers=headers)
        response = self._refusal_view(request, decision)
        for name, value in {**decision.headers, "cache-control": "no-store"}.items():
            response.setdefault(name, value)
        return response


def _prepare(response: HttpResponseBase, decision: Decision, reporter: Reporter) -> bool:
    """Gives the response its headers. Returns whether it is complete, since a stream reports its own end."""
    reporter.read_headers(response.get)
    del response[OUTCOME_HEADER]
    for name, value in decision.headers.items():
        response.setdefault(name, value)
    if isinstance(response, StreamingHttpResponse) and decision.ticket:
        report_at_end(response, reporter)
        return False
    if isinstance(response, HttpResponse) and decision.ticket and getattr(response, "is_rendered", True):
        reporter.bytes_sent = len(response.content)
    return True


def _status_of(error: BaseException) -> int:
    return next((status for kinds, status in _EXCEPTION_STATUSES if isinstance(error, kinds)), CLIENT_DISCONNECTED)
