"""Calls the check API, and applies the failure mode."""

import asyncio
import json
import logging
import math
import re
import ssl
import time
from collections.abc import Mapping
from concurrent.futures import Future
from decimal import Decimal
from typing import Literal, Self, TypedDict, Unpack

from ._decision import Decision
from ._errors import ConfigurationError, UnavailableError, log_throttled
from ._transport import ConnectionLostError, NoResponseInTimeError, Response, Transport

DEFAULT_URL = "http://127.0.0.1:8080"
CLIENT_DISCONNECTED = 499
# Tidegate reserves memory for calls up to this size apart from larger ones, which cannot crowd them out.
_MAX_CHECK_BYTES = 64 << 10
# Tidegate waits 1.5 seconds for a captcha provider by default.
_CAPTCHA_SECONDS = 2
_REQUEST_ID = re.compile(r"[!-~]{1,128}")

Amount = int | float | Decimal


class ClientOptions(TypedDict, total=False):
    timeout: float
    on_error: Literal["allow", "deny"]
    ssl_context: ssl.SSLContext | None


class CheckOptions(TypedDict, total=False):
    cost: int | str | None
    captcha_token: str | None
    dry_run: bool
    request_id: str | None


class ReportOptions(TypedDict, total=False):
    status: int | None
    outcome: Literal["success", "failure", "undelivered"] | None
    usage: Mapping[str, Amount]
    alive: bool


class Client:
    """Calls Tidegate. Make one and keep it: threads may share it, and it survives a fork."""

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        timeout: float = 1.0,
        on_error: Literal["allow", "deny"] = "allow",
        ssl_context: ssl.SSLContext | None = None,
    ) -> None:
        if on_error not in ("allow", "deny"):
            raise ConfigurationError(f"`on_error` must be 'allow' or 'deny', not {on_error!r}")
        if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise ConfigurationError(f"`timeout` must be a number of seconds above 0, not {timeout!r}")
        self._transport = Transport(url, ssl_context)
        self._timeout = timeout
        self._on_error = on_error
        self._last_response = self._last_timeout = -math.inf

    def check(
        self, domain: str, attributes: Mapping[str, object] | None = None, **options: Unpack[CheckOptions]
    ) -> Decision:
        """Asks whether a request may pass, and charges it if so. Waits out any delay before it returns."""
        decision = self._decide(domain, attributes or {}, options, math.inf)
        if decision.delay_ms and not options.get("dry_run"):
            time.sleep(decision.delay_ms / 1000)
        return decision

    def report(self, ticket: str | None, **options: Unpack[ReportOptions]) -> bool:
        """Says how an allowed request ended. Returns false if there is no such ticket, or Tidegate is unavailable."""
        return self._report_ticket(ticket, options, math.inf)

    def report_code(
        self, domain: str, attributes: Mapping[str, object], outcome: Literal["verified", "undelivered"]
    ) -> bool:
        """Says what became of the latest code sent to a number. Returns false if none awaits an outcome."""
        return self._report({"domain": domain, "attributes": _as_texts(attributes), "outcome": outcome}, math.inf)

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _decide(self, domain: str, attributes: Mapping[str, object], options: CheckOptions, queued: float) -> Decision:
        token, request_id = options.get("captcha_token"), options.get("request_id") or ""
        call = {"domain": domain, "attributes": _as_texts(attributes), "dry_run": options.get("dry_run", False)}
        body = _encode(call | _as_texts({"cost": options.get("cost"), "captcha_token": token or None}))
        # Cutting a value short would give a padded value a counter of its own.
        if len(body) > _MAX_CHECK_BYTES:
            return Decision.invalid("A value in the request is too long.")
        headers = {"x-request-id": request_id} if _REQUEST_ID.fullmatch(request_id) else {}
        try:
            response = self._post("/v1/check", body, headers, queued, has_captcha=bool(token))
            if response.body.get("error") == "overloaded":
                return self._fail("it is overloaded", may_allow=False)
            if "decision" not in response.body:
                raise self._transport.unexpected(response)
        except UnavailableError as error:
            # An end user can slow a call down with a captcha token, and must gain nothing by it.
            return self._fail(str(error), may_allow=not (token and isinstance(error, NoResponseInTimeError)))
        if ignored := response.body.get("ignored"):
            log_throttled(logging.WARNING, domain, "The policy `%s` does not declare the attributes %s", ignored)
        return Decision.from_response(response.status, response.headers, response.body)

    def _fail(self, cause: str, *, may_allow: bool) -> Decision:
        allow = may_allow and self._on_error == "allow"
        effect = "requests pass unchecked" if allow else "requests are refused"
        hint = " It has never answered, so check the URL." if self._last_response == -math.inf else ""
        log_throttled(
            logging.ERROR, self._transport.url, f"No verdict from Tidegate at %s, so {effect}: %s.%s", cause, hint
        )
        return Decision(verdict="allow", status=200, error=cause) if allow else Decision.unavailable(cause)

    def _report_ticket(self, ticket: str | None, options: ReportOptions, queued: float) -> bool:
        if ticket is None:
            return False
        return self._report({**options, "ticket": ticket, "usage": _as_texts(options.get("usage", {}))}, queued)

    def _report(self, call: Mapping[str, object], queued: float) -> bool:
        body = _encode(call)
        if len(body) > _MAX_CHECK_BYTES:
            return False
        try:
            try:
                response = self._post("/v1/report", body, {}, queued)
            except ConnectionLostError:
                # Only the first report counts, so a report is safe to repeat. A check is not.
                response = self._post("/v1/report", body, {}, queued)
            if response.status != 204 and response.body.get("error") not in ("unknown_ticket", "unknown_send"):
                raise self._transport.unexpected(response)
        except UnavailableError as error:
            log_throttled(logging.ERROR, self._transport.url, "Tidegate at %s did not confirm a report: %s.", error)
            return False
        return response.status == 204

    def _post(
        self, path: str, body: bytes, headers: Mapping[str, str], queued: float, *, has_captcha: bool = False
    ) -> Response:
        """Sends a call that has waited for a thread since `queued`, which is infinite if it has not waited."""
        # Waiting alone fails no call, or a flood would get past the limits. But a queue must not grow behind timeouts.
        if self._last_timeout > max(queued, self._last_response):
            raise NoResponseInTimeError("the calls ahead of this one timed out")
        try:
            response = self._transport.post(path, body, self._timeout + has_captcha * _CAPTCHA_SECONDS, headers)
        except NoResponseInTimeError:
            if not has_captcha:
                self._last_timeout = time.monotonic()
            raise
        self._last_response = time.monotonic()
        return response


class AsyncClient:
    """Does what `Client` does, for asyncio.

    Calls run on the client's own threads. So any event loop may use it, and a busy loop cannot make a call time out.
    """

    def __init__(self, url: str = DEFAULT_URL, **options: Unpack[ClientOptions]) -> None:
        self.sync = Client(url, **options)
        """This client shares its connections with the asynchronous one."""

    async def check(
        self, domain: str, attributes: Mapping[str, object] | None = None, **options: Unpack[CheckOptions]
    ) -> Decision:
        """See `Client.check`. If the task is cancelled, the request is reported as disconnected."""
        resources = self.sync._transport.resources
        threads = resources.captcha_threads if options.get("captcha_token") else resources.threads
        call = threads.submit(self.sync._decide, domain, attributes or {}, options, time.monotonic())
        try:
            decision = await asyncio.wrap_future(call)
            if decision.delay_ms and not options.get("dry_run"):
                await asyncio.sleep(decision.delay_ms / 1000)
        except asyncio.CancelledError:
            call.add_done_callback(self._release)
            raise
        return decision

    async def report(self, ticket: str | None, **options: Unpack[ReportOptions]) -> bool:
        """See `Client.report`. The report is sent even if the task is cancelled."""
        return ticket is not None and await asyncio.shield(asyncio.wrap_future(self._start_report(ticket, options)))

    async def report_code(
        self, domain: str, attributes: Mapping[str, object], outcome: Literal["verified", "undelivered"]
    ) -> bool:
        """See `Client.report_code`."""
        call = self.sync._transport.resources.threads.submit(self.sync.report_code, domain, attributes, outcome)
        return await asyncio.shield(asyncio.wrap_future(call))

    async def aclose(self) -> None:
        await asyncio.to_thread(self.sync.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _start_report(self, ticket: str, options: ReportOptions) -> Future[bool]:
        threads = self.sync._transport.resources.threads
        return threads.submit(self.sync._report_ticket, ticket, options, time.monotonic())

    def _release(self, call: Future[Decision]) -> None:
        if not call.cancelled() and not call.exception() and (ticket := call.result().ticket):
            self._start_report(ticket, {"status": CLIENT_DISCONNECTED})


def as_text(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, list | tuple | set | dict):
        raise TypeError(f"an attribute has one value, and cannot be a {type(value).__name__}")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _as_texts(values: Mapping[str, object]) -> dict[str, str]:
    """Everything is sent as text, since JSON cannot hold every Python value. `None` is a missing value."""
    return {name: as_text(value) for name, value in values.items() if value is not None}


def _encode(call: Mapping[str, object]) -> bytes:
    """Replaces lone surrogates, which are not UTF-8 and would make the call fail."""
    return json.dumps(call, ensure_ascii=False).encode(errors="replace")
