"""Tests the clients against the real binary."""

import asyncio
import os
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import pytest

from servers import LONG_TIMEOUT, TESTS, Tidegate, eventually, free_port
from tidegate import AsyncClient, Client, ConfigurationError, Decision, RequestState, _reporter


def connections_opened(client: Client) -> int:
    return client._transport.resources.connections.num_connections


def test_one_connection_serves_all_calls_and_no_proxy_is_used(
    tidegate: Tidegate, user: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    with Client(tidegate.url + "/", timeout=LONG_TIMEOUT) as client:
        verdicts = [client.check("site", {"path": "/limited", "user": user}).verdict for _ in range(3)]
        assert (verdicts, connections_opened(client)) == (["allow", "allow", "reject"], 1)


def test_a_ticket_works_once(tidegate: Tidegate, user: str) -> None:
    ticket = tidegate.client.check("site", {"path": "/outcome", "user": user}).ticket
    assert [tidegate.client.report(each, status=503) for each in (ticket, ticket, None)] == [True, False, False]
    assert tidegate.outcomes(user) == ["5xx"]


def test_money_is_exact_and_a_code_is_reported_by_its_number(tmp_path: Path) -> None:
    policy, phone = tmp_path / "sms.yaml", {"phone": "13800138000"}
    policy.write_text((TESTS.parents[2] / "examples/sms.yaml").read_text().replace("TURNSTILE_", "CAPTCHA_"))
    with Tidegate(policy) as server:
        limits = server.client.check("sms", {"path": "/sms/send", **phone}).limits
        assert [limit.remaining for limit in limits if limit.rule == "sms-spend"] == [Decimal("499.955")]
        assert server.client.report_code("sms", phone, "verified")
        assert not asyncio.run(AsyncClient(server.url).report_code("sms", phone, "verified"))


def test_threads_share_a_client(tidegate: Tidegate, user: str) -> None:
    with ThreadPoolExecutor(16) as threads:
        decisions = threads.map(lambda _: tidegate.client.check("site", {"path": "/many", "user": user}), range(300))
        assert sorted(decision.verdict for decision in decisions) == ["allow"] * 100 + ["reject"] * 200


def test_a_flood_of_tasks_is_counted_exactly_from_any_loop(tidegate: Tidegate, user: str) -> None:
    client = AsyncClient(tidegate.url, timeout=LONG_TIMEOUT)

    async def flood() -> int:
        checks = (client.check("site", {"path": "/many", "user": user}) for _ in range(500))
        return sum(decision.allowed for decision in await asyncio.gather(*checks))

    assert [asyncio.run(flood()) for _ in range(2)] == [100, 0]
    assert connections_opened(client.sync) <= 32


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_has_its_own_connections_and_threads(tidegate: Tidegate, user: str) -> None:
    client = AsyncClient(tidegate.url, timeout=LONG_TIMEOUT)

    def check() -> Decision:
        return asyncio.run(asyncio.wait_for(client.check("site", {"path": "/many", "user": user}), LONG_TIMEOUT))

    check()
    if (child := os.fork()) == 0:
        status = 1
        try:
            status = int(connections_opened(client.sync) != 0 or check().limits[0].remaining != 98)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert (check().limits[0].remaining, connections_opened(client.sync)) == (97, 1)


def test_the_first_check_after_a_restart_is_charged_once(own_tidegate: Tidegate, user: str) -> None:
    for _ in range(2):
        assert own_tidegate.client.check("site", {"path": "/many", "user": user}).limits[0].remaining == 99
        own_tidegate.kill()
        own_tidegate.start()


def test_after_a_lost_response_a_report_is_repeated_and_a_check_is_not() -> None:
    calls = []

    def read_and_hang_up(listener: socket.socket) -> None:
        for _ in range(3):
            with listener.accept()[0] as connection:
                calls.append(connection.recv(4096).split()[1])

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=read_and_hang_up, args=[listener], daemon=True).start()
        client = Client(f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=LONG_TIMEOUT)
        assert client.check("site").error
        assert not client.report("ticket", status=200)
    assert calls == [b"/v1/check", b"/v1/report", b"/v1/report"]


def test_a_frozen_server_times_out_and_its_late_answers_are_not_mistaken(own_tidegate: Tidegate, user: str) -> None:
    client = Client(own_tidegate.url, timeout=0.2)
    with own_tidegate.frozen():
        passed = client.check("site", {"path": "/own-body"})
        assert (passed.allowed, passed.error) == (True, "the call timed out")
        assert client.check("site", captcha_token="slow").verdict == "unavailable"
        assert not client.report("ticket", status=200)
    eventually(lambda: client.check("site", {"path": "/many", "user": user}, dry_run=True).limits)


def test_no_queue_grows_behind_a_frozen_server(own_tidegate: Tidegate) -> None:
    client = AsyncClient(own_tidegate.url, timeout=0.5)

    async def flood() -> list[Decision]:
        return await asyncio.gather(*(client.check("site") for _ in range(500)))

    with own_tidegate.frozen():
        assert all(decision.allowed and decision.error for decision in asyncio.run(flood()))
    assert connections_opened(client.sync) < 250


def test_a_cancelled_check_frees_its_slot(own_tidegate: Tidegate, user: str) -> None:
    client = AsyncClient(own_tidegate.url, timeout=LONG_TIMEOUT)

    async def cancel() -> None:
        task = asyncio.create_task(client.check("site", {"path": "/outcome", "user": user}))
        await asyncio.to_thread(eventually, lambda: connections_opened(client.sync))
        task.cancel()

    with own_tidegate.frozen():
        asyncio.run(cancel())
    eventually(lambda: own_tidegate.used("/outcome", user)["is-2xx"])
    assert own_tidegate.outcomes(user) == ["499"]


def test_a_long_response_renews_its_ticket(tidegate: Tidegate, user: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(_reporter, "_RENEWAL_SECONDS", 0)
    decision = tidegate.client.check("site", {"path": "/outcome", "user": user})
    _reporter.Reporter(AsyncClient(tidegate.url, timeout=LONG_TIMEOUT), decision, RequestState()).count_sent(1)
    eventually(lambda: 'result="renewed"} 1' in tidegate.metrics())


def test_a_wrong_domain_or_port_raises(tidegate: Tidegate) -> None:
    with pytest.raises(ConfigurationError, match="no policy has the domain `stie`"):
        tidegate.client.check("stie")
    for url in (f"{tidegate.url}/v1/check", f"http://127.0.0.1:{tidegate.admin_port}"):
        with pytest.raises(ConfigurationError, match=url):
            Client(url, timeout=LONG_TIMEOUT).check("site")
    grpc = Client(f"http://127.0.0.1:{tidegate.grpc_port}", timeout=LONG_TIMEOUT)
    for _ in range(20):
        with pytest.raises(ConfigurationError, match="does not speak HTTP"):
            grpc.check("site")


def test_a_silent_url_and_an_unknown_attribute_are_logged(tidegate: Tidegate, caplog: pytest.LogCaptureFixture) -> None:
    client = Client(f"http://127.0.0.1:{free_port()}")
    assert all(client.check("site") and tidegate.client.check("site", {"usr": "ada"}) for _ in range(3))
    outage, attribute = caplog.records
    assert (outage.levelname, "never answered, so check the URL" in outage.message) == ("ERROR", True)
    assert "['usr']" in attribute.message


def test_tls_is_verified(policy: Path, tmp_path: Path) -> None:
    certificate, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext"
    subprocess.run([*request.split(), "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key], check=True)
    with Tidegate(policy, f"--tls-cert={certificate}", f"--tls-key={key}") as server:
        url, context = f"https://127.0.0.1:{server.port}", ssl.create_default_context(cafile=certificate)
        assert Client(url, timeout=LONG_TIMEOUT, ssl_context=context).check("site", {"path": "/own-body"}).status == 402
        for wrong in (url, server.url):
            with pytest.raises(ConfigurationError):
                Client(wrong, timeout=LONG_TIMEOUT).check("site")
