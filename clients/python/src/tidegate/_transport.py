"""Posts JSON to Tidegate over kept connections, and tells an outage from a wrong URL."""

import json
import os
import ssl
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from http.client import BadStatusLine, RemoteDisconnected
from typing import Any, NamedTuple

import urllib3
from urllib3.exceptions import HTTPError, LocationParseError, NewConnectionError, ProtocolError

from ._errors import ConfigurationError, UnavailableError

_MAX_IDLE_CONNECTIONS = 128
_MAX_THREADS = 32


class NoResponseInTimeError(UnavailableError):
    """The call timed out."""


class ConnectionLostError(UnavailableError):
    """The connection broke, and Tidegate may or may not have read the call."""


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: dict[str, Any]


class ProcessResources:
    """Holds what a forked process must not share with its parent. Connections and threads start on first use."""

    def __init__(self, url: str, ssl_context: ssl.SSLContext | None) -> None:
        tls = {"ssl_context": ssl_context} if ssl_context else {}
        # A pool of urllib3 reads no proxy from the environment, and replaces a connection that the server has closed.
        self.connections = urllib3.connection_from_url(url, maxsize=_MAX_IDLE_CONNECTIONS, **tls)
        self.threads = ThreadPoolExecutor(_MAX_THREADS, "tidegate")
        # Calls that wait for a captcha provider have their own threads, so that they cannot hold up the others.
        self.captcha_threads = ThreadPoolExecutor(_MAX_THREADS, "tidegate-captcha")


class Transport:
    def __init__(self, url: str, ssl_context: ssl.SSLContext | None) -> None:
        try:
            parts = urllib3.util.parse_url(url.strip())
        except LocationParseError:
            parts = urllib3.util.Url()
        if parts.scheme not in ("http", "https") or not parts.host or parts.auth or parts.query or parts.fragment:
            raise ConfigurationError("`url` must look like http://127.0.0.1:8080, with no password or query")
        if ssl_context and parts.scheme != "https":
            raise ConfigurationError("`ssl_context` needs a `url` that starts with https://")
        self.url = parts.url.rstrip("/")
        self._path_prefix = (parts.path or "").rstrip("/")
        self._ssl_context = ssl_context
        self._resources_by_pid: dict[int, ProcessResources] = {}

    @property
    def resources(self) -> ProcessResources:
        # The process id also reveals a fork that runs none of Python's hooks, as uWSGI's does.
        pid, known = os.getpid(), self._resources_by_pid
        return known.get(pid) or known.setdefault(pid, ProcessResources(self.url, self._ssl_context))

    def close(self) -> None:
        if resources := self._resources_by_pid.get(os.getpid()):
            resources.captcha_threads.shutdown()
            resources.threads.shutdown()
            resources.connections.close()
            self._resources_by_pid.pop(os.getpid(), None)

    def post(self, path: str, body: bytes, timeout: float, headers: Mapping[str, str]) -> Response:
        """Sends a call exactly once."""
        try:
            response = self.resources.connections.urlopen(
                "POST",
                self._path_prefix + path,
                body,
                {"content-type": "application/json", **headers},
                retries=False,
                redirect=False,
                timeout=urllib3.Timeout(total=timeout),
            )
        except HTTPError as error:
            raise self._translate(error) from error
        try:
            parsed = json.loads(response.data, parse_float=Decimal)
        except ValueError:
            parsed = None
        return Response(response.status, response.headers, parsed if isinstance(parsed, dict) else {})

    def unexpected(self, response: Response) -> Exception:
        """Returns the error for a response that has no verdict. A 5xx may be from a load balancer in between."""
        detail = response.body.get("message", "this is not the check API, which is on the port of `--http`")
        if response.status >= 500:
            return UnavailableError(f"status {response.status} {response.body.get('error', '')}".strip())
        return ConfigurationError(f"{self.url} answered {response.status}: {detail}")

    def _translate(self, error: HTTPError) -> Exception:
        cause = error.args[-1] if error.args else None
        if isinstance(cause, BadStatusLine) and not isinstance(cause, RemoteDisconnected):
            return ConfigurationError(f"{self.url} does not speak HTTP/1.1; use the port of `--http`")
        if isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError | ssl.SSLZeroReturnError):
            return ConfigurationError(f"TLS with {self.url} failed: {cause}")
        if isinstance(error, urllib3.exceptions.TimeoutError) and not isinstance(error, NewConnectionError):
            return NoResponseInTimeError("the call timed out")
        return (ConnectionLostError if isinstance(error, ProtocolError) else UnavailableError)(str(error))
