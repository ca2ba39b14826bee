"""Guards a Django site with a middleware, or one view with a decorator. Both read the setting `TIDEGATE`."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar, Unpack, cast

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.conf import settings
from django.http import HttpRequest

from .._checker import Options
from ._guard import Guard, RefusalView, state

__all__ = ["TidegateMiddleware", "guard", "state"]

_View = TypeVar("_View", bound=Callable[..., Any])


class _DjangoOptions(Options, total=False):
    refusal_view: RefusalView
    logins: bool


class TidegateMiddleware:
    """Checks each request, under WSGI or ASGI."""

    sync_capable = async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        self._get_response, site = get_response, Guard(**_site_options())
        self._run = site.arun if iscoroutinefunction(get_response) else site.run
        if iscoroutinefunction(get_response):
            markcoroutinefunction(self)

    def __call__(self, request: HttpRequest) -> Any:
        return self._run(request, partial(self._get_response, request))


def guard(**options: Unpack[_DjangoOptions]) -> Callable[[_View], _View]:
    """Checks each request to one view, which may be asynchronous. The options override the setting `TIDEGATE`."""
    site = _site_options()
    site.pop("paths", None)
    # What describes the site's policy means nothing to another one.
    if options.get("domain", site.get("domain")) != site.get("domain"):
        site = {name: value for name, value in site.items() if name not in ("attributes", "cost", "logins")}
    view_guard = Guard(**{**site, **options})

    def decorate(view: _View) -> _View:
        def run(request: HttpRequest, /, *args: Any, **kwargs: Any) -> Any:
            return view_guard.run(request, partial(view, request, *args, **kwargs))

        async def arun(request: HttpRequest, /, *args: Any, **kwargs: Any) -> Any:
            return await view_guard.arun(request, partial(view, request, *args, **kwargs))

        return cast(_View, wraps(view)(arun if iscoroutinefunction(view) else run))

    return decorate


def _site_options() -> dict[str, Any]:
    return {name.lower(): value for name, value in getattr(settings, "TIDEGATE", {}).items()}
