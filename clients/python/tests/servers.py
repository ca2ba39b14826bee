"""Starts the real servers that the tests talk to, on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import urllib3

from tidegate import Client

TESTS = Path(__file__).parent
BINARY = os.environ["TIDEGATE_BINARY"]
# A loaded machine must not look like an outage.
LONG_TIMEOUT = 30


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def eventually(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


class Server:
    def __init__(self, port: int, command: list[str], **variables: str) -> None:
        self.port, self.url, self._command = port, f"http://127.0.0.1:{port}", command
        self._variables = {name: value for name, value in os.environ.items() if "TIDEGATE" not in name} | variables
        self.start()

    def start(self) -> None:
        self._process = subprocess.Popen(self._command, cwd=TESTS, env=self._variables, start_new_session=True)
        eventually(self._is_listening)

    def kill(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    @contextmanager
    def frozen(self) -> Iterator[None]:
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def _is_listening(self) -> bool:
        assert self._process.poll() is None, f"{self._command} has exited"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class Tidegate(Server):
    def __init__(self, policy: Path, *flags: str) -> None:
        port, self.grpc_port, self.admin_port = free_port(), free_port(), free_port()
        ports = {"http": port, "grpc": self.grpc_port, "admin": self.admin_port}
        listeners = [f"--{name}=127.0.0.1:{number}" for name, number in ports.items()]
        command = [BINARY, "serve", f"--config={policy}", "--syslog=off", "--workers=1", *listeners, *flags]
        super().__init__(port, command, CAPTCHA_SECRET="only for this test")
        self.client = Client(self.url, timeout=LONG_TIMEOUT, on_error="deny")

    def used(self, path: str, user: str) -> dict[str, object]:
        """Returns what a user has used of each rule for a path."""
        decision = self.client.check("site", {"path": path, "user": user}, dry_run=True)
        return {limit.rule: limit.used for limit in decision.limits}

    def metrics(self) -> str:
        return urllib3.request("GET", f"http://127.0.0.1:{self.admin_port}/metrics", timeout=60).data.decode()

    def outcomes(self, user: str) -> list[str]:
        """Waits for the report of a user's one request, and returns the outcomes that it matched."""
        eventually(lambda: self.used("/outcome", user)["slot"] == 0)
        return [rule[3:] for rule, used in self.used("/outcome", user).items() if rule != "slot" and not used]


def start_site(app: str, **variables: str) -> Server:
    """Serves an application with Gunicorn, which forks after it has loaded it, or else with Uvicorn."""
    port = free_port()
    if app.endswith(":wsgi"):
        command = ["gunicorn", f"--bind=127.0.0.1:{port}", "--preload", "--threads=4", "--no-control-socket"]
    else:
        command = ["uvicorn", "--host=127.0.0.1", f"--port={port}", "--no-proxy-headers", "--no-access-log"]
    return Server(port, [sys.executable, "-m", *command, app], **variables)
