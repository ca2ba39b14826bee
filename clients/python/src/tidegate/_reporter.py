"""Follows an allowed request to its end, and reports its outcome once."""

import logging
import re
import time
from collections.abc import Callable
from decimal import Decimal
from typing import Literal

from ._client import CLIENT_DISCONNECTED, Amount, AsyncClient, ReportOptions
from ._decision import Decision
from ._errors import ConfigurationError, log_throttled
from ._state import RequestState

OUTCOME_HEADER = "x-tidegate-outcome"
_USAGE_HEADER = "x-usage-tokens"
_RENEWAL_SECONDS = 10
_STATUS = re.compile(r"[1-5][0-9][0-9]")
_AMOUNT = re.compile(r"[0-9]{1,15}(\.[0-9]+)?")


class Reporter:
    def __init__(self, client: AsyncClient, decision: Decision, state: RequestState) -> None:
        self._client, self._ticket, self._state = client, decision.ticket, state
        self._renewed = time.monotonic()
        self._header_usage: dict[str, Amount] = {}
        self.login_outcome: Literal["success", "failure"] | None = None
        self.bytes_received = 0
        self.bytes_sent: int | None = None

    def read_headers(self, header: Callable[[str], str | None]) -> None:
        """Takes the outcome and the usage from the response headers that the proxies read too."""
        stated = (header(OUTCOME_HEADER) or "").strip().lower()
        if stated == "success":
            self._state.succeeded()
        elif stated == "failure":
            self._state.failed()
        elif _STATUS.fullmatch(stated):
            self._state.outcome = int(stated)
        elif stated:
            # This status matches no class, so the charge stays and the slot is freed.
            self._state.outcome = CLIENT_DISCONNECTED
            log_throttled(logging.WARNING, OUTCOME_HEADER, "`%s` is not `success`, `failure` or a status: %r", stated)
        if _AMOUNT.fullmatch(tokens := (header(_USAGE_HEADER) or "").strip()):
            self._header_usage["x_usage_tokens"] = Decimal(tokens)

    def count_sent(self, size: int) -> None:
        """Counts a part of the response, and keeps the ticket of a long response alive."""
        self.bytes_sent = (self.bytes_sent or 0) + size
        if self._ticket and time.monotonic() - self._renewed >= _RENEWAL_SECONDS:
            self._renewed = time.monotonic()
            self._client._start_report(self._ticket, {"alive": True})

    def finish(self, status: int) -> None:
        ticket, self._ticket = self._ticket, None
        try:
            self._client.sync.report(ticket, **self._report(status))
        except ConfigurationError as error:
            _log_rejected(error)

    async def afinish(self, status: int) -> None:
        ticket, self._ticket = self._ticket, None
        try:
            await self._client.report(ticket, **self._report(status))
        except ConfigurationError as error:
            _log_rejected(error)

    def _report(self, status: int) -> ReportOptions:
        usage: dict[str, Amount] = {"bytes_received": self.bytes_received, **self._header_usage}
        if self.bytes_sent is not None:
            usage |= {"bytes_sent": self.bytes_sent, "bytes": self.bytes_sent + self.bytes_received}
        usage |= self._state.usage
        outcome = self._state.outcome or self.login_outcome or status
        return {"status": outcome, "usage": usage} if isinstance(outcome, int) else {"outcome": outcome, "usage": usage}


def _log_rejected(error: ConfigurationError) -> None:
    """The application has done its work by now, so a rejected report must not fail the request."""
    log_throttled(logging.ERROR, "Tidegate", "%s rejected a report: %s", error)
