"""Holds what Tidegate said about one request, and what the application says about its outcome."""

from dataclasses import dataclass, field
from decimal import Decimal
from typing import Literal

from ._client import Amount
from ._decision import Decision


@dataclass
class RequestState:
    """All of the middleware and decorators that a request passes share one state."""

    decisions: list[Decision] = field(default_factory=list)
    outcome: Literal["success", "failure"] | int | None = None
    """This is reported in place of the response's status."""
    usage: dict[str, Decimal] = field(default_factory=dict)

    @property
    def tags(self) -> frozenset[str]:
        """Returns the names of the rules that tagged the request."""
        return frozenset(tag for decision in self.decisions for tag in decision.tags)

    def succeeded(self) -> None:
        """States that the request succeeded, such as a login with the right password."""
        self.outcome = "success"

    def failed(self) -> None:
        """States that the request failed, whatever its status."""
        self.outcome = "failure"

    def add_usage(self, name: str, amount: Amount) -> None:
        """Adds to the amount for a limit with `cost: { reported: NAME }`."""
        exact = Decimal(str(amount))
        if not exact.is_finite() or exact < 0:
            raise ValueError(f"the usage `{name}` must be a number of 0 or more, not {amount!r}")
        name = name.lower().replace("-", "_")
        self.usage[name] = self.usage.get(name, Decimal(0)) + exact
