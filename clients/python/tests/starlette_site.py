"""A Starlette site that behaves as the Django one does."""

import asyncio
import os
from collections.abc import AsyncIterator
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route, WebSocketRoute
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket

from tidegate import Body, Cookie, Header, Query
from tidegate.asgi import TidegateMiddleware, state


async def parts(how: str) -> AsyncIterator[bytes]:
    yield b"first"
    while how == "endless":
        await asyncio.sleep(0.01)
        yield b"more"
    if how == "broken":
        raise RuntimeError("on purpose")
    yield b"last"


async def view(request: Request) -> Response:
    query = request.query_params
    action, headers = query.get("do", ""), {"X-Tidegate-Outcome": query["stated"]} if "stated" in query else {}
    state(request).add_usage("tokens", 250)
    if action in ("raise", "missing"):
        raise RuntimeError("on purpose") if action == "raise" else HTTPException(404)
    if action == "fail":
        state(request).failed()
    if action in ("stream", "endless", "broken"):
        return StreamingResponse(parts(action), headers={"X-Usage-Tokens": "7"})
    return Response(",".join(state(request).tags).encode() + await request.body(), headers=headers)


async def echo(socket: WebSocket) -> None:
    await socket.accept()
    async for text in socket.iter_text():
        await socket.send_text(text)


def middleware(path: str, domain: str = "site", **options: Any) -> Middleware:
    return Middleware(
        TidegateMiddleware,
        url=os.environ["CHECK_URL"],
        domain=domain,
        timeout=float(os.environ["CHECK_TIMEOUT"]),
        paths=[path],
        trusted_proxies=["127.0.0.1", "10.0.0.0/8"],
        attributes={"user": [Query("user"), Body("user"), Header("X-User"), Cookie("user")]},
        **options,
    )


site = Starlette(
    routes=[Route("/{name:path}", view, methods=["GET", "POST"]), WebSocketRoute("/{name:path}", echo)],
    middleware=[middleware("/middleware/*"), middleware("/deny/*", on_error="deny"), middleware("/typo/*", "stie")],
)


async def asgi(scope: Scope, receive: Receive, send: Send) -> None:
    """Sets the root path as FastAPI's option of that name does."""
    await site({**scope, "root_path": os.environ.get("ROOT_PATH", "")}, receive, send)
