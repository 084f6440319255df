"""Replies on their way to callers. A large one counts against a limit until it has been read."""

import asyncio
import time
from collections.abc import Callable

from starlette.responses import Response
from starlette.types import Send

from registry.server.connections import Connection
from registry.server.limits import BODY_SECONDS, SMALL

_GRACE_SECONDS = 2  # for a caller who reads nothing while other replies wait for room


class Replies:
    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._unread: dict[Connection, tuple[int, float]] = {}  # each reply's size, and when it started

    async def build(self, reply: Callable[[], Response]) -> Response:
        """Wait until there is room for the reply. Send it in the same turn of the loop."""
        while True:
            response = reply()
            size = len(response.body)
            if size <= SMALL or self._make_room(size):
                return response
            del response  # the answers take less memory than their JSON
            while not self._make_room(size):
                await asyncio.sleep(0.05)

    async def send(self, response: Response, connection: Connection, send: Send) -> None:
        body, start = response.body, {"status": response.status_code, "headers": response.raw_headers}
        if len(body) <= SMALL:
            connection.join_head_and_body()
            await send({"type": "http.response.start", **start})
            await send({"type": "http.response.body", "body": body})
            return
        self._unread[connection] = len(body), time.monotonic()
        try:
            await send({"type": "http.response.start", **start})
            for offset in range(0, len(body), SMALL):  # each piece waits until the caller has read enough
                piece = body[offset : offset + SMALL]
                await send({"type": "http.response.body", "body": piece, "more_body": offset + SMALL < len(body)})
        finally:
            del self._unread[connection]

    def _make_room(self, size: int) -> bool:
        """Whether it fits now. If not, hang up on callers who do not read. A lone reply may have any size."""
        held = sum(held for held, _ in self._unread.values())
        if not held or held + size <= self._most_bytes:
            return True
        for connection, (_, started) in self._unread.items():
            if connection.stalled_seconds > _GRACE_SECONDS or time.monotonic() - started > BODY_SECONDS:
                connection.hang_up()
        return False
