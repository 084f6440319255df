import json
import shutil

import mlflow
import pytest
from click.testing import CliRunner

import registry
from flows.cli import main
from registry.bundle.attached import evidence_tag
from registry.bundle.files import describe_folder
from registry.storage.store import Store
from registry.storage.transfer import StoredFiles
from tests.support.bundles import feeds
from tests.support.policies import set_policy, sign
from tests.support.publishing import publish_version, stored_file
from tests.support.stores import use_store
from tests.support.versions import assert_serves, flip_bit

pytestmark = pytest.mark.slow

EARLIER_APPROVAL = "ortship.approval.0123abcd.1"
APPROVAL = f"mlflow.{EARLIER_APPROVAL}"


def copy(*words):
    result = CliRunner().invoke(main, ["copy", *words, "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


@pytest.fixture
def source(store, tmp_path, name):
    publish_version(tmp_path / "bundle", name)
    return Store()


def attach_evidence(store, name, measured_at):
    manifest = registry.load(f"models:/{name}/1").manifest
    evidence = manifest.variants["int8"].evidence[0].replace(measured_at=measured_at)
    key, value = evidence_tag(manifest, "int8", evidence)
    store.client.set_model_version_tag(name, "1", key, value)
    return key, value


def test_a_copy_on_another_registry_is_whole_and_stands_alone(source, shared_server, name, tmp_path, monkeypatch):
    key, value = attach_evidence(source, name, "2030-01-01T00:00:00Z")
    source.client.set_model_version_tag(name, "1", "ortship.shadow.1", "beside a version that the target lacks")
    source.client.update_model_version(name, "1", source.resolve(f"models:/{name}/1").description + "\n\nOur note.")
    done = copy(f"models:/{name}/latest", "--to", shared_server)
    assert (done["uri"], done["reused"]) == (f"models:/{name}/1", False)

    target = Store(shared_server, shared_server)
    version = target.resolve(done["uri"])
    assert version.tags[key] == value and not any("shadow" in tag for tag in version.tags)
    assert version.tags["ortship.copied_from"] == f"models:/{name}/1 at {source.address}"
    assert version.description.endswith("Our note.") and version.description.count(version.run_id) == 2
    assert "report.html" in [entry.path for entry in target.client.list_artifacts(version.run_id)]
    for file in describe_folder(tmp_path / "bundle", tmp_path / "bundle"):
        StoredFiles(target, version).check(file)

    # A repeat adds what the source has gained, and no version.
    source.client.set_model_version_tag(name, "1", EARLIER_APPROVAL, "signed")
    _, newer = attach_evidence(source, name, "2031-01-01T00:00:00Z")
    assert copy(f"models:/{name}/1", "--to", shared_server)["reused"]
    [version] = target.versions(name)
    assert (version.tags[APPROVAL], version.tags[key]) == ("signed", newer)

    shutil.rmtree(stored_file(name, 1, ""))
    use_store(monkeypatch, shared_server)
    monkeypatch.setenv("ORTSHIP_CACHE", str(tmp_path / "another-cache"))
    assert_serves(registry.load(done["uri"]))
    assert "y" in mlflow.pyfunc.load_model(done["uri"]).predict(feeds())


def test_another_name_gets_files_of_its_own_and_damage_is_never_passed_on(source, name):
    source.client.set_model_version_tag(name, "1", APPROVAL, "signed")
    assert copy(f"models:/{name}/1", "--name", "other")["version"] == 1
    assert APPROVAL not in source.resolve("models:/other/1").tags

    flip_bit(stored_file("other", 1, "int8/model.onnx"))
    assert "does not match its recorded sha256" in copy("models:/other/1", "--name", "third")["error"]
    assert "third" not in source.names()
    assert copy(f"models:/{name}/1", "--name", "other")["version"] == 2


def test_a_copy_that_fails_leaves_no_version_and_no_files(source, name, tmp_path, monkeypatch):
    upload = mlflow.MlflowClient.log_model_artifacts

    def cut_off(*arguments):
        upload(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(mlflow.MlflowClient, "log_model_artifacts", cut_off)
    assert copy(f"models:/{name}/1", "--name", "other")["kind"] == "interrupted"
    assert source.names() == [name]
    assert len(list((tmp_path / "mlruns").rglob("MLmodel"))) == 1


@pytest.mark.parametrize("words", [[], ["--to", ""], ["--name", "a/b"]])
def test_a_copy_needs_a_place_to_go(store, words):
    assert copy("models:/m/1", *words)["kind"] in ("usage", "input")


def test_an_approval_holds_in_the_new_registry_and_its_history_names_it(
    source, shared_server, name, tmp_path, monkeypatch
):
    set_policy(name, tmp_path, "lead", approvals=1)
    sign(name, 1, tmp_path / "lead.pem")
    copy(f"models:/{name}/1", "--to", shared_server)
    use_store(monkeypatch, shared_server)
    set_policy(name, tmp_path, "lead", approvals=1)
    Store().client.set_registered_model_alias(name, "champion", "1")
    assert_serves(registry.load(f"models:/{name}@champion", policy=tmp_path / "policy.toml"))
    assert [(move.action, move.approvers) for move in registry.history(name)] == [
        ("policy", ()),
        ("outside", ("lead",)),
    ]
