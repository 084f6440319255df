from dataclasses import replace

import click
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn

from flows.builder_options import QuantizeOptions
from flows.cli.build_options import quantize_options
from flows.graph import onnx_files
from registry.bundle.evidence import Tolerance
from registry.evidence.gates import parity_failures
from tests.support.building import int8_of
from tests.support.quantizing import LIMITS, exported, held_out_parity, normal, runner, seeded


def build(model, folder, tolerance=LIMITS, **options):
    onnx, job = model
    return int8_of(onnx, folder / "int8", job, tolerance, QuantizeOptions(**options))


def test_the_search_meets_the_limits_on_samples_that_it_never_saw(encoder, tmp_path):
    onnx, job = encoder
    built = build((onnx, replace(job, evaluation=())), tmp_path)
    assert not parity_failures(held_out_parity(built, job), LIMITS)
    (chosen,) = [candidate for candidate in built.candidates if candidate.chosen]
    assert chosen.meets_bar and chosen.size == built.model.stat().st_size < onnx.stat().st_size / 2
    assert all(candidate.parity and candidate.latency_ms > 0 for candidate in built.candidates)
    assert (built.settings["integer_matmuls"], built.settings["int8_tables"], built.reason) == (6, 1, "")
    assert [path.name for path in tmp_path.rglob("*")] == ["int8", "model.onnx"]


def test_smoothing_tames_outlier_channels(encoder, tmp_path):
    plain, smoothed = (
        held_out_parity(build(encoder, tmp_path, recipe=name), encoder[1]) for name in ("static", "smoothquant")
    )
    assert smoothed.rel_l2_mean < plain.rel_l2_mean / 4


@pytest.mark.parametrize("recipe", ["dynamic", "static", "smoothquant", "per-token", "blockwise"])
def test_a_named_recipe_skips_the_search_and_only_dynamic_depends_on_other_rows(encoder, tmp_path, recipe):
    built, sample = build(encoder, tmp_path, recipe=recipe), encoder[1].evaluation[0]
    assert (built.settings["recipe"], built.settings["integer_matmuls"], built.candidates) == (recipe, 6, ())
    assert held_out_parity(built, encoder[1]).cosine_mean > (0.9 if recipe in ("dynamic", "static") else 0.998)
    run = runner(built)
    (together,), (alone,) = run(sample).values(), run({name: array[:1] for name, array in sample.items()}).values()
    assert np.allclose(together[:1], alone, atol=1e-4) == (recipe != "dynamic")


def test_the_every_operator_recipe_quantizes_the_mask_and_fails_the_gate(encoder, tmp_path, capfd):
    built = build(encoder, tmp_path, recipe="qdq-all-operators")
    assert parity_failures(held_out_parity(built, encoder[1]), LIMITS)
    assert "WARNING" not in capfd.readouterr().err


class Steered(nn.Module):
    """One row scales all the others. Its layer's weights are exact in int8, so only its input can be rounded."""

    def __init__(self):
        super().__init__()
        self.steer, self.busy = nn.Linear(64, 32), nn.Linear(32, 32)
        with torch.no_grad():
            self.steer.weight.copy_(self.steer.weight.sign())

    def forward(self, x, time):
        scale = self.steer(time)
        return scale, self.busy(x) * scale


@pytest.mark.parametrize("time", [normal(1, 64, seed=99), np.zeros((1, 64), np.float32)])
def test_a_lone_row_loses_next_to_nothing_to_rounding(tmp_path, time):
    def sample(seed):
        return {"x": normal(1, 40, 32, seed=seed), "time": normal(1, 64, seed=seed + 50)}

    onnx, job = exported(tmp_path / "onnx", seeded(Steered), sample)
    built, feeds = build((onnx, job), tmp_path, recipe="smoothquant"), sample(0) | {"time": time}
    assert built.settings["layers"] == {"blockwise": 1, "static": 1}
    (expected, _), (scale, _) = job.reference(feeds).values(), runner(built)(feeds).values()
    assert np.linalg.norm(scale - expected) < 1e-4 * np.linalg.norm(expected)


class OneWeakLink(nn.Module):
    """Rounding the weights of `weak` loses the small difference that they are there to take."""

    def __init__(self):
        super().__init__()
        self.sturdy = nn.ModuleList(nn.Linear(32, 32) for _ in range(3))
        self.weak = nn.Linear(64, 32)
        with torch.no_grad():
            self.weak.weight[:, 32:] = -self.weak.weight[:, :32]

    def forward(self, x):
        x = self.sturdy[0](x)
        x = self.weak(torch.cat([x + 0.01 * x.tanh(), x], -1))
        return self.sturdy[2](self.sturdy[1](100 * (x - self.weak.bias)))


@pytest.fixture(scope="module")
def weak_link(tmp_path_factory):
    return exported(
        tmp_path_factory.mktemp("weak"), seeded(OneWeakLink), lambda seed: {"x": normal(4, 16, 32, seed=seed)}
    )


def test_mixed_precision_keeps_the_sensitive_layer_alone_in_fp32(weak_link, tmp_path):
    built = build(weak_link, tmp_path)
    assert next(iter(built.settings["most_sensitive"])).endswith("weak")
    assert (built.settings["integer_matmuls"], built.settings["float_matmuls"]) == (3, 1)
    assert not parity_failures(held_out_parity(built, weak_link[1]), LIMITS)


def test_mixed_precision_leaves_a_harmless_table_in_int8(tmp_path):
    class Embedded(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.rest = nn.Embedding(4000, 32), OneWeakLink()

        def forward(self, ids):
            return self.rest(self.table(ids))

    model = exported(
        tmp_path, seeded(Embedded), lambda seed: {"ids": np.random.default_rng(seed).integers(4000, size=(4, 16))}
    )
    built = build(model, tmp_path)
    assert built.settings["recipe"].startswith("mixed") and built.settings["int8_tables"] == 1


def test_a_limit_out_of_reach_is_reported_with_the_nearest_candidate(weak_link, tmp_path):
    built = build(weak_link, tmp_path, Tolerance(rel_l2_worst=1e-6))
    assert "met the limits" in built.reason and not any(candidate.meets_bar for candidate in built.candidates)
    assert min(built.candidates, key=lambda candidate: candidate.parity.rel_l2_worst).chosen


def test_a_spent_budget_ends_the_search_after_one_candidate(weak_link, tmp_path):
    built = build(weak_link, tmp_path, budget=1e-6)
    assert len(built.candidates) == 1 and built.settings["search_cut_short"]
    assert "--int8-budget" in built.reason and "int8_budget=" in built.reason


@pytest.mark.parametrize("method", ["minmax", "percentile", "entropy"])
def test_convolutions_run_as_integers(convnet, tmp_path, method):
    built = build(convnet, tmp_path, recipe="smoothquant", method=method)
    assert (built.settings["integer_convolutions"], built.settings["calibration_method"]) == (4, method)
    assert held_out_parity(built, convnet[1]).cosine_worst > 0.999


def test_weights_in_side_files(weak_link, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_files, "SIDE_FILE_BYTES", 0)
    onnx_files.save(onnx_files.load(weak_link[0]), onnx := tmp_path / "onnx" / "model.onnx")
    built = build((onnx, weak_link[1]), tmp_path)
    assert sorted(path.name for path in built.model.parent.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert not parity_failures(held_out_parity(built, weak_link[1]), LIMITS)


class Angles(nn.Module):
    def __init__(self):
        super().__init__()
        self.frequencies, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)

    def forward(self, x):
        return self.norm((100 * self.frequencies(x)).sin())


def test_angles_and_norms_leave_nothing_to_quantize(tmp_path):
    model = exported(tmp_path / "onnx", seeded(Angles), lambda seed: {"x": normal(2, 8, seed=seed)})
    built = build(model, tmp_path)
    assert built.model is None and "nothing to quantize" in built.reason


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["--int8-recipe", "", "--int8-budget", ""], 0, repr(QuantizeOptions())),
        (["--int8-recipe", "Static", "--int8-method", "entropy"], 0, repr(QuantizeOptions("static", method="entropy"))),
        (["--int8-recipe", "best"], 2, "smoothquant"),
        (["--int8-method", "mean"], 2, "percentile"),
        (["--int8-budget", "soon"], 2, "--int8-budget"),
        (["--int8-budget", "nan"], 2, "positive"),
    ],
)
def test_flags(arguments, status, said):
    result = CliRunner().invoke(click.command("export")(quantize_options(lambda quantize: print(quantize))), arguments)
    assert result.exit_code == status and said in result.output


def test_dead_channels_keep_their_bias_and_a_linear_layer_may_follow_a_convolution(tmp_path):
    def make():
        network = nn.Sequential(nn.Conv1d(4, 8, 3), nn.Conv1d(8, 8, 1), nn.Linear(8, 8))
        network[0].weight.data[:4] *= torch.tensor([0, 1e-9, 1e-9, 1e-20])[:, None, None]
        return network

    model = exported(tmp_path / "onnx", seeded(make), lambda seed: {"input": normal(8, 4, 10, seed=seed)})
    no_worst_row = Tolerance(cosine_mean=0.998)  # so the ranges are not widened for louder inputs
    built = build(model, tmp_path, no_worst_row, recipe="smoothquant")
    assert built.settings["integer_convolutions"] == 1
    assert held_out_parity(built, model[1]).rel_l2_worst < 0.03
