import time
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np
import pytest
import torch
from torch import nn

from flows.builder_options import QuantizeOptions
from flows.graph import flash
from flows.graph.sessions import profile_kernels
from flows.variants.quantize import int8
from flows.variants.quantize.fidelity import fidelity_of, search_limits
from registry.bundle.evidence import Tolerance
from registry.bundle.golden import Sample
from registry.evidence.gates import parity_failures
from registry.tasks import embed_image
from tests.support.building import int8_of
from tests.support.quantizing import LIMITS, Attention, exported, held_out_parity, normal, runner, seeded


class Modulated(nn.Module):
    """A block like the student's, on a batch of one, with two outlier channels after its norm."""

    def __init__(self):
        super().__init__()
        self.modulation, self.attention, self.head = nn.Linear(8, 96), Attention("sdpa"), nn.Linear(32, 4)
        with torch.no_grad():
            self.modulation.bias[:2] = 40
            for layer in self.attention.query, self.attention.key, self.attention.value:
                layer.weight[:, :2] /= 40

    def forward(self, x, mask, time):
        scale, shift, gate = self.modulation(time).unsqueeze(1).split(32, dim=2)
        return self.head(x + gate * self.attention(nn.functional.layer_norm(x, (32,)) * (1 + scale) + shift, mask))


def sample(seed, length=40, padding=0):
    mask = (np.arange(length) < length - padding)[None].astype(np.int64)
    return {"x": normal(1, length, 32, seed=seed), "mask": mask, "time": normal(1, 8, seed=seed)}


@pytest.fixture(scope="module")
def modulated(tmp_path_factory):
    axes = {name: {1: "length"} for name in ("x", "mask")}
    folder = tmp_path_factory.mktemp("modulated")
    return exported(folder, seeded(Modulated), sample, axes=axes, ranges={"length": (2, 40, 48)})


def build(model, folder, tolerance=LIMITS):
    return int8_of(model[0], folder, model[1], tolerance, QuantizeOptions())


def test_the_pick_is_the_same_whatever_the_clock_says(modulated, tmp_path, monkeypatch):
    tolerance, picks = Tolerance(rel_l2_worst=0.004), []
    for name, tick in ("idle", 0.001), ("busy", 1000):
        with monkeypatch.context() as patch:
            for clock in "monotonic", "perf_counter":
                patch.setattr(time, clock, partial(next, count(1, tick)))
            built = build(modulated, tmp_path / name, tolerance)
        picks.append(([candidate.name for candidate in built.candidates], built.model.read_bytes()))
    assert picks[0] == picks[1]
    assert built.settings["recipe"].startswith("mixed")
    assert not parity_failures(held_out_parity(built, modulated[1]), tolerance)


def test_the_first_candidate_to_pass_ends_the_search(modulated, tmp_path):
    built = build(modulated, tmp_path)
    assert [candidate.name.split(",")[0] for candidate in built.candidates] == ["dynamic"]
    assert built.settings["fusions"] == {"attention": 1, "norm": 1}


def test_the_ladder_has_two_more_steps_each_more_exact(tmp_path):
    module = seeded(lambda: nn.Sequential(nn.Embedding(50, 32), *(nn.Linear(32, 32, bias=False) for _ in range(12))))
    model = exported(tmp_path, module, lambda seed: {"input": np.random.default_rng(seed).integers(50, size=(4, 16))})
    built = build(model, tmp_path / "int8")
    for tries in (2, 3):
        error = held_out_parity(built, model[1]).rel_l2_mean
        built = built.more_exact(f"reason {tries}")
        assert held_out_parity(built, model[1]).rel_l2_mean < 0.8 * error and built.settings["gate_tries"] == tries
    assert built.more_exact is None
    notes = [candidate.note for candidate in built.candidates]
    assert notes == ["it failed the gate: reason 2", "it failed the gate: reason 3", ""]


class Spiky(nn.Module):
    """As after a trained GELU, each row has a few large values, in any of its channels."""

    def __init__(self):
        super().__init__()
        self.table, self.down = nn.Embedding(500, 128), nn.Linear(128, 256)
        self.table.weight.data **= 5

    def forward(self, ids):
        return self.down(self.table(ids))


@pytest.mark.slow
def test_a_spiky_input_is_rotated_and_its_rows_stay_independent(tmp_path):
    model = exported(
        tmp_path, seeded(Spiky), lambda seed: {"ids": np.random.default_rng(seed).integers(500, size=(4, 99))}
    )
    plain = int8_of(model[0], tmp_path / "plain", model[1], LIMITS, QuantizeOptions("smoothquant"))
    built = build(model, tmp_path / "searched")
    assert built.settings["layers"] == {"rotated static": 1}
    assert held_out_parity(built, model[1]).rel_l2_mean < 0.7 * held_out_parity(plain, model[1]).rel_l2_mean
    ids = model[1].evaluation[0]["ids"]
    together, alone = (runner(built)({"ids": rows})["output"] for rows in (ids, ids[[0, 0, 0, 0]]))
    np.testing.assert_array_equal(together[0], alone[0])
    slow = int8_of(model[0], tmp_path / "slow", model[1], LIMITS, QuantizeOptions("blockwise"))
    assert (built.slower_on, slow.slower_on) == ("", "a CPU without VNNI")


def test_long_attention_drops_a_mask_that_hides_nothing(modulated, tmp_path, monkeypatch):
    plain = runner(build(modulated, tmp_path / "plain"))
    for module in flash, int8:
        monkeypatch.setattr(module, "LONG", 32)
    built = build(modulated, tmp_path / "flash")
    for length, padding, expected in (40, 0, "MultiHeadAttention"), (40, 3, "Attention"), (31, 0, "Attention"):
        feeds = sample(20, length, padding)
        kernels = [kernel for kernel, _ in profile_kernels(built.model, built.session_config, feeds, 1)]
        assert [kernel for kernel in kernels if "Attention" in kernel] == [expected]
        np.testing.assert_allclose(*runner(built)(feeds).values(), *plain(feeds).values(), atol=5e-3)


@pytest.mark.parametrize(("lengths", "has_margin"), [([4] * 4 + [100] * 8, True), ([100] * 12, False)])
def test_the_steady_error_of_short_inputs_is_not_taken_for_a_tail(modulated, lengths, has_margin):
    samples = []
    for length, error in zip(lengths, [0.017] * 4 + [0.01] * 8, strict=True):
        exact = np.ones((1, length), np.float32)
        samples.append(Sample({"x": exact + error}, {"y": exact}))
    limits = search_limits(modulated[1], Tolerance(rel_l2_worst=0.02), samples)
    fidelity = fidelity_of(lambda feeds: {"y": feeds["x"]}, limits)
    assert fidelity.share < 1 and (fidelity.expected_share < 1) == has_margin


def test_a_rank_correlation_uses_its_limit_in_proportion_to_the_squared_error(modulated):
    job = replace(modulated[1], task=embed_image.TASK)
    exact, noise = normal(64, 32, seed=0), normal(64, 32, seed=1)

    def fidelity_at(error):
        limits = search_limits(job, Tolerance(agreement=0.99), [Sample({"x": exact + error * noise}, {"y": exact})])
        return fidelity_of(lambda feeds: {"y": feeds["x"]}, limits)

    slight, double = fidelity_at(0.025), fidelity_at(0.05)
    assert double.share == pytest.approx((1 - double.agreement.agreement) / 0.01)
    assert double.share == pytest.approx(4 * slight.share, rel=0.15) and double.expected_share < 1
