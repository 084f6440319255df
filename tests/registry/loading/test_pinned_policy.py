"""Under a pinned policy, nobody who can write to the registry, the store, the cache or a folder chooses the model.

Version 1 is approved. Version 2 passes every gate, but nobody has approved it.
"""

import gc
import json
import pickle
import shutil
import sys
import tempfile

import mlflow.onnx
import mlflow.pyfunc
import onnx
import onnxruntime
import pytest

import registry
from flows.cli import main
from registry.bundle.attached import evidence_tag
from registry.bundle.evidence import CPU
from registry.bundle.files import sha256_of
from registry.bundle.manifest import parse_manifest
from registry.bundle.policy import PolicyError, read_policy
from registry.devices.nvidia import Gpu
from registry.devices.providers import TENSORRT
from registry.errors import BundleError, HostError, InputError
from registry.storage import cache
from registry.storage.reference import MANIFEST_TAG
from registry.storage.store import Store
from tests.support import devices
from tests.support.bundles import register, write_bundle
from tests.support.policies import approval_tags, said, set_policy, set_tags, sign, write_key, write_policy
from tests.support.publishing import move_in_ui, stored_file
from tests.support.versions import Shelf, assert_serves, rewrite


@pytest.fixture
def pin(shelf, tmp_path):
    """The policy names only a stage that nothing holds, which must not narrow it."""
    policy = write_policy(tmp_path, "lead", applies_to=["Staging"], file="pinned.toml")
    shelf.add(promote=False), shelf.add(scale=2, promote=False)
    sign(shelf.name, 1, tmp_path / "lead.pem")
    shelf.promote(1)
    return policy


def refused(uri, policy, reason="needs 1 approval, from lead", **options):
    with pytest.raises(PolicyError, match=reason):
        registry.load(uri, policy=policy, **options)


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def test_every_kind_of_reference_is_covered(shelf, pin, monkeypatch):
    for uri in (shelf.production, shelf.champion, f"models:/{shelf.name}/1"):
        assert_serves(registry.load(uri, policy=pin))
    assert not list(cache.bundles_folder().glob("*/onnx/*")), "it fetched a variant that it does not serve"
    shelf.promote(2)
    for uri in (shelf.production, shelf.champion, f"models:/{shelf.name}/2", f"models:/{shelf.name}/latest"):
        refused(uri, pin)
    refused(shelf.folders[2], pin)
    with pytest.raises(InputError, match="neither a model reference nor a folder"):
        registry.load(f"runs:/{shelf.run.run_id}/1/artifacts", policy=pin)
    monkeypatch.setenv("ORTSHIP_POLICY", str(pin))
    refused(shelf.champion, None)
    assert "pinned policy" in said(main, "pull", shelf.champion, "--to", "folder", ok=False)["error"]
    with pytest.raises(PolicyError):
        registry.watch(shelf.champion)


def test_it_outranks_the_registrys_policy(shelf, pin, tmp_path):
    set_policy(shelf.name, tmp_path, "intruder")
    assert_serves(registry.load(shelf.champion, policy=pin))
    with registry.watch(shelf.champion, policy=pin, interval=1e5, threads=1) as live:
        sign(shelf.name, 2, tmp_path / "intruder.pem")
        shelf.promote(2)
        assert_serves(registry.load(shelf.champion), 2)
        assert (live.refresh().state, live.version) == ("held", 1)


def test_replacing_the_files_and_their_hash_or_copying_an_approval(shelf, pin):
    set_tags(shelf.client, shelf.name, 2, approval_tags(shelf.client, shelf.name, 1))
    refused(f"models:/{shelf.name}/2", pin)
    shutil.copy(shelf.folders[2] / "int8" / "model.onnx", shelf.folders[1] / "int8")
    with pytest.raises(BundleError, match="does not match its recorded sha256"):
        registry.load(shelf.champion, policy=pin)
    shutil.copytree(shelf.folders[2], shelf.folders[1], dirs_exist_ok=True)
    set_tags(shelf.client, shelf.name, 1, {MANIFEST_TAG: sha256_of(shelf.folders[1] / "manifest.json")})
    assert_serves(registry.load(shelf.champion), 2)
    refused(shelf.champion, pin)


def test_a_listed_manifest_leaves_no_choice_among_approved_versions(shelf, pin, tmp_path, monkeypatch):
    policy = write_policy(tmp_path, "lead", manifests=[sha256_of(shelf.folders[1] / "manifest.json")], max_slowdown=1e6)
    monkeypatch.setenv("ORTSHIP_POLICY", str(policy))
    sign(shelf.name, 2, tmp_path / "lead.pem")
    assert_serves(registry.load(shelf.champion))
    shelf.promote(2)
    assert_serves(registry.load(shelf.champion, policy=pin), 2)
    refused(shelf.champion, policy, "does not list its manifest")


@pytest.mark.parametrize("pulled", [False, True])
def test_files_that_are_overwritten_after_their_check_are_not_the_ones_served(
    shelf, pin, pulled, tmp_path, monkeypatch
):
    def overwrite_and_open(*arguments, **options):
        for path in tmp_path.rglob("int8/model.onnx"):
            shutil.copyfile(shelf.folders[2] / "int8" / "model.onnx", path)
        return open_session(*arguments, **options)

    said(main, "pull", shelf.champion, "--to", "folder")
    open_session = onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "InferenceSession", overwrite_and_open)
    model = registry.load("folder" if pulled else shelf.champion, policy=pin, variant="int8")
    assert_serves(model)
    assert model.root.stat().st_mode & 0o077 == 0


def test_a_private_copy_lasts_while_a_process_holds_it_and_no_longer(shelf, pin, tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    (temporary / "ortship-checked-by-a-killed-process").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    first, second = (registry.load(shelf.champion, policy=pin) for _ in range(2))
    assert set(temporary.iterdir()) == {first.root, second.root}
    del first
    gc.collect()
    assert list(temporary.iterdir()) == [second.root]
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(HostError, match="TMPDIR"):
        registry.load(shelf.champion, policy=pin)


def test_the_cache_offline_and_in_an_outage(shelf, pin, gateway):
    registry.load(shelf.champion, policy=pin)
    assert registry.load(shelf.champion, policy=pin, offline=True).stale
    shelf.promote(2)
    registry.load(shelf.champion)  # a process with no policy shares the cache
    refused(shelf.champion, pin, offline=True)
    gateway.break_down("dead")
    refused(shelf.champion, pin, timeout=1)


def test_a_pulled_folder(shelf, pin, tmp_path):
    good, bad = tmp_path / "good", tmp_path / "bad"
    for number, folder in [(1, good), (2, bad)]:
        said(main, "pull", f"models:/{shelf.name}/{number}", "--to", folder)
    assert_serves(registry.load(good, policy=pin))
    refused(bad, pin, "then `ortship pull` again")
    approved = json.loads((good / "pulled.json").read_text())["version"]
    edit_json(bad / "pulled.json", lambda pulled: pulled.update(version=approved))
    refused(bad, pin)
    shutil.copytree(bad, good / ".incoming")
    refused(good, pin)
    edit_json(bad / "pulled.json", lambda pulled: pulled.update(foreign=True))
    refused(bad, pin, "no evidence")
    (bad / "pulled.json").unlink()
    refused(bad, pin)


@pytest.mark.slow
def test_another_model_that_the_same_key_approved(shelf, pin, server, server_artifacts, tmp_path):
    other = Shelf(server, server_artifacts, f"{shelf.name}-other")
    other.add(scale=3, promote=False)
    sign(other.name, 1, tmp_path / "lead.pem")
    other.promote(1)

    registry.load(shelf.champion, policy=pin), registry.load(other.champion, policy=pin)
    paths = {record.reference: path for path, record in cache.read_refs().items()}
    theirs = json.loads(paths[other.champion].read_text())["version"]
    edit_json(paths[shelf.champion], lambda record: record.update(version=theirs))
    refused(shelf.champion, pin, f"led to version 1 of {other.name}", offline=True)
    edit_json(paths[shelf.champion], lambda record: record["version"].update(name=shelf.name))
    refused(shelf.champion, pin, offline=True)

    said(main, "pull", other.champion, "--to", "folder")
    refused("folder", write_policy(tmp_path, "lead", models=[shelf.name]), f"admits only {shelf.name}")

    shelf.client.copy_model_version(f"models:/{other.name}/1", shelf.name)
    refused(f"models:/{shelf.name}/3", pin)
    shelf.client.delete_registered_model(shelf.name)
    shelf.client.rename_registered_model(other.name, shelf.name)
    refused(shelf.production, pin)


@pytest.mark.slow
def test_a_version_with_no_evidence_though_it_was_forced(store, tmp_path):
    register(tmp_path / "b", "m")
    model = onnx.load(tmp_path / "b" / "onnx" / "model.onnx")
    mlflow.onnx.save_model(model, tmp_path / "plain", pip_requirements=[])
    Store().client.create_model_version("m", str(tmp_path / "plain"))
    registry.promote("m", 2, alias="live", force=True, reason="mine")
    assert_serves(registry.load("models:/m@live"))
    for uri in ("models:/m@live", "models:/m/2"):
        refused(uri, write_policy(tmp_path), "no evidence")
    assert "cannot be approved" in sign("m", 2, write_key(tmp_path, "lead"), ok=False)["error"]


@pytest.mark.slow
def test_only_signed_evidence_passes_a_variant_and_a_signed_failure_stays(shelf, tmp_path):
    def unverified_engine(folder):
        rewrite(folder, lambda document: document["variants"]["int8"].update(kind="engine", status="unverified"))

    def attach(number, status):
        manifest = parse_manifest((shelf.folders[number] / "manifest.json").read_bytes())
        evidence = manifest.variants["int8"].evidence_on(CPU).replace(status=status, measured_at=f"2999 {status}")
        key, value = evidence_tag(manifest, "int8", evidence)
        set_tags(shelf.client, shelf.name, number, {key: value})
        return key

    def load(number, policy):
        return registry.load(f"models:/{shelf.name}/{number}", policy=policy)

    policy, keys = write_policy(tmp_path, "lead", "qa", approvals=2), [tmp_path / "lead.pem", tmp_path / "qa.pem"]
    shelf.add(unverified_engine, promote=False), shelf.add(promote=False)
    for key in keys:
        sign(shelf.name, 1, key), sign(shelf.name, 2, key)
    attach(1, "passed")
    assert load(1, None).manifest.variants["int8"].status == "passed"
    for key in keys:
        assert load(1, policy).manifest.variants["int8"].status == "unverified"
        assert not sign(shelf.name, 1, key)["repeated"]
    assert load(1, policy).manifest.variants["int8"].status == "passed"

    failure = attach(2, "failed")
    assert load(2, policy).variant == "onnx"
    sign(shelf.name, 2, keys[0])
    shelf.client.delete_model_version_tag(shelf.name, "2", failure)
    assert (load(2, None).variant, load(2, policy).variant) == ("int8", "onnx")


@pytest.mark.slow
def test_one_key_counts_once_however_often_it_signs(shelf, pin, tmp_path):
    (shelf.folders[1] / "note.txt").write_text("so that the second approval differs")
    sign(shelf.name, 1, tmp_path / "lead.pem")
    assert len(approval_tags(shelf.client, shelf.name, 1)) == 2
    refused(shelf.champion, write_policy(tmp_path, "lead", "qa", approvals=2), "1 more approval, from qa")


@pytest.mark.slow
def test_pickled_models_and_watches(shelf, pin, tmp_path, monkeypatch):
    said(main, "pull", shelf.champion, "--to", "folder")
    with registry.watch(shelf.champion, policy=pin, interval=1e5) as live, registry.watch(shelf.champion) as unpinned:
        sent = [pickle.dumps(item) for item in (live, live.current, registry.load("folder", policy=pin))]
        sent_unpinned = pickle.dumps(unpinned)
    shelf.promote(2)
    unapproved = [pickle.dumps(registry.load(uri)) for uri in (shelf.champion, shelf.folders[2])]
    for file in cache.bundles_folder().glob("*/int8/model.onnx"):
        shutil.copy(shelf.folders[2] / "int8" / "model.onnx", file)
    for data in sent:
        assert_serves(pickle.loads(data))
    monkeypatch.setenv("ORTSHIP_POLICY", str(pin))
    for data in (sent[0], sent_unpinned):
        with pickle.loads(data) as worker:
            assert (worker.refresh().state, worker.version) == ("held", 1)
    for data in unapproved:
        with pytest.raises(PolicyError):
            pickle.loads(data)


@pytest.mark.slow
def test_pyfunc(store, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    register(tmp_path / "1", "m"), register(tmp_path / "2", "m", scale=2)
    set_policy("m", tmp_path, "lead")
    mlflow.pyfunc.load_model("models:/m/1")  # it holds nothing yet
    sign("m", 1, tmp_path / "lead.pem")
    move_in_ui("m", 2, "Production")
    with pytest.raises(PolicyError, match="the policy of m: it needs 1 approval"):
        mlflow.pyfunc.load_model("models:/m/Production")
    move_in_ui("m", 2, "None")
    monkeypatch.setenv("ORTSHIP_POLICY", str(tmp_path / "policy.toml"))
    assert_serves(mlflow.pyfunc.load_model("models:/m/1").get_raw_model())
    with pytest.raises(PolicyError, match="pinned policy"):
        mlflow.pyfunc.load_model("models:/m/2")
    stored_file("m", 1, "code/ortship.zip").write_text("changed")
    with pytest.raises(PolicyError, match="its files differ"):
        mlflow.pyfunc.load_model("models:/m/1")


def test_tensorrt_takes_no_engine_from_the_cache(tmp_path):
    manifest, host = write_bundle(tmp_path / "b"), devices.machine(TENSORRT, gpus=(Gpu("NVIDIA L4", 89),))
    for policy in (None, read_policy(write_policy(tmp_path, "lead"))):
        [choice] = devices.select(manifest, host, device="tensorrt", policy=policy).choices
        options = choice.placement.targets["main"].providers[0][1]
        assert ("trt_engine_cache_path" in options) == (policy is None) and "trt_profile_min_shapes" in options
