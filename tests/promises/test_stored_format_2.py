"""What users stored with cc0d525, in formats 1 and 2, opens whole in every later release.

Use only the public interface here. If one of these fails, fix the code: the fixture is never written again.
"""

import hashlib
import json
import shutil
import sys

import mlflow
import numpy as np
import pytest

import registry
from registry.errors import GateError, InputError
from tests.promises.released import (
    FIXTURES,
    ON_CPU,
    RELATIVE_ERROR,
    assert_close,
    assert_contains,
    assert_shows,
    assert_variants,
    ortship,
    unpack,
)

# The task of each version, and its variants that run on a CPU.
VERSIONS = {
    ("net", 1): ("tensors", ["onnx", "int8", "fp16"]),
    ("embed", 1): ("embed", ["onnx", "int8", "fp16"]),
    ("rerank", 1): ("rerank", ["onnx", "int8"]),
    ("classify", 1): ("classify", ["onnx", "int8"]),
    ("classify", 2): ("classify", ["onnx"]),
    ("tag", 1): ("tag", ["onnx"]),
    ("pictures", 1): ("classify-image", ["onnx"]),
    ("student", 1): ("flow", ["onnx", "int8", "fp16", "mobile"]),
    ("stream", 1): ("flow", ["onnx", "mobile"]),
}
NAMES = [name for name, version in VERSIONS if version == 1]
VERIFIED = CACHED = ["net", "classify", "student", "stream"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return unpack("0.2.0", tmp_path_factory.mktemp("released"))


def answer(model, name, inputs):
    """The call whose result the release recorded."""
    if name == "net":
        return model.run({"input": inputs["features"]})["output"]
    if model.task == "flow":
        frames = 52 if name == "stream" else 8
        mu, cond = inputs["mu"][..., :frames], inputs["cond"][..., :frames]
        return registry.Sampler(model).sample(mu, inputs["spks"], cond, seed=7)
    if name == "pictures":
        return model.predict(list(inputs["pictures"]), top_k=2)
    if name == "embed":
        return model.predict(inputs["texts"].tolist(), prompt_name="query")
    if name == "rerank":
        # Its scores are float64 now, so that saturated ones do not tie.
        return model.predict([tuple(pair) for pair in inputs["pairs"].tolist()]).astype("float32")
    return model.predict(inputs["texts"].tolist())


@pytest.fixture
def assert_as_released(answers, printed):
    def check(model, name, version=1, *, registered=True):
        if registered:
            assert (model.name, model.version) == (name, version)
        assert (model.task, model.has_evidence) == (VERSIONS[name, version][0], True)
        found, key = answer(model, name, answers), f"{name}-{version}-{model.variant}"
        if key in answers:
            assert_close(found, answers[key], model.variant)
        else:
            assert_contains(found, printed[key], key, error=RELATIVE_ERROR[model.variant])

    return check


def test_the_fixture_is_the_one_that_the_release_wrote():
    digest = hashlib.sha256((FIXTURES / "release-0.2.0" / "stored.tar.xz").read_bytes()).hexdigest()
    assert digest == "8d47fdf64e3cb36124ac9af801859c1bb929b35205c5c72497c30d7e6b1b7a49"


@pytest.mark.parametrize(("name", "version"), VERSIONS)
def test_each_variant_gives_the_answers_of_the_release(name, version, assert_as_released):
    for variant in VERSIONS[name, version][1]:
        model = registry.load(f"models:/{name}/{version}", variant=variant, **ON_CPU)
        assert model.variant == variant
        assert_as_released(model, name, version)


@pytest.mark.parametrize("name", NAMES)
def test_a_version_loads_by_stage(name, assert_as_released):
    model = registry.load(f"models:/{name}/Production", **ON_CPU)
    assert model.variant in ("onnx", "int8")
    assert_as_released(model, name)


def test_shipped_files_come_back():
    files = registry.load("models:/net/1", **ON_CPU).files
    assert json.loads(files["labels.json"].read_text()) == ["cat", "dog", "owl"]


@pytest.mark.parametrize("variant", ["onnx", "mobile"])
def test_a_streaming_student_streams(variant, answers):
    model = registry.load("models:/stream/1", variant=variant, **ON_CPU)
    stream = registry.Sampler(model).stream(answers["spks"], seed=7)
    parts = [stream.push(answers["mu"], answers["cond"]), stream.finish()]
    assert [part.shape[2] for part in parts] == [50, 2]
    assert_close(np.concatenate(parts, axis=2), answers[f"stream-1-{variant}"], variant)


def test_mobile_still_takes_only_its_own_steps(answers):
    sampler = registry.Sampler(registry.load("models:/student/1", variant="mobile", **ON_CPU))
    with pytest.raises(InputError, match="steps"):
        sampler.sample(answers["mu"], answers["spks"], answers["cond"], steps=3)


@pytest.mark.parametrize(("name", "version"), VERSIONS)
def test_show_gives_all_that_it_gave(name, version, printed):
    assert_shows(ortship("show", f"models:/{name}/{version}"), printed[f"show-{name}-{version}"])


def test_the_documented_attributes_of_a_manifest_are_still_there(printed):
    manifest, shown = registry.load("models:/student/1", **ON_CPU).manifest, printed["show-student-1"]
    assert manifest.signature.model_dump(mode="json", exclude_defaults=True) == shown["signature"]
    assert [entry.file.path for entry in manifest.golden] == [entry["file"]["path"] for entry in shown["golden"]]
    for name, variant in manifest.variants.items():
        for field in ("model", "settings", "session_config", "needs"):
            assert getattr(variant, field) == shown["variants"][name][field]
        assert len(variant.candidates) == len(shown["variants"][name]["candidates"])


@pytest.mark.parametrize("name", ["student", "stream"])
def test_a_load_replays_a_whole_rollout_of_an_old_student(tmp_path, name):
    """No rollout can keep a negative limit, while each single step keeps its own."""
    ortship("pull", f"models:/{name}/1", "--to", folder := tmp_path / "model")
    (folder / "pulled.json").unlink()
    document = json.loads((folder / "manifest.json").read_text())
    document["variants"]["onnx"]["tolerance"]["rollout_rel_l2"] = -1
    (folder / "manifest.json").write_text(json.dumps(document))
    with pytest.raises(GateError, match="golden replay failed on this host: relative L2 after a rollout"):
        registry.load(folder, variant="onnx", **ON_CPU)


@pytest.mark.parametrize("name", VERIFIED)
def test_attached_evidence_follows_that_of_the_export(name):
    variants = ortship("show", f"models:/{name}/1")["variants"]
    for variant in VERSIONS[name, 1][1]:
        assert [evidence["status"] for evidence in variants[variant]["evidence"]] == ["passed", "passed"]


def test_an_engine_stays_unverified_and_shadow_evidence_is_kept():
    assert ortship("show", "models:/net/1")["variants"]["engine-fp16"]["status"] == "unverified"
    [shadow] = ortship("show", "models:/classify/2")["shadow"]
    assert (shadow["requests"], shadow["holder"]["version"], shadow["agreement"]["mean"]) == (3, 1, 0)


@pytest.mark.parametrize("name", ["classify", "student"])
def test_the_history_command_gives_all_that_it_gave(name, printed):
    assert_contains(ortship("history", name), printed[f"history-{name}"])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_a_version_is_promoted_compared_and_verified_again(own_database, name, assert_as_released):
    assert registry.promote(name, 1, alias="canary").moved
    uri = f"models:/{name}@canary"
    ortship("compare", f"models:/{name}/Production", uri)
    verified = ortship("verify", uri, "--device", "cpu", "--threads", 1, "--variants", VERSIONS[name, 1][1][-1])
    assert verified["passed"] and verified["attached"]
    assert_as_released(registry.load(uri, **ON_CPU), name)


def test_a_promotion_checks_old_versions_against_each_other(own_database, assert_as_released):
    done = registry.promote("classify", 2, stage="Production", force=True, reason="callers are ready")
    outcomes = {check.name: check.outcome for check in done.checks}
    assert done.moved
    assert [outcomes[name] for name in ("gates", "files", "signature")] == ["passed", "passed", "failed"]
    assert_as_released(registry.load("models:/classify/Production", **ON_CPU), "classify", 2)


def test_a_rollback_undoes_a_forced_move_of_the_release(own_database, assert_as_released):
    before = registry.history("classify")
    assert [bool(move.overrode) for move in before] == [False, False, True, False, True]
    assert_as_released(registry.load("models:/classify@champion", **ON_CPU), "classify", 2)
    done = registry.rollback("classify", alias="champion")
    assert (done.previous, done.version, done.moved) == (2, 1, True)
    assert_as_released(registry.load("models:/classify@champion", **ON_CPU), "classify", 1)
    *earlier, last = registry.history("classify")
    assert (earlier, last.action) == (before, "rollback")


@pytest.mark.parametrize("name", CACHED)
def test_the_old_cache_serves_offline(old_cache, name, assert_as_released):
    for variant in VERSIONS[name, 1][1]:
        model = registry.load(f"models:/{name}/Production", variant=variant, offline=True, **ON_CPU)
        assert model.stale
        assert_as_released(model, name)


@pytest.mark.parametrize("name", ["net", "classify", "pictures", "student"])
def test_a_pulled_folder_loads_with_its_evidence(home, name, assert_as_released, printed):
    path = home / "pulled" / name
    for variant in VERSIONS[name, 1][1]:
        assert_as_released(registry.load(path, variant=variant, **ON_CPU), name)
    assert_variants(ortship("show", path), printed[f"show-{name}-1"])


def test_a_folder_of_one_variant_loads_and_is_pulled_again(home, tmp_path, assert_as_released):
    folder = shutil.copytree(home / "pulled" / "stream-mobile", tmp_path / "model")
    assert_as_released(registry.load(folder, variant="mobile", **ON_CPU), "stream")
    ortship("pull", "models:/stream/1", "--to", folder)
    assert_as_released(registry.load(folder, variant="onnx", **ON_CPU), "stream")


@pytest.mark.parametrize("name", NAMES)
def test_pyfunc_serves_an_old_bundle_with_the_installed_code(name, assert_as_released, monkeypatch):
    # MLflow puts the bundle's code on the import path, and leaves it there.
    monkeypatch.setattr(sys, "path", list(sys.path))
    loaded = mlflow.pyfunc.load_model(f"models:/{name}/1", model_config={"variant": "onnx", **ON_CPU})
    example = loaded.input_example
    if name == "classify":
        # The release cut long texts in silence, and this tiny model reads less than its example's second sentence.
        with pytest.raises(InputError, match="limit is 24"):
            loaded.predict(example)
        assert len(loaded.get_raw_model().predict(example, truncate=True)) == 2
        example = example[:1]
    loaded.predict(example)
    assert_as_released(loaded.get_raw_model(), name, registered=False)
