import os
import shutil
import threading

import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

import registry
from registry.bundle.manifest import Text
from registry.bundle.signature import Axis, Signature, TensorSpec
from registry.tasks.batching import GPU_TOKEN_BUDGET, TOKEN_BUDGET, in_order, pad, plan_batches, run_batches
from registry.tasks.runner import GraphRunner, Runner
from tests.support.bundles import WORDS, write_bundle

SIGNATURE = Signature(
    inputs=tuple(
        TensorSpec(name=name, dtype="int32", shape=("n", "length")) for name in ("input_ids", "attention_mask")
    ),
    outputs=(TensorSpec(name="vectors", dtype="float32", shape=("n", 2)),),
    axes={"n": Axis(min=1, opt=2, max=5), "length": Axis(min=2, opt=4, max=64)},
)
TEXT = Text(max_length=64, pad_id=7)


def sum_and_count(feeds):
    mask = feeds["attention_mask"]
    return {"vectors": np.stack([(feeds["input_ids"] * mask).sum(axis=1), mask.sum(axis=1)], axis=1)}


def embed(run, rows, threads, on_one_thread, **facts):
    def feeds_of(batch):
        return pad([rows[index] for index in batch], SIGNATURE, TEXT)

    runner = Runner({"main": GraphRunner(run, SIGNATURE, on_one_thread, **facts)}, threads=threads)
    return in_order(run_batches(runner, [len(row) for row in rows], feeds_of))


@given(st.lists(st.integers(0, 90)), st.integers(1, 9), st.integers(1, 200))
def test_every_row_is_in_one_batch_within_the_limits(lengths, most_rows, budget):
    batches = plan_batches(lengths, most_rows, budget)
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    for sizes in ([lengths[index] for index in batch] for batch in batches):
        assert len(sizes) <= most_rows
        assert len(sizes) == 1 or len(sizes) * max(sizes) <= budget
        assert len(sizes) * max(sizes) - sum(sizes) <= 16


def test_rows_of_one_length_fill_their_batches():
    assert [len(batch) for batch in plan_batches([16] * 70, most_rows=128)] == [32, 32, 6]


def test_a_gpu_pads_where_a_cpu_makes_another_call():
    assert [len(batch) for batch in plan_batches([40, 10], most_rows=128)] == [1, 1]
    assert [len(batch) for batch in plan_batches([40, 10], most_rows=128, budget=GPU_TOKEN_BUDGET)] == [2]


def test_short_rows_of_unlike_length_share_a_call_where_the_graph_packs_them():
    calls = []

    def run(feeds):
        calls.append(feeds["input_ids"].shape)
        return sum_and_count(feeds)

    rows = [[1] * length for length in (9, 250, 20, 200, 12)]
    assert embed(run, rows, threads=1, on_one_thread=None, packs_tokens=True)[:, 1].tolist() == [9, 250, 20, 200, 12]
    assert calls == [(1, 250), (1, 200), (3, 20)]


@given(st.lists(st.lists(st.integers(1, 99), max_size=40), min_size=1, max_size=60), st.integers(1, 3))
def test_vectors_come_back_in_input_order(rows, threads):
    vectors = embed(sum_and_count, rows, threads=threads, on_one_thread=sum_and_count)
    assert (vectors.dtype, vectors.shape) == (np.float32, (len(rows), 2))
    assert vectors.tolist() == [[sum(row), len(row)] for row in rows]


def test_padding_takes_the_models_id_type_and_least_length():
    feeds = pad([[1], [1, 2, 3]], SIGNATURE, TEXT)
    assert feeds["input_ids"].tolist() == [[1, 7, 7], [1, 2, 3]] and feeds["input_ids"].dtype == np.int32
    assert pad([[1]], SIGNATURE, TEXT)["attention_mask"].tolist() == [[1, 0]]


def test_only_many_short_batches_are_spread_and_over_no_more_threads_than_allowed():
    workers, shared = set(), []

    def on_one_thread(feeds):
        workers.add(threading.get_ident())
        return sum_and_count(feeds)

    def run(feeds):
        shared.append(feeds["input_ids"].shape)
        return sum_and_count(feeds)

    embed(run, [[1, 2]] * 5, threads=2, on_one_thread=on_one_thread)
    assert not workers
    embed(run, [[1, 2]] * 100 + [[1] * (TOKEN_BUDGET + 1)], threads=2, on_one_thread=on_one_thread)
    assert shared == [(5, 2), (1, TOKEN_BUDGET + 1)] and 1 <= len(workers) <= 2


def test_an_error_on_a_worker_reaches_the_caller_and_the_next_call_still_spreads():
    def broken(feeds):
        raise MemoryError

    for _ in range(2):
        with pytest.raises(MemoryError):
            embed(sum_and_count, [[1, 2]] * 100, threads=2, on_one_thread=broken)


@pytest.mark.parametrize(("files_gone", "has_cache"), [(False, False), (True, True), (True, False)])
def test_a_bulk_request_gives_the_vectors_of_single_ones(tmp_path, monkeypatch, files_gone, has_cache):
    if not has_cache:  # a load keeps its files open, and copies them there once they are gone
        monkeypatch.setenv("ORTSHIP_CACHE", f"{os.devnull}/cache")
    write_bundle(tmp_path, encoder=True)
    model = registry.load(str(tmp_path), variant="onnx", threads=2)
    encoder, texts = registry.Encoder(model), [" ".join(WORDS[2 : 3 + count]) for count in range(8)]
    opened, open_session = [], onnxruntime.InferenceSession.__init__

    def recording(session, *arguments, **keywords):
        open_session(session, *arguments, **keywords)
        opened.append(session.get_session_options().intra_op_num_threads)

    monkeypatch.setattr(onnxruntime.InferenceSession, "__init__", recording)
    singles = [encoder.encode(text) for text in texts]
    assert opened == []
    if files_gone:
        shutil.rmtree(tmp_path)
    np.testing.assert_allclose(encoder.encode(texts * 200), singles * 200, atol=1e-6)
    assert opened == ([] if files_gone and not has_cache else [1])
