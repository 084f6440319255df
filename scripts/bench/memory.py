"""Hold `ortship serve` to its memory bound, with every kind of heavy caller at once. Linux only.

    python -m scripts.bench.memory [--seconds N] [--max-body MIB] [--threads N]

It starts its own server on loopback. The models are tiny, since the bound leaves out a model's own runs.
It fails if the peak passes the bound, or if a small request or /health goes unanswered.
"""

import argparse
import base64
import contextlib
import functools
import http.client
import io
import json
import re
import socket
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image

from registry.server.connections import within_file_limit
from registry.server.limits import MIB, Limits
from tests.support.bundles import write_bundle
from tests.support.serving import serving
from tests.support.task_bundles import write_task_bundle

MODELS = ("embed", "tensors", "classify", "classify-image")
MUST_BE_ANSWERED = ("One short text", "/health")
SILENT_CONNECTIONS = 3000

Caller = Callable[[int], str]  # takes the port, and says how the server replied


def post(path: str, body: object, media_type: str = "application/json") -> bytes:
    data = body if isinstance(body, bytes) else json.dumps(body, ensure_ascii=False).encode()
    return f"POST {path} HTTP/1.1\r\ncontent-type: {media_type}\r\ncontent-length: {len(data)}\r\n\r\n".encode() + data


def ask(request: bytes, port: int) -> str:
    with socket.create_connection(("127.0.0.1", port), 120) as connection:
        connection.sendall(request)
        reply = http.client.HTTPResponse(connection)
        reply.begin()
        reply.read()
        return str(reply.status)


def stall(request: bytes, port: int) -> str:
    """Send, and read nothing for a while. Then stay away as long, so that other large bodies get their turn."""
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1400)  # as on a network
        connection.connect(("127.0.0.1", port))
        connection.sendall(request)
        time.sleep(6)
        connection.setblocking(False)
        try:
            status = connection.recv(12)[9:].decode() or "closed"
        except BlockingIOError:
            status = "held"
    time.sleep(6)
    return status


def keep_silent(port: int) -> str:
    with contextlib.ExitStack() as connections:
        for _ in range(SILENT_CONNECTIONS):
            connection = connections.enter_context(socket.create_connection(("127.0.0.1", port), 120))
            connection.sendall(b"GET /health HTTP/1.1\r\nx-padding: " + b"a" * 30_000)
        time.sleep(12)
    return "held"


def pictures(side: int) -> bytes:
    file = io.BytesIO()
    Image.new("RGB", (side, side)).save(file, "WEBP", lossless=True, method=0)
    return post("/v1/models/classify-image:predict", {"inputs": [base64.b64encode(file.getvalue()).decode()] * 2})


def callers(limits: Limits) -> dict[str, tuple[int, Caller]]:
    """How many there are of each kind, and what one does."""
    size = limits.body - 200

    def filled(item: bytes) -> bytes:
        return post("/v1/models/tensors:predict", b'{"inputs":[' + item * (size // len(item)) + b"1]}")

    requests = {
        "One short text": (1, post("/v1/embeddings", {"input": "the cat"})),
        "/health": (1, b"GET /health HTTP/1.1\r\n\r\n"),
        "Bulk texts": (4, post("/v1/embeddings", {"input": ["the cat sat on a mat"] * limits.items})),
        "A text of wide characters": (2, post("/v1/embeddings", {"input": "🙂" + "a " * (size // 2)})),
        "Endless headers": (1, b"GET /health HTTP/1.1\r\nx-padding: " + b"a" * limits.body),
        "The largest WebP": (2, pictures(5792)),
        "A larger WebP": (1, pictures(8000)),
        "CSV rows": (1, post("/invocations", b"a\n" * (size // 2), "text/csv")),
        "Nested lists": (1, filled(b"[],")),
        "Numbers": (1, filled(b"0.5,")),
    }
    kinds: dict[str, tuple[int, Caller]] = {}
    for name, (count, request) in requests.items():
        kinds[name] = count, functools.partial(ask, request)
    kinds["Stalled uploads"] = 8, functools.partial(stall, post("/v1/embeddings", b" " * size)[:-1])
    every_label = post("/v1/models/classify:predict", {"inputs": ["cat"] * 128, "parameters": {"top_k": None}})
    kinds["Unread replies of 8 MB"] = 40, functools.partial(stall, every_label)
    kinds[f"{SILENT_CONNECTIONS:,} silent connections"] = 1, keep_silent
    return kinds


def repeat(caller: Caller, port: int, done: threading.Event) -> list[tuple[str, float]]:
    """Each outcome, with its seconds."""
    outcomes = []
    while not done.is_set():
        started = time.perf_counter()
        try:
            outcome = caller(port)
        except (OSError, http.client.HTTPException):
            outcome = "closed"
        outcomes.append((outcome, time.perf_counter() - started))
        done.wait(0.5)
    return outcomes


def memory_of(process: int, field: str) -> int:
    [kibibytes] = re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{process}/status").read_text())
    return int(kibibytes) * 1024


def write_models(home: Path) -> None:
    write_bundle(home / "embed", encoder=True)
    write_bundle(home / "tensors")
    write_task_bundle(home / "classify", "classify", labels=[letter * 20_000 for letter in "abc"])
    write_task_bundle(home / "classify-image", "classify-image")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--max-body", type=int, default=Limits.body // MIB)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    limits = Limits(arguments.max_body * MIB)
    within_file_limit(SILENT_CONNECTIONS)
    kinds, done = callers(limits), threading.Event()
    with tempfile.TemporaryDirectory() as folder:
        write_models(Path(folder))
        options = ["--max-body", arguments.max_body, "--threads", arguments.threads]
        with serving(Path(folder), *MODELS, *options) as server, ThreadPoolExecutor(100) as pool:
            server.get("/health")
            idle = memory_of(server.process.pid, "VmRSS")
            running = {}
            for name, (count, caller) in kinds.items():
                running[name] = [pool.submit(repeat, caller, server.port, done) for _ in range(count)]
            try:
                time.sleep(arguments.seconds)
            finally:
                done.set()
            pool.shutdown()
            added = memory_of(server.process.pid, "VmHWM") - idle
            sound = "Traceback" not in server.log
    print("| Callers | Replies | Median, s | Longest, s |\n|---|---|---|---|")
    for name, futures in running.items():
        outcomes = []
        for future in futures:
            outcomes += future.result()
        counts = Counter(outcome for outcome, _ in outcomes)
        listed = ", ".join(f"{outcome}: {count}" for outcome, count in sorted(counts.items()))
        times = [seconds for _, seconds in outcomes]
        print(f"| {name} | {listed} | {statistics.median(times):.2f} | {max(times):.2f} |")
        if "500" in counts or (name in MUST_BE_ANSWERED and counts.keys() != {"200"}):
            sound = False
    bound = limits.memory(len(MODELS), arguments.threads, picture_models=1)
    print(f"\nIdle: {idle // MIB} MiB. The traffic added {added // MIB:,} MiB, and the bound is {bound // MIB:,}.")
    if added > bound or not sound:
        sys.exit("The bound did not hold." if added > bound else "A request failed that should have been answered.")


if __name__ == "__main__":
    main()
