"""Callers who send too much, too slowly or from the wrong place, against one real server."""

import contextlib
import http.client
import io
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from registry.errors import InputError
from registry.server.access import access_for
from registry.server.exchange import HttpError
from registry.server.json_body import read_json
from registry.tasks import images
from registry.tasks.json_tensors import read_feeds
from tests.support.bundles import WIDTH, write_bundle
from tests.support.serving import serving, wait_until
from tests.support.task_bundles import picture, write_task_bundle

QUERY, APP = {"input": "the cat"}, "https://app.test"
CSV = {"content-type": "text/csv"}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("models")
    write_bundle(home / "embed", encoder=True)
    write_task_bundle(home / "rerank", "rerank")
    return home


@pytest.fixture(scope="module")
def http_server(home):
    allowed = ["--allow-host", "*.models.test", "--allow-origin", APP]
    limits = ["--max-body", 4, "--max-queue", 16, "--threads", 1]
    with serving(home, home / "embed", "rerank", *limits, *allowed) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def send(http_server):
    """Opens a connection and sends these bytes."""
    with contextlib.ExitStack() as connections:

        def send(data=b""):
            connection = connections.enter_context(socket.create_connection(("127.0.0.1", http_server.port), 60))
            with contextlib.suppress(ConnectionError):
                connection.sendall(data)
            return connection

        yield send


def post(path, body, headers="", length=None):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{headers}Content-Length: {length or len(body)}\r\n\r\n"
    return head.encode() + body


def reply_on(connection):
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return reply.status, reply.read()


def until_closed(connection):
    data = bytearray()
    with contextlib.suppress(ConnectionError):
        while piece := connection.recv(2**20):
            data += piece
    return bytes(data)


@pytest.mark.parametrize(
    "head",
    [
        b"GET /health HTTP/1.1\r\nX-A: " + b"a" * 40_000,
        b"GET /health HTTP/1.1\r\nX-A: " + b"a" * 40_000 + b"\r\n\r\n",
        b"GET /health HTTP/1.1\r\n" + b"a:b\r\n" * 1000,
        b"GET /" + b"a" * 40_000,
        b"POST /v1/embeddings HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n" + b"a:b\r\n" * 1000,
    ],
    ids=["endless header", "long header", "many headers", "address", "trailers"],
)
def test_headers_have_a_limit(send, head):
    assert until_closed(send(head)).startswith(b"HTTP/1.1 431")


def test_what_is_not_a_request_is_refused(send):
    for data in (b"hello\r\n\r\n", b"CONNECT localhost:1 HTTP/1.1\r\n\r\n"):
        assert until_closed(send(data)).startswith(b"HTTP/1.1 400")


def test_an_offer_of_http2_is_declined_and_the_body_is_read(send):
    offer = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"
    request, connection = post("/v1/embeddings", QUERY, offer), send()
    expected = reply_on(send(post("/v1/embeddings", QUERY)))
    for cut in (0, 60, request.index(b"{"), len(request) - 3):
        connection.sendall(request[:cut])
        assert reply_on(send(b"GET /ping HTTP/1.1\r\n\r\n"))[0] == 200  # by now the server has read that part
        connection.sendall(request[cut:])
        assert reply_on(connection) == expected


def test_a_few_pipelined_requests_are_answered_and_a_flood_is_not_kept(send):
    request, last = post("/v1/embeddings", QUERY), post("/v1/embeddings", QUERY, "Connection: close\r\n")
    assert until_closed(send(request * 9 + last)).count(b"HTTP/1.1 200") == 10
    assert 1 <= until_closed(send(request * 400 + last)).count(b"HTTP/1.1 200") < 400


def test_silent_connections_give_way_to_new_ones(http_server, send):
    silent = [send() for _ in range(600)]  # the limit is 544
    assert http_server.get("/health").ok
    assert until_closed(silent[0]) == b""
    silent[-1].sendall(post("/v1/embeddings", QUERY))
    assert reply_on(silent[-1])[0] == 200


def test_stalled_uploads_leave_room_for_smaller_requests(http_server, send):
    size = 4 * 2**20
    for _ in range(8):
        send(post("/v1/embeddings", b" " * (size - 1), length=size))
    wait_until(lambda: http_server.metric("ortship_requests_total", status="429") > 0)
    for padding in (0, 2**19):
        assert http_server.post("/v1/embeddings", data=json.dumps(QUERY).ljust(padding)).status_code == 200


@pytest.mark.slow
def test_unread_replies_give_way_to_one_that_is_read(http_server, send):
    document = " " * (4 * 2**20 - 1000)
    body = {"query": "cat", "documents": [document], "return_documents": True, "truncate": True}
    request, stalled = post("/v1/rerank", body, "Connection: close\r\n"), []
    for _ in range(5):  # four fill the limit
        stalled.append(connection := socket.socket())
        connection.settimeout(60)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)  # or the kernel takes the whole reply
        connection.connect(("127.0.0.1", http_server.port))
        connection.sendall(request)
        assert connection.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 200"
    assert http_server.post("/v1/rerank", body).json()["results"][0]["document"]["text"] == document
    assert len(until_closed(stalled[0])) < len(document)
    for connection in stalled:
        connection.close()


@pytest.mark.slow
def test_silence_ends_a_connection_and_a_request_that_outlasts_the_drain_gets_503(home, tmp_path, send):
    with serving(tmp_path, home / "embed", "--threads", 1) as server:
        upload = socket.create_connection(("127.0.0.1", server.port), 60)
        upload.sendall(post("/v1/embeddings", b"{", length=100))
        assert server.get("/ping").ok
        server.process.terminate()
        silent, half = send(), send(b"GET /health HTTP/1.1\r\n")  # to the other server, so that the waits overlap
        assert until_closed(silent) == until_closed(half) == b""
        status, body = reply_on(upload)
        assert (status, b"stopped before" in body, server.process.wait(60)) == (503, True, 0)
    assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "other.test"}, 403),
        ({"host": "localhost.other.test"}, 403),
        ({"host": "other.test", "origin": "http://other.test"}, 403),
        ({"origin": "https://other.test"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": APP + ".other.test"}, 403),
        ({"host": "LOCALHOST:1", "origin": "http://localhost:1"}, 200),
        ({"host": "[::1]:8080"}, 200),
        ({"host": "a.models.test:443"}, 200),
        ({"origin": APP}, 200),
    ],
)
def test_only_known_hosts_and_origins_are_answered(http_server, headers, status):
    reply = http_server.post("/v1/embeddings", QUERY, headers=headers)
    assert reply.status_code == http_server.request("GET", "/health", headers).status_code == status
    assert reply.headers.get("access-control-allow-origin") == (APP if headers.get("origin") == APP else None)


def test_an_allowed_page_may_ask_before_it_calls(http_server):
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    reply = http_server.request("OPTIONS", "/v1/embeddings", asking | {"origin": APP})
    assert (reply.status_code, reply.headers["access-control-allow-headers"]) == (204, "authorization")
    assert http_server.request("OPTIONS", "/v1/embeddings", asking | {"origin": "https://a.test"}).status_code == 403


def test_beyond_loopback_any_host_is_answered_until_some_are_named():
    access_for("0.0.0.0", None, [], []).require_known_host({b"host": b"service"}, "192.0.2.1")
    named = access_for("0.0.0.0", None, ["models.test"], [])
    named.require_known_host({b"host": b"192.0.2.1:8080"}, "192.0.2.1")  # as a health probe calls
    with pytest.raises(HttpError, match="--allow-host"):
        named.require_known_host({b"host": b"service"}, "192.0.2.1")


@pytest.mark.parametrize(
    ("body", "headers", "status", "cause"),
    [
        (b'{"inputs":' + b"[" * 40 + b"]" * 40 + b"}", {}, 400, "32 levels"),
        (b'{"inputs":' + b'{"a":' * 1000 + b"1" + b"}" * 1001, {}, 400, "32 levels"),
        (b'{"inputs":[' + b"[]," * 2**19 + b"[]]}", {}, 413, "lists, objects and strings"),
        (b"a\n" * 2**20, CSV, 413, "more rows"),
        (b"," * 2**21, CSV, 413, "commas"),
        (b"," * 2000, CSV, 413, "columns"),
        (b"text,id\na,1\n\nb,2\n", CSV, 400, "Row 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_body_that_would_swell_is_refused(http_server, body, headers, status, cause):
    reply = http_server.post("/invocations", data=body, headers=headers)
    assert (reply.status_code, cause in reply.text) == (status, True), reply.text


@given(st.lists(st.text('\\"[]{},a', max_size=60), max_size=4), st.integers(29, 34))
def test_only_brackets_outside_strings_count_as_nesting(texts, depth):
    value = texts
    for _ in range(depth - 1):
        value = [*texts, value]
    if depth <= 32:
        assert read_json(json.dumps(value).encode()) == value
    else:
        with pytest.raises(InputError, match="levels deep"):
            read_json(json.dumps(value).encode())


def test_a_blank_line_of_a_csv_is_an_empty_text(http_server):
    long = "cat " * 40_000
    reply = http_server.post("/invocations", data=f"text\ncat\n\n{long}\n\n", headers=CSV)
    assert reply.json() == http_server.post("/invocations", {"inputs": ["cat", "", long]}).json()


def test_only_a_matryoshka_models_vectors_are_shortened(http_server):
    for path, body in (("/v1/embeddings", QUERY), ("/embed", {"inputs": "the cat"})):
        assert http_server.post(path, body | {"dimensions": WIDTH}).status_code == 200
        reply = http_server.post(path, body | {"dimensions": 3})
        assert (reply.status_code, "--allow-dimensions" in reply.text) == (400, True)


def test_an_error_does_not_show_the_models_folder(http_server, home):
    inputs = [
        {"name": name, "shape": [1, 1], "datatype": "INT64", "data": [1]} for name in ("input_ids", "attention_mask")
    ]
    reply = http_server.post("/v2/models/embed/infer", {"inputs": inputs})
    assert "checked only at" in reply.text and home.name not in reply.text


def test_an_empty_tensor_is_refused(tmp_path):
    signature = write_task_bundle(tmp_path, "classify").signature
    for axes in (signature.axes, {}):
        with pytest.raises(InputError, match="is empty"):
            read_feeds(signature.replace(axes=axes), {"input_ids": [[]]})


def test_a_tiny_file_of_a_huge_picture_is_refused_by_what_it_takes_to_decode():
    geometry = images.Geometry(size=(8, 8), shortest_edge=8, resample=2)
    assert images.read_pixels(blank_webp(100), "It", geometry).shape == (8, 8, 3)
    with pytest.raises(InputError, match="33,554,432 pixels for this kind of WEBP"):
        images.read_pixels(blank_webp(8000), "It", geometry)


def blank_webp(side):
    """A lossless file whose one colour takes no bits for a pixel, so that only its header says how large it is."""
    stream = io.BytesIO()
    Image.new("RGB", (64, 64)).save(stream, "WEBP", lossless=True, method=0)
    file = bytearray(stream.getvalue())
    file[21:25] = ((side - 1) | (side - 1) << 14).to_bytes(4, "little")
    return bytes(file)


def test_large_pictures_take_turns_and_small_ones_do_not_wait():
    geometry, done = images.Geometry(size=(8, 8), shortest_edge=8, resample=0), threading.Event()
    large = blank_webp(1500)  # two of the sixteen shares
    with ThreadPoolExecutor(1) as pool:
        with contextlib.ExitStack() as reservations:
            for _ in range(8):
                images.open_image(large, "It", reservations)
            waiting = pool.submit(images.read_pixels, large, "It", geometry)
            waiting.add_done_callback(lambda _: done.set())
            assert images.read_pixels(picture("red"), "It", geometry)[0, 0].tolist() == [255, 0, 0]
            assert not done.wait(0.5)
        assert not np.any(waiting.result(60))
