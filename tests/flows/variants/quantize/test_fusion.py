import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn

from flows.graph import fusion, onnx_files
from flows.graph.sessions import running
from flows.variants.quantize.fidelity import reference_samples
from registry.measuring.parity import compare
from tests.support.quantizing import Attention, exported, normal, padded_mask, seeded


def fused(onnx, job):
    model = onnx_files.load(onnx)
    model, counts = fusion.fuse(model, job.signature, job.trace, reference_samples(job, 60), threads=1)
    with running(model, 1, {}) as run:
        assert compare(list(map(job.reference, job.evaluation)), list(map(run, job.evaluation))).rel_l2_worst < 1e-5
    return {node.op_type for node in model.graph}, counts


def attention(folder, style, exporter="torchscript"):
    def sample(seed):
        return {"x": normal(*padded_mask(seed).shape, 32, seed=seed), "mask": padded_mask(seed)}

    axes = {name: {0: "batch", 1: "length"} for name in ("x", "mask")}
    return exported(
        folder,
        seeded(lambda: Attention(style)),
        sample,
        exporter,
        axes=axes,
        ranges={"batch": (1, 16), "length": (2, 24)},
    )


@pytest.mark.parametrize(
    ("style", "exporter"),
    [*((style, "torchscript") for style in ("sdpa", "added", "filled", "turned")), ("sdpa", "dynamo")],
)
def test_attention_is_fused_however_it_is_spelled(tmp_path, style, exporter):
    operators, counts = fused(*attention(tmp_path, style, exporter))
    assert counts == {"attention": 1} and "Softmax" not in operators
    assert ("Transpose" in operators) == (style == "turned")


class Masked(Attention):
    """Its mask is spelled out for every query, as in transformers, and may shut out more than the padding."""

    def forward(self, x, attention_mask):
        q, k, v = (layer(x).unflatten(2, (4, 8)).transpose(1, 2) for layer in (self.query, self.key, self.value))
        positions = torch.arange(x.shape[1])
        window = 16 if self.style == "window" else 2**30  # every sample is shorter
        keep = attention_mask[:, None, None, :].bool() & ((positions[:, None] - positions).abs() < window)
        if self.style == "rare value":
            keep = keep & (x[:, None, None, :, 0] < 100)
        return self.merge((q @ k.transpose(2, 3) + torch.where(keep, 0.0, -3e38)).softmax(-1) @ v)


@pytest.mark.parametrize("style", ["padding", "window", "rare value"])
def test_a_mask_is_read_straight_from_its_input_only_if_that_is_all_it_holds(tmp_path, style):
    def sample(seed):
        return {"x": normal(*padded_mask(seed).shape, 32, seed=seed), "attention_mask": padded_mask(seed)}

    axes = {name: {0: "batch", 1: "length"} for name in ("x", "attention_mask")}
    ranges = {"batch": (1, 16), "length": (2, 24)}
    onnx, job = exported(tmp_path, seeded(lambda: Masked(style)), sample, axes=axes, ranges=ranges)
    model, _ = fusion.fuse(onnx_files.load(onnx), job.signature, job.trace, reference_samples(job), threads=1)
    operators = {node.op_type for node in model.graph}
    assert "Attention" in operators and ("And" not in operators) == (style == "padding")
    feeds = {"x": normal(2, 24, 32, seed=0), "attention_mask": np.tri(2, 24, 20, np.int64)}
    feeds["x"][0, 3, 0] = 101
    with running(model, 1, {}) as run:
        assert compare([job.reference(feeds)], [run(feeds)]).rel_l2_worst < 1e-4


def test_what_only_resembles_attention_is_left_alone(tmp_path):
    operators, counts = fused(*attention(tmp_path, "capped"))
    assert not counts and "Softmax" in operators


def test_a_rewrite_that_changes_the_outputs_is_dropped(tmp_path):
    def with_a_wrong_axis(model):
        model = model.clone()
        [softmax] = [node for node in model.graph if node.op_type == "Softmax"]
        softmax.attributes["axis"] = ir.AttrInt64("axis", 2)
        return model, {"softmax": 1}

    onnx, job = attention(tmp_path, "added")
    plain = onnx_files.load(onnx)
    kept, counts = fusion.checked_rewrite("fusion", plain, with_a_wrong_axis, reference_samples(job, 60), threads=1)
    assert kept is plain and not counts


def test_activations_are_recognized_by_their_values(tmp_path):
    def make():
        activations = nn.GELU(), nn.GELU(approximate="tanh"), nn.Mish(), nn.SiLU()
        return nn.Sequential(*(layer for activation in activations for layer in (nn.Linear(8, 8), activation)))

    operators, counts = fused(*exported(tmp_path, seeded(make), lambda seed: {"input": 5 * normal(3, 8, seed=seed)}))
    assert counts == {"activation": 3}
    assert operators >= {"Gelu", "FastGelu"} and not operators & {"Erf", "Tanh", "Softplus", "Mish"}
