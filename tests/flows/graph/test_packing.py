"""An int8 graph skips the padding of a batch, where that changes no answer."""

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torch import nn

from flows.builder_options import QuantizeOptions
from flows.graph import onnx_files
from flows.graph.sessions import probing
from registry.bundle.golden import Sample, write_samples
from registry.measuring.parity import compare
from tests.support.building import int8_of
from tests.support.quantizing import LIMITS, Attention, exported, held_out_parity, padded_mask, runner, seeded

MASKS = arrays(np.int64, st.tuples(st.integers(1, 6), st.integers(2, 12)), elements=st.integers(0, 1))


class Encoder(nn.Module):
    def __init__(self, pooling):
        super().__init__()
        self.pooling, self.table = pooling, nn.Embedding(100, 32)
        self.attentions = nn.ModuleList(Attention("added") for _ in range(2))
        self.dense = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, input_ids, attention_mask):
        x = self.table(input_ids)
        x = x + self.dense(x + self.attentions[0](x, attention_mask))
        x = x + self.attentions[1](x, attention_mask)
        if self.pooling == "masked sum":
            return (x * attention_mask[..., None].to(torch.float32)).sum(1)
        return x[:, 0] if self.pooling == "first" else x.mean(1)


def feeds_for(mask, seed=0):
    return {"input_ids": np.random.default_rng(seed).integers(0, 100, mask.shape), "attention_mask": mask}


def int8_encoder(folder, pooling, recipe):
    axes = {name: {0: "batch", 1: "length"} for name in ("input_ids", "attention_mask")}
    ranges = {"batch": (1, 16), "length": (2, 24)}
    module = seeded(lambda: Encoder(pooling))
    onnx, job = exported(folder, module, lambda seed: feeds_for(padded_mask(seed), seed), axes=axes, ranges=ranges)
    return int8_of(onnx, folder / "int8", job, LIMITS, QuantizeOptions(recipe=recipe)), job


@pytest.fixture(scope="module", params=[("masked sum", "smoothquant"), ("first", "per-token")], ids=str)
def packed(request, tmp_path_factory):
    built, job = int8_encoder(tmp_path_factory.mktemp("packed"), *request.param)
    return built, job, runner(built)


def test_dense_layers_see_only_the_tokens_of_a_padded_call(packed):
    built, _, _ = packed
    assert built.packs_tokens and built.settings["fusions"]["packed_attention"] == 2
    model = onnx_files.load(built.model)
    product = next(node for node in model.graph if node.op_type == "MatMulIntegerToFloat").outputs[0].name
    with probing(model, [product], threads=1) as run:
        assert run(feeds_for(np.tri(4, dtype=np.int64)))[product].shape == (1, 10, 32)
        assert run(feeds_for(np.ones((4, 4), np.int64)))[product].shape == (4, 4, 32)


def test_short_rows_attend_at_their_own_length(packed):
    built, _, _ = packed
    model = onnx_files.load(built.model)
    split, length = next(node for node in model.graph if len(node.outputs) > 2).outputs[:2]
    mask = (np.arange(12) < np.array([[12], [11], [5], [4], [2]])).astype(np.int64)
    with probing(model, [split.name, length.name], threads=1) as run:
        assert [found.item() for found in run(feeds_for(mask)).values()] == [2, 5]


@given(mask=MASKS)
def test_under_any_mask_a_row_gets_the_answer_that_it_gets_alone(packed, mask):
    _, job, run = packed
    feeds = feeds_for(mask)
    [together] = run(feeds).values()
    for row, answer in enumerate(together):
        [alone] = run({name: array[row : row + 1] for name, array in feeds.items()}).values()
        np.testing.assert_allclose(answer, alone[0], atol=1e-5)
    assert compare([job.reference(feeds)], [run(feeds)]).rel_l2_worst < LIMITS.rel_l2_worst


def test_plain_onnxruntime_runs_it_on_the_ordinary_inputs(packed):
    built, job, _ = packed
    feeds = job.evaluation[0]
    [got] = onnxruntime.InferenceSession(built.model).run(None, feeds)
    [(name, expected)] = job.reference(feeds).items()
    assert compare([{name: expected}], [{name: got}]).rel_l2_worst < LIMITS.rel_l2_worst


def test_a_model_that_reads_its_padding_is_not_packed(tmp_path):
    built, job = int8_encoder(tmp_path, "mean with the padding", "smoothquant")
    assert not built.packs_tokens and built.settings["fusions"]["attention"] == 2
    assert held_out_parity(built, job).rel_l2_worst < LIMITS.rel_l2_worst


def test_a_load_replays_a_padded_sample_even_if_others_are_smaller(packed, tmp_path):
    _, job, _ = packed
    masks = [np.ones((1, length), np.int64) for length in range(2, 6)] + [np.tri(6, dtype=np.int64)]
    samples = [Sample(feeds, job.reference(feeds)) for feeds in map(feeds_for, masks)]
    golden = write_samples(tmp_path, "golden/", job.signature, samples)
    assert [entry.replay for entry in golden] == [True, True, False, False, True]
