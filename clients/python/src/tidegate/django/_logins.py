"""Learns from Django's signals whether a login succeeded, which its status may not tell."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from django.contrib.auth.signals import user_logged_in, user_login_failed
from django.dispatch import receiver

from .._reporter import Reporter

# The signal of a failed login has no request unless the caller of `authenticate` passed one.
_watching: ContextVar[tuple[Reporter, ...]] = ContextVar("tidegate_logins", default=())


@contextmanager
def watch_logins(reporter: Reporter) -> Iterator[None]:
    outer = _watching.get()
    _watching.set((*outer, reporter))
    try:
        yield
    finally:
        _watching.set(outer)


@receiver(user_logged_in)
def _on_success(**_: object) -> None:
    # A failure stands, so that logging in to one account cannot excuse a guess at another.
    for reporter in _watching.get():
        reporter.login_outcome = reporter.login_outcome or "success"


@receiver(user_login_failed)
def _on_failure(**_: object) -> None:
    for reporter in _watching.get():
        reporter.login_outcome = "failure"
