"""`registry.watch` against a real MLflow server. Most tests call `refresh` so that they need not wait."""

import gc
import queue
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import registry
from registry.bundle.files import describe_folder
from registry.errors import BundleError, InputError
from tests.support.bundles import WORDS, feeds, weights
from tests.support.versions import Shelf, assert_serves, flip_bit, goes_wrong_here, rewrite

NEVER = 3600


@pytest.mark.slow
def test_twenty_promotions_under_load(shelf):
    broken = {
        5: {"edit": goes_wrong_here("int8", "onnx")},
        11: {"broken": ["onnx"]},
        17: {"input_name": "z"},
        22: {},
    }
    for number in range(1, 26):
        shelf.add(promote=number == 1, seed=number, **broken.get(number, {}))
    flip_bit(shelf.folders[22] / "int8/model.onnx")
    good = [number for number in range(1, 26) if number not in broken]
    request = feeds()
    answers = {number: request["x"] @ weights(seed=number) for number in good}
    changes, done, seen = queue.SimpleQueue(), threading.Event(), [set() for _ in range(4)]

    def serve(seen):
        while not done.wait(0.003):
            before = live.version
            answer = live.run(request)["y"]
            [source] = [number for number in good if np.allclose(answer, answers[number], atol=0.15)]
            assert before <= source <= live.version
            seen.add(source)

    with registry.watch(shelf.production, interval=0.05, on_change=changes.put, threads=1) as live:
        with ThreadPoolExecutor(4) as pool:
            workers = [pool.submit(serve, own) for own in seen]
            try:
                for number in range(2, 26):
                    shelf.promote(number)
                    while (status := changes.get(timeout=60)).wanted != number:
                        pass
                    expected = ("held", number - 1) if number in broken else ("current", number)
                    assert (status.state, status.version) == expected
                    while not all(status.version in own for own in seen) and not any(w.done() for w in workers):
                        done.wait(0.001)
            finally:
                done.set()
        [worker.result() for worker in workers]
    assert seen == [set(good)] * 4
    assert len(good) == 21


def test_a_running_request_keeps_the_old_session_which_is_then_freed(shelf):
    shelf.add()
    with registry.watch(shelf.champion, interval=NEVER) as live:
        running, session = live.bind({}), weakref.ref(live.session)
        shelf.add(scale=2)
        gc.disable()
        try:
            assert live.refresh().version == 2
            assert_serves(live, 2)
            np.testing.assert_allclose(running(feeds())["y"], feeds()["x"] @ weights(), atol=0.15)
            del running
            assert session() is None
        finally:
            gc.enable()
    assert registry.load(shelf.champion, offline=True).version == 2


@pytest.mark.slow
def test_trouble_is_reported_once_and_the_old_version_serves_on(shelf, gateway, caplog):
    shelf.add()
    changes = []
    with registry.watch(shelf.champion, interval=NEVER, on_change=changes.append) as live:

        def check(state, message):
            status = live.refresh()
            assert (status.state, status.version, status.ok) == (state, 1, state == "current")
            assert live.refresh().state == state
            assert changes.pop() == status and not changes
            assert live.stale == (state == "stale")
            assert status.error is None if status.ok else message in status.error and status.error in caplog.text
            assert_serves(live)

        shelf.client.delete_registered_model_alias(shelf.name, "champion")
        check("held", "no such alias")
        shelf.add(input_name="z")
        check("held", "input 'x' is gone")
        assert gateway.downloads["int8/model.onnx"] == 1, "a version that cannot be served was downloaded"
        gateway.fault = 503
        check("stale", "is unavailable")
        gateway.fault = 403
        check("held", "Not allowed")
        gateway.fault = None
        shelf.promote(1)
        check("current", None)
    assert registry.load(shelf.champion, offline=True).version == 1


def test_a_damaged_version_is_retried_later_and_not_at_every_check(shelf, gateway, monkeypatch):
    shelf.add()
    with registry.watch(shelf.production, interval=NEVER) as live:
        shelf.add(scale=2)
        flip_bit(shelf.folders[2] / "int8/model.onnx")
        assert "int8/model.onnx does not match" in live.refresh().error
        flip_bit(shelf.folders[2] / "int8/model.onnx")
        assert live.refresh().state == "held"
        assert gateway.downloads["int8/model.onnx"] == 3  # version 1's, and the same wrong bytes twice
        now = time.monotonic
        monkeypatch.setattr(time, "monotonic", lambda: now() + 3600)
        assert live.refresh().version == 2


def test_starts_stale_in_an_outage_and_recovers(shelf, gateway):
    shelf.add()
    registry.load(shelf.production)
    gateway.fault = 503
    with registry.watch(shelf.production, interval=NEVER) as live:
        assert (live.status.state, live.stale, live.status.checked_at) == ("stale", True, None)
        gateway.fault = None
        assert live.refresh().ok and not live.stale


def test_a_rollback_is_followed_even_to_a_narrower_range(shelf):
    def widen(manifest):
        manifest["graphs"]["main"]["signature"]["axes"]["batch"]["max"] = 64

    shelf.add()
    with registry.watch(shelf.production, interval=NEVER) as live:
        shelf.add(lambda folder: rewrite(folder, widen), scale=2)
        assert live.refresh().version == 2
        shelf.promote(1)
        assert live.refresh().version == 1


def swap_cat_and_dog(folder):
    path = folder / "tokenizer/tokenizer.json"
    path.write_text(path.read_text().replace('"cat"', "?!").replace('"dog"', '"cat"').replace("?!", '"dog"'))
    assets = [file.model_dump() for file in describe_folder(folder, path.parent)]
    rewrite(folder, lambda manifest: manifest.update(assets=assets))


@pytest.mark.parametrize(
    ("bundle", "reason"),
    [({"seed": 1}, "its vectors differ"), ({"edit": swap_cat_and_dog}, "differ"), ({"scale": 6}, "6.00 times as long")],
)
@pytest.mark.slow
def test_an_encoder_that_cannot_share_the_index_is_held_unless_allowed(shelf, bundle, reason):
    shelf.add(encoder=True)
    with (
        registry.watch(shelf.production, interval=NEVER) as careful,
        registry.watch(shelf.production, interval=NEVER, allow_new_vectors=True) as willing,
    ):
        shelf.add(encoder=True, scale=1.01)
        assert careful.refresh().version == 2
        shelf.add(encoder=True, **bundle)
        status = careful.refresh()
        assert (status.state, status.version, status.wanted) == ("held", 2, 3)
        assert reason in status.error and "allow_new_vectors=True" in status.error
        assert willing.refresh().version == 3


def test_small_drifts_do_not_add_up(shelf):
    shelf.add(encoder=True)
    with registry.watch(shelf.production, interval=NEVER) as live:
        for scale, serving in [(1.04, 2), (1.08, 2)]:
            shelf.add(encoder=True, scale=scale)
            assert live.refresh().version == serving


def test_one_encode_uses_one_version_tokenizer_included(shelf):
    shelf.add(encoder=True)
    with registry.watch(shelf.production, interval=NEVER, allow_new_vectors=True, threads=1) as live:
        encoder, first = registry.Encoder(live), live.current
        shelf.add(swap_cat_and_dog, encoder=True, seed=1)
        batches, run = [], first.session.run

        def swap_in_mid_call(*arguments):
            batches.append(live.refresh().version)
            return run(*arguments)

        first.session.run = swap_in_mid_call
        during, after = encoder.encode(["cat cat"] * 10), encoder.encode(["cat cat"])
    assert len(batches) > 1 and set(batches) == {2}
    np.testing.assert_allclose(during, weights(rows=len(WORDS))[[WORDS.index("cat")] * 10], atol=0.03)
    np.testing.assert_allclose(after, weights(seed=1, rows=len(WORDS))[[WORDS.index("dog")]], atol=0.03)


@pytest.mark.slow
def test_a_failing_callback_does_not_stop_the_watch(shelf, caplog):
    shelf.add()
    with registry.watch(shelf.production, interval=NEVER, on_change=lambda status: 1 / 0) as live:
        shelf.add(scale=2)
        assert live.refresh().version == 2
    assert "ZeroDivisionError" in caplog.text


def test_a_closed_watch_answers_but_no_longer_follows(shelf):
    shelf.add()
    others = set(threading.enumerate())
    with registry.watch(shelf.production, interval=NEVER) as live:
        [thread] = [thread for thread in set(threading.enumerate()) - others if thread.name == "ortship-watch"]
    shelf.add(scale=2)
    assert live.refresh().state == "stopped"
    assert_serves(live)
    thread.join(60)
    assert not thread.is_alive()


@pytest.mark.parametrize(("uri", "interval"), [("some/folder", 5), ("models:/a/1", 0), ("models:/a/1", float("nan"))])
def test_bad_arguments(uri, interval):
    with pytest.raises(InputError):
        registry.watch(uri, interval=interval)


def test_many_golden_texts_do_not_block_a_swap(shelf):
    def many_texts(folder):
        def change(manifest):
            first = manifest["graphs"]["main"]["golden"][0]
            first["texts"] = [" ".join(WORDS[2:][: 2 + n % 8] * (1 + n // 8)) for n in range(64)]

        rewrite(folder, change)

    shelf.add(many_texts, encoder=True)
    with registry.watch(shelf.production, interval=NEVER, threads=2) as live:
        shelf.add(many_texts, encoder=True, scale=1.01)
        refreshing = threading.Thread(target=live.refresh, daemon=True)
        refreshing.start()
        refreshing.join(60)
        assert live.version == 2


def test_a_lost_prompt_is_held(shelf):
    shelf.add(lambda folder: rewrite(folder, lambda m: m["text"].update(prompts={"query": "a "})), encoder=True)
    with registry.watch(shelf.production, interval=NEVER) as live:
        shelf.add(encoder=True)
        assert "its prompt 'query' has changed or is gone" in live.refresh().error


def test_a_mistyped_option_is_named():
    with pytest.raises(InputError, match="no option 'varient'"):
        registry.watch("models:/m@a", varient="onnx")


def test_a_want_of_memory_is_tried_again(shelf, monkeypatch):
    def no_memory(*arguments, **options):
        raise BundleError("Failed to allocate memory")

    shelf.add()
    with registry.watch(shelf.production, interval=0.05) as live:
        with monkeypatch.context() as patch:
            patch.setattr("registry.devices.session.open_session", no_memory)
            shelf.add(scale=2)
            assert live.refresh().state == "held"
        deadline = time.monotonic() + 60
        while live.version == 1 and time.monotonic() < deadline:
            time.sleep(0.05)
        assert live.version == 2


def test_a_swap_that_keeps_the_number_is_reported(shelf, server, server_artifacts, caplog):
    other = Shelf(server, server_artifacts, f"{shelf.name}-next")
    shelf.add(), other.add(scale=2.0)
    changes = []
    with registry.watch(shelf.production, interval=NEVER, on_change=changes.append) as live:
        shelf.client.rename_registered_model(shelf.name, f"{shelf.name}-old")
        shelf.client.rename_registered_model(other.name, shelf.name)
        with caplog.at_level("INFO", "ortship"):
            live.refresh(), live.refresh()
        assert_serves(live, scale=2.0)
    assert [(status.state, status.version) for status in changes] == [("current", 1)]
    assert caplog.text.count("swapped in version 1") == 1
