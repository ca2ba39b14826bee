"""Holds Tidegate's answer about a request."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from decimal import Decimal
from typing import Any, Self


@dataclass(frozen=True, kw_only=True)
class Limit:
    """Describes one counter that applied. Money is a `Decimal`. Only a dry run has `used`, `quota` and `plan`."""

    rule: str
    limit: str
    remaining: int | Decimal
    reset: int
    shadow: bool = False
    unlimited: bool = False
    used: int | Decimal | None = None
    quota: int | Decimal | None = None
    plan: str | None = None


@dataclass(frozen=True, kw_only=True)
class Decision:
    """Has the fields of the check API's response, and the status and headers that the end user should get."""

    verdict: str
    status: int
    headers: Mapping[str, str] = field(default_factory=dict)
    rule: str | None = None
    message: str = ""
    retry_after: int | None = None
    redirect: str | None = None
    body: str | None = None
    content_type: str | None = None
    tags: tuple[str, ...] = ()
    delay_ms: int = 0
    bandwidth: Mapping[str, int] | None = None
    ticket: str | None = None
    limits: tuple[Limit, ...] = ()
    error: str | None = None
    """Says why Tidegate gave no verdict, if it gave none."""

    @property
    def allowed(self) -> bool:
        return self.verdict == "allow"

    def __bool__(self) -> bool:
        """A refusal is false, so that `if client.check(...)` does not let everything pass."""
        return self.allowed

    @classmethod
    def from_response(cls, status: int, headers: Mapping[str, str], body: Mapping[str, Any]) -> Self:
        prefixes = ("ratelimit", "x-ratelimit-", "retry-after")
        converted = {
            "verdict": body["decision"],
            "status": status,
            "headers": {name.lower(): value for name, value in headers.items() if name.lower().startswith(prefixes)},
            "tags": tuple(body.get("tags", ())),
            "limits": tuple(Limit(**_known_fields(Limit, limit)) for limit in body.get("limits", ())),
        }
        return cls(**_known_fields(cls, body) | converted)

    @classmethod
    def invalid(cls, message: str) -> Self:
        return cls(verdict="invalid", status=400, message=message)

    @classmethod
    def unavailable(cls, error: str) -> Self:
        message, headers = "The service is unavailable.", {"retry-after": "1"}
        return cls(verdict="unavailable", status=503, headers=headers, message=message, retry_after=1, error=error)


def _known_fields(kind: type[Limit | Decision], values: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the fields that a later version of Tidegate may add."""
    return {known.name: values[known.name] for known in fields(kind) if known.name in values}
