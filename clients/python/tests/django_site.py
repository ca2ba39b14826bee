"""A Django site with the middleware on /middleware/, and the decorator on /decorator/."""

import asyncio
import os
import sys
import time
from collections.abc import AsyncIterator, Iterator

from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.urls import path

import django_setup
from tidegate import Body, Cookie, Header, Query
from tidegate.django import guard, state

IS_ASYNC = sys.argv[-1].endswith(":asgi")

django_setup.configure(
    FORCE_SCRIPT_NAME=os.environ.get("ROOT_PATH"),
    MIDDLEWARE=[*django_setup.MIDDLEWARE, "tidegate.django.TidegateMiddleware"],
    ROOT_URLCONF=__name__,
    TIDEGATE={
        "URL": os.environ["CHECK_URL"],
        "domain": "site",
        "timeout": float(os.environ["CHECK_TIMEOUT"]),
        "paths": ["/middleware/*"],
        "trusted_proxies": ["127.0.0.1", "10.0.0.0/8"],
        "attributes": {"user": [Query("user"), Body("user"), Header("X-User"), Cookie("user"), lambda _: None]},
    },
)


def parts(how: str) -> Iterator[bytes]:
    yield b"first"
    while how == "endless":
        time.sleep(0.01)
        yield b"more"
    if how == "broken":
        raise RuntimeError("on purpose")
    yield b"last"


async def async_parts(how: str) -> AsyncIterator[bytes]:
    for part in parts(how):
        yield part
        await asyncio.sleep(0)


def view(request: HttpRequest, name: str) -> HttpResponseBase:
    action = request.GET.get("do", "")
    headers = {"X-Tidegate-Outcome": request.GET["stated"]} if "stated" in request.GET else {}
    state(request).add_usage("tokens", 250)
    if action in ("raise", "missing"):
        raise RuntimeError("on purpose") if action == "raise" else Http404()
    if action == "fail":
        state(request).failed()
    if action in ("stream", "endless", "broken"):
        return StreamingHttpResponse(
            async_parts(action) if IS_ASYNC else parts(action), headers={"X-Usage-Tokens": "7"}
        )
    return HttpResponse(",".join(state(request).tags).encode() + request.body, headers=headers)


async def async_view(request: HttpRequest, name: str) -> HttpResponseBase:
    return view(request, name)


own_page = guard(refusal_view=lambda _, decision: HttpResponse(decision.verdict, status=decision.status))
urlpatterns = [
    path("middleware/<path:name>", view),
    path("decorator/<path:name>", guard()(async_view) if IS_ASYNC else guard()(view)),
    path("own-page/<path:name>", own_page(async_view)),
    path("deny/<path:name>", guard(on_error="deny")(view)),
    path("typo/<path:name>", guard(domain="stie")(view)),
]
wsgi, asgi = get_wsgi_application(), get_asgi_application()
