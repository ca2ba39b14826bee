"""Defines the package's errors, and logs those that must not fail a request."""

import logging
import time

_LOG_INTERVAL_SECONDS = 10
_logger = logging.getLogger("tidegate")
_last_logged: dict[tuple[str, str], float] = {}


class ConfigurationError(Exception):
    """The URL, the domain or another setting is wrong. The failure mode never hides this."""


class UnavailableError(Exception):
    """Tidegate gave no answer, so the failure mode applies."""


class UnreadableError(Exception):
    """A request has no single value for an attribute, so it is refused. The message is for the end user."""


def log_throttled(level: int, subject: str, message: str, *details: object) -> None:
    """Logs a message about a subject at most every ten seconds. The subject must not come from a request."""
    now, last = time.monotonic(), _last_logged.get((subject, message))
    if last is None or now - last >= _LOG_INTERVAL_SECONDS:
        _last_logged[subject, message] = now
        _logger.log(level, message, subject, *details)
