"""A quick share of `make soak`, and the faults that its schedule cannot give."""

import socket
import threading
import time

import pytest

import registry
from flows.cli import main
from registry.errors import BundleError, OutageError, UnconfirmedError
from registry.operations.promote import RefusedError
from registry.storage.store import Store
from tests.faults import gateway as kinds
from tests.faults.driver import driving, export
from tests.support.bundles import write_bundle
from tests.support.versions import flip_bit

pytestmark = pytest.mark.slow

LOOKALIKES = ["sign-in page", "{}", "404", "no body", kinds.CUT, kinds.SHORT]


@pytest.fixture
def driver(shared_server, server_artifacts, tmp_path):
    with driving(shared_server, server_artifacts, tmp_path, seed=0) as driver:
        yield driver


def always(driver, end, fault):
    driver.gateway.choose = lambda request: fault if request.path.endswith(end) else None


def down_from(driver, end, first):
    """Give `first` to the write whose path ends so, and 502 to every request after it."""
    hit = []

    def choose(request):
        if hit:
            return "502"
        if request.is_write and request.path.endswith(end):
            hit.append(request)
            return first

    driver.gateway.choose = choose


def test_each_command_tells_the_truth_through_faults(driver):
    driver.episode(flags=["--alias"], exports=1)
    driver.lasting_share = 0.8  # An outage is planned only for a request that an earlier episode has shown.
    driver.episode(exports=1)
    driver.swaps(5)
    assert driver.schedule.counts.total() > 300
    assert {"outage", "refusal"} <= set(driver.schedule.counts)


def test_a_release_under_a_policy_tells_the_truth_through_faults(driver):
    driver.release()
    assert {"policy: done", "approve: done", "copy: done", "delete: done"} <= set(driver.outcomes)


def test_a_holder_whose_manifest_never_arrives_is_not_taken_for_damaged(driver):
    driver.new_model()
    for fault in LOOKALIKES:
        always(driver, "/1/artifacts/manifest.json", fault)
        with pytest.raises(OutageError):
            registry.promote(driver.name, 4, alias="live")
    assert driver.holder("--alias") == 1


def test_a_holder_whose_manifest_is_damaged_gives_way_only_by_force(driver):
    driver.new_model()
    flip_bit(driver.stored(driver.sources[1]) / "manifest.json")
    with pytest.raises(BundleError, match="does not match the sha256"):
        registry.load(driver.uri("--alias"))
    with pytest.raises(RefusedError, match="nothing was compared"):
        registry.promote(driver.name, 2, alias="live")
    registry.promote(driver.name, 2, alias="live", force=True, reason="the holder is damaged")
    assert "nothing was compared" in registry.history(driver.name)[-1].overrode[0]


def test_a_download_that_stays_wrong_falls_back_as_in_an_outage(driver):
    driver.new_model()
    registry.load(driver.uri("--alias"))
    driver.move_in_ui("--alias", 2)
    for fault in LOOKALIKES:
        always(driver, "model.onnx", fault)
        model = registry.load(driver.uri("--alias"))
        assert (model.version, model.stale) == (1, True)


@pytest.mark.parametrize(("flag", "end"), [("--alias", "/alias"), ("--stage", "/transition-stage")])
@pytest.mark.parametrize("first", ["504", kinds.LOST + "504"])
def test_a_rollback_in_doubt_moves_once_however_often_it_is_looked_at(driver, flag, end, first, monkeypatch, tmp_path):
    driver.new_model()
    slot = {"alias": "live"} if flag == "--alias" else {"stage": "Production"}
    for number in (2, 3):
        driver.move_in_ui(flag, number), registry.history(driver.name)
    down_from(driver, end, first)
    with pytest.raises(UnconfirmedError, match="will not move twice"):
        registry.rollback(driver.name, **slot)
    driver.gateway.choose = lambda request: None
    monkeypatch.setenv("ORTSHIP_CACHE", str(tmp_path / "another-host"))
    registry.history(driver.name), registry.promote(driver.name, 1, alias="other")
    again = registry.rollback(driver.name, **slot)
    assert (again.version, again.repeated, driver.holder(flag)) == (2, first != "504", 2)
    assert registry.rollback(driver.name, **slot).version == 1


@pytest.mark.parametrize(("flag", "host"), [("--alias", "cache"), ("--stage", "cache"), ("--stage", "another-host")])
def test_a_promotion_with_an_unfinished_record_outlasts_a_move_in_the_ui(driver, flag, host, monkeypatch, tmp_path):
    driver.new_model()
    slot = {"alias": "live"} if flag == "--alias" else {"stage": "Production"}
    driver.gateway.choose = lambda request: "502" if request.is_write and driver.holder(flag) == 2 else None
    assert registry.promote(driver.name, 2, **slot, reason="mine", max_slowdown=1e6).moved
    driver.gateway.choose = lambda request: None
    driver.move_in_ui(flag, 3)
    monkeypatch.setenv("ORTSHIP_CACHE", str(tmp_path / host))
    last = [(move.action, move.version, move.reason) for move in registry.history(driver.name)[-2:]]
    assert last == [("promote", 2, "mine"), ("outside", 3, "")]
    assert registry.rollback(driver.name, **slot).version == 2


@pytest.mark.parametrize("fault", ["sign-in page", "{}", kinds.CUT_UPLOAD])
def test_an_upload_that_is_never_kept_registers_nothing(driver, fault, name, tmp_path):
    write_bundle(tmp_path / "b")
    hit = "int8/model.onnx"
    driver.gateway.choose = lambda request: fault if request.is_write and request.path.endswith(hit) else None
    said = driver.command("export", export, name, tmp_path / "b", verdict="outage")
    assert "has not kept it" in said["error"] and driver.direct.versions(name) == []


def test_a_server_with_no_logged_models_is_named_before_anything_is_built(driver, name, tmp_path):
    """MLflow 2.22 answers that path with Flask's own 404 page."""
    driver.gateway.choose = lambda request: "404" if "/logged-models" in request.path else None
    said = driver.command("export", export, name, tmp_path / "never-built", verdict="input")
    assert "It needs MLflow 3.1 or later" in said["error"]


def test_a_watch_that_is_told_to_wait_an_hour_leaves_no_threads(driver):
    driver.new_model()
    with registry.watch(driver.uri("--alias"), interval=1e5, threads=1) as live:
        always(driver, "", "503, retry in an hour")
        before = set(threading.enumerate())
        assert [live.refresh().state for _ in range(10)] == ["stale"] * 10
        assert sum(thread.name == "ortship-call" for thread in set(threading.enumerate()) - before) < 5


def test_a_refused_gate_and_a_dead_registry_have_their_own_kinds(driver):
    driver.new_model()
    arguments = ["promote", driver.name, 4, "--alias", "live"]
    assert driver.command(None, main, *arguments, verdict="gate")["held_by_watches"]
    always(driver, "", "502")
    driver.command(None, main, *arguments, verdict="outage")


def test_a_reply_that_trickles_in_is_given_up():
    def trickle():
        with listener.accept()[0] as connection, pytest.raises(OSError):
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 100000\r\n\r\n")
            while True:
                connection.sendall(b" ")
                time.sleep(0.02)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = threading.Thread(target=trickle, daemon=True)
        server.start()
        store = Store(f"http://127.0.0.1:{listener.getsockname()[1]}")
        with pytest.raises(OutageError), store.calls("asking", timeout=0.5, retries=0):
            store.client.get_registered_model("m")
        server.join(60)
        assert not server.is_alive(), "the connection was left open"
