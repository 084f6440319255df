"""A loopback gateway in front of a real server, which counts downloads and fails in the ways that networks do."""

import collections
import contextlib
import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from tests.support.stores import use_store


class Gateway(ThreadingHTTPServer):
    """`fault` hits every request, and `file_faults[suffix]` lists what happens to the next requests for a file.

    A fault is "hang", an HTTP status, or for a file also "stall" and "cut", which both send half of it first.
    """

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = urlsplit(upstream).netloc
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault = None
        self.file_faults = {}
        self.downloads = collections.Counter()
        self.authorizations = set()
        self.stalled, self.closing = threading.Event(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def die(self):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def break_down(self, how):
        if how == "dead":
            self.die()
        else:
            self.fault = how


class _Handler(BaseHTTPRequestHandler):
    def forward(self):
        gateway = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        gateway.authorizations.add(self.headers.get("Authorization"))
        planned = (faults for suffix, faults in gateway.file_faults.items() if self.path.endswith(suffix) and faults)
        fault = gateway.fault or next(planned, [None]).pop(0)
        if fault == "hang":
            gateway.closing.wait()
            return
        if isinstance(fault, int):
            self.answer(fault, b'{"message": "said the gateway"}')
            return
        if self.command == "GET" and "/mlflow-artifacts/artifacts/" in self.path:
            gateway.downloads[self.path.rpartition("/artifacts/")[2]] += 1
        with contextlib.closing(http.client.HTTPConnection(gateway.upstream)) as connection:
            connection.request(self.command, self.path, body, {"Content-Type": self.headers.get("Content-Type", "")})
            response = connection.getresponse()
            self.answer(response.status, response.read(), half=fault is not None)
        if fault == "stall":
            gateway.stalled.set()
            gateway.closing.wait()

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = forward

    def answer(self, status, data, half=False):
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data[: len(data) // 2] if half else data)

    def log_message(self, *_):
        pass


@pytest.fixture
def gateway(server, monkeypatch):
    """The shared server behind a gateway of this test's own, set in the environment."""
    gateway = Gateway(server)
    use_store(monkeypatch, gateway.url)
    yield gateway
    gateway.die()
