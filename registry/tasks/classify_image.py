"""The task `classify-image`: pictures in, labels out, as from transformers' image-classification pipeline."""

from collections.abc import Sequence
from typing import Any

from pydantic import Field

from registry.bundle.evidence import Tolerance
from registry.inputs.images import read_class_folders
from registry.tasks import pictures, scores
from registry.tasks.http import Fields, HttpForm
from registry.tasks.images import files_in
from registry.tasks.limits import DECISION_LIMITS, TENSOR_LIMITS, changed, decision_figures
from registry.tasks.runner import Runner
from registry.tasks.task import Pyfunc, Task
from registry.tasks.texts import listed

_LIMITS = changed(  # among a thousand classes the best two are often close
    DECISION_LIMITS,
    half=Tolerance(agreement=0.98, metric_drop=0.5),
    reduced=Tolerance(agreement=0.97, score_error_mean=0.03, metric_drop=1),
)


class ImageLabels(Fields):
    top_k: int | None = Field(5, ge=1, exclude=True)


def predict(runner: Runner, images: Any, *, top_k: int | None = 5) -> Any:
    """For each image a list of its best `{"label", "score"}`, or one list for a bare image."""
    if pictures.is_one_image(images):
        return predict(runner, [images], top_k=top_k)[0]
    scores.check_top_k(top_k)
    return scores.top_labels(answer(runner, list(enumerate(listed(images, "images")))), top_k)


def answer(runner: Runner, images: Sequence[pictures.Numbered]) -> list[scores.Logits]:
    return scores.as_answers(runner.options, pictures.outputs_of(runner, images))


def metric(runner: Runner, examples: Sequence[tuple[Any, Any]]) -> dict[str, float]:
    images, truths = zip(*examples, strict=True)
    return scores.score_labels(runner.options, scores.stacked(answer(runner, list(enumerate(images)))), truths)


def _predict_for_mlflow(runner: Runner, table: Any) -> Any:
    return scores.label_table(predict(runner, files_in(table["image"]), top_k=1))


TASK = Task(
    predict=predict,
    answer=answer,
    compare=scores.compare_labels,
    figures=decision_figures("agreement on labels"),
    limits=lambda options: TENSOR_LIMITS if options["activation"] == "none" else _LIMITS,
    http=HttpForm(
        "a list of image files in base64",
        read=pictures.read_request,
        write=lambda answers, options: scores.top_labels(answers, options.top_k),
        options=ImageLabels,
        mlflow_row=lambda labels: labels[0],
        cost=pictures.cost,
        spreads=True,
        count_labels=scores.count_labels,
    ),
    takes="pictures",
    answers_in=scores.answers_in,
    read_examples=lambda file, runner, reference: read_class_folders(file.path, runner.options["labels"]).examples,
    metric=metric,
    conflicts=scores.changed_labels,
    workload=pictures.workload,
    preprocessing=pictures.PREPROCESSING,
    pyfunc=Pyfunc(
        lambda manifest: (pictures.input_schema(), scores.label_schema()),
        pictures.example,
        _predict_for_mlflow,
        packages=("pillow",),
    ),
)
