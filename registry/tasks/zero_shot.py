"""`classify` with `candidate_labels`, as in transformers' zero-shot-classification pipeline.

A model of natural language inference reads the text beside a hypothesis for each label, such as "This example is
sport.", and the label whose hypothesis the text entails most wins.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from registry.errors import InputError
from registry.tasks import scores, texts
from registry.tasks.runner import Options, Runner
from registry.tasks.tokenizer import Item

TEMPLATE = "This example is {}."
_TEXT = "text"  # in an answer's options, beside the candidates as its labels


def entailment_of(options: Options) -> int | None:
    """The index of that label. Returns None for a model that does no natural language inference."""
    labels = options.get("labels", ())
    found = [index for index, label in enumerate(labels) if label.lower().startswith("entail")]
    return found[0] if found and len(labels) > 1 and options.get("activation") == "softmax" else None


def answer(
    runner: Runner, items: Sequence[Item], candidates: Any, template: Any, *, multi_label: bool, truncate: bool
) -> list[scores.Logits]:
    """Each answer is that of a classifier whose labels are the candidates."""
    entailment, labels = entailment_of(runner.options), _read_candidates(candidates)
    if entailment is None:
        raise InputError(
            "candidate_labels needs a model of natural language inference, with a label named entailment. This one has "
            f"{', '.join(runner.options['labels'][:8])}. Leave it out, or export one such as facebook/bart-large-mnli."
        )
    if not isinstance(template, str) or "{}" not in template:
        raise InputError(f"hypothesis_template needs {{}} where the label goes, as in {TEMPLATE!r}.")
    if not isinstance(multi_label, bool | np.bool_):
        raise InputError(f"multi_label must be True or False, not {multi_label!r:.60}.")
    hypotheses = [template.replace("{}", label, 1) for label in labels]  # `format` would run a caller's directives
    pairs = []
    for index, text in enumerate(items):
        if not isinstance(text, str):
            raise InputError(f"With candidate_labels the model takes single texts, and item {index} is a pair.")
        pairs += [(text, hypothesis) for hypothesis in hypotheses]
    logits = texts.logits_of(runner, pairs, truncate=truncate)
    values, activation = logits[:, entailment], "softmax"
    if multi_label or len(labels) == 1:  # Each label is weighed against its own contradiction.
        values, activation = values - logits[:, _contradiction_of(runner.options, entailment)], "sigmoid"
    answers = []
    for text, row in zip(items, values.reshape(-1, len(labels)), strict=True):
        answers.append(scores.Logits(row, {"labels": labels, "activation": activation, _TEXT: text}))
    return answers


def gave(answers: Sequence[scores.Logits]) -> bool:
    """Whether these are answers to candidate labels, and not the model's own labels."""
    return bool(answers) and _TEXT in answers[0].options


def written(answers: Sequence[scores.Logits], top_k: int | None) -> list[dict[str, Any]]:
    rows = []
    for found, ranked in zip(answers, scores.top_labels(answers, top_k), strict=True):
        labels, values = [one["label"] for one in ranked], [one["score"] for one in ranked]
        rows.append({"sequence": found.options[_TEXT], "labels": labels, "scores": values})
    return rows


def accuracy(runner: Runner, examples: Sequence[tuple[Item, str]]) -> dict[str, float]:
    """In points, with every class among the examples as a candidate."""
    items, names = zip(*examples, strict=True)
    labels = sorted(set(names))
    answers = answer(runner, items, labels, TEMPLATE, multi_label=False, truncate=True)
    return scores.score_labels(answers[0].options, scores.stacked(answers), [(labels.index(name),) for name in names])


def _read_candidates(given: Any) -> list[str]:
    """A list, or one string with commas between the labels."""
    labels = split_at_commas(given) if isinstance(given, str) else texts.listed(given, "candidate_labels")
    if not labels or not all(isinstance(label, str) and label.strip() for label in labels):
        raise InputError("candidate_labels must hold at least one label, and each must be a string with some text.")
    if len(set(labels)) < len(labels):
        raise InputError("candidate_labels holds a label twice, which would halve its score. Give each once.")
    return list(map(str, labels))


def split_at_commas(labels: str) -> list[str]:
    return [label.strip() for label in labels.split(",") if label.strip()]


def _contradiction_of(options: Options, entailment: int) -> int:
    for index, label in enumerate(options["labels"]):
        if label.lower().startswith("contra"):
            return index
    return -1 if entailment == 0 else 0
