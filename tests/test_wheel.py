"""The built wheel, installed outside the checkout."""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import pytest

import registry
from tests.support.bundles import register

pytestmark = pytest.mark.slow

SERVICE = """
import importlib.util, json, sys, registry
assert not any(map(importlib.util.find_spec, ["torch", "transformers", "onnx", "pandas"]))
print(json.dumps(registry.Encoder(registry.load(sys.argv[1])).encode(sys.argv[2:]).tolist()))
"""


def run(*command, status=0, **environment):
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert result.returncode == status, result.stderr
    return result


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, Path(__file__).parent.parent)
    return next(folder.glob("ortship-*.whl"))


def test_the_cpu_extra_alone_serves_from_a_server(wheel, server, name, tmp_path):
    venv.create(tmp_path / "service", with_pip=True)
    programs = tmp_path / "service" / "bin"
    run(programs / "pip", "install", "-q", "--no-compile", f"{wheel}[cpu]")
    register(tmp_path / "bundle", name, encoder=True)
    run(programs / "ortship", "promote", name, "1", "--stage", "Production")
    uri, texts = f"models:/{name}/Production", ["the cat sat", "a dog"]
    vectors = json.loads(run(programs / "python", "-c", SERVICE, uri, *texts).stdout)
    np.testing.assert_allclose(vectors, registry.Encoder(registry.load(uri)).encode(texts), atol=1e-6)
    [refusal] = run(programs / "ortship", "export-student", status=1).stderr.splitlines()
    assert 'pip install ".[export,cpu]"' in refusal


def test_the_wheel_exports(wheel, store, tmp_path):
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, wheel)
    found = run(sys.executable, "-c", "import flows; print(flows.__file__)", PYTHONPATH=str(site))
    assert Path(found.stdout.strip()).is_relative_to(site)
    result = run(site / "bin" / "ortship", "export-student", "--variants", "onnx", "--json", PYTHONPATH=str(site))
    assert json.loads(result.stdout)["variants"]["onnx"]["status"] == "passed"
