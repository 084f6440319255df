"""Real servers as teams run them: with basic auth, and with workspaces."""

import contextlib
import pickle
import shutil

import mlflow
import pytest
import requests

import registry
from flows.cli import main
from flows.publish.tracking import export_run
from registry.errors import AccessError
from registry.storage.opening import open_bundle
from registry.storage.store import Store
from registry.storage.transfer import StoredFiles
from scripts.mlflow_server import mlflow_server
from tests.support.bundles import register
from tests.support.policies import said, set_policy, sign
from tests.support.serving import serving, wait_until
from tests.support.stores import use_store
from tests.support.versions import assert_serves

pytestmark = pytest.mark.slow
PASSWORD = "for-this-test-only"


@pytest.fixture
def home(empty_database, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(empty_database, tmp_path / "mlflow.db")
    return tmp_path


@pytest.fixture
def sign_in(monkeypatch):
    def as_user(user, password=PASSWORD):
        monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", user)
        monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", password)

    return as_user


@pytest.fixture(scope="module")
def team(empty_database, tmp_path_factory):
    """A server with basic auth, and the users ann and bob, who may read what the other made."""
    folder = tmp_path_factory.mktemp("team")
    shutil.copy(empty_database, folder / "mlflow.db")
    settings = ["[mlflow]", "default_permission = READ", "database_uri = sqlite:///auth.db", "admin_username = admin"]
    settings += [f"admin_password = {PASSWORD}", "auth_cache_ttl_seconds = 600"]
    (folder / "auth.ini").write_text("\n".join(settings))
    with contextlib.ExitStack() as running:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MLFLOW_AUTH_CONFIG_PATH", str(folder / "auth.ini"))
            patch.setenv("MLFLOW_FLASK_SERVER_SECRET_KEY", PASSWORD)
            url, _ = running.enter_context(mlflow_server(folder, "--app-name", "basic-auth"))
        for user in ("ann", "bob"):
            account = {"username": user, "password": PASSWORD}
            reply = requests.post(f"{url}/api/2.0/mlflow/users/create", json=account, auth=("admin", PASSWORD))
            reply.raise_for_status()
        yield url


@pytest.fixture
def team_server(team, monkeypatch):
    return use_store(monkeypatch, team)


def test_users_who_are_not_admins_are_told_what_they_lack(home, team_server, sign_in, monkeypatch):
    def refusal():
        with pytest.raises(AccessError) as caught, export_run(Store(), "m", {}):
            pytest.fail("The build began.")
        return str(caught.value)

    sign_in("ann", "mistyped")
    assert "Check the credentials" in refusal()
    sign_in("ann")
    assert "accepts your credentials" in refusal() and "MLFLOW_EXPERIMENT_NAME" in refusal()

    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "anns")
    for number in (1, 2):
        assert register(home / str(number), "m", scale=number) == number
    registry.promote("m", 1, alias="live")
    Store().client.set_registered_model_alias("m", "live", "2")

    sign_in("bob")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "bobs")
    assert "may not add a version to the model 'm'" in refusal()
    assert_serves(registry.load("models:/m@live"), 2)
    seen = registry.history("m")
    assert [move.action for move in seen] == ["promote", "outside"]
    with pytest.raises(AccessError):
        registry.rollback("m", alias="live")
    assert registry.history("m") == seen

    sign_in("ann")
    assert registry.rollback("m", alias="live").version == 1


def test_a_server_holds_a_move_made_in_the_ui_until_it_is_approved(home, team_server, sign_in, monkeypatch):
    def move_in_ui(number):
        move = {"name": "held", "version": str(number), "stage": "Production", "archive_existing_versions": False}
        url = f"{team_server}/ajax-api/2.0/mlflow/model-versions/transition-stage"
        requests.post(url, json=move, auth=("ann", PASSWORD)).raise_for_status()

    def answering():
        return server.post("/v1/models/held:predict", {"inputs": {"x": [[1.0] * 8]}}).headers["x-ortship-version"]

    sign_in("ann")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "anns")
    for number in (1, 2):
        register(home / str(number), "held", scale=number)
    set_policy("held", home, "lead", applies_to=["Production"])
    sign("held", 1, home / "lead.pem")
    move_in_ui(1)

    sign_in("bob")
    assert sign("held", 2, home / "lead.pem", ok=False)["kind"] == "access"
    with (
        registry.watch("models:/held/Production", interval=1e5, threads=1) as live,
        serving(home, "models:/held/Production", "--interval", 0.5, "--policy", "policy.toml") as server,
    ):
        move_in_ui(2)
        wait_until(lambda: server.health("held")["state"] == "held")
        assert "it needs 1 approval, from lead" in server.health("held")["error"] and answering() == "1"
        assert (live.refresh().state, live.version) == ("held", 1)
        sign_in("ann")
        sign("held", 2, home / "lead.pem")
        wait_until(lambda: server.health("held")["state"] == "current")
        assert answering() == "2" and live.refresh().version == 2


def test_a_reader_may_copy_to_a_model_of_their_own_and_delete_only_that(home, team_server, sign_in, monkeypatch):
    sign_in("ann")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "anns")
    register(home / "1", "original")

    sign_in("bob")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "bobs")
    assert said(main, "delete", "original", 1, "--yes", ok=False)["kind"] == "access"
    assert said(main, "copy", "models:/original/1", "--name", "copied")["version"] == 1
    assert_serves(registry.load("models:/copied/1"))
    stored = StoredFiles(Store(), Store().resolve("models:/copied/1"))
    size = sum(stored.sizes().values())
    assert said(main, "delete", "copied", 1, "--yes")["freed_bytes"] == size > 0
    assert Store().versions("copied") == []
    open_bundle("models:/original/1").check_stored()


def test_a_model_and_a_watch_stay_in_the_workspace_that_they_began_in(home, monkeypatch):
    monkeypatch.setenv("MLFLOW_WORKSPACE", "")
    with mlflow_server(home, "--enable-workspaces") as (url, _):
        use_store(monkeypatch, url)
        watches = {}
        try:
            for scale, workspace in enumerate([None, "red", "blue"], start=1):
                if workspace:
                    mlflow.create_workspace(workspace)
                mlflow.set_workspace(workspace)
                register(home / str(scale), "net", scale=scale)
                registry.promote("net", 1, alias="champ")
                watches[scale] = registry.watch("models:/net@champ", interval=600, threads=1)
            shutil.rmtree(home / "ortship-cache")
            for scale, live in watches.items():
                assert live.refresh().ok
                assert_serves(live, scale)
                assert_serves(pickle.loads(pickle.dumps(live.current)), scale)
        finally:
            mlflow.set_workspace(None)
            for live in watches.values():
                live.close()
