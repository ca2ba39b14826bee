"""Tests the options that need no server."""

from typing import Any

import pytest

from tidegate import Body, ConfigurationError
from tidegate._address import AddressResolver
from tidegate._checker import Checker
from tidegate.asgi import TidegateMiddleware


async def nothing(*_: object) -> None:
    pass


@pytest.mark.parametrize(
    "options",
    [
        {"domain": ""},
        {"url": "127.0.0.1:8080"},
        {"url": "http://127.0.0.1:port"},
        {"timeout": 0},
        {"on_error": "open"},
        {"trusted_proxy": ["10.0.0.0/8"]},
        {"trusted_proxies": ["0.0.0.0/0"]},
        {"trusted_proxies": ["balancer"]},
        {"paths": ["login"]},
        {"attributes": {"user": "x-user"}},
        {"attributes": {"user": nothing}},
        {"attributes": {"user": Body("user")}},
    ],
)
def test_a_wrong_option_raises_at_the_start(options: dict[str, Any]) -> None:
    options = {"domain": "site", **options}
    with pytest.raises(ConfigurationError):
        TidegateMiddleware(nothing, **options)


@pytest.mark.parametrize(
    ("header", "peer", "value", "expected"),
    [
        ("x-forwarded-for", "192.0.2.1", "198.51.100.7", "192.0.2.1"),
        ("x-forwarded-for", "::ffff:10.0.0.1", "192.0.2.1, [2001:db8::7]:443", "2001:db8::7"),
        ("x-forwarded-for", "10.0.0.1", "192.0.2.1, unknown, 10.0.0.2", "10.0.0.2"),
        ("x-forwarded-for", "", "192.0.2.1", "127.0.0.1"),
        ("Forwarded", "10.0.0.1", 'for="x, for=192.0.2.1, proto=https;For="[2001:db8::7]:4711"', "2001:db8::7"),
        ("cloudfront-viewer-address", "10.0.0.1", "2001:db8::a:1234", "2001:db8::a"),
    ],
)
def test_only_trusted_proxies_are_believed(header: str, peer: str, value: str, expected: str) -> None:
    assert AddressResolver(["10.0.0.0/8"], header).resolve(peer, value) == expected


def test_a_proxy_that_is_not_trusted_is_logged(caplog: pytest.LogCaptureFixture) -> None:
    assert AddressResolver([], "x-forwarded-for").resolve("10.0.0.1", "192.0.2.1") == "10.0.0.1"
    assert "`trusted_proxies` is not set" in caplog.text


def test_paths_cover_their_other_spellings() -> None:
    covers = Checker(domain="site", paths=["/login/", "/api/*"]).covers
    assert all(map(covers, ["/login", "/Login/", "/login/\n", "/api", "/api/a\n/b"]))
    assert not any(map(covers, ["/", "/login/x", "/apis"]))
