"""A graph that a variant cannot improve keeps its parent's part, so that the other graphs still gain."""

import numpy as np
import pytest
import torch
from torch import nn

from flows.builder_options import QuantizeOptions
from flows.bundling import build_bundle
from flows.prepare import prepare
from flows.recipe import Recipe
from flows.settings import Settings
from flows.variants.table import preference_of
from registry.bundle.evidence import Tolerance
from tests.support.building import bundle_of
from tests.support.bundles import write_bundle
from tests.support.quantizing import normal, seeded


def on_ids(**options):
    module = seeded(lambda: nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 32)))
    samples = [{"input": np.random.default_rng(seed).integers(50, size=(4, 16))} for seed in range(12)]
    return Recipe(module, samples, **options)


def on_floats(make):
    return Recipe(seeded(make), [{"input": normal(16, 32, seed=seed)} for seed in range(12)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("other", "why"),
    [
        (lambda: on_floats(lambda: nn.LayerNorm(32)), "nothing to quantize"),
        (lambda: on_floats(lambda: nn.Linear(32, 32, bias=False)), "20 times quieter"),
        (lambda: on_ids(tolerances={"int8": Tolerance(rel_l2_worst=1e-6)}), "is over 1e-06"),
    ],
    ids=["not built", "found wrong by its builder", "over its limits"],
)
def test_a_graph_that_fails_is_left_as_its_parent(tmp_path, other, why):
    recipes = {"good": on_ids(), "other": other()}
    jobs = {name: prepare(recipe) for name, recipe in recipes.items()}
    settings = Settings(variants=("onnx", "int8"), quantize=QuantizeOptions("static"), threads=1)
    int8 = build_bundle(tmp_path, recipes, jobs, settings).variants["int8"]
    assert int8.status == "passed"
    assert "other: it is left as onnx" in int8.reason and why in int8.reason
    models = {"good": "int8/good/model.onnx", "other": "onnx/other/model.onnx"}
    assert {name: part.model for name, part in int8.parts.items()} == models
    assert {file.path for file in int8.files} == set(models.values())


def test_a_near_miss_at_the_gate_is_followed_by_a_more_exact_candidate(tmp_path):
    """The search steers by a metric that is always content, so only the gate sees how strict the real one is."""
    module = seeded(lambda: nn.Sequential(nn.Embedding(50, 32), *(nn.Linear(32, 32) for _ in range(4))))
    samples = [{"input": np.random.default_rng(seed).integers(50, size=(4, 16))} for seed in range(12)]
    expected = module(torch.tensor(samples[0]["input"])).detach().numpy()

    def closeness(run):
        return -float(np.linalg.norm(run(samples[0])["output"] - expected))

    def int8_within(drop):
        tolerances = {"int8": Tolerance(metric_drop=drop)}
        recipe = Recipe(module, samples, metric=closeness, search_metric=lambda run: 0, tolerances=tolerances)
        (tmp_path / str(drop)).mkdir()
        return bundle_of(tmp_path / str(drop), recipe, Settings(variants="int8", threads=1)).variants["int8"]

    first = int8_within(100)
    later = int8_within(0.9 * -first.evidence[0].metrics["score"])
    assert (first.status, first.settings["gate_tries"], first.reason.count("try")) == ("passed", 1, 0)
    assert (later.status, later.settings["gate_tries"]) == ("passed", 2) and "try 2 at the gate" in later.reason
    refused, chosen = later.candidates
    assert "it failed the gate: score fell" in refused.note and chosen.chosen and not refused.chosen


def test_a_variant_that_is_slower_on_another_kind_of_cpu_is_not_preferred(tmp_path):
    variants = {}
    for name, variant in write_bundle(tmp_path).variants.items():
        variants[name] = variant.replace(evidence=tuple(item.replace(latency=None) for item in variant.evidence))
    assert preference_of(variants)[1]["cpu"] == ("int8", "onnx")
    int8 = variants["int8"]
    parts = {graph: part.replace(slower_on="a CPU without VNNI") for graph, part in int8.parts.items()}
    variants, preference = preference_of(variants | {"int8": int8.replace(parts=parts)})
    assert preference["cpu"] == ("onnx",) and "slower than fp32 on a CPU without VNNI" in variants["int8"].reason
