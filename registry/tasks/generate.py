"""The task `generate`: texts in, texts out, as from an encoder-decoder's `generate` in transformers.

The graph `encoder` gives the keys and values that `decoder` attends to. `task_options` hold the decoder's `cache`, the
`generation` config, and `clean_spaces`: whether the original tokenizer drops the space before punctuation.
"""

import numbers
from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np
from pydantic import Field

from registry.bundle.evidence import Tolerance
from registry.bundle.manifest import Manifest
from registry.errors import InputError
from registry.inputs.text.targets import read_targets
from registry.tasks import texts
from registry.tasks.beam_search import BeamSettings, beam_search
from registry.tasks.chrf import chrf
from registry.tasks.decoding import TOKEN_FIGURES, Decoded, Decoder, compare_tokens, greedy
from registry.tasks.http import HttpForm
from registry.tasks.limits import FP32_REL_L2, FULL, HALF, REDUCED, Figure
from registry.tasks.logit_rules import GenerationConfig, rules_of
from registry.tasks.runner import Runner
from registry.tasks.task import Preprocessing, Pyfunc, Task, Workload
from registry.tensors import MASK, Feeds

MOST_BEAMS = 16
MOST_ROWS = 32  # in one call of a graph; each beam is a row

_TOKENS_AT_ONCE = 4096  # of input, over all rows: their keys and values are held until the batch ends
_TEXTS_IN_A_SERVED_BATCH = 16
_WORKLOAD_TOKENS = 16
_FEWEST_TOKENS = 60  # two models that say nothing agree
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")  # what transformers cleans up
_FIGURES = {
    **TOKEN_FIGURES,
    "tokens_compared": Figure("number of tokens that the model wrote", "", "{:.0f}".format, higher_is_better=True),
}
_LIMITS = {  # metric_drop is in points of chrF
    FULL: Tolerance(rel_l2_worst=FP32_REL_L2, token_agreement=0.998),
    HALF: Tolerance(rel_l2_worst=0.05, token_agreement=0.99, tokens_compared=_FEWEST_TOKENS, metric_drop=0.5),
    REDUCED: Tolerance(rel_l2_worst=0.35, token_agreement=0.97, tokens_compared=_FEWEST_TOKENS, metric_drop=0.5),
}


class Generated(TypedDict):
    text: str
    tokens: list[int]  # without the start token, and with the end token if the model came to it
    scores: list[float]  # the probability of each


class Writing(texts.Truncation):
    max_new_tokens: int | None = Field(None, ge=1)
    num_beams: int | None = Field(None, ge=1, le=MOST_BEAMS)


def predict(
    runner: Runner,
    inputs: Any,
    *,
    max_new_tokens: int | None = None,
    num_beams: int | None = None,
    truncate: bool = False,
) -> Any:
    """A text for each text, and a bare one for a bare one. What is left out comes from the generation config.

    A text past the model's length limit is refused, unless `truncate` is set.
    """
    items = [inputs] if isinstance(inputs, str) else texts.strings(inputs)
    answers = answer(runner, items, max_new_tokens=max_new_tokens, num_beams=num_beams, truncate=truncate)
    return answers[0]["text"] if isinstance(inputs, str) else _texts_of(answers)


def answer(
    runner: Runner,
    items: Sequence[str],
    *,
    max_new_tokens: int | None = None,
    num_beams: int | None = None,
    truncate: bool = False,
) -> list[Generated]:
    config = _config_of(runner.options)
    config = config.replace(
        max_new_tokens=_count("max_new_tokens", max_new_tokens, config.max_new_tokens, config.most_new_tokens),
        num_beams=_count("num_beams", num_beams, config.num_beams, MOST_BEAMS),
    )
    rows = _token_rows(runner, items, truncate)
    decoded: dict[int, Decoded] = {}
    for batch in _batches(runner, rows, config.num_beams):
        decoded.update(zip(batch, _decode(runner, config, [rows[index] for index in batch]), strict=True))
    answers = []
    for _, found in sorted(decoded.items()):
        answers.append(Generated(text=text_of(runner, found.tokens), tokens=found.tokens, scores=found.scores))
    return answers


def text_of(runner: Runner, tokens: Sequence[int]) -> str:
    assert runner.tokenizer is not None
    text: str = runner.tokenizer.backend.decode(tokens, skip_special_tokens=True)
    if runner.options.get("clean_spaces"):
        for spaced in _SPACED:
            text = text.replace(spaced, spaced.strip())
    return text


def encoder_feeds(runner: Runner, text: str) -> Feeds:
    return padded(runner, _token_rows(runner, [text], truncate=True))


def compare(expected: Sequence[Generated], got: Sequence[Generated]) -> dict[str, float]:
    wanted = [Decoded(one["tokens"], one["scores"]) for one in expected]
    figures = compare_tokens(wanted, [Decoded(one["tokens"], one["scores"]) for one in got])
    return {**figures, "tokens_compared": sum(len(one.tokens) for one in wanted)}


def metric(runner: Runner, examples: Sequence[tuple[str, str]]) -> dict[str, float]:
    """A long text is cut, so that a few of them in a file do not stop an export or a promotion."""
    sources, targets = zip(*examples, strict=True)
    return {"chrf": chrf(targets, predict(runner, sources, truncate=True))}


def _config_of(options: Any) -> GenerationConfig:
    return GenerationConfig.model_validate(options["generation"])


def _count(name: str, given: Any, default: int, most: int) -> int:
    if given is None:
        return default
    if isinstance(given, bool) or not isinstance(given, numbers.Integral) or not 1 <= int(given) <= most:
        raise InputError(f"{name} must be a whole number from 1 to {most}, not {given!r:.40}.")
    return int(given)


def _token_rows(runner: Runner, items: Sequence[str], truncate: bool) -> list[list[int]]:
    assert runner.tokenizer is not None
    limit, rows = runner.tokenizer.text.max_length, []
    for item, encoding in zip(items, texts.encodings_of(runner, items, truncate=truncate), strict=True):
        if len(encoding) > limit:
            raise InputError(
                f"The input that starts {item[:40]!r} is too long: it has {len(encoding):,} tokens, and the model's "
                f"limit is {limit}. Split it, or set truncate to read only what fits."
            )
        if not encoding.ids:
            raise InputError(f"The input {item[:40]!r} has no tokens, and the model needs one. Leave it out.")
        rows.append(encoding.ids)
    return rows


def _batches(runner: Runner, rows: Sequence[Sequence[int]], beams: int) -> list[list[int]]:
    """The indices of each batch. Texts of like length share one, since their answers tend to end together."""
    most_rows = MOST_ROWS
    for graph in runner.graphs.values():
        if graph.batch_dependent:
            most_rows = 1
        elif axis := graph.signature.axes.get("batch"):  # an engine may take fewer
            most_rows = min(most_rows, axis.max)
    order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
    batches, start = [], 0
    while start < len(order):
        count = max(min(most_rows, _TOKENS_AT_ONCE // len(rows[order[start]])) // beams, 1)
        batches.append(order[start : start + count])
        start += count
    return batches


def padded(runner: Runner, rows: Sequence[Sequence[int]]) -> Feeds:
    """Always on the right, where padding moves no token's position."""
    assert runner.tokenizer is not None
    ids = np.full((len(rows), max(map(len, rows))), runner.tokenizer.text.pad_id, np.int64)
    mask = np.zeros_like(ids)
    for index, row in enumerate(rows):
        ids[index, : len(row)], mask[index, : len(row)] = row, 1
    return {"input_ids": ids, MASK: mask}


def _decode(runner: Runner, config: GenerationConfig, rows: Sequence[Sequence[int]]) -> list[Decoded]:
    feeds = padded(runner, rows)
    fixed = {**runner.graphs["encoder"].run(feeds), MASK: feeds[MASK]}
    decoder = Decoder(runner, fixed, len(rows))
    logits, rules = decoder.step([[config.start]] * len(rows)), rules_of(config)
    if config.num_beams == 1:
        return greedy(decoder, logits, rules, config.ends, config.max_new_tokens)
    settings = BeamSettings(
        config.num_beams, config.ends, config.max_new_tokens, config.length_penalty, config.early_stopping
    )
    return beam_search(decoder, logits, rules, settings)


def _texts_of(answers: Sequence[Generated]) -> list[str]:
    return [one["text"] for one in answers]


def _fewer_new_tokens(old: Manifest, new: Manifest) -> list[str]:
    was, now = (_config_of(manifest.task_options).most_new_tokens for manifest in (old, new))
    return [f"callers can ask for {now} new tokens, where they could ask for {was}"] if now < was else []


def _workload(manifests: Sequence[Manifest]) -> Workload:
    """The answers are kept short, so that a version is not timed by how much it has to say."""
    most = min(_WORKLOAD_TOKENS, *(_config_of(manifest.task_options).most_new_tokens for manifest in manifests))
    keywords = {"max_new_tokens": most, "truncate": True}
    return Workload(f"{len(texts.WORKLOAD_TEXTS)} built-in texts", texts.WORKLOAD_TEXTS, keywords)


def _schemas(manifest: Manifest) -> tuple[Any, Any]:
    from mlflow.types import ColSpec, Schema

    return Schema([ColSpec("string")]), Schema([ColSpec("string")])


def _predict_for_mlflow(runner: Runner, table: Any, truncate: bool = False) -> Any:
    return predict(runner, list(table.iloc[:, 0]), truncate=truncate)


TASK = Task(
    predict=predict,
    answer=answer,
    compare=compare,
    figures=_FIGURES,
    limits=lambda options: _LIMITS,
    http=HttpForm(
        "a list of texts",
        read=texts.read_texts,
        write=lambda answers, options: _texts_of(answers),
        options=Writing,
        cost=lambda runner, text: max(texts.cost_of_text(runner, text), 1 / _TEXTS_IN_A_SERVED_BATCH),
        spreads=True,
    ),
    likeness="token_agreement",
    read_examples=lambda file, runner, reference: read_targets(file).rows,
    metric=metric,
    conflicts=_fewer_new_tokens,
    workload=_workload,
    preprocessing=Preprocessing(encoder_feeds),
    pyfunc=Pyfunc(_schemas, lambda root, manifest: texts.EXAMPLE_TEXTS, _predict_for_mlflow, switches=("truncate",)),
)
