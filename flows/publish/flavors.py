"""The files that make a bundle an MLflow model: MLmodel, an input example, requirements and the loader's code."""

import contextlib
import json
import platform
import zipfile
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import mlflow
import yaml

import registry
from registry.bundle.manifest import MANIFEST_NAME, Manifest
from registry.tasks.table import pyfunc_of
from registry.tasks.tokenizer import packages_for

LOADER = "ortship_pyfunc"
# What `registry.pyfunc` imports. ortship itself is on no package index, so its code travels in the bundle.
_REQUIRED = ("mlflow", "numpy", "pandas", "onnxruntime", "filelock", "platformdirs", "pydantic", "rich", "safetensors")
_SAME_RELEASE = {"mlflow": "mlflow-skinny", "onnxruntime": "onnxruntime-gpu"}


def write_flavors(root: Path, manifest: Manifest, run_id: str, model_id: str) -> None:
    """None of these files is in the manifest, so `registry.load` neither downloads nor runs them."""
    _write_code(root / "code")
    pyfunc = pyfunc_of(manifest)
    _write_environment(root, [*_REQUIRED, *pyfunc.packages, *(packages_for(manifest.text) if manifest.text else ())])
    inputs, outputs = pyfunc.schemas(manifest)
    switches = [mlflow.types.ParamSpec(name, "boolean", False) for name in pyfunc.switches]
    switches += pyfunc.params(manifest)
    if manifest.signature.seeds:
        switches.append(mlflow.types.ParamSpec("seed", "long", -1))
    params = mlflow.types.ParamSchema(switches).to_json() if switches else None
    flavors: dict[str, Any] = {
        "ortship": {"manifest": MANIFEST_NAME, "format": manifest.format},
        "python_function": {
            "loader_module": LOADER,
            "code": "code",
            "config": {"device": "auto", "variant": "", "threads": 0},
            "env": {"conda": "conda.yaml", "virtualenv": "python_env.yaml"},
            "python_version": platform.python_version(),
        },
    }
    parts = list(manifest.variants["onnx"].parts.values())
    if len(parts) == 1 and parts[0].model:  # this flavor holds one graph
        flavors["onnx"] = {"data": parts[0].model, "code": None, "onnx_version": _release("onnx")}
    document = {
        "flavors": flavors,
        "signature": {"inputs": inputs.to_json(), "outputs": outputs.to_json(), "params": params},
        **_write_example(root, pyfunc.example(root, manifest)),
        "run_id": run_id,
        "model_id": model_id,
        "model_uuid": model_id,
        "mlflow_version": mlflow.__version__,
        "model_size_bytes": sum(file.size for file in manifest.files),
        "utc_time_created": datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S.%f"),
    }
    _write_yaml(root / "MLmodel", document)


def _write_code(folder: Path) -> None:
    """MLflow puts this folder first on sys.path. In an archive, our package cannot shadow the installed one."""
    folder.mkdir(exist_ok=True)
    (folder / f"{LOADER}.py").write_bytes(Path(__file__).with_name("pyfunc_loader.py").read_bytes())
    package = Path(registry.__file__).parent
    with zipfile.ZipFile(folder / "ortship.zip", "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for path in sorted(package.rglob("*.py")):
            archive.write(path, path.relative_to(package.parent))


def _write_environment(root: Path, packages: list[str]) -> None:
    releases = {name: _release(name) for name in packages}
    pins = [f"{name}=={release}" if release else name for name, release in releases.items()]
    python = platform.python_version()
    (root / "requirements.txt").write_text("".join(f"{pin}\n" for pin in pins))
    virtualenv = {"python": python, "build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]}
    conda = {"name": "ortship", "channels": ["conda-forge"], "dependencies": [f"python={python}", "pip", {"pip": pins}]}
    _write_yaml(root / "python_env.yaml", virtualenv)
    _write_yaml(root / "conda.yaml", conda)


def _release(package: str) -> str | None:
    for name in (package, _SAME_RELEASE.get(package, package)):
        with contextlib.suppress(metadata.PackageNotFoundError):
            return metadata.version(name).partition("+")[0]
    return None


def _write_example(root: Path, example: Any) -> dict[str, Any]:
    if example is None:
        return {}
    (root / "input_example.json").write_text(json.dumps(example))
    (root / "serving_input_example.json").write_text(json.dumps({"inputs": example}))
    info = {"artifact_path": "input_example.json", "serving_input_path": "serving_input_example.json"}
    kind = {"type": "ndarray", "format": "tf-serving"} if isinstance(example, dict) else {"type": "json_object"}
    return {"saved_input_example_info": info | kind}


def _write_yaml(path: Path, document: object) -> None:
    path.write_text(yaml.safe_dump(document), encoding="utf-8")
