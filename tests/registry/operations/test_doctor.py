import json
import sys

import pytest
from click.testing import CliRunner

from flows.cli import main
from registry.bundle.evidence import CPU
from registry.bundle.manifest import MANIFEST_NAME
from registry.operations.doctor import check_host, conflicts, mismatches
from tests.support.bundles import write_bundle
from tests.support.devices import with_gpu_variants
from tests.support.policies import said, set_policy, sign


def doctor(*arguments):
    return CliRunner().invoke(main, ["doctor", *map(str, arguments)])


def test_every_provider_opens_or_says_why_not():
    providers = {probe["device"]: probe for probe in json.loads(doctor("--json").stdout)["providers"]}
    assert set(providers) == {"cpu", "cuda", "tensorrt", "tensorrt-rtx", "dml", "openvino", "coreml", "webgpu"}
    assert providers["cpu"]["opens"]
    assert all(probe["opens"] != bool(probe["reason"]) for probe in providers.values())


def test_it_says_what_loads_and_why_not_the_others(tmp_path):
    manifest = with_gpu_variants(write_bundle(tmp_path, broken=["int8"]), architectures=(1,))
    (tmp_path / MANIFEST_NAME).write_bytes(manifest.to_bytes())
    document = json.loads(doctor(tmp_path, "--device", "cpu", "--json").stdout)
    assert (document["variant"], document["provider"]) == ("onnx", CPU)
    assert set(document["others"]) == {"int8", "fp16", "engine-fp16"}
    assert "cosine" in document["others"]["int8"]
    assert "loads onnx on CPUExecutionProvider" in doctor(tmp_path, "--device", "cpu").stdout


def test_a_version_that_does_not_load_fails_the_checkup(tmp_path):
    write_bundle(tmp_path, broken=["onnx"])
    result = doctor(tmp_path)
    assert result.exit_code == 1
    assert "Does not load" in result.stdout


def test_it_obeys_the_stored_policy_and_the_pinned_one(shelf, tmp_path, monkeypatch):
    shelf.add()
    set_policy(shelf.name, tmp_path, "lead")
    assert "needs 1 approval" in said(main, "doctor", shelf.champion, ok=False)["error"]
    assert said(main, "doctor", shelf.folders[1])["variant"] == "int8"
    monkeypatch.setenv("ORTSHIP_POLICY", str(tmp_path / "policy.toml"))
    assert "the pinned policy" in said(main, "doctor", shelf.folders[1], ok=False)["error"]
    sign(shelf.name, 1, tmp_path / "lead.pem")
    assert "1 approval from lead" in said(main, "doctor", shelf.champion)["pinned_policy"]
    (tmp_path / "lead.pub").unlink()
    assert "Cannot read the key" in said(main, "doctor", ok=False)["problems"][-1]


def test_it_runs_where_onnxruntime_does_not_import(monkeypatch):
    monkeypatch.delitem(sys.modules, "registry.devices.machine")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "onnxruntime does not import" in check_host().problems[-1]


def test_two_builds_of_onnxruntime_conflict_but_plugins_do_not():
    assert not conflicts({"onnxruntime": "1", "onnxruntime-ep-webgpu": "1", "onnxruntime-extensions": "1"})
    assert "pip uninstall onnxruntime onnxruntime-gpu" in conflicts({"onnxruntime": "1", "onnxruntime-gpu": "1"})[0]


@pytest.mark.parametrize(
    ("packages", "fix"),
    [
        ({"tensorrt": "10.13.3.9.post1", "tensorrt-rtx": "1.7.1.116"}, None),
        ({"tensorrt": "11.0.0.114"}, "tensorrt==10.*"),
        ({"tensorrt-cu13-libs": "11.0.0.114"}, "tensorrt==10.*"),
        ({"tensorrt-rtx": "1.8.0.1"}, "tensorrt-rtx==1.7.1.116"),
    ],
)
def test_a_tensorrt_that_onnxruntime_cannot_use_is_named(packages, fix):
    problems = mismatches(packages, "libnvinfer.so.10", "1.7.1.116")
    assert [fix in problem for problem in problems] == ([True] if fix else [])
