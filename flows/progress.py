"""Say what a long export is doing."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator

log = logging.getLogger("ortship")
_HEARTBEAT_SECONDS = 30


@contextlib.contextmanager
def step(doing: str) -> Iterator[None]:
    """Log a step's start, a sign of life while it lasts, and its time where that was long."""
    start, finished = time.monotonic(), threading.Event()

    def beat() -> None:
        while not finished.wait(_HEARTBEAT_SECONDS):
            log.info("  still at it, %.0f s", time.monotonic() - start)

    log.info("%s ...", doing)
    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        finished.set()
    if (seconds := time.monotonic() - start) >= 5:
        log.info("  done in %.0f s", seconds)
