"""The whole story on PostgreSQL, S3 and a real server."""

import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3
import numpy as np
import pytest
from click.testing import CliRunner
from mlflow import MlflowClient

import registry
from flows.cli import main
from registry.errors import BundleError, OutageError
from registry.storage.store import Store
from scripts import stack as team
from tests.support.bundles import register
from tests.support.needs import require
from tests.support.versions import assert_serves

pytestmark = pytest.mark.slow

RECIPE = """
import flows, torch

def recipe():
    net = torch.nn.Linear(4, 1, bias=False)
    torch.nn.init.constant_(net.weight, {weight})
    return flows.Recipe(net, [{{"input": torch.randn(rows, 4)}} for rows in (2, 3, 5)], outputs=["y"])
"""


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    require(
        team.find_program("initdb") and team.find_program("weed"), "PostgreSQL and SeaweedFS: run `make stack` once"
    )
    stack = team.configure(tmp_path_factory.mktemp("stack"))
    try:
        team.start(stack)
        yield stack
    finally:
        team.erase(stack)
    for port in stack.ports.values():
        with socket.socket() as probe:
            assert probe.connect_ex((team.HOST, port)) != 0


@pytest.fixture
def route(request, stack, store, monkeypatch):
    """Point the environment at the stack in one of the ways that a team might."""
    way, settings = request.param, stack.environment
    if way in ("proxied", "registry in the database"):
        settings = {"MLFLOW_TRACKING_URI": settings["MLFLOW_TRACKING_URI"]}  # needs no S3 credentials
    else:
        settings["MLFLOW_EXPERIMENT_NAME"] = team.DIRECT_EXPERIMENT
    if way == "registry in the database":
        settings["MLFLOW_REGISTRY_URI"] = stack.environment["STACK_DATABASE_URI"]
    if way == "runs in a local store":
        Store().client.create_experiment(team.DIRECT_EXPERIMENT, f"s3://{team.BUCKET}/local")
        settings |= {"MLFLOW_TRACKING_URI": store, "MLFLOW_REGISTRY_URI": settings["MLFLOW_TRACKING_URI"]}
    for key, value in settings.items():
        monkeypatch.setenv(key, value)
    return "s3://" if "AWS_ACCESS_KEY_ID" in settings else "mlflow-artifacts:"


def s3_of(stack):
    settings = stack.environment
    return boto3.client(
        "s3",
        endpoint_url=settings["MLFLOW_S3_ENDPOINT_URL"],
        aws_access_key_id=settings["AWS_ACCESS_KEY_ID"],
        aws_secret_access_key=settings["AWS_SECRET_ACCESS_KEY"],
        region_name="us-east-1",
    )


def ortship(*arguments):
    done = CliRunner().invoke(main, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    "route", ["proxied", "direct", "registry in the database", "runs in a local store"], indirect=True
)
def test_export_promote_load_and_roll_back(route, name, tmp_path):
    def answer():
        return registry.load(f"models:/{name}/Production").run({"input": np.ones((2, 4), np.float32)})["y"][0, 0]

    for version in (1, 2):
        (recipe := tmp_path / f"recipe{version}.py").write_text(RECIPE.format(weight=version))
        options = ["--variants", "onnx", "--exporter", "torchscript", "--threads", 1]
        assert ortship("export-module", "--recipe", recipe, "--name", name, *options)["version"] == version
        ortship("promote", name, version, "--stage", "Production")
        assert answer() == 4 * version
    assert Store().client.get_model_version_download_uri(name, "2").startswith(route)
    ortship("rollback", name, "--stage", "Production")
    assert answer() == 4
    assert [move["version"] for move in ortship("history", name)["history"]] == [1, 2, 1]


@pytest.mark.parametrize("route", ["proxied"], indirect=True)
def test_promotions_at_once_leave_one_holder_and_an_unbroken_history(route, name, tmp_path):
    versions = [register(tmp_path / str(number), name) for number in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda version: registry.promote(name, version, stage="Production"), versions))
    moves = registry.history(name)
    assert [move.previous for move in moves] == [None, moves[0].version, moves[1].version]
    assert [v.number for v in Store().versions(name) if v.stage == "Production"] == [moves[2].version]


@pytest.mark.parametrize("route", ["proxied", "direct"], indirect=True)
def test_a_copy_has_files_of_its_own_in_s3_and_delete_frees_them(route, stack, name, tmp_path):
    def bundles():
        pages = s3_of(stack).get_paginator("list_objects_v2").paginate(Bucket=team.BUCKET)
        return {item["Key"] for page in pages for item in page["Contents"] if "/models/" in item["Key"]}

    before = bundles()
    register(tmp_path / "b", name)
    original = bundles() - before
    ortship("copy", f"models:/{name}/1", "--name", f"{name}-copy")
    copied = bundles() - before - original
    assert len(copied) == len(original) > 0
    ortship("delete", name, 1, "--yes")
    assert bundles() - before == copied
    assert_serves(registry.load(f"models:/{name}-copy/1"))


@pytest.mark.parametrize("route", ["proxied", "direct"], indirect=True)
def test_an_export_cut_off_from_s3_leaves_no_version_and_can_be_run_again(route, stack, name, tmp_path, monkeypatch):
    upload = MlflowClient.log_model_artifacts

    def upload_without_s3(*arguments):
        team.stop(stack, ["s3"], patience=0)
        upload(*arguments)

    try:
        with monkeypatch.context() as patch, pytest.raises(OutageError, match="storing the bundle"):
            patch.setattr(MlflowClient, "log_model_artifacts", upload_without_s3)
            register(tmp_path / "b", name)
        assert Store().versions(name) == []
    finally:
        team.start(stack)  # the later tests share it
    assert register(tmp_path / "b", name) == registry.load(f"models:/{name}/1").version == 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_nothing_listens_beyond_loopback(stack):
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    listening = {(row[1][:8], int(row[1][9:], 16)) for row in rows if row[3] == "0A"}
    ours = {(address, port) for address, port in listening if port in stack.ports.values()}
    assert ours == {("0100007F", port) for port in stack.ports.values()}


@pytest.mark.parametrize("route", ["proxied"], indirect=True)
def test_a_file_that_s3_lacks_is_damage_and_no_outage(route, stack, name, tmp_path):
    register(tmp_path / "bundle", name)
    folder = MlflowClient().get_model_version_download_uri(name, "1").removeprefix("mlflow-artifacts:/")
    s3_of(stack).delete_object(Bucket=team.BUCKET, Key=f"proxied/{folder}/int8/model.onnx")
    with pytest.raises(BundleError, match=r"int8/model\.onnx is missing"):
        registry.load(f"models:/{name}/1")
