"""`ortship serve` beside in-process batches, `mlflow models serve` and infinity, in interleaved rounds. Linux only.

    python -m scripts.bench.serve [--bundle FOLDER] [--pairs FILE] [--rounds N] [--only NAME ...]

Every request holds one sentence. The clients run on the servers' cores, so they are written to cost little.
The export and infinity's environment lie under --work, and later runs reuse them. All servers bind loopback.
"""

import argparse
import asyncio
import base64
import contextlib
import itertools
import json
import os
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import httptools
import numpy as np
import uvloop

import registry
from registry.devices.hardware import cpu_quota, describe_host
from registry.inputs.text.pairs import read_pairs
from registry.inputs.text.sentences import built_in_sentences
from scripts.bench.common import (
    NO_TELEMETRY,
    PROJECT,
    TORCH,
    absolute,
    environment,
    export,
    parser_for,
    ratios,
    say,
    spread,
)

CLIENTS = 32
INFINITY = [TORCH, "infinity-emb[torch,server,optimum,logging]==0.0.78"]
OURS = {"ortship": [], "ortship-no-audit": ["--audit-share", "0"]}
PEERS = ("mlflow", "infinity-torch", "infinity-onnx")
MODEL = "bench"


@dataclass
class Contender:
    name: str
    process: subprocess.Popen[bytes] | None = None  # None in this process
    port: int = 0
    path: str = ""
    rates: list[float] = field(default_factory=list)
    cpu_ms: list[float] = field(default_factory=list)
    single_ms: list[float] = field(default_factory=list)

    def body(self, text: str) -> bytes:
        if self.path == "/invocations":
            return json.dumps({"inputs": [text]}).encode()
        return json.dumps({"model": MODEL, "input": [text], "encoding_format": "base64"}).encode()

    def vector(self, text: str) -> np.ndarray:
        url, headers = f"http://127.0.0.1:{self.port}{self.path}", {"content-type": "application/json"}
        with urllib.request.urlopen(urllib.request.Request(url, self.body(text), headers), timeout=60) as reply:
            answer = json.load(reply)
        if "predictions" in answer:
            return np.array(answer["predictions"][0], np.float32)
        return np.frombuffer(base64.b64decode(answer["data"][0]["embedding"]), "<f4")


class Client(asyncio.Protocol):
    """Sends its next request as soon as the last is answered, until the deadline."""

    def __init__(self, requests: Iterator[bytes], deadline: float) -> None:
        self.requests, self.deadline = requests, deadline
        self.parser = httptools.HttpResponseParser(self)
        self.seconds: list[float] = []
        self.failures = 0
        self.closed = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport: asyncio.Transport = transport  # type: ignore[assignment]
        self.send()

    def send(self) -> None:
        self.sent_at = time.perf_counter()
        self.transport.write(next(self.requests))

    def data_received(self, data: bytes) -> None:
        self.parser.feed_data(data)

    def on_message_complete(self) -> None:
        now = time.perf_counter()
        self.seconds.append(now - self.sent_at)
        self.failures += self.parser.get_status_code() != 200
        if now < self.deadline:
            self.send()
        else:
            self.transport.close()

    def connection_lost(self, error: Exception | None) -> None:
        self.failures += time.perf_counter() < self.deadline
        self.closed.set()


async def drive(server: Contender, texts: Sequence[str], clients: int, seconds: float) -> tuple[list[float], float]:
    """Each request's latency, and the time that they all took."""
    head = f"POST {server.path} HTTP/1.1\r\nhost: 127.0.0.1:{server.port}\r\ncontent-type: application/json\r\n"
    bodies = map(server.body, texts)
    requests = itertools.cycle([f"{head}content-length: {len(body)}\r\n\r\n".encode() + body for body in bodies])
    loop, started = asyncio.get_running_loop(), time.perf_counter()
    connecting = [
        loop.create_connection(lambda: Client(requests, started + seconds), "127.0.0.1", server.port)
        for _ in range(clients)
    ]
    connected = [client for _, client in await asyncio.gather(*connecting)]
    async with asyncio.timeout(seconds + 60):
        for client in connected:
            await client.closed.wait()
    if any(client.failures for client in connected):
        sys.exit(f"{server.name} failed requests, so its figures would mean nothing.")
    return [value for client in connected for value in client.seconds], time.perf_counter() - started


def cpu_seconds(session: int) -> float:
    """User and system time of every process in a session, since MLflow serves from a grandchild."""
    ticks = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            fields = path.read_text().rpartition(")")[2].split()
            if int(fields[3]) == session:
                ticks += int(fields[11]) + int(fields[12])
    return ticks / os.sysconf("SC_CLK_TCK")


def measure_server(server: Contender, texts: Sequence[str], seconds: float) -> None:
    assert server.process is not None
    before = cpu_seconds(server.process.pid)
    latencies, elapsed = uvloop.run(drive(server, texts, CLIENTS, seconds))
    server.cpu_ms.append(1000 * (cpu_seconds(server.process.pid) - before) / len(latencies))
    server.rates.append(len(latencies) / elapsed)
    latencies, _ = uvloop.run(drive(server, texts, 1, seconds / 3))
    server.single_ms.append(1000 * statistics.median(latencies))


def measure_in_process(row: Contender, encoder: registry.Encoder, texts: Sequence[str], seconds: float) -> None:
    """Batches are one call with all the texts, the cheapest way that there is."""
    cpu, started, count = time.process_time(), time.perf_counter(), 0
    while time.perf_counter() < started + seconds / 2:
        count += len(encoder.encode(texts))
    row.cpu_ms.append(1000 * (time.process_time() - cpu) / count)
    row.rates.append(count / (time.perf_counter() - started))
    latencies, deadline = [], time.perf_counter() + seconds / 3
    for text in itertools.takewhile(lambda _: time.perf_counter() < deadline, itertools.cycle(texts)):
        started = time.perf_counter()
        encoder.encode([text])
        latencies.append(time.perf_counter() - started)
    row.single_ms.append(1000 * statistics.median(latencies))


def command_of(name: str, arguments: argparse.Namespace, port: int) -> tuple[list[str], str]:
    """How to start a server, and its route."""
    address = ["--host", "127.0.0.1", "--port", str(port)]
    if name in OURS:
        serving = ["serve", f"{MODEL}={arguments.bundle}", *OURS[name]]
        return [sys.executable, "-m", "flows", *serving, *address], "/v1/embeddings"
    if name == "mlflow":  # it runs the bundle's own code, in an environment with the bundle's own pins
        python = environment(arguments.work / "mlflow", ["-r", str(arguments.bundle / "requirements.txt")])
        serving = ["models", "serve", "-m", str(arguments.bundle), "--env-manager", "local"]
        return [str(python.with_name("mlflow")), *serving, *address], "/invocations"
    python = environment(arguments.work / "infinity", INFINITY)
    engine = "torch" if name == "infinity-torch" else "optimum"
    model = arguments.model if name == "infinity-torch" else "."  # see `onnx_folder`
    serving = ["v2", "--model-id", model, "--served-model-name", MODEL, "--engine", engine, "--device", "cpu"]
    quiet = ["--log-level", "warning", "--no-model-warmup", "--no-bettertransformer"]
    return [str(python.with_name("infinity_emb")), *serving, *quiet, *address], "/embeddings"


def onnx_folder(model: str, work: Path) -> Path:
    """A flat copy of a hub model. With Optimum 2, infinity opens an ONNX file only in the folder that it runs in."""
    from huggingface_hub import snapshot_download

    files = ["*.json", "*.txt", "onnx/model.onnx", "onnx/model_quantized.onnx"]
    source = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=files))
    (folder := work / "onnx" / model.replace("/", "--")).mkdir(parents=True, exist_ok=True)
    for pattern in files:
        for path in source.glob(pattern):
            shutil.copyfile(path, folder / path.name)
    return folder


def start(name: str, arguments: argparse.Namespace, cleanup: contextlib.ExitStack) -> Contender | None:
    """Returns None, and says why, if it does not answer within three minutes."""
    say(f"Starting {name} ...")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command, path = command_of(name, arguments, port)
    log_path = arguments.work / f"{name}.log"
    log = cleanup.enter_context(log_path.open("w"))
    variables = os.environ | {"PATH": os.pathsep.join([str(Path(command[0]).parent), os.environ["PATH"]])}
    variables["PYTHONPATH"] = str(PROJECT) if name in OURS else ""
    folder = arguments.work
    if name == "infinity-onnx":
        folder = onnx_folder(arguments.onnx_model or arguments.model, arguments.work)
        variables["HF_HUB_CACHE"] = f"{folder}-optimized"  # infinity keeps its optimized graph there
    process = subprocess.Popen(command, cwd=folder, env=variables, stdout=log, stderr=log, start_new_session=True)
    cleanup.callback(stop, process)
    server, deadline = Contender(name, process, port, path), time.monotonic() + 180
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            server.vector("Ready?")
            return server
        time.sleep(0.5)
    print(f"{name} did not run; see {log_path}")
    return None


def stop(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def report(local: Contender, servers: Sequence[Contender], cosines: dict[str, float]) -> None:
    print("| Path | Sentences/s | CPU for each, ms | One client's p50, ms | Cosine to in-process, worst |")
    print("|---|---|---|---|---|")
    for one in (local, *servers):
        figures = f"{spread(one.rates, 0)} | {spread(one.cpu_ms, 2)} | {spread(one.single_ms, 2)}"
        print(f"| {one.name} | {figures} | {cosines.get(one.name, 1):.4f} |")
    ours, unaudited, *peers = servers
    print(f"\nCPU for each sentence, to in-process: {spread(ratios(ours.cpu_ms, local.cpu_ms), 2)}")
    print(f"Throughput, to that with no audit: {spread(ratios(ours.rates, unaudited.rates), 2)}")
    if peers:
        fastest = max(peers, key=lambda peer: statistics.median(peer.rates))
        print(f"Throughput, to {fastest.name}'s: {spread(ratios(ours.rates, fastest.rates), 2)}")
    added = np.subtract(ours.single_ms, local.single_ms).tolist()
    print(f"One client's p50 over in-process, ms: {spread(added, 2)}")


def parse_arguments() -> argparse.Namespace:
    parser = parser_for(__doc__, rounds=5)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--onnx-model", help="for infinity-onnx, a copy with ONNX files if --model has none")
    parser.add_argument("--bundle", type=absolute, help="a whole copy of the model's bundle, in place of an export")
    parser.add_argument("--pairs", type=Path, help="sentence pairs, whose sentences are sent")
    parser.add_argument("--seconds", type=float, default=4, help="of load on each server in a round")
    parser.add_argument("--only", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--work", type=absolute, default=PROJECT / ".bench" / "serve")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    arguments.work.mkdir(parents=True, exist_ok=True)
    os.environ.update(NO_TELEMETRY, DO_NOT_TRACK="1", INFINITY_ANONYMOUS_USAGE_STATS="0", PYTHONPATH=str(PROJECT))
    os.environ.pop("ORTSHIP_API_KEY", None)
    exports = arguments.work / Path(arguments.model).name
    arguments.bundle = arguments.bundle or export(arguments.model, ["--task", "embed"], exports)
    if "mlflow" in arguments.only and not (arguments.bundle / "requirements.txt").exists():
        sys.exit("MLflow's server needs the whole bundle, which a pull does not fetch. Leave out --bundle, or mlflow.")
    pairs = read_pairs(arguments.pairs).rows if arguments.pairs else ()
    texts = [text for pair in pairs for text in pair[:2]] or list(built_in_sentences().texts)
    texts = [texts[index] for index in np.random.default_rng(0).permutation(len(texts))]
    model = registry.load(arguments.bundle)
    encoder, local, cosines = registry.Encoder(model), Contender("in-process"), {}
    expected = encoder.encode(texts)[:20]
    with contextlib.ExitStack() as cleanup:
        started = [start(name, arguments, cleanup) for name in (*OURS, *arguments.only)]
        if None in started[: len(OURS)]:
            sys.exit(1)
        servers = [server for server in started if server is not None]
        for server in servers:
            vectors = np.stack([server.vector(text) for text in texts[:20]])
            lengths = np.linalg.norm(vectors, axis=1) * np.linalg.norm(expected, axis=1)
            cosines[server.name] = float((np.sum(vectors * expected, axis=1) / lengths).min())
            uvloop.run(drive(server, texts, CLIENTS, 1))  # warms it
        for number in range(arguments.rounds):
            say(f"Round {number + 1} of {arguments.rounds} ...")
            measure_in_process(local, encoder, texts, arguments.seconds)
            for server in servers:
                time.sleep(0.2)  # the last one's threads spin for a while after their work
                measure_server(server, texts, arguments.seconds)
            time.sleep(0.2)
    host = describe_host(cpu_quota())
    print(f"{arguments.model} as {model.variant}, {len(texts)} texts, {CLIENTS} clients that send one each")
    print(f"{host.cpu} ({', '.join(host.cpu_features)}), {host.threads} threads, shared with the clients")
    print(f"Medians of {arguments.rounds} interleaved rounds, with the lowest and highest.\n")
    report(local, servers, cosines)


if __name__ == "__main__":
    main()
