import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import registry
from registry.errors import BundleError, GateError, InputError, NotFoundError
from registry.evidence import shadow
from registry.operations import promote as promotion
from registry.operations.promote import RefusedError
from registry.storage.reference import MANIFEST_TAG
from registry.storage.store import Store
from tests.support.publishing import add_version, add_versions, move_in_ui, slowed, stored_file

pytestmark = pytest.mark.usefixtures("store")
SLOTS = [({"stage": "production"}, "models:/m/Production"), ({"alias": "champion"}, "models:/m@champion")]


def holder(uri):
    return Store().resolve(uri).number


def outcomes(done):
    return {check.name: check.outcome for check in done.checks}


def refusal(version, **options):
    """Promote version 1, and return why `version` may not follow it."""
    registry.promote("m", 1, alias="a")
    with pytest.raises(RefusedError) as caught:
        registry.promote("m", version, alias="a", **options)
    assert holder("models:/m@a") == 1
    return str(caught.value)


@pytest.mark.parametrize(("slot", "uri"), SLOTS)
def test_an_older_version_with_other_outputs_becomes_the_one_that_loads(tmp_path, slot, uri):
    add_version(tmp_path / "1", "m"), add_version(tmp_path / "2", "m", seed=1)
    with warnings.catch_warnings():
        warnings.simplefilter("error", FutureWarning)
        registry.promote("m", "latest", **slot)
        done = registry.promote("m", 1, **slot)
    assert (done.previous, done.moved, registry.load(uri).version) == (2, True, 1)
    assert outcomes(done) == dict.fromkeys(["gates", "files", "signature", "speed"], "passed") | {
        "task metric": "skipped"
    }


def test_promoting_the_holder_again_only_clears_the_stage_of_others(tmp_path):
    add_versions(tmp_path / "b", "m", 2)
    move_in_ui("m", 1, "Production"), move_in_ui("m", 2, "Production")
    assert not registry.promote("m", 2, stage="Production").moved
    assert [version.stage for version in Store().versions("m")] == ["Archived", "Production"]


def test_a_failed_version_cannot_be_forced_but_can_be_retired(tmp_path):
    add_version(tmp_path / "1", "m", broken=["onnx"])
    with pytest.raises(GateError, match="onnx variant is failed"):
        registry.promote("m", 1, stage="Production", force=True, reason="please")
    assert registry.promote("m", 1, stage="archived").moved


def test_a_failed_optional_variant_blocks_nothing(tmp_path):
    add_version(tmp_path / "1", "m"), add_version(tmp_path / "2", "m", broken=["int8"])
    registry.promote("m", 1, alias="a")
    assert registry.promote("m", 2, alias="a").moved


def test_a_damaged_stored_file_is_found_behind_a_good_cached_one(tmp_path):
    add_version(tmp_path / "1", "m")
    assert registry.load("models:/m/1").variant == "int8"
    path = stored_file("m", 1, "int8/model.onnx")
    path.write_bytes(path.read_bytes()[:-1] + b"\xff")
    with pytest.raises(BundleError, match=r"int8/model\.onnx"):
        registry.promote("m", 1, alias="a", force=True, reason="please")
    assert registry.history("m") == []


def test_a_broken_holder_does_not_block_its_repair(tmp_path):
    add_version(tmp_path / "1", "m"), add_version(tmp_path / "2", "m", broken=["onnx"])
    move_in_ui("m", 2, "Production")
    assert outcomes(registry.promote("m", 1, stage="Production"))["side by side"] == "skipped"
    assert holder("models:/m/Production") == 1


def test_another_signature_is_refused_until_forced_for_a_reason(tmp_path):
    add_version(tmp_path / "1", "m"), add_version(tmp_path / "2", "m", input_name="z")
    assert "input 'x' is gone" in refusal(2, dry_run=True)
    with pytest.raises(InputError, match="needs a reason"):
        registry.promote("m", 2, alias="a", force=True, reason=" ")
    registry.promote("m", 2, alias="a", force=True, reason="callers are updated")
    move = registry.history("m")[-1]
    assert (move.version, move.reason) == (2, "callers are updated")
    assert "input 'x' is gone" in move.overrode[0]


def test_a_drop_in_a_shared_metric_is_refused(tmp_path):
    add_version(tmp_path / "1", "m", metrics={"spearman": 82.0})
    add_version(tmp_path / "2", "m", metrics={"spearman": 81.9})
    assert "spearman 82 (onnx) to 81.9 (onnx) is a drop" in refusal(2)
    assert outcomes(registry.promote("m", 2, alias="a", max_drop=0.2))["task metric"] == "passed"


def on_data(name):
    return lambda _, manifest: manifest.replace(metric_data=name)


@pytest.mark.parametrize(
    ("data", "metrics"),
    [
        ("harder", {"f1": 90.0, "recall": 90.0}),
        (None, {"f1": 90.0, "recall": 90.0}),
        (None, None),
        ("tiny", {"f1": 90.0}),
    ],
)
def test_a_metric_that_cannot_be_compared_has_not_passed(tmp_path, data, metrics):
    add_version(tmp_path / "1", "m", metrics={"f1": 82.0, "recall": 82.0})
    add_version(tmp_path / "2", "m", on_data(data), metrics=metrics)
    assert "cannot be compared" in refusal(2, max_drop=100)


def test_a_recipes_own_metric_is_taken_at_its_word_until_it_is_gone(tmp_path):
    for number, metrics in enumerate([{"mine": 1.0}, None, {"mine": 2.0}]):
        add_version(tmp_path / str(number), "m", on_data(None), metrics=metrics)
    assert "has a score for mine and this version has none" in refusal(2)
    assert outcomes(registry.promote("m", 3, alias="a", max_slowdown=100))["task metric"] == "passed"


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_a_drop_in_the_variant_that_a_device_loads_is_refused(tmp_path, device):
    def worse_int8(_, manifest):
        int8 = manifest.variants["int8"]
        int8 = int8.replace(evidence=(int8.evidence[0].replace(metrics={"f1": 70.0}),))
        preference = dict.fromkeys(manifest.preference, ("onnx",)) | {device: ("int8", "onnx")}
        return manifest.replace(variants=manifest.variants | {"int8": int8}, preference=preference)

    add_version(tmp_path / "1", "m", metrics={"f1": 82.0})
    add_version(tmp_path / "2", "m", worse_int8, metrics={"f1": 82.0})
    assert "to 70 (int8) is a drop" in refusal(2)


def shadowed(number, name, mean):
    pin = Store().resolve(f"models:/m/{number}").tags[MANIFEST_TAG]
    evidence = shadow.ShadowEvidence(
        format=1,
        manifest_sha256=pin,
        holder=shadow.Traffic(name="m", version=1, variant="onnx"),
        candidate=shadow.Traffic(name="m", version=number, variant="onnx"),
        requests=50,
        items=50,
        errors={},
        agreement=shadow.Agreed(name=name, mean=mean, worst=0, count=50),
        cpu="any",
        measured_at="2026-01-01T00:00:00Z",
    )
    Store().client.set_model_version_tag("m", str(number), f"{evidence.TAG_PREFIX}a", evidence.model_dump_json())


@pytest.mark.slow
def test_disagreement_on_most_shadow_traffic_is_refused(tmp_path):
    add_versions(tmp_path / "b", "m", 2)
    for name, mean in [("same best label", 0.4), ("rank correlation", -0.2), ("entity F1", 0.1), ("cosine", 0.6)]:
        shadowed(2, name, mean)
        assert "shadow: it disagreed on most requests" in refusal(2)
    shadowed(2, "same best label", 0.6)
    assert outcomes(registry.promote("m", 2, alias="a", max_slowdown=100))["shadow"] == "passed"


def test_a_metric_speaks_for_a_candidate_that_disagreed_but_a_loosened_limit_does_not(tmp_path):
    for number, score in enumerate([80.0, 10.0, 90.0], 1):
        add_version(tmp_path / str(number), "m", metrics={"f1": score})
        shadowed(number, "same best label", 0.1)
    assert "shadow: it disagreed" in refusal(2, max_drop=100)
    assert registry.promote("m", 3, alias="a", max_slowdown=100).moved


def test_the_history_holds_each_outcome_and_each_loosened_limit_within_a_tag(tmp_path):
    names = [f"{index}-{'long' * 100}" for index in range(3)]
    add_version(tmp_path / "1", "m", input_name="x" * 400, metrics=dict.fromkeys(names, 80.0))
    add_version(tmp_path / "2", "m", metrics=dict.fromkeys(names, 10.0))
    registry.promote("m", 1, alias="a", max_drop=0, max_slowdown=1)
    done = registry.promote("m", 2, alias="a", max_drop=float("inf"), max_slowdown=9, force=True, reason="\a" * 550)
    first, second = registry.history("m")
    assert (first.loosened, second.loosened) == ((), ("max_slowdown=9", "max_drop=inf"))
    assert outcomes(second) == outcomes(done)
    assert max(map(len, Store().client.get_registered_model("m").tags.values())) <= 5000


def test_a_slowdown_that_the_record_hides_is_refused(tmp_path):
    add_version(tmp_path / "1", "m"), add_version(tmp_path / "2", "m", slowed)
    assert "times version 1's time, side by side, with a margin of 1.25" in refusal(2)


def test_vectors_that_cannot_share_an_index_are_refused(tmp_path):
    for number, seed in enumerate([0, 1, 0]):
        add_version(tmp_path / str(number), "m", encoder=True, seed=seed)
    assert "index: its vectors differ" in refusal(2)
    assert outcomes(registry.promote("m", 3, alias="a", max_slowdown=100))["index"] == "passed"


def test_a_dry_run_changes_nothing(tmp_path):
    add_version(tmp_path / "1", "m")
    assert not registry.promote("m", 1, stage="Staging", dry_run=True).moved
    assert Store().client.get_registered_model("m").tags == {}
    assert Store().resolve("models:/m/1").stage == "None"


def test_bad_arguments_are_named(tmp_path):
    add_version(tmp_path / "1", "m")
    cases = [
        (("m", 1), {}, "either a stage or an alias"),
        (("m", 1), {"stage": "prod"}, "not a stage"),
        (("m", 1), {"alias": "Latest"}, "reserves"),
        (("m", 1), {"alias": "a b"}, "cannot be an alias"),
        (("m", "one"), {"alias": "a"}, "not a version"),
        (("m", 1), {"alias": "a", "max_slowdown": float("nan")}, "at least 1"),
        (("m", 1), {"alias": "a", "reason": "x" * 1001}, "at most 1000"),
        (("m", 9), {"alias": "a"}, "no such version"),
        (("other", 1), {"alias": "a"}, "no model named"),
    ]
    for arguments, options, message in cases:
        with pytest.raises(registry.RegistryError, match=message):
            registry.promote(*arguments, **options)


@pytest.mark.parametrize(("slot", "uri"), SLOTS)
def test_each_rollback_goes_one_further_back(tmp_path, slot, uri):
    for number in add_versions(tmp_path / "b", "m", 3):
        registry.promote("m", number, **slot)
    assert (registry.rollback("m", dry_run=True, **slot).version, holder(uri)) == (2, 3)
    assert (registry.rollback("m", **slot).version, holder(uri)) == (2, 2)
    assert (registry.rollback("m", **slot).version, holder(uri)) == (1, 1)
    with pytest.raises(NotFoundError, match="no earlier holder"):
        registry.rollback("m", **slot)


def test_rollback_refuses_a_previous_holder_that_is_damaged_or_deleted(tmp_path):
    for number in (1, 2):
        move_in_ui("m", add_version(tmp_path / str(number), "m"), "Production")
    stored_file("m", 1, "onnx/model.onnx").write_bytes(b"")
    with pytest.raises(BundleError, match="ortship promote m VERSION --stage Production"):
        registry.rollback("m", stage="Production")
    registry.promote("m", 2, stage="Production")
    Store().client.delete_model_version("m", "1")
    with pytest.raises(NotFoundError, match="version 1, which has been deleted"):
        registry.rollback("m", stage="Production")


def test_rolling_staging_back_never_empties_production(tmp_path):
    add_version(tmp_path / "1", "m")
    registry.promote("m", 1, stage="Staging"), registry.promote("m", 1, stage="Production")
    with pytest.raises(GateError, match="would have to leave Production"):
        registry.rollback("m", stage="Staging")


def meeting_before_the_move(monkeypatch):
    """Hold two threads until both have made their checks against the same holder."""
    barrier, waited, move = threading.Barrier(2), set(), promotion.sole_mover

    def late_move(*arguments):
        if threading.get_ident() not in waited:
            waited.add(threading.get_ident())
            barrier.wait(60)
        return move(*arguments)

    monkeypatch.setattr(promotion, "sole_mover", late_move)


@pytest.mark.parametrize(("slot", "uri"), SLOTS)
@pytest.mark.slow
def test_two_promotions_at_once_leave_one_holder_and_a_true_history(tmp_path, monkeypatch, slot, uri):
    add_versions(tmp_path / "b", "m", 2)
    meeting_before_the_move(monkeypatch)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda number: registry.promote("m", number, **slot), [1, 2]))
    first, second = registry.history("m")
    assert (first.previous, second.previous, second.version) == (None, first.version, holder(uri))
    assert [version.stage for version in Store().versions("m")].count("Production") == ("stage" in slot)


def test_two_rollbacks_at_once_go_back_one_version(tmp_path, monkeypatch):
    for number in add_versions(tmp_path / "b", "m", 3):
        move_in_ui("m", number, "Production")
    meeting_before_the_move(monkeypatch)
    with ThreadPoolExecutor(2) as pool:
        errors = [done.exception() for done in [pool.submit(registry.rollback, "m", stage="Production") for _ in "ab"]]
    assert [str(error).count("changed hands") for error in errors if error] == [1]
    assert holder("models:/m/Production") == 2


def test_an_encoder_whose_tokenizer_does_not_load_is_refused(tmp_path):
    def unknown_tokenizer(folder, manifest):
        return manifest.replace(text=manifest.text.replace(tokenizer="of-a-later-release"))

    add_version(tmp_path / "1", "m", encoder=True), add_version(tmp_path / "2", "m", unknown_tokenizer, encoder=True)
    assert "load:" in refusal(2)


@pytest.mark.parametrize("arguments", [{"stage": 1}, {"alias": 1}, {"alias": "a", "reason": None}])
def test_arguments_that_are_not_text_are_refused(arguments):
    with pytest.raises(InputError, match="must be strings"):
        registry.promote("m", 1, **arguments)


def test_a_rollback_says_whether_watches_will_hold_it(tmp_path):
    def saved_by_sentence_transformers(folder, manifest):
        return manifest.replace(text=manifest.text.replace(prompts={"query": "", "document": ""}))

    add_version(tmp_path / "1", "m", encoder=True, seed=1), add_version(tmp_path / "2", "m", encoder=True)
    add_version(tmp_path / "3", "m", saved_by_sentence_transformers, encoder=True)
    for number in (1, 2, 3):
        move_in_ui("m", number, "Production")
    with registry.watch("models:/m/Production", interval=600) as live:
        assert registry.rollback("m", stage="Production").held_by_watches == []
        assert (live.refresh().state, live.version) == ("current", 2)
        assert "its vectors differ" in registry.rollback("m", stage="Production").held_by_watches[0]
        assert (live.refresh().state, live.version) == ("held", 2)


def test_an_encoder_is_not_replaced_unasked_when_its_vectors_could_not_be_compared(tmp_path):
    add_version(tmp_path / "1", "m", encoder=True), add_version(tmp_path / "2", "m", encoder=True, seed=1)
    move_in_ui("m", 1, "Production")
    stored_file("m", 1, "int8/model.onnx").write_bytes(b"")
    with pytest.raises(RefusedError, match="the vectors were not compared"):
        registry.promote("m", 2, stage="Production")
