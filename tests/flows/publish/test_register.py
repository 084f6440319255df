import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import mlflow.pyfunc
import pytest
from mlflow.artifacts import list_artifacts, load_text

import registry
from flows.cli import main
from flows.publish.register import check_name, keep_evidence
from flows.publish.tracking import export_run
from registry.bundle.manifest import Source
from registry.errors import BundleError, GateError, InputError
from registry.storage.reference import MANIFEST_TAG
from registry.storage.store import Store
from tests.support.bundles import feeds, register, write_bundle
from tests.support.policies import said, set_policy, sign
from tests.support.publishing import AWKWARD_NAME, awkward, publish_folder, publish_version, searched

CHECKOUT = Path(__file__).parents[3]

# Forked children share one import of MLflow, and have not yet opened the store.
FORKING = """
import os, pathlib, signal, sys
import mlflow.store.model_registry.sqlalchemy_store, mlflow.store.tracking.sqlalchemy_store
from mlflow import MlflowClient
from tests.support.publishing import publish_folder

def publish(folder, killed_at):
    if killed_at:
        setattr(MlflowClient, killed_at, lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
    publish_folder(pathlib.Path(folder), "m")
    os._exit(0)

children = [os.fork() or publish(*job.split(":")) for job in sys.argv[1:]]
print([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children])
"""


def publish_at_once(tmp_path, killed_at):
    """One process for each entry, killed on reaching the call that it names; return their exit codes."""
    write_bundle(tmp_path / "b")
    jobs = [f"{shutil.copytree(tmp_path / 'b', tmp_path / str(n))}:{call}" for n, call in enumerate(killed_at)]
    environment = os.environ | {"PYTHONPATH": str(CHECKOUT)}
    done = subprocess.run([sys.executable, "-c", FORKING, *jobs], env=environment, capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    return json.loads(done.stdout)


def assert_whole(version):
    assert registry.promote("m", version, alias="a", dry_run=True).checks[1].outcome == "passed"
    assert registry.load(f"models:/m/{version}").run(feeds())["y"].shape == (2, 8)


@pytest.mark.slow
def test_four_exports_at_once_on_a_fresh_store_give_four_whole_versions(store, tmp_path):
    (tmp_path / "mlflow.db").unlink()
    assert publish_at_once(tmp_path, [""] * 4) == [0] * 4
    assert [version.number for version in Store().versions("m")] == [1, 2, 3, 4]
    for version in range(1, 5):
        assert_whole(version)


@pytest.mark.slow
def test_a_kill_at_any_stage_leaves_no_half_version(store, tmp_path):
    # This one goes first and alone, since it would skip its call once another had made the model.
    assert publish_at_once(tmp_path / "first", ["create_registered_model"]) == [-signal.SIGKILL]
    before = ["log_outputs", "log_artifact", "log_model_artifacts", "create_model_version"]
    assert publish_at_once(tmp_path, [*before, "update_model_version"]) == [-signal.SIGKILL] * 5
    [survivor] = Store().versions("m")  # the last was killed once it had registered
    assert survivor.description.startswith("PASSED")
    assert publish_folder(tmp_path / "0", "m") == 2
    assert_whole(1), assert_whole(2)


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[::-1])])
def test_a_file_that_went_missing_or_changed_stops_the_export(store, tmp_path, damage):
    write_bundle(tmp_path / "b")
    damage(tmp_path / "b" / "int8" / "model.onnx")
    with pytest.raises(BundleError, match=r"int8/model\.onnx"):
        publish_folder(tmp_path / "b", "m")
    assert Store().versions("m") == []


def test_the_run_holds_the_report_and_every_candidate(store, tmp_path):
    publish_version(tmp_path / "b", "m", searched)
    run_id = Store().resolve("models:/m/1").run_id
    files = {file.path for file in list_artifacts(run_id=run_id)}
    assert files == {"report.html", "manifest.json", "int8-search.svg", "int8-search.json"}
    candidates = json.loads(load_text(f"runs:/{run_id}/int8-search.json"))
    assert [candidate["name"] for candidate in candidates] == ["dynamic", "static", "blockwise"]
    latencies = Store().client.get_metric_history(run_id, "search.int8.latency_ms")
    assert sorted((metric.step, metric.value) for metric in latencies) == [(1, 2.0), (2, 1.5), (4, 2.0)]
    shown = Store().client.get_run(run_id).data.metrics
    assert (shown["search.int8.latency_ms"], shown["search.int8.chosen"]) == (2.0, 1)


def test_a_failed_export_keeps_its_evidence_and_gets_no_version(store, tmp_path):
    manifest = write_bundle(tmp_path / "b", broken=["onnx"])
    with pytest.raises(RuntimeError), export_run(Store(), "m", {}) as run_id:
        keep_evidence(Store(), run_id, manifest)
        raise RuntimeError
    run = Store().client.get_run(run_id)
    assert (run.info.status, run.data.metrics["onnx.passed"]) == ("FAILED", 0)
    assert run.data.metrics["onnx.rel_l2_worst"] == pytest.approx(2)
    assert "FAILED: onnx has not passed" in load_text(f"runs:/{run_id}/report.html")
    assert not Store().client.search_registered_models()


def test_a_registry_that_cannot_reach_the_files_says_what_to_do(store, shared_server, name, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", shared_server)
    with pytest.raises(InputError, match="straight to S3"):
        register(tmp_path / "b", name)
    assert Store().versions(name) == []


@pytest.mark.slow
def test_an_awkward_name_reaches_its_own_versions_only(server, name, tmp_path):
    register(tmp_path / "other", name)
    assert publish_version(tmp_path / "b", name + AWKWARD_NAME, awkward) == 1
    registry.promote(name + AWKWARD_NAME, 1, stage="Production")
    assert registry.load(f"models:/{name}{AWKWARD_NAME}/Production").name == name + AWKWARD_NAME
    assert (len(registry.history(name + AWKWARD_NAME)), registry.history(name)) == (1, [])


@pytest.mark.parametrize("bad", ["", " ", "a/b", "a:b", "a@b", "a?b", "a#b", "a\x1b[31m", "a\n", " a", "..", "x" * 201])
def test_a_name_that_could_not_be_loaded_is_refused(bad):
    with pytest.raises(InputError, match="Choose another name") as caught:
        check_name(bad)
    assert "\x1b" not in str(caught.value)


def press_register(name, model_id):
    """The call that the UI's "Register model" makes."""
    Store().client.create_model_version(name, f"models:/{model_id}", model_id=model_id)


@pytest.mark.slow
def test_a_version_made_from_a_variants_row_is_passed_over_and_points_to_the_bundle(server, name, tmp_path, caplog):
    register(tmp_path / "b", name)
    client = Store().client
    [row] = client.search_logged_models(["0"], f"name = '{name} v1 int8'")
    assert row.tags["ortship.bundle"] == f"models:/{name}/1"
    press_register(name, row.model_id)
    with pytest.raises(BundleError, match=f"variant int8, which holds only metrics.* are in models:/{name}/1"):
        registry.load(f"models:/{name}/2")
    assert registry.load(f"models:/{name}/latest").version == 1
    assert f"ortship delete {name} 2" in caplog.text
    assert said(main, "delete", name, "--keep", 1, "--yes")["deleted"] == [2]
    assert client.get_logged_model(row.model_id).metrics


def test_a_version_names_the_run_that_trained_it_and_its_hub_model(store, tmp_path):
    training = Store().client.create_run("0").info.run_id
    source = Source(kind="pretrained", name="owner/model", revision="0123abc", run_id=training)
    publish_version(tmp_path / "b", "m", lambda folder, manifest: manifest.replace(source=source))
    version = Store().resolve("models:/m/1")
    found = [version.tags[f"ortship.{key}"] for key in ("training_run", "hub_id", "hub_revision")]
    assert found == [training, "owner/model", "0123abc"]
    assert f"(#/experiments/0/runs/{training})" in version.description


@pytest.mark.slow
def test_a_version_from_the_bundles_register_button_loads_and_obeys_the_policy(server, name, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    publish_version(tmp_path / "bundle", name)
    client, other = Store().client, f"{name}-other"
    model_id = client.get_model_version(name, "1").source.removeprefix("models:/")
    press_register(name, model_id)
    model = registry.load(f"models:/{name}/latest")
    assert (model.version, model.variant) == (2, "int8")
    registry.promote(name, 2, alias="live")  # It also writes the version's page and tags.
    assert (
        client.get_model_version(name, "2").tags[MANIFEST_TAG] == client.get_model_version(name, "1").tags[MANIFEST_TAG]
    )

    client.delete_logged_model_tag(model_id, MANIFEST_TAG)  # as earlier releases left it
    client.create_registered_model(other)
    set_policy(other, tmp_path, "lead")
    press_register(other, model_id)
    client.set_registered_model_alias(other, "live", "1")
    for load in (registry.load, mlflow.pyfunc.load_model):
        with pytest.raises(GateError, match="needs 1 approval"):
            load(f"models:/{other}@live")
    sign(other, 1, tmp_path / "lead.pem")
    assert registry.load(f"models:/{other}@live").has_evidence
    assert not any(row["hash_changed"] for row in said(main, "history", other)["history"])
