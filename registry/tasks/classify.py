"""The task `classify`: texts or pairs in, labels out, as from transformers' text-classification pipeline.

Its `task_options` also hold `pairs`: whether the model was exported for pairs, and so has a second column in MLflow.
With `candidate_labels`, a model of natural language inference answers as in zero_shot.py.
"""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, field_validator

from registry.bundle.evidence import Tolerance
from registry.bundle.manifest import Manifest
from registry.errors import InputError
from registry.inputs.examples import DataFile, Examples
from registry.inputs.text.labelled import read_labelled, read_named_classes
from registry.tasks import scores, texts, zero_shot
from registry.tasks.http import HttpForm, as_list
from registry.tasks.limits import DECISION_LIMITS, changed, correlation, decision_figures
from registry.tasks.runner import Options, Runner
from registry.tasks.task import Pyfunc, Task, Workload
from registry.tasks.tokenizer import Item

_BEST_ALONE: Any = object()  # None already means every label
_LIMITS = changed(  # metric_drop is in points
    DECISION_LIMITS,
    half=Tolerance(agreement=0.99, metric_drop=0.5),
    reduced=Tolerance(agreement=0.985, metric_drop=0.5),
)
_MOST_CANDIDATES = 256  # in one request
_ENTAILMENT_RANKS = correlation("rank correlation of entailment", show="{:.4f}".format)


class TextLabels(texts.Truncation):
    top_k: int | None = Field(0, ge=1, exclude=True)  # left out, each text gets its best label alone; None is all
    candidate_labels: list[Annotated[str, Field(max_length=1000)]] | None = Field(None, max_length=_MOST_CANDIDATES)
    hypothesis_template: str = Field(zero_shot.TEMPLATE, max_length=1000)
    multi_label: bool = False

    @field_validator("candidate_labels", mode="before")
    @classmethod
    def _split_at_commas(cls, given: Any) -> Any:
        return zero_shot.split_at_commas(given) if isinstance(given, str) and len(given) < 2**16 else given


def predict(runner: Runner, inputs: Any, *, top_k: int | None = _BEST_ALONE, **keywords: Any) -> Any:
    """For each item its best `{"label", "score"}`; with `top_k`, a list of that many, or of all for None.

    With `candidate_labels`, and any `hypothesis_template` and `multi_label`, for each text its `{"sequence",
    "labels", "scores"}`. An item past the model's length limit is refused, unless `truncate` is set.
    """
    if top_k is not _BEST_ALONE:
        scores.check_top_k(top_k)
    is_bare = isinstance(inputs, str | Mapping)
    listed = [inputs] if is_bare else texts.listed(inputs, "strings or pairs")
    answers = answer(runner, [read_item(item, index) for index, item in enumerate(listed)], **keywords)
    written = _written(answers, 0 if top_k is _BEST_ALONE else top_k)
    stays_a_list = (
        isinstance(inputs, str) and top_k is _BEST_ALONE and not zero_shot.gave(answers)
    )  # as in the pipeline
    return written[0] if is_bare and not stays_a_list else written


def answer(
    runner: Runner,
    items: Sequence[Item],
    *,
    truncate: bool = False,
    candidate_labels: Any = None,
    hypothesis_template: str = zero_shot.TEMPLATE,
    multi_label: bool = False,
) -> list[scores.Logits]:
    if candidate_labels is not None:
        return zero_shot.answer(
            runner, items, candidate_labels, hypothesis_template, multi_label=multi_label, truncate=truncate
        )
    if multi_label or hypothesis_template != zero_shot.TEMPLATE:
        raise InputError("multi_label and hypothesis_template go with candidate_labels, and none were given.")
    return scores.as_answers(runner.options, texts.logits_of(runner, items, truncate=truncate))


def compare(expected: Sequence[scores.Logits], got: Sequence[scores.Logits]) -> dict[str, float]:
    """Candidate labels are ranked by the logit of entailment, even where its probability is near 0 for all of them."""
    figures = scores.compare_labels(expected, got)
    was, now = zero_shot.entailment_of(expected[0].options), zero_shot.entailment_of(got[0].options)
    if was is not None and now is not None and len(expected) > 1 and not zero_shot.gave(expected):
        want, have = scores.stacked(expected)[:, was], scores.stacked(got)[:, now]
        figures["entailment_ranks"] = scores.rank_correlation(want, have)
    return figures


def limits(options: Options) -> Mapping[str, Tolerance]:
    if options["activation"] == "none":
        return scores.rank_limits(options)
    if zero_shot.entailment_of(options) is None:
        return _LIMITS
    return changed(_LIMITS, half=Tolerance(entailment_ranks=0.999), reduced=Tolerance(entailment_ranks=0.995))


def read_examples(file: DataFile, options: Options) -> Examples[tuple[Item, Any]]:
    """A truth is the indices of a row's labels, a regression's value, or the name of a candidate label."""
    if zero_shot.entailment_of(options) is not None and (named := read_named_classes(file, options["labels"])):
        return named
    labelled = read_labelled(file.path, options, encoding=file.encoding, columns=file.columns)
    return Examples(list(zip(labelled.items, labelled.truths, strict=True)), labelled.summary)


def metric(runner: Runner, examples: Sequence[tuple[Item, Any]]) -> dict[str, float]:
    """A long text is cut, so that a few of them in a file do not stop an export or a promotion."""
    items, truths = zip(*examples, strict=True)
    if isinstance(truths[0], str):
        return zero_shot.accuracy(runner, examples)
    return scores.score_labels(runner.options, texts.logits_of(runner, items, truncate=True), truths)


def read_item(item: Any, index: int) -> Item:
    if isinstance(item, Mapping) and item.keys() == {"text"}:
        item = item["text"]
    if isinstance(item, str):
        return item
    first, second = texts.read_pair(item, index)
    return (first, second) if second else first  # as in transformers, an empty second text makes no pair


def _schemas(manifest: Manifest) -> tuple[Any, Any]:
    from mlflow.types import ColSpec, Schema

    if not manifest.task_options.get("pairs"):  # MLflow takes a plain list only for one column with no name
        return Schema([ColSpec("string")]), scores.label_schema()
    return Schema([ColSpec("string", "text"), ColSpec("string", "text_pair", required=False)]), scores.label_schema()


def _example(root: Path, manifest: Manifest) -> Any:
    if not manifest.task_options.get("pairs"):
        return texts.EXAMPLE_TEXTS
    return [{"text": texts.EXAMPLE_TEXTS[0], "text_pair": texts.EXAMPLE_TEXTS[1]}]


def _params(manifest: Manifest) -> list[Any]:
    from mlflow.types import ParamSpec

    if zero_shot.entailment_of(manifest.task_options) is None:
        return []
    return [
        ParamSpec("candidate_labels", "string", [], (-1,)),
        ParamSpec("hypothesis_template", "string", zero_shot.TEMPLATE),
        ParamSpec("multi_label", "boolean", False),
    ]


def _predict_for_mlflow(runner: Runner, table: Any, candidate_labels: Sequence[str] = (), **keywords: Any) -> Any:
    seconds = table["text_pair"].fillna("") if "text_pair" in table else [""] * len(table)
    items = [read_item(pair, index) for index, pair in enumerate(zip(table.iloc[:, 0], seconds, strict=True))]
    answers = answer(runner, items, candidate_labels=list(candidate_labels) or None, **keywords)
    return scores.label_table(scores.top_labels(answers, 1))


def _written(answers: Sequence[scores.Logits], top_k: int | None) -> list[Any]:
    """A `top_k` of 0 is none given."""
    if zero_shot.gave(answers):
        return zero_shot.written(answers, top_k or None)
    if top_k == 0:
        return [labels[0] for labels in scores.top_labels(answers, 1)]
    return scores.top_labels(answers, top_k)


def _example_request(runner: Runner) -> dict[str, Any]:
    if zero_shot.entailment_of(runner.options) is None:
        return {}
    return {"inputs": [texts.WORKLOAD_TEXTS[1]], "parameters": {"candidate_labels": ["travel", "sport", "food"]}}


def _workload(manifests: Sequence[Manifest]) -> Workload:
    items = [*texts.WORKLOAD_TEXTS, *itertools.pairwise(texts.WORKLOAD_TEXTS)]
    return Workload(f"{len(items)} built-in texts and pairs", items, {"truncate": True})


TASK = Task(
    predict=predict,
    answer=answer,
    compare=compare,
    figures=decision_figures("agreement on labels") | {"entailment_ranks": _ENTAILMENT_RANKS},
    limits=limits,
    http=HttpForm(
        "a list of texts, or of [text, text_pair] pairs",
        read=lambda runner, inputs: [read_item(item, index) for index, item in enumerate(as_list(inputs))],
        write=lambda answers, options: _written(answers, options.top_k),
        options=TextLabels,
        cost=texts.cost_of_text,
        spreads=True,
        repeats=lambda options: len(options.candidate_labels or ()) or 1,
        # A caller's own labels are its text, and have no end, so the metrics do not count them.
        count_labels=lambda answers: {} if zero_shot.gave(answers) else scores.count_labels(answers),
        example_request=_example_request,
    ),
    takes="texts or pairs",
    answers_in=scores.answers_in,
    read_examples=lambda file, runner, reference: read_examples(file, runner.options).rows,
    metric=metric,
    conflicts=scores.changed_labels,
    workload=_workload,
    preprocessing=texts.PREPROCESSING,
    pyfunc=Pyfunc(_schemas, _example, _predict_for_mlflow, switches=("truncate",), params=_params),
)
