"""One caller's connection: uvicorn's, with limits on headers, silence and the number of connections."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from registry.server.exchange import to_json
from registry.server.limits import BODY_SECONDS, HEAD_BYTES, HEAD_SECONDS, KEEP_ALIVE_SECONDS

_HEADER_COST = 128  # bytes that each header takes in memory, beside its text
_REQUEST_COST = 4096  # the same for each request
_MOST_PIPELINED = 2**17  # bytes of the requests that are sent before an earlier one is answered


class _HeadTooLargeError(Exception):
    pass


class _HeadWithBody:
    """Stands in for the transport during one reply, and holds back its head until its body is written."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._head = transport, b""
        self.close = transport.close

    def write(self, data: bytes) -> None:
        if self._head:
            self._transport.write(self._head + data)
        else:
            self._head = data


class Connection(HttpToolsProtocol):
    """The application finds it in its scope, as `state["connection"]`."""

    def __init__(self, most: int, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.app_state = {"connection": self}
        self._most = most
        self._active_at = time.monotonic()
        self._close_at = self._active_at + HEAD_SECONDS  # unless a request has come by then
        self._stalled_at: float | None = None
        self._head_bytes = 0  # that the parser has handed over
        self._unparsed_bytes = 0  # that it may still hold
        self._pipelined_bytes = 0
        self._running: Any = None  # uvicorn's `cycle` is the last request, which may be a pipelined one
        self._head_without_upgrade = b""
        self._ignores_input = False
        self._on_lost: Callable[[], None] | None = None

    @property
    def has_whole_request(self) -> bool:
        return self._running is not None and not self._running.more_body

    @property
    def stalled_seconds(self) -> float:
        """For how long the caller has read nothing of a reply that waits."""
        return 0.0 if self._stalled_at is None else time.monotonic() - self._stalled_at

    def when_lost(self, callback: Callable[[], None] | None) -> None:
        """Call this if the caller leaves, or has left. It replaces the last one."""
        self._on_lost = callback
        if callback is None:
            return
        if self.transport.is_closing():
            callback()
        else:
            self.flow.resume_reading()  # after a large body uvicorn does not read, and would not see the end

    def join_head_and_body(self) -> None:
        """Send the next reply in one write. uvicorn makes two, and each is a packet that wakes the caller."""
        if self._running is not None and self._running.scope["method"] != "HEAD":
            self._running.transport = _HeadWithBody(self.transport)

    def hang_up(self) -> None:
        """Unlike a close, this does not wait for the caller to read."""
        self.connections.discard(self)
        if self._running is not None:
            self._running.disconnected = True
        self.transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(1, self._check_time)
        if len(self.connections) > self._most:
            self._make_room()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self.cycle = self._running
        super().connection_lost(exc)
        if self._on_lost is not None:
            self._on_lost()
        # Each request's scope leads back here. Without these cycles, its buffers are freed at once.
        self.pipeline.clear()
        self.app_state.clear()
        self.scope = self.cycle = self._running = None  # type: ignore[assignment]

    def pause_writing(self) -> None:
        super().pause_writing()
        self._stalled_at = time.monotonic()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stalled_at, self._active_at = None, time.monotonic()

    def data_received(self, data: bytes) -> None:
        self._active_at = time.monotonic()
        self._unparsed_bytes += len(data)
        while data and not self._ignores_input:
            data = self._parse(data)
        if self._unparsed_bytes > HEAD_BYTES:
            self._refuse_head()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0
        if self._running is None or self._running.response_complete:
            self._close_at = self._active_at + HEAD_SECONDS

    def on_url(self, url: bytes) -> None:
        self._count_head(len(url))
        super().on_url(url)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._count_head(len(name) + len(value) + _HEADER_COST)
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._unparsed_bytes = 0
        if self.parser.should_upgrade():
            self._decline_upgrade()
            return
        super().on_headers_complete()
        self._close_at = math.inf
        if self.pipeline:
            self._count_pipelined(self._head_bytes + _REQUEST_COST)
        else:
            self._running, self._pipelined_bytes = self.cycle, 0

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        if self.pipeline:
            self._count_pipelined(len(body))
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._head_without_upgrade:
            super().on_message_complete()

    def on_response_complete(self) -> None:
        if self._running is not None:
            self._running.body = bytearray()  # what the application refused to read
        self._active_at = time.monotonic()
        if self.pipeline and not self.transport.is_closing():
            self._running = self.pipeline[-1][0]
            super().on_response_complete()
            return
        # uvicorn would start a timer for each request, and `_check_time` needs none.
        self._close_at = self._active_at + KEEP_ALIVE_SECONDS
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def _parse(self, data: bytes) -> bytes:
        """Returns what must be parsed again."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            head, self._head_without_upgrade = self._head_without_upgrade, b""
            self.parser = httptools.HttpRequestParser(self)
            self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
            return head + data[upgrade.args[0] :]
        except httptools.HttpParserError:
            if self._head_bytes > HEAD_BYTES:
                self._refuse_head()
            else:
                self._refuse(400, "The request is not valid HTTP/1.1.")
        return b""

    def _decline_upgrade(self) -> None:
        """Java and curl offer HTTP/2, and the parser then skips the body. So it reads the request without the offer."""
        method = self.parser.get_method()
        if method == b"CONNECT":
            raise ConnectionRefusedError
        lines = [b"%s %s HTTP/%s" % (method, self.url, self.parser.get_http_version().encode())]
        lines += [name + b": " + value for name, value in self.headers if name != b"upgrade"]
        self._head_without_upgrade = b"\r\n".join([*lines, b"", b""])

    def _count_head(self, size: int) -> None:
        self._head_bytes += size
        if self._head_bytes > HEAD_BYTES:
            raise _HeadTooLargeError

    def _count_pipelined(self, size: int) -> None:
        """Past the limit, the running request is the last. HTTP has the caller send the others again."""
        self._pipelined_bytes += size
        if self._pipelined_bytes > _MOST_PIPELINED:
            self.pipeline.clear()
            self._running.keep_alive = False
            self._ignores_input = True
            raise ConnectionRefusedError  # this stops the parser

    def _refuse_head(self) -> None:
        self._refuse(431, f"The address and the headers are over the limit of {HEAD_BYTES:,} bytes.")

    def _refuse(self, status: int, message: str) -> None:
        if self._ignores_input:
            return
        self._ignores_input = True
        running = self._running
        if running is not None and not running.response_complete:
            if running.response_started or not running.more_body:  # the fault is in a later request
                running.keep_alive = False
                return
            running.disconnected = True
        body = to_json({"error": message})
        head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(body)
        self.transport.write(STATUS_LINE[status] + head + body)
        self.transport.close()

    def _make_room(self) -> None:
        """Hang up on those that have been silent longest. That is this one only if all others await their answers."""
        connections: set[Any] = self.connections
        waiting = [other for other in connections if other._waits_for_caller()]
        waiting.sort(key=lambda other: other._active_at)
        for other in waiting[: 1 + len(waiting) // 64]:  # several, so that a flood does not search them all each time
            other.hang_up()

    def _waits_for_caller(self) -> bool:
        running = self._running
        return running is None or running.response_complete or running.more_body or self._stalled_at is not None

    def _check_time(self) -> None:
        if time.monotonic() > self._close_at or self.stalled_seconds > BODY_SECONDS:
            self.hang_up()
        else:
            self._timer = self.loop.call_later(1, self._check_time)


def within_file_limit(connections: int) -> int:
    """Raise the limit on open files where that is allowed. A quarter of it stays free, for loading models."""
    try:
        import resource
    except ModuleNotFoundError:  # Windows has no such limit
        return connections
    wanted = 2 * connections
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return connections
    with contextlib.suppress(OSError, ValueError):
        raised = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        soft = raised
    return min(connections, soft * 3 // 4)
