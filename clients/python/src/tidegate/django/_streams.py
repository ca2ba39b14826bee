"""Wraps a streamed response, so that its outcome is reported when it ends."""

from collections.abc import AsyncIterator, Iterator
from typing import cast

from django.http import StreamingHttpResponse

from .._client import CLIENT_DISCONNECTED
from .._reporter import Reporter


def report_at_end(response: StreamingHttpResponse, reporter: Reporter) -> None:
    kind = _AsyncStream if response.is_async else _SyncStream
    response.streaming_content = kind(response, reporter)


class _Stream:
    def __init__(self, response: StreamingHttpResponse, reporter: Reporter) -> None:
        self._parts, self._status, self._reporter = response.streaming_content, response.status_code, reporter

    def close(self) -> None:
        """Django calls this when it closes the response, even if nothing has read it."""
        self._reporter.finish(CLIENT_DISCONNECTED)


class _SyncStream(_Stream):
    def __iter__(self) -> Iterator[bytes]:
        try:
            for part in cast(Iterator[bytes], self._parts):
                self._reporter.count_sent(len(part))
                yield part
        except Exception:
            self._reporter.finish(500)
            raise
        self._reporter.finish(self._status)


class _AsyncStream(_Stream):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        status = CLIENT_DISCONNECTED
        try:
            async for part in cast(AsyncIterator[bytes], self._parts):
                self._reporter.count_sent(len(part))
                yield part
            status = self._status
        except Exception:
            status = 500
            raise
        finally:
            # Under ASGI, Django does not close the response of a client that has disconnected.
            await self._reporter.afinish(status)
