"""Recognise work that is already registered, by a key over everything that decides the result."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from flows.job import Job, Jobs
from flows.prepare import describe_source
from flows.prepare.flat import Flat
from flows.prepare.samples import bytes_in
from flows.publish.fingerprint import fingerprint, fingerprint_code, fingerprint_model
from flows.recipe import Recipe, Recipes
from flows.settings import Settings
from registry.bundle.files import sha256_of
from registry.storage.store import Store

KEY_TAG = "mlflow.ortship.work_key"  # The prefix hides it from the version's page.
_LIBRARIES = (
    *("torch", "transformers", "tokenizers", "numpy", "onnx", "onnx-ir", "onnxscript"),
    *("onnxruntime", "onnxruntime-gpu", "tensorrt", "tensorrt-rtx"),
)


def work_key(recipes: Recipes, jobs: Jobs, settings: Settings) -> str:
    """A hash of the work, less the checkpoint's file name: the same weights at the same step are the same work."""
    digest = hashlib.sha256()
    for graph, recipe in recipes.items():
        for part in (graph, *_parts(recipe, jobs[graph], settings)):
            digest.update(f"{len(part)}:{part}".encode(errors="backslashreplace"))
    return digest.hexdigest()


def find_version(store: Store, name: str, key: str) -> int | None:
    return max((version.number for version in store.versions(name) if version.tags.get(KEY_TAG) == key), default=None)


def _parts(recipe: Recipe, job: Job, settings: Settings) -> Iterator[str]:
    if isinstance(job.module, Flat):
        yield from fingerprint_model(job.module, min(job.evaluation, key=bytes_in))
    else:
        yield from map(sha256_of, _onnx_files(Path(str(job.module))))
    source = describe_source(recipe)
    yield fingerprint([job.signature, job.trace, job.typical, job.calibration, job.search, job.evaluation])
    yield fingerprint([job.stand_ins, job.probe_sizes, recipe.tolerances, source.step, source.revision])
    files = {name: sha256_of(data) if isinstance(data, Path) else data for name, data in recipe.files.items()}
    yield fingerprint([recipe.task, job.cases, job.search_cases, files, recipe.provenance.metric_data])
    yield from fingerprint_code(recipe.metric)
    yield from fingerprint_code(recipe.search_metric)
    yield fingerprint({name: value for name, value in vars(settings).items() if name not in ("reuse", "require")})
    yield _environment()


def _onnx_files(path: Path) -> list[Path]:
    from flows.graph import onnx_files

    locations = {getattr(tensor, "location", None) for tensor in onnx_files.tensors(onnx_files.load(path))}
    return [path, *sorted(path.parent / location for location in locations if location)]


@functools.cache
def _environment() -> str:
    """The libraries' versions and ortship's own code, whose version says nothing in a clone."""
    versions = {}
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    home = Path(__file__).parents[2]
    sources = sorted([*home.glob("flows/**/*.py"), *home.glob("registry/**/*.py")])
    return fingerprint([versions, [file.read_bytes() for file in sources]])
