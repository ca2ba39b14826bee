"""Guards any ASGI application that runs on asyncio, such as one made with FastAPI or Starlette."""

from collections.abc import Awaitable, Callable, Mapping, MutableMapping, Sequence
from typing import Any, Unpack

from ._checker import Checker, Options
from ._client import CLIENT_DISCONNECTED
from ._decision import Decision
from ._errors import ConfigurationError, UnreadableError
from ._refusal import build_refusal
from ._reporter import OUTCOME_HEADER, Reporter
from ._sources import Body, body_values, form_values
from ._state import RequestState

__all__ = ["TidegateMiddleware", "state"]

_Message = MutableMapping[str, Any]
_Receive = Callable[[], Awaitable[_Message]]
_Send = Callable[[_Message], Awaitable[None]]
_App = Callable[[_Message, _Receive, _Send], Awaitable[None]]

_MAX_BODY_BYTES = 1 << 20


def state(scope: Mapping[str, Any]) -> RequestState:
    """Returns a request's tags, and takes its outcome and usage. Starlette's `Request` works as the scope."""
    found = scope.get("tidegate")
    if not isinstance(found, RequestState):
        raise ConfigurationError("the request has not passed TidegateMiddleware")
    return found


class TidegateMiddleware:
    """Checks each request and each WebSocket handshake."""

    def __init__(self, app: _App, **options: Unpack[Options]) -> None:
        self._app, self._checker = app, Checker(**options)
        self._needs_body = any(isinstance(source, Body) for source in self._checker.sources)
        if self._needs_body and "paths" not in options:
            raise ConfigurationError("`Body` needs `paths`, or it would refuse every upload to the application")

    async def __call__(self, scope: _Message, receive: _Receive, send: _Send) -> None:
        if scope["type"] not in ("http", "websocket"):
            return await self._app(scope, receive, send)
        scope.setdefault("tidegate", RequestState())
        request = _Request(scope, receive)
        if not self._checker.covers(request.path, request.root_path):
            return await self._app(scope, receive, send)

        if self._needs_body and scope["type"] == "http" and not await request.buffer_body():
            return None
        decision = await self._checker.adecide(self._checker.read(request))
        state(scope).decisions.append(decision)
        if not decision.allowed:
            return await _refuse(request, decision, send)

        exchange = _Exchange(request, send, decision, Reporter(self._checker.client, decision, state(scope)))
        try:
            await self._app(scope, exchange.receive, exchange.send)
        except Exception:
            await exchange.finish(500)
            raise
        finally:
            await exchange.finish(exchange.status if scope["type"] == "websocket" else CLIENT_DISCONNECTED)


class _Request:
    def __init__(self, scope: _Message, receive: _Receive) -> None:
        self.native, self._receive = scope, receive
        self.peer: str | None = (scope.get("client") or [None])[0]
        self.method: str = scope.get("method", "GET")
        # Frameworks route a path with or without the root path, so both spellings must count as one.
        self.root_path: str = scope.get("root_path", "").rstrip("/")
        has_root = f"{scope['path']}/".startswith(f"{self.root_path}/")
        self.path: str = scope["path"] if has_root else self.root_path + scope["path"]
        self.host = next(iter(self.header("host")), None)
        self._body = bytearray()
        self._buffered: _Message | None = None

    def header(self, name: str) -> Sequence[str]:
        values = _header_values(self.native, name)
        # HTTP/2 may send each cookie in a header of its own.
        return ["; ".join(values)] if name == "cookie" else values

    def query(self, name: str) -> Sequence[str]:
        return form_values(self.native.get("query_string", b"").decode("latin-1"), name)

    def body(self, name: str) -> Sequence[object]:
        if len(self._body) > _MAX_BODY_BYTES:
            raise UnreadableError("The request's body is too large.")
        return body_values(bytes(self._body), ",".join(self.header("content-type")).lower(), name)

    async def buffer_body(self) -> bool:
        """Reads the body, and keeps it for the application. Returns false if the client disconnected."""
        while (message := await self._receive())["type"] == "http.request":
            self._body += message.get("body", b"")
            if not message.get("more_body") or len(self._body) > _MAX_BODY_BYTES:
                self._buffered = {**message, "body": bytes(self._body)}
                return True
        return False

    async def receive(self) -> _Message:
        buffered, self._buffered = self._buffered, None
        return buffered or await self._receive()


class _Exchange:
    """Watches the messages of an allowed request."""

    def __init__(self, request: _Request, send: _Send, decision: Decision, reporter: Reporter) -> None:
        self._request, self._send, self._decision, self._reporter = request, send, decision, reporter
        self._is_disconnected = False
        # A WebSocket that is closed before it is accepted gets this status.
        self.status = 403

    async def receive(self) -> _Message:
        message = await self._request.receive()
        self._is_disconnected |= message["type"] in ("http.disconnect", "websocket.disconnect")
        self._reporter.bytes_received += _payload_size(message)
        return message

    async def send(self, message: _Message) -> None:
        kind = message["type"].removeprefix("websocket.")
        if kind in ("http.response.start", "accept"):
            self.status = message.get("status", 101)
            message = {**message, "headers": list(message.get("headers", ()))}
            self._reporter.read_headers(lambda name: ",".join(_header_values(message, name)))
            kept = [header for header in message["headers"] if header[0].lower() != OUTCOME_HEADER.encode()]
            quota = {name: value for name, value in self._decision.headers.items() if not _header_values(message, name)}
            message["headers"] = kept + _encode_headers(quota)
        elif kind in ("http.response.body", "send"):
            self._reporter.count_sent(_payload_size(message))
        # Reporting before the last part lets the client's next request see the refund or the free slot.
        if kind in ("http.response.body", "http.response.pathsend") and not message.get("more_body"):
            await self.finish(self.status)
        try:
            await self._send(message)
        except OSError:
            self._is_disconnected = True
            raise

    async def finish(self, status: int) -> None:
        """A disconnect often makes the application raise, and must not earn the refund of a 5xx."""
        is_aborted = self._is_disconnected and (status >= 500 or self._request.native["type"] == "http")
        await self._reporter.afinish(CLIENT_DISCONNECTED if is_aborted else status)


async def _refuse(request: _Request, decision: Decision, send: _Send) -> None:
    prefix = "websocket." if request.native["type"] == "websocket" else ""
    if prefix and "websocket.http.response" not in (request.native.get("extensions") or {}):
        return await send({"type": "websocket.close"})
    status, headers, body = build_refusal(decision, ",".join(request.header("accept")))
    encoded = _encode_headers(headers | {"content-length": str(len(body))})
    await send({"type": f"{prefix}http.response.start", "status": status, "headers": encoded})
    await send({"type": f"{prefix}http.response.body", "body": body})


def _header_values(message: _Message, name: str) -> list[str]:
    wanted = name.encode()
    return [value.decode("latin-1") for key, value in message.get("headers", ()) if key.lower() == wanted]


def _encode_headers(headers: Mapping[str, str]) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode()) for name, value in headers.items()]


def _payload_size(message: _Message) -> int:
    return len(message.get("body") or message.get("bytes") or (message.get("text") or "").encode(errors="replace"))
