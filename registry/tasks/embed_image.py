"""The task `embed-image`: pictures in, pooled vectors out, as from transformers' image-feature-extraction."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from registry.bundle.evidence import Tolerance
from registry.bundle.manifest import Manifest
from registry.errors import InputError
from registry.inputs.examples import DataFile
from registry.inputs.images import ClassFolders, read_class_folders
from registry.tasks import pictures
from registry.tasks.http import HttpForm
from registry.tasks.images import files_in
from registry.tasks.limits import TENSOR_LIMITS, changed, correlation
from registry.tasks.runner import Options, Runner
from registry.tasks.scores import rank_correlation
from registry.tasks.task import Pyfunc, Task
from registry.tasks.tensors import mlflow_spec
from registry.tasks.texts import listed
from registry.tasks.vectors import Vectors, compare_vectors, unit_length
from registry.tensors import Array, Feeds

_LIMITS = changed(  # metric_drop is in points
    TENSOR_LIMITS,
    half=Tolerance(agreement=0.999, metric_drop=0.5),
    reduced=Tolerance(agreement=0.99, metric_drop=1),
)
_MOST_RANKED = 512  # pictures; their pairs grow with the square
_INDEX_PICTURES = 16


def predict(runner: Runner, images: Any) -> Array:
    """float32 `[n, dim]` in input order, or `[dim]` for a bare image."""
    if pictures.is_one_image(images):
        return predict(runner, [images])[0]
    return pictures.outputs_of(runner, list(enumerate(listed(images, "images"))))


def answer(runner: Runner, images: Sequence[pictures.Numbered]) -> list[Array]:
    return list(pictures.outputs_of(runner, images))


def compare(expected: Sequence[Array], got: Sequence[Array]) -> dict[str, float]:
    """Parity, and whether a search would decide alike: the rank correlation of the cosines between the pictures."""
    figures = compare_vectors(expected, got)
    _, distinct = np.unique(np.array(expected[:_MOST_RANKED]), axis=0, return_index=True)  # Copies tie.
    if len(distinct) > 2:
        want, have = (unit_length([side[index] for index in distinct]) for side in (expected, got))
        pairs = np.triu_indices(len(distinct), 1)
        figures["agreement"] = rank_correlation((want @ want.T)[pairs], (have @ have.T)[pairs])
    return figures


def answers_in(options: Options, feeds: Feeds, outputs: Feeds) -> list[Array]:
    [vectors] = outputs.values()
    return list(vectors)


def read_examples(file: DataFile) -> ClassFolders:
    found = read_class_folders(file.path)
    sizes = Counter(truth for _, truth in found.examples)
    if len(sizes) < 2 or max(sizes.values()) < 2:
        raise InputError(
            f"{file.path} has nothing to search. It needs at least two subfolders, each with pictures that belong "
            "together, and several pictures in one of them."
        )
    return found


def metric(runner: Runner, examples: Sequence[tuple[Any, Any]]) -> dict[str, float]:
    """How often the nearest other picture is of the same class, in points. One alone in its class is no query."""
    images, truths = zip(*examples, strict=True)
    unit, classes = unit_length(predict(runner, images)), np.array(truths)[:, 0]
    cosines = unit @ unit.T
    if not np.isfinite(cosines).all():
        return {"recall_at_1": 0.0}  # such vectors find nothing
    np.fill_diagonal(cosines, -np.inf)
    is_found, has_a_peer = classes[cosines.argmax(axis=1)] == classes, np.bincount(classes)[classes] > 1
    return {"recall_at_1": 100 * float(is_found[has_a_peer].mean())}


def record_vectors(runner: Runner, manifests: Sequence[Manifest]) -> Vectors:
    items = pictures.workload(manifests, _INDEX_PICTURES).items
    return Vectors.of(runner, pictures.outputs_of, items, "generated pictures")


def _schemas(manifest: Manifest) -> tuple[Any, Any]:
    from mlflow.types import Schema

    return pictures.input_schema(), Schema([mlflow_spec(manifest.signature.outputs[0], named=False)])


def _predict_for_mlflow(runner: Runner, table: Any) -> Array:
    return predict(runner, files_in(table["image"]))


TASK = Task(
    predict=predict,
    answer=answer,
    compare=compare,
    figures={"agreement": correlation("rank correlation of cosines", "Agreement", "{:.4f}".format)},
    limits=lambda options: _LIMITS,
    http=HttpForm("a list of image files in base64", read=pictures.read_request, cost=pictures.cost, spreads=True),
    takes="pictures",
    likeness="cosine_mean",
    answers_in=answers_in,
    read_examples=lambda file, runner, reference: read_examples(file).examples,
    metric=metric,
    index=record_vectors,
    workload=pictures.workload,
    preprocessing=pictures.PREPROCESSING,
    pyfunc=Pyfunc(_schemas, pictures.example, _predict_for_mlflow, packages=("pillow",)),
)
