"""The task `embed`: texts in, sentence vectors out.

Its `task_options` may hold `matryoshka`: the model was trained so that its vectors can be shortened.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from pydantic import Field

from registry.bundle.evidence import Tolerance
from registry.bundle.manifest import Manifest, Text
from registry.errors import InputError
from registry.tasks.batching import Indices, in_order, pad, run_batches
from registry.tasks.http import Fields, HttpForm
from registry.tasks.limits import TENSOR_LIMITS, changed
from registry.tasks.runner import HasCurrent, Runner, current_of
from registry.tasks.scores import rank_correlation
from registry.tasks.task import Pyfunc, Task, Workload
from registry.tasks.tensors import mlflow_spec
from registry.tasks.texts import EXAMPLE_TEXTS, cost_of_text, in_chunks, read_scored_pairs, read_texts, strings
from registry.tasks.vectors import Vectors, compare_vectors, unit_length
from registry.tensors import MASK, Array, Feeds

PROMPT_MARK = 2  # in `attention_mask`: attend to this token, but leave it out of the pooling
# In points. fp32 needs no such limit: its parity leaves only ties to reorder.
_LIMITS = changed(TENSOR_LIMITS, half=Tolerance(metric_drop=0.5), reduced=Tolerance(metric_drop=0.5))
_MAX_TEXTS = 64


class Prompting(Fields):
    prompt_name: str | None = Field(None, max_length=200)
    prompt: str | None = Field(None, max_length=4096)


class Embedding(NamedTuple):
    """The whole answer to one text."""

    vector: Array
    tokens: int  # that the model read
    cut: bool  # at the length limit


class Encoder:
    """Sentence vectors from what `registry.load` returns or `registry.watch` yields. Threads may share one."""

    def __init__(self, model: HasCurrent) -> None:
        self._model = model
        current = current_of(model, "Encoder")
        if current.task != "embed":
            raise InputError(f"This model's task is {current.task}, so it gives no vectors. Call its predict().")
        _ = current.runner  # a tokenizer that does not load is refused now, and not at the first request

    def encode(self, texts: str | Iterable[str], *, prompt_name: str | None = None, prompt: str | None = None) -> Array:
        """float32 `[n, dim]` in input order, or `[dim]` for a bare string. Long texts are cut at the model's limit.

        prompt_name: one of the model's own prompts, such as "query", in place of its default prompt.
        prompt: text to put before each input instead; "" for none.
        """
        return predict(self._model.current.runner, texts, prompt_name=prompt_name, prompt=prompt)


def predict(
    runner: Runner, texts: str | Iterable[str], *, prompt_name: str | None = None, prompt: str | None = None
) -> Array:
    if isinstance(texts, str):
        return predict(runner, [texts], prompt_name=prompt_name, prompt=prompt)[0]
    assert runner.tokenizer is not None
    texts, prompt = strings(texts), choose_prompt(runner.tokenizer.text, prompt_name, prompt)
    vectors = np.empty((len(texts), int(runner.signature.outputs[0].shape[-1])), np.float32)
    for chunk, rows in zip(in_chunks(texts), in_chunks(vectors), strict=True):
        rows[:] = [found.vector for found in answer(runner, chunk, prompt=prompt)]
    return vectors


def answer(
    runner: Runner, texts: Sequence[str], *, prompt_name: str | None = None, prompt: str | None = None
) -> list[Embedding]:
    tokenizer, signature = runner.tokenizer, runner.signature
    assert tokenizer is not None
    prompt = choose_prompt(tokenizer.text, prompt_name, prompt)
    unpooled = tokenizer.prompt_length(prompt) if tokenizer.excludes_prompt else 0
    prompted, rows, cut = [prompt + text for text in texts], [], []
    for text, encoding in zip(prompted, tokenizer.tokens(prompted, parallel=runner.threads > 1), strict=True):
        rows.append(encoding.ids)
        cut.append(tokenizer.is_cut(text, encoding))

    def feeds_of(batch: Indices) -> Feeds:
        feeds = pad([rows[index] for index in batch], signature, tokenizer.text)
        return mark_prompt(feeds, unpooled) if unpooled else feeds

    lengths = [len(row) for row in rows]
    return list(map(Embedding, in_order(run_batches(runner, lengths, feeds_of)), lengths, cut))


def compare(expected: Sequence[Embedding], got: Sequence[Embedding]) -> dict[str, float]:
    return compare_vectors([found.vector for found in expected], [found.vector for found in got])


def shortened(vectors: Sequence[Array], dimensions: int | None) -> Sequence[Array]:
    """Matryoshka models put the most into the first dimensions. A vector of length 1 keeps that length."""
    if dimensions is None or dimensions == len(vectors[0]):
        return vectors
    short = [vector[:dimensions] for vector in vectors]
    return normalized(short) if np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=0.01) else short


def normalized(vectors: Sequence[Array]) -> list[Array]:
    return list(np.stack(vectors) / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12))


def choose_prompt(text: Text, name: str | None = None, prompt: str | None = None) -> str:
    if prompt is not None:
        if name is not None or not isinstance(prompt, str):
            raise InputError("Give either prompt, as a string, or prompt_name.")
        return prompt
    if name is None:
        return text.prompts.get(text.default_prompt, "") if text.default_prompt else ""
    # sentence-transformers saves empty prompts named "query" and "document" even for a model that needs real ones.
    if not text.prompts.get(name):
        known = ", ".join(repr(known) for known, own in text.prompts.items() if own) or "none"
        raise InputError(
            f'The model has no prompt named {name!r}; it has {known}. Pass the text itself as prompt= ("" for none), '
            "or store one by exporting with --prompt NAME=TEXT."
        )
    return text.prompts[name]


def mark_prompt(feeds: Feeds, lengths: int | Array) -> Feeds:
    """Mark the first `lengths` tokens of each row (one number, or a column of them) as the prompt's."""
    mask = feeds[MASK]
    return {**feeds, MASK: np.where((mask > 0) & (mask.cumsum(axis=1) <= lengths), PROMPT_MARK, mask)}


def spearman(runner: Runner, pairs: Sequence[tuple[str, str, float]]) -> dict[str, float]:
    """How well the cosines of the pairs rank their scores, in points: 100 is a perfect ranking."""
    firsts, seconds, scores = zip(*pairs, strict=True)
    texts = list(dict.fromkeys(text for pair in pairs for text in pair[:2]))
    unit = dict(zip(texts, unit_length(predict(runner, texts)), strict=True))
    cosines = np.array([unit[first] @ unit[second] for first, second in zip(firsts, seconds, strict=True)])
    cosines = cosines.round(9)  # pairs of equal texts tie exactly
    if not np.isfinite(cosines).all():
        return {"spearman": 0.0}  # such vectors rank nothing
    return {"spearman": 100 * rank_correlation(cosines, np.array(scores))}


def changed_prompts(old: Manifest, new: Manifest) -> list[str]:
    """An empty prompt is no prompt."""
    assert old.text and new.text
    names = [name for name, prompt in old.text.prompts.items() if new.text.prompts.get(name, "") != prompt]
    return [f"its prompt {name!r} has changed or is gone" for name in names]


def workload(manifests: Sequence[Manifest]) -> Workload | None:
    """Two encoders share texts, and not token ids."""
    texts = _golden_texts(manifests)
    return Workload(f"{len(texts)} golden texts", texts) if texts else None


def record_vectors(runner: Runner, manifests: Sequence[Manifest]) -> Vectors:
    return Vectors.of(runner, predict, _golden_texts(manifests), "golden texts")


def _golden_texts(manifests: Sequence[Manifest]) -> list[str]:
    texts = list(dict.fromkeys(text for manifest in manifests for sample in manifest.golden for text in sample.texts))
    return texts[:: max(1, math.ceil(len(texts) / _MAX_TEXTS))]


def _schemas(manifest: Manifest) -> tuple[Any, Any]:
    from mlflow.types import ColSpec, Schema

    return Schema([ColSpec("string")]), Schema([mlflow_spec(manifest.signature.outputs[0], named=False)])


def _predict_for_mlflow(runner: Runner, table: Any) -> Array:
    if table.shape[1] != 1:
        raise InputError(f"An encoder takes one column of texts, not {table.shape[1]}.")
    return predict(runner, table.iloc[:, 0].tolist())


TASK = Task(
    predict=predict,
    answer=answer,
    compare=compare,
    figures={},
    limits=lambda options: _LIMITS,
    http=HttpForm(
        "a list of texts",
        read=read_texts,
        write=lambda answers, options: [found.vector for found in answers],
        options=Prompting,
        cost=cost_of_text,
        spreads=True,
        was_cut=lambda found: found.cut,
        protocols=("embeddings",),
        output="sentence_embedding",
    ),
    likeness="cosine_mean",
    read_examples=read_scored_pairs,
    metric=spearman,
    conflicts=changed_prompts,
    index=record_vectors,
    workload=workload,
    pyfunc=Pyfunc(_schemas, lambda root, manifest: EXAMPLE_TEXTS, _predict_for_mlflow),
)
