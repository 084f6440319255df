"""`registry.load` against a real MLflow server."""

import logging
import traceback

import numpy as np
import pytest

import registry
from registry.errors import AccessError, BundleError, DeviceError, GateError, InputError, NotFoundError, OutageError
from registry.storage.cache import cache_home
from registry.storage.reference import MANIFEST_TAG
from tests.support.bundles import register, write_bundle
from tests.support.stores import use_store
from tests.support.versions import assert_serves, flip_bit, goes_wrong_here, rewrite, run_python


def test_loads_the_best_variant_and_downloads_nothing_else(shelf, gateway):
    shelf.add()
    model = registry.load(shelf.production)
    assert_serves(model)
    assert (model.version, model.variant, model.provider) == (1, "int8", "CPUExecutionProvider")
    assert model.has_evidence and not model.stale
    golden = [f"golden/00{index}.safetensors" for index in range(3)]
    assert gateway.downloads == dict.fromkeys(["manifest.json", "int8/model.onnx", *golden], 1)
    registry.load(shelf.champion)
    assert set(gateway.downloads.values()) == {1}


def test_a_failed_variant_is_passed_over_and_refused_by_name(tmp_path):
    write_bundle(tmp_path, broken=["int8"])
    model = registry.load(tmp_path)
    assert model.variant == "onnx"
    assert any(reason.startswith("int8 on cpu: it is failed") for reason in model.passed_over)
    with pytest.raises(GateError, match="int8 failed"):
        registry.load(tmp_path, variant="int8")


def test_replay_moves_to_the_next_variant_and_says_why(shelf, caplog):
    shelf.add(goes_wrong_here("int8"))
    model = registry.load(shelf.production)
    assert model.variant == "onnx"
    assert_serves(model)
    assert "int8 on cpu: golden replay failed on this host: worst relative L2" in model.passed_over[-1]
    assert model.passed_over[-1] in caplog.text
    with pytest.raises(GateError, match=r"\(version 1\) cannot be served here. int8 on cpu: golden replay failed"):
        registry.load(shelf.production, variant="int8")


def test_nothing_is_served_when_no_variant_replays(tmp_path):
    write_bundle(tmp_path / "b")
    goes_wrong_here("int8", "onnx")(tmp_path / "b")
    with pytest.raises(GateError, match=r"int8 on cpu: golden replay.*onnx on cpu: golden replay"):
        registry.load(tmp_path / "b")


def test_a_bundle_without_golden_samples_is_not_served(tmp_path):
    write_bundle(tmp_path)
    rewrite(tmp_path, lambda manifest: manifest["graphs"]["main"].update(golden=[]))
    with pytest.raises(GateError, match="no golden sample"):
        registry.load(tmp_path)


def test_a_failed_onnx_is_refused_though_promoted(shelf):
    shelf.add(broken=["onnx"])
    with pytest.raises(GateError, match=r"\(version 1\): its onnx variant is failed"):
        registry.load(shelf.production, variant="int8")


def test_an_edited_manifest_is_refused(shelf):
    shelf.add(broken=["onnx"])
    rewrite(shelf.folders[1], lambda manifest: manifest["variants"]["onnx"].update(status="passed"))
    with pytest.raises(BundleError, match=r"manifest\.json does not match the sha256 that the version pins"):
        registry.load(shelf.production)
    shelf.client.set_model_version_tag(shelf.name, 1, MANIFEST_TAG, "../../elsewhere")
    with pytest.raises(BundleError, match="is not a sha256"):
        registry.load(shelf.production)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"variant": "int4"}, InputError, "This version has: onnx, int8"),
        ({"device": "tpu"}, InputError, "is not a device"),
        ({"device": "dml"}, DeviceError, "dml"),
        ({"threads": 0}, InputError, "threads must be"),
    ],
)
def test_bad_options(tmp_path, options, error, message):
    write_bundle(tmp_path)
    with pytest.raises(error, match=message):
        registry.load(tmp_path, **options)


@pytest.mark.parametrize("uri", ["student", "", None, "https://ann:s3cret@host/model"])
def test_neither_a_reference_nor_a_folder(uri, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="Write models:/NAME/STAGE") as raised:
        registry.load(uri)
    assert "s3cret" not in str(raised.value)


@pytest.mark.slow
def test_a_published_version_and_its_copy_load_but_not_without_the_pin(server, shelf, tmp_path):
    register(tmp_path / "bundle", shelf.name)
    shelf.client.copy_model_version(f"models:/{shelf.name}/1", f"{shelf.name}-copy")
    model = registry.load(f"models:/{shelf.name}-copy/1")
    assert_serves(model)
    assert model.manifest.variants["int8"].evidence
    shelf.client.delete_model_version_tag(f"{shelf.name}-copy", 1, MANIFEST_TAG)
    with pytest.raises(BundleError, match="lacks the tag"):
        registry.load(f"models:/{shelf.name}-copy/1")


NEW_PROCESS = """
import json, sys
import numpy as np
import registry
model = registry.load(sys.argv[1], timeout=0.5)
print(json.dumps([model.version, model.stale, model.run({"x": np.ones((1, 8), "float32")})["y"].tolist()]))
"""


@pytest.mark.parametrize("fault", ["dead", "hang", 503])
@pytest.mark.slow
def test_a_new_process_serves_the_last_good_version_through_an_outage(shelf, gateway, fault):
    shelf.add()
    expected = registry.load(shelf.production).run({"x": np.ones((1, 8), "float32")})["y"].tolist()
    shelf.add(goes_wrong_here("int8", "onnx"))
    with pytest.raises(GateError):
        registry.load(shelf.production)
    gateway.break_down(fault)
    answer, warning = run_python(NEW_PROCESS, shelf.production)
    assert answer == [1, True, expected]
    assert "Falling back on version 1 from the cache, which may be stale" in warning


def test_a_load_sends_the_token_and_warns_of_a_shared_stage(shelf, gateway, monkeypatch, caplog):
    shelf.add()
    shelf.promote(shelf.add(scale=2, promote=False), archive=False)
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "t0ken")
    assert registry.load(shelf.production).version == 2
    assert "is held by versions 1, 2" in caplog.text
    assert gateway.authorizations == {"Bearer t0ken"}


def test_an_outage_of_the_artifact_store_also_falls_back(shelf, gateway):
    shelf.add()
    registry.load(shelf.production)
    shelf.add(scale=2)
    gateway.file_faults["model.onnx"] = [503] * 3
    model = registry.load(shelf.production)
    assert (model.version, model.stale) == (1, True)
    assert_serves(model)


def test_an_outage_with_a_cold_or_damaged_cache_is_an_error(shelf, gateway):
    shelf.add()
    root = registry.load(shelf.production).root
    gateway.die()
    with pytest.raises(OutageError, match="The cache holds no earlier version"):
        registry.load(shelf.champion)
    flip_bit(root / "int8/model.onnx")
    with pytest.raises(OutageError, match=r"int8/model\.onnx is damaged in the cache"):
        registry.load(shelf.production)


@pytest.mark.parametrize("status", [401, 403])
def test_not_allowed_is_an_answer(shelf, gateway, status):
    shelf.add()
    registry.load(shelf.production)
    gateway.fault = status
    with pytest.raises(AccessError, match="Check the credentials"):
        registry.load(shelf.production)


def test_not_found_is_an_answer(shelf):
    shelf.add()
    registry.load(shelf.champion)
    shelf.client.delete_registered_model_alias(shelf.name, "champion")
    with pytest.raises(NotFoundError):
        registry.load(shelf.champion)


def test_offline_asks_only_the_cache_and_applies_the_same_checks(shelf, gateway, monkeypatch):
    shelf.add(goes_wrong_here("int8"))
    registry.load(shelf.production)
    shelf.add(scale=2)
    gateway.authorizations.clear()
    monkeypatch.setenv("ORTSHIP_OFFLINE", "1")
    for uri in (shelf.production, f"models:/{shelf.name}/1"):
        model = registry.load(uri)
        assert (model.version, model.variant, model.stale) == (1, "onnx", True)
    with pytest.raises(NotFoundError, match="this load is offline"):
        registry.load(shelf.champion)
    flip_bit(model.root / "manifest.json")
    with pytest.raises(NotFoundError, match=r"manifest\.json is damaged in the cache"):
        registry.load(shelf.production)
    assert not gateway.authorizations, "a request was made"
    assert registry.load(shelf.production, offline=False).version == 2


def test_credentials_reach_the_server_and_nothing_else(shelf, gateway, monkeypatch, caplog):
    shelf.add()
    caplog.set_level(logging.DEBUG)
    use_store(monkeypatch, gateway.url.replace("://", "://ann:s3cret@"))
    gateway.file_faults["model.onnx"] = [503]
    registry.load(shelf.production)
    assert gateway.authorizations == {"Basic YW5uOnMzY3JldA=="}
    gateway.die()
    use_store(monkeypatch, gateway.url.replace("://", "://ann:s3cret-rotated@"))
    assert registry.load(shelf.production).stale
    with pytest.raises(OutageError) as raised:
        registry.load(shelf.champion)
    paths = list(cache_home().rglob("*"))
    written = [*map(str, paths), *(path.read_text(errors="replace") for path in paths if path.is_file())]
    assert "s3cret" not in "".join([caplog.text, *traceback.format_exception(raised.value), *written])
