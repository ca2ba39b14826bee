"""Asks Tidegate whether a request may pass. The middleware is in `tidegate.django` and `tidegate.asgi`."""

from ._client import AsyncClient, Client
from ._decision import Decision, Limit
from ._errors import ConfigurationError
from ._sources import Body, Cookie, Header, Query
from ._state import RequestState

__all__ = [
    "AsyncClient",
    "Body",
    "Client",
    "ConfigurationError",
    "Cookie",
    "Decision",
    "Header",
    "Limit",
    "Query",
    "RequestState",
]
