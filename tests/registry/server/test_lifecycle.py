"""Real server processes through starts, promotions, outages, floods and stops."""

import collections
import http.client
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from click.testing import CliRunner

import registry
from flows.cli import main
from tests.support.bundles import write_bundle
from tests.support.serving import serving, wait_until, write_slow_model

SLOW, ONE = "/v1/models/slow:predict", {"inputs": [[1.0]]}


@pytest.mark.parametrize(
    ("arguments", "key", "cause"),
    [
        (["nowhere"], None, "neither a model reference nor a folder"),
        (["m", "m"], None, "Two models are named 'm'"),
        (["m", "--shadow", "m"], None, "takes NAME=URI"),
        (["m", "--shadow", "other=m"], None, "the models are: m"),
        (["m", "--shadow", "m=models:/m/Prod"], None, "is not a model reference"),
        (["m", "--port", "TAKEN"], None, "Cannot listen on 127.0.0.1"),
        (["m", "--allow-host", "https://a.test"], None, "takes one name"),
        (["m", "--allow-origin", "a.test"], None, "takes one origin"),
        (["m"], " ", "ORTSHIP_API_KEY is empty"),
    ],
)
def test_a_start_that_cannot_work_says_why(tmp_path, monkeypatch, arguments, key, cause):
    monkeypatch.chdir(tmp_path)
    write_bundle(tmp_path / "m")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        arguments = [str(taken.getsockname()[1]) if word == "TAKEN" else word for word in arguments]
        result = CliRunner().invoke(main, ["serve", "--port", "0", *arguments], env={"ORTSHIP_API_KEY": key})
    assert result.exit_code in (1, 2) and cause in result.stderr


def connect(server):
    return http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)


def ask(connection, path, body):
    connection.request("POST", path, body if isinstance(body, str) else json.dumps(body))
    reply = connection.getresponse()
    return reply, json.loads(reply.read())


@pytest.mark.slow
def test_twenty_promotions_and_rollbacks_under_load_lose_no_request_and_mix_no_versions(shelf, tmp_path):
    texts = ["the cat sat on a mat", "a dog ran far", "home"] * 100  # several batches' worth
    shelf.add(encoder=True, seed=1)
    shelf.add(encoder=True, seed=2, promote=False)
    expected = {number: registry.load(f"models:/{shelf.name}/{number}").predict(texts) for number in ("1", "2")}
    done = threading.Event()

    def load(count):
        connection, versions, deadline = connect(server), collections.Counter(), time.monotonic() + 300
        while not done.is_set() and time.monotonic() < deadline:
            reply, body = ask(connection, "/v1/embeddings", {"input": texts[:count]})
            assert reply.status == 200, body
            version = reply.headers["x-ortship-version"]
            np.testing.assert_allclose([row["embedding"] for row in body["data"]], expected[version][:count], atol=1e-6)
            versions[version] += 1
            time.sleep(0.02 + count / 5000)
        return versions

    options = ["--interval", 0.2, "--allow-new-vectors", "--threads", 2]
    with serving(tmp_path, f"m={shelf.champion}", *options) as server, ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(load, count) for count in (1, 1, 3, len(texts))]
        try:
            for turn in range(10):
                if turn == 0:
                    registry.promote(shelf.name, 2, alias="champion", force=True, reason="other weights")
                else:  # as in the UI, which spares the checks' time
                    shelf.client.set_registered_model_alias(shelf.name, "champion", "2")
                wait_until(lambda: server.health("m")["version"] == 2)
                registry.rollback(shelf.name, alias="champion")
                wait_until(lambda: server.health("m")["version"] == 1)
        finally:
            done.set()
        assert all(set(client.result()) == {"1", "2"} for client in clients)
        assert server.log.count("which is current") >= 19  # the last may not be logged yet


@pytest.mark.slow
def test_it_starts_from_the_cache_and_shows_stale_and_held(shelf, gateway, tmp_path):
    def answers_in_state(state):
        wait_until(lambda: server.health("m")["state"] == state)
        assert server.metric("ortship_model_state", state=state) == server.metric("ortship_model_version") == 1
        assert server.get("/health").json()["ok"] == (state == "current")
        assert server.get("/v2/health/ready").ok
        assert server.post("/v1/embeddings", {"input": "cat"}).headers["x-ortship-version"] == "1"

    shelf.add(encoder=True)
    registry.load(shelf.champion)
    gateway.fault = 503
    with serving(tmp_path, f"m={shelf.champion}", "--interval", 0.1, "--allow-dimensions") as server:
        answers_in_state("stale")
        assert np.shape(server.post("/embed", {"inputs": "cat", "dimensions": 3}).json()) == (1, 3)
        gateway.fault = None
        answers_in_state("current")
        shelf.add(encoder=True, broken=["onnx"])
        answers_in_state("held")
        assert server.health("m")["wanted"] == 2 and "onnx variant is failed" in server.health("m")["error"]


@pytest.fixture(scope="module")
def slow_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "slow"
    write_slow_model(folder, products=8)
    return folder


@pytest.mark.slow
def test_ten_times_the_load_gets_429s_and_then_it_recovers(slow_model, tmp_path):
    def send_at(moment):
        time.sleep(max(moment - time.monotonic(), 0))
        reply, body = ask(connect(server), SLOW, ONE)
        if reply.status == 200:
            assert body["predictions"] == {"y": [[1.0]]}
        else:
            assert (reply.status, reply.headers["retry-after"], "overloaded" in body["error"]) == (429, "1", True)
        return reply.status

    with serving(tmp_path, slow_model, "--threads", 1, "--max-queue", 8) as server, ThreadPoolExecutor(64) as pool:
        assert [send_at(0) for _ in range(5)] == [200] * 5
        gap = server.metric("ortship_batch_seconds_sum") / 5 / 10
        start = time.monotonic()
        statuses = collections.Counter(pool.map(send_at, [start + gap * number for number in range(400)]))
        assert statuses[429] > 0 and statuses[200] >= 8
        assert [send_at(0) for _ in range(5)] == [200] * 5
        assert server.metric("ortship_queued_requests") == 0
        assert server.metric("ortship_requests_total", status="429") == statuses[429]


def send_without_waiting(server, count):
    connections = [connect(server) for _ in range(count)]
    for connection in connections:
        connection.request("POST", SLOW, json.dumps(ONE))
    return connections


@pytest.mark.slow
def test_bodies_are_bounded_together_abandoned_requests_are_dropped_and_sigterm_drains(slow_model, tmp_path):
    with serving(tmp_path, slow_model, "--threads", 1, "--max-body", 1) as server:
        padded = json.dumps(ONE).ljust(2**20)
        unfinished = [connect(server) for _ in range(8)]
        for connection in unfinished:
            connection.request("POST", SLOW, padded[:-1], {"content-length": str(len(padded))})
        wait_until(lambda: server.metric("ortship_requests_total", status="429") > 0)
        for connection in unfinished:
            connection.close()
        wait_until(lambda: server.metric("ortship_requests_total") == 8)
        left_uploads = server.metric("ortship_requests_total", status="499")
        assert server.post(SLOW, data=padded).status_code == 200

        abandoned = send_without_waiting(server, 200)
        assert server.get("/ping").ok and server.metric("ortship_queued_requests") > 0  # the loop is free meanwhile
        for connection in abandoned:
            connection.close()
        wait_until(lambda: server.metric("ortship_queued_requests") == 0)
        # How many start before the server sees their callers leave depends on timing. test_batcher.py is exact.
        started = server.metric("ortship_batch_items_sum") - 1  # less the padded request
        dropped = server.metric("ortship_requests_total", status="499") - left_uploads
        assert 0 < len(abandoned) - started <= dropped

        waiting = send_without_waiting(server, 80)
        assert server.metric("ortship_queued_requests") > 0
        server.process.terminate()
        assert [connection.getresponse().status for connection in waiting] == [200] * 80
        assert server.process.wait(60) == 0
    assert "Traceback" not in server.log
