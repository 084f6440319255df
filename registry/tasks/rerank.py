"""The task `rerank`: (query, document) pairs in, one score for each out, as from a cross-encoder's `predict`."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from registry.bundle.manifest import Manifest
from registry.tasks import scores, texts
from registry.tasks.batching import in_order
from registry.tasks.http import HttpForm, as_list
from registry.tasks.limits import decision_figures
from registry.tasks.runner import Runner
from registry.tasks.task import Pyfunc, Task, Workload
from registry.tasks.windows import TokenRow, WholeTokens, windows_over
from registry.tensors import Array

_TIE_BREAK = 1e-7  # about float32's resolution near 1


class Ranking(texts.Truncation):
    """The options of the rerank protocols."""

    max_tokens_per_doc: int | None = None


def predict(runner: Runner, pairs: Any, *, truncate: bool = False) -> Array:
    """`[n]` scores in input order, or one score for a bare pair. A higher score is a better match.

    A long pair gets the score of its best window. With `truncate`, it is cut at the length limit instead.
    """
    items = [pairs] if isinstance(pairs, Mapping) else texts.listed(pairs, "(query, document) pairs")
    if len(items) == 2 and all(isinstance(item, str) for item in items):
        return predict(runner, [items], truncate=truncate)[0]
    found = _ordered_scores(answer(runner, _read_pairs(items), truncate=truncate))
    return found[0] if isinstance(pairs, Mapping) else found


def answer(
    runner: Runner, pairs: Sequence[tuple[str, str]], *, truncate: bool = False, max_tokens_per_doc: int | None = None
) -> list[scores.Logits]:
    answers = []
    for chunk in texts.in_chunks(pairs):
        logits, lengths = _best_logits(runner, chunk, truncate, max_tokens_per_doc)
        answers += [scores.Logits(row, runner.options, length) for row, length in zip(logits, lengths, strict=True)]
    return answers


def relevance(answers: Sequence[scores.Logits]) -> Array:
    """Scores from 0 to 1, whatever activation the model has of its own."""
    return _ordered_scores([found._replace(options={**found.options, "activation": "sigmoid"}) for found in answers])


def best_first(answers: Sequence[scores.Logits]) -> list[int]:
    order: list[int] = np.argsort(-scores.stacked(answers)[:, 0], kind="stable").tolist()
    return order


def spearman(runner: Runner, pairs: Sequence[tuple[str, str, float]]) -> dict[str, float]:
    """How well the model ranks the pairs by their scores, in points: 100 is a perfect ranking. Long pairs are cut."""
    logits = texts.logits_of(runner, [(query, document) for query, document, _ in pairs], truncate=True)
    return {"spearman": 100 * scores.rank_correlation(logits[:, 0], np.array([score for *_, score in pairs]))}


def _read_pairs(items: Sequence[Any]) -> list[tuple[str, str]]:
    return [texts.read_pair(item, index) for index, item in enumerate(items)]


def _best_logits(
    runner: Runner, pairs: Sequence[tuple[str, str]], truncate: bool, most_tokens: int | None
) -> tuple[Array, list[int]]:
    """Each pair's logits, and how many of its tokens were read. No more of a document is read than `most_tokens`.

    Every window of a query beside every window of its document would take quadratic time, so there are two passes.
    The query's first window finds the document's best one. The query's other windows are then read beside that.
    """
    assert runner.tokenizer is not None
    limit = runner.tokenizer.text.max_length
    rows: list[TokenRow] = []
    first_rows, long_queries, lengths = [], [], []
    if most_tokens is not None:  # the caller has asked for a cut, so no document is too long
        pairs = [(query, document[: runner.tokenizer.most_characters]) for query, document in pairs]
    for index, encoding in enumerate(texts.encodings_of(runner, pairs, truncate=truncate)):
        first_rows.append(len(rows))
        if len(encoding) <= min(limit, most_tokens or limit):
            rows.append((encoding.ids, encoding.type_ids))
            lengths.append(len(encoding))
            continue
        pair = WholeTokens(encoding)
        query, document = pair.texts[0], pair.texts[1][:most_tokens]
        lengths.append(pair.added + len(query) + len(document))
        queries, documents = _windows(query, document, limit - pair.added)
        rows += [pair.row(queries[0], document) for document in documents]
        if len(queries) > 1:
            long_queries.append((index, pair, queries, documents))
    logits = in_order(texts.run_tokens(runner, rows))
    best = np.maximum.reduceat(logits, first_rows)
    for index, pair, queries, documents in long_queries:
        document = documents[logits[first_rows[index] :][: len(documents)].argmax()]
        others = in_order(texts.run_tokens(runner, [pair.row(query, document) for query in queries[1:]]))
        best[index] = np.maximum(best[index], others.max())
    return best, lengths


def _windows(query: range, document: range, room: int) -> tuple[list[range], list[range]]:
    """Those of the query, and those of the document. The query stays whole unless it leaves almost no room."""
    query_size = len(query)
    if query_size > room * 7 // 8:
        query_size = max(room // 2, room - len(document))
    return windows_over(query, query_size), windows_over(document, room - query_size)


def _ordered_scores(answers: Sequence[scores.Logits]) -> Array:
    """Scores that sort as their logits do.

    A sigmoid gives exactly 1 from a logit of 17 on, or from 37 in float64, and all strong matches would tie. So a
    score is shrunk by a tiny share that falls as its logit grows.
    """
    if not answers:
        return np.empty(0)
    options, logits = answers[0].options, scores.stacked(answers)
    if options.get("activation") == "none":
        return scores.scores_of(options, logits)[:, 0]
    logits = logits.astype(np.float64)
    return (scores.scores_of(options, logits) * (1 - _TIE_BREAK / (1 + np.abs(logits))))[:, 0]


def _schemas(manifest: Manifest) -> tuple[Any, Any]:
    from mlflow.types import ColSpec, Schema

    return Schema([ColSpec("string", "query"), ColSpec("string", "document")]), Schema([ColSpec("double")])


def _predict_for_mlflow(runner: Runner, table: Any, truncate: bool = False) -> Array:
    pairs = list(zip(table["query"], table["document"], strict=True))
    return predict(runner, pairs, truncate=truncate).astype(np.float64)


_EXAMPLE = [{"query": "Which is short?", "document": text} for text in texts.EXAMPLE_TEXTS]
_WORKLOAD = list(itertools.permutations(texts.WORKLOAD_TEXTS[1:6], 2))

TASK = Task(
    predict=predict,
    answer=answer,
    compare=scores.compare_ranks,
    figures=decision_figures("rank correlation", is_correlation=True),
    limits=scores.rank_limits,
    http=HttpForm(
        "a list of [query, document] pairs",
        read=lambda runner, inputs: _read_pairs(as_list(inputs)),
        write=lambda answers, options: list(_ordered_scores(answers)),
        options=texts.Truncation,
        cost=texts.cost_of_text,
        spreads=True,
        protocols=("rerank",),
        output="scores",
    ),
    takes="pairs",
    answers_in=scores.answers_in,
    read_examples=texts.read_scored_pairs,
    metric=spearman,
    conflicts=scores.changed_activation,
    workload=lambda manifests: Workload(f"{len(_WORKLOAD)} built-in pairs", _WORKLOAD, {"truncate": True}),
    preprocessing=texts.PREPROCESSING,
    pyfunc=Pyfunc(_schemas, lambda root, manifest: _EXAMPLE, _predict_for_mlflow, switches=("truncate",)),
)
