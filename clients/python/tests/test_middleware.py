"""Runs one set of tests against each middleware and decorator, on real servers."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any

import pytest
import urllib3
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from servers import LONG_TIMEOUT, Server, Tidegate, eventually, start_site

APPS = ["django_site:wsgi", "django_site:asgi", "starlette_site:asgi"]
GUARDS = [*(f"{app}/middleware" for app in APPS), *(f"{app}/decorator" for app in APPS[:2])]
FORM, JSON = {"content-type": "application/x-www-form-urlencoded"}, {"content-type": "application/json"}
BROWSER = {"accept": "text/html,application/xhtml+xml,*/*;q=0.8"}

Sites = Callable[[str], Server]


def send(url: str, headers: dict[str, str] | None = None, body: bytes | None = None, **more: Any) -> Any:
    method = "GET" if body is None else "POST"
    return urllib3.PoolManager(retries=False, timeout=60).request(method, url, body, headers=headers, **more)


@pytest.fixture(scope="module")
def sites(tidegate: Tidegate) -> Iterator[Sites]:
    with ExitStack() as servers:
        variables = {"CHECK_URL": tidegate.url, "CHECK_TIMEOUT": str(LONG_TIMEOUT)}
        yield cache(lambda app: servers.enter_context(start_site(app, **variables)))


@pytest.fixture(params=GUARDS)
def url(request: pytest.FixtureRequest, sites: Sites) -> str:
    app, prefix = request.param.split("/")
    return f"{sites(app).url}/{prefix}"


def test_a_refusal_has_the_status_headers_and_body(url: str, user: str) -> None:
    first, _, refused = (send(f"{url}/limited?user={user}") for _ in range(3))
    assert (first.status, refused.status, refused.headers["cache-control"]) == (200, 429, "no-store")
    assert first.headers["ratelimit"].startswith('"limited";r=1;')
    assert refused.headers["ratelimit-policy"] == '"limited";q=2;w=3600'
    wait = int(refused.headers["retry-after"])
    assert refused.json() == {"error": "reject", "message": "Slow <down>.", "retry_after": wait}
    assert b"<h1>Slow &lt;down&gt;.</h1>" in send(f"{url}/limited?user={user}", BROWSER).data


def test_the_policys_own_body_is_passed_on(url: str) -> None:
    refused = send(f"{url}/own-body", BROWSER)
    assert (refused.status, refused.data.decode()) == (402, "请 pay: 402")
    assert refused.headers["content-type"] == "text/plain; charset=utf-8"


def test_a_solved_captcha_lifts_a_challenge(url: str, user: str) -> None:
    challenged, redirected = send(f"{url}/captcha", {"x-captcha-token": "junk"}), send(f"{url}/captcha", BROWSER)
    assert (challenged.status, challenged.json()["error"]) == (403, "challenge")
    assert (redirected.status, redirected.headers["location"]) == (303, "https://example.com/captcha")
    assert send(f"{url}/captcha", {"x-captcha-token": f"solved-{user}"}).status == 200


def test_tags_reach_the_view(url: str, user: str) -> None:
    assert [send(f"{url}/tagged?user={user}").data for _ in range(2)] == [b"", b"tagged"]


def test_a_delay_is_waited_out(url: str, user: str, tidegate: Tidegate) -> None:
    assert tidegate.client.check("site", {"path": "/paced", "user": user})
    start = time.monotonic()
    assert send(f"{url}/paced?user={user}").status == 200
    assert time.monotonic() - start >= 0.3


@pytest.mark.parametrize(
    ("query", "outcome"),
    [
        ("", "2xx"),
        ("do=missing", "404"),
        ("do=raise", "5xx"),
        ("do=fail", "failure"),
        ("do=stream", "2xx"),
        ("do=broken", "5xx"),
        ("stated=Failure", "failure"),
        ("stated=404", "404"),
        ("stated=maybe", "499"),
    ],
)
def test_the_outcome_is_reported(url: str, user: str, tidegate: Tidegate, query: str, outcome: str) -> None:
    with suppress(urllib3.exceptions.ProtocolError):
        assert "x-tidegate-outcome" not in send(f"{url}/outcome?user={user}&{query}").headers
    assert tidegate.outcomes(user) == [outcome]


def test_a_stream_holds_its_slot_until_the_client_leaves(url: str, user: str, tidegate: Tidegate) -> None:
    stream = send(f"{url}/outcome?user={user}&do=endless", preload_content=False)
    assert (stream.read(5), send(f"{url}/outcome?user={user}").status) == (b"first", 429)
    stream.close()
    assert tidegate.outcomes(user) == ["499"]


def test_usage_is_reported(url: str, user: str, tidegate: Tidegate) -> None:
    assert send(f"{url}/usage?user={user}&do=stream").data == b"firstlast"
    eventually(lambda: tidegate.used("/usage", user) == {"tokens": 250, "header": 7, "sent": 9})


def test_a_forged_address_gets_no_new_counter(url: str, user: str) -> None:
    chains = ["192.0.2.1", "198.51.100.9, 192.0.2.1:80, 10.0.0.2", "10.0.0.3, ::ffff:192.0.2.1", "192.0.2.2"]
    statuses = [send(f"{url}/address?user={user}", {"x-forwarded-for": chain}).status for chain in chains]
    assert statuses == [200, 429, 429, 200]


def test_every_source_reaches_one_counter_and_the_view_keeps_its_body(url: str, user: str) -> None:
    form, document = f"user={user}".encode(), json.dumps({"user": user})
    assert send(f"{url}/limited", FORM, form).data == form
    assert send(f"{url}/limited", JSON, document.encode()).data == document.encode()
    for headers, body in [
        ({"x-user": user}, None),
        ({"cookie": f'a=b; user="\\{ord(user[0]):03o}{user[1:]}"'}, None),
        ({"content-type": "text/plain"}, document.encode("utf-16")),
        (FORM, document.encode()),
        (JSON, b'{"user": "other", "junk": "\xff", ' + document[1:].encode()),
        ({"x-user": user, "x-request-id": "\xff", "x-captcha-token": "\xff"}, None),
    ]:
        assert send(f"{url}/limited", headers, body).status == 429, (headers, body)
    assert send(f"{url}/%3F%23%FF/limited?user={user}&user={user}").status == 429


def test_values_that_are_not_utf_8_are_counted(url: str, user: str) -> None:
    for query, body in [(f"?user={user}%FF", b""), ("", b'{"user": "%s\\ud800"}' % user.encode())]:
        assert [send(f"{url}/limited{query}", JSON, body).status for _ in range(3)] == [200, 200, 429]


def test_unreadable_values_are_refused(url: str) -> None:
    for headers, body in [
        (FORM, b"user=a&user=b"),
        (FORM | {"x-user": "b"}, b"user=a"),
        (FORM, b"user=" + b"a" * 70_000),
        (JSON, b'{"user": ["a"]}'),
        (JSON, b"[" * 100_000),
    ]:
        refused = send(f"{url}/limited", headers, body)
        assert (refused.status, refused.json()["error"]) == (400, "invalid"), body[:20]


@pytest.mark.parametrize("app", APPS[1:])
def test_padding_does_not_hide_a_field(sites: Sites, app: str) -> None:
    refused = send(f"{sites(app).url}/middleware/limited", JSON, b" " * 3_000_000 + b'{"user": "a"}')
    assert (refused.status, refused.json()["error"]) == (400, "invalid")


@pytest.mark.parametrize("content_type", ["*/*", "application/json; charset=utf-7"])
def test_django_refuses_a_body_that_parsers_read_differently(sites: Sites, content_type: str) -> None:
    refused = send(f"{sites(APPS[0]).url}/middleware/limited", {"content-type": content_type}, b'{"+AHU-ser": "a"}')
    assert (refused.status, refused.json()["error"]) == (400, "invalid")


@pytest.mark.parametrize("app", APPS[1:])
def test_a_path_counts_with_or_without_the_root_path(app: str, tidegate: Tidegate, user: str) -> None:
    with start_site(app, CHECK_URL=tidegate.url, CHECK_TIMEOUT=str(LONG_TIMEOUT), ROOT_PATH="/root") as site:
        statuses = [send(f"{site.url}{root}/middleware/rooted?user={user}").status for root in ("/root", "")]
    assert statuses == [200, 429]


@pytest.mark.parametrize("app", APPS)
def test_a_wrong_domain_fails_the_request(sites: Sites, app: str) -> None:
    assert send(f"{sites(app).url}/typo/x").status == 500


@pytest.mark.parametrize("app", APPS[:2])
def test_django_can_render_its_own_refusal(sites: Sites, app: str, user: str) -> None:
    *_, refused = (send(f"{sites(app).url}/own-page/limited?user={user}") for _ in range(3))
    assert (refused.status, refused.data, "retry-after" in refused.headers) == (429, b"reject", True)


def test_a_websocket_holds_its_slot_until_it_closes(sites: Sites, user: str, tidegate: Tidegate) -> None:
    url = f"ws://127.0.0.1:{sites(APPS[2]).port}/middleware/outcome?user={user}"
    with connect(url, proxy=None) as socket:
        socket.send("hello")
        assert socket.recv() == "hello"
        with pytest.raises(InvalidStatus, match="429"), connect(url, proxy=None):
            pass
    assert tidegate.outcomes(user) == []


@pytest.mark.parametrize("app", APPS)
def test_the_failure_mode_applies_while_tidegate_is_frozen_or_dead(app: str, own_tidegate: Tidegate) -> None:
    with start_site(app, CHECK_URL=own_tidegate.url, CHECK_TIMEOUT="0.2") as site:

        def statuses() -> list[int]:
            return [send(f"{site.url}/{prefix}/own-body").status for prefix in ("middleware", "deny")]

        eventually(lambda: statuses() == [402, 402])
        with own_tidegate.frozen():
            assert statuses() == [200, 503]
        own_tidegate.kill()
        assert statuses() == [200, 503]
        own_tidegate.start()
        eventually(lambda: statuses() == [402, 402])
