"""Gives the tests a Tidegate, and a mock of the captcha provider."""

import json
import threading
import uuid
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from servers import TESTS, Tidegate
from tidegate import _errors


class CaptchaProvider(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = json.dumps({"success": b"solved" in self.rfile.read(int(self.headers["content-length"]))}).encode()
        self.send_response(200)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture(scope="session")
def policy(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Path]:
    with ThreadingHTTPServer(("127.0.0.1", 0), CaptchaProvider) as provider:
        threading.Thread(target=provider.serve_forever, daemon=True).start()
        path, url = tmp_path_factory.mktemp("policy") / "site.yaml", f'"http://127.0.0.1:{provider.server_port}/"'
        path.write_text((TESTS / "policy.yaml").read_text().replace("CAPTCHA_URL", url))
        yield path
        provider.shutdown()


@pytest.fixture(scope="session")
def tidegate(policy: Path) -> Iterator[Tidegate]:
    with Tidegate(policy) as server:
        yield server


@pytest.fixture
def own_tidegate(policy: Path) -> Iterator[Tidegate]:
    """This one may be frozen or killed."""
    with Tidegate(policy) as server:
        yield server


@pytest.fixture
def user() -> str:
    return uuid.uuid4().hex


@pytest.fixture(autouse=True)
def _unthrottled_log() -> None:
    _errors._last_logged.clear()
