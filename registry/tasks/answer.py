"""The task `answer`: a question and its context in, the part of the context that answers it out.

The graph gives each token two logits, for starting and for ending the answer. Its `task_options` hold `added_ids`,
those of the tokens that the tokenizer puts around a pair, and `cls_id`, that of the token that stands for no answer.
Any `window` is the length that the export was asked for, in place of the usual one.
"""

import itertools
import re
import string
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from registry.bundle.evidence import Tolerance
from registry.bundle.manifest import Manifest
from registry.errors import InputError
from registry.inputs.text.questions import Question, read_questions
from registry.tasks import texts
from registry.tasks.http import HttpForm, as_list
from registry.tasks.limits import DECISION_LIMITS, changed, decision_figures
from registry.tasks.runner import Options, Runner
from registry.tasks.scores import score_errors, softmax
from registry.tasks.task import Pyfunc, Task, Workload
from registry.tasks.tokenizer import MOST_CHARACTERS
from registry.tasks.windows import TokenRow, WholeTokens, windows_over
from registry.tensors import MASK, Array, Feeds

Pair = tuple[str, str]

MOST_ANSWER_TOKENS = 30  # as in BERT's own search
# SQuAD's models are trained on these windows, and answer badly from later positions even where they have them.
_WINDOW, _OVERLAP = 384, 128
_WINDOWS_AT_ONCE = 512
# The best span often has a close rival that is one word longer, so these limits are looser than a classifier's.
_LIMITS = changed(
    DECISION_LIMITS,
    half=Tolerance(agreement=0.98, metric_drop=0.5),
    reduced=Tolerance(agreement=0.95, score_error_mean=0.03, score_error_worst=0.5, metric_drop=1),
)


class Found(NamedTuple):
    """The whole answer to one question."""

    answer: str
    start: int  # in the context
    end: int
    score: float


class _Span(NamedTuple):
    first: int  # token of its row
    last: int
    score: float
    logit: float  # Unlike the score, it compares between windows.


class _Window(NamedTuple):
    pair: int  # which of the caller's
    row: TokenRow
    context: range  # where the row holds it
    offsets: Sequence[tuple[int, int]]  # of those tokens, in the whole context


_NOTHING = Found("", 0, 0, 0.0)


def predict(runner: Runner, pairs: Any, *, truncate: bool = False) -> Any:
    """For each (question, context) its `{"answer", "start", "end", "score"}`, or one of those for a bare pair.

    A context is always read whole. A question that leaves it no room is refused, or with `truncate` cut.
    """
    items = [pairs] if isinstance(pairs, Mapping) else texts.listed(pairs, "(question, context) pairs")
    if len(items) == 2 and all(isinstance(item, str) for item in items):
        return predict(runner, [items], truncate=truncate)[0]
    answers = [found._asdict() for found in answer(runner, _read_pairs(items), truncate=truncate)]
    return answers[0] if isinstance(pairs, Mapping) else answers


def answer(runner: Runner, pairs: Sequence[Pair], *, truncate: bool = False) -> list[Found]:
    """The span with the highest sum of logits in any window."""
    if not isinstance(truncate, bool | np.bool_):
        raise InputError(f"truncate must be True or False, not {truncate!r:.60}.")
    answers, highest = [_NOTHING] * len(pairs), [-np.inf] * len(pairs)
    waiting = _windows(runner, pairs, truncate)
    while windows := list(itertools.islice(waiting, _WINDOWS_AT_ONCE)):
        for batch, logits in texts.run_tokens(runner, [window.row for window in windows]):
            for index, row in zip(batch, logits, strict=True):
                window = windows[index]
                span = _best_span(runner.options, np.array(window.row[0]), row, np.array(window.context))
                if span.logit > highest[window.pair] or np.isnan(span.logit):  # A broken window must show.
                    answers[window.pair] = _in_context(pairs[window.pair][1], window, span)
                    highest[window.pair] = span.logit
    return answers


def compare(expected: Sequence[Found], got: Sequence[Found]) -> dict[str, float]:
    """The share of equal spans, and the change of each answer's score."""
    equal, errors = [], []
    for want, have in zip(expected, got, strict=True):
        equal.append((want.start, want.end) == (have.start, have.end))
        errors.append(abs(want.score - have.score))
    return {"agreement": float(np.mean(equal)), **score_errors(np.array(errors))}


def answers_in(options: Options, feeds: Feeds, outputs: Feeds) -> list[Found]:
    """With no text at hand, an answer's place counts tokens. The context follows the token that ends the question."""
    [logits] = outputs.values()
    answers = []
    for ids, mask, row in zip(feeds["input_ids"], feeds[MASK], logits, strict=True):
        ids = ids[mask > 0]
        is_added = np.isin(ids, options["added_ids"])
        is_past_question = np.cumsum(is_added) > is_added[0]
        context = np.flatnonzero(is_past_question & ~is_added)
        if len(context):
            span = _best_span(options, ids, row, context)
            answers.append(Found("", span.first, span.last + 1, span.score))
        else:
            answers.append(_NOTHING)
    return answers


def metric(runner: Runner, examples: Sequence[Question]) -> dict[str, float]:
    """SQuAD's F1, in points: the words shared with the nearest of the right answers."""
    answers = answer(runner, [(example.question, example.context) for example in examples], truncate=True)
    scores = []
    for found, example in zip(answers, examples, strict=True):
        scores.append(max(word_f1(found.answer, right) for right in example.answers))
    return {"f1": 100 * float(np.mean(scores))}


def window_length(runner: Runner) -> int:
    assert runner.tokenizer is not None
    return min(int(runner.options.get("window", _WINDOW)), runner.tokenizer.text.max_length)


def word_f1(first: str, second: str) -> float:
    ours, theirs = _words(first), _words(second)
    total = ours.total() + theirs.total()
    return 2 * (ours & theirs).total() / total if total else 1.0


def _words(text: str) -> Counter[str]:
    """As SQuAD counts them: with no case, punctuation or English articles."""
    plain = text.lower().translate(dict.fromkeys(map(ord, string.punctuation)))
    return Counter(re.sub(r"\b(a|an|the)\b", " ", plain).split())


def _windows(runner: Runner, pairs: Sequence[Pair], truncate: bool) -> Iterator[_Window]:
    """A context that is too long for the tokenizer is first parted into overlapping pieces of text."""
    assert runner.tokenizer is not None
    for index, (question, context) in enumerate(pairs):
        if truncate:
            question = question[:MOST_CHARACTERS]
        for piece in windows_over(range(len(context)), MOST_CHARACTERS):
            encoding = runner.tokenizer.whole((question, context[piece.start : piece.stop]))
            pair, offsets = WholeTokens(encoding), encoding.offsets
            asked, tokens = pair.texts
            room = window_length(runner) - pair.added
            kept = asked[: max(room * 3 // 4, room - len(tokens))]
            if len(kept) < len(asked) and not truncate:
                raise InputError(
                    f"The question that starts {question[:40]!r} has {len(asked):,} tokens, and beside this context "
                    f"the limit is {len(kept)}. Put the question first and its context second, or set truncate."
                )
            start = tokens.start - (len(asked) - len(kept))
            for window in _overlapping(tokens, room - len(kept)):
                places = [(piece.start + offsets[at][0], piece.start + offsets[at][1]) for at in window]
                yield _Window(index, pair.row(kept, window), range(start, start + len(window)), places)


def _overlapping(tokens: range, size: int) -> list[range]:
    """As a tokenizer's `stride` parts them, so the last window is a short one."""
    if len(tokens) <= size:
        return [tokens] if tokens else []
    overlap = min(_OVERLAP, size // 2)
    return [tokens[start : start + size] for start in range(0, len(tokens) - overlap, size - overlap)]


def _best_span(options: Options, ids: Array, logits: Array, context: Array) -> _Span:
    """`context` lists the row's tokens that an answer may hold. Its score also counts the chance of no answer."""
    starts, ends = logits[context].T
    ends_from = np.lib.stride_tricks.sliding_window_view(
        np.pad(ends, (0, MOST_ANSWER_TOKENS - 1), constant_values=-np.inf), MOST_ANSWER_TOKENS
    )
    sums = starts[:, None] + ends_from
    first, more = divmod(int(sums.argmax()), MOST_ANSWER_TOKENS)
    last = min(first + more, len(context) - 1)  # An infinite logit makes NaN of the padding.
    no_answer = np.flatnonzero(ids == options["cls_id"])[:1]
    of_start, of_end = softmax(logits[np.concatenate([context, no_answer])].T)
    score = float(of_start[first] * of_end[last])
    return _Span(int(context[first]), int(context[last]), score, float(sums[first, more]))


def _in_context(context: str, window: _Window, span: _Span) -> Found:
    start, _ = window.offsets[window.context.index(span.first)]
    _, end = window.offsets[window.context.index(span.last)]
    text = context[start:end].lstrip()  # Some tokens take in the space before them.
    return Found(text, end - len(text), end, span.score)


def _read_pairs(items: Sequence[Any]) -> list[Pair]:
    pairs = []
    for index, item in enumerate(items):
        if isinstance(item, Mapping) and item.keys() == {"question", "context"}:
            item = item["question"], item["context"]
        try:
            pairs.append(texts.read_pair(item, index))
        except InputError:
            raise InputError(
                f"Item {index} is a {type(item).__name__} that is no pair of strings. Give (question, context), or a "
                "dict with those two keys."
            ) from None
    return pairs


def _cost(runner: Runner, pair: Pair) -> float:
    """A long context takes a row for each window."""
    return texts.cost_of_text(runner, pair) * max(len(pair[1]) / (3 * window_length(runner)), 1)


def _schemas(manifest: Manifest) -> tuple[Any, Any]:
    from mlflow.types import ColSpec, Schema

    outputs: list[Any] = [
        ColSpec("string", "answer"),
        ColSpec("long", "start"),
        ColSpec("long", "end"),
        ColSpec("double", "score"),
    ]
    return Schema([ColSpec("string", "question"), ColSpec("string", "context")]), Schema(outputs)


def _predict_for_mlflow(runner: Runner, table: Any, truncate: bool = False) -> Any:
    import pandas

    pairs = list(zip(table["question"], table["context"], strict=True))
    return pandas.DataFrame(predict(runner, pairs, truncate=truncate), columns=Found._fields)


# Model-written.
QUESTIONS = [
    ("Who joined the board?", texts.WORKLOAD_TEXTS[3]),
    ("When did the battery die?", texts.WORKLOAD_TEXTS[2]),
    ("Why does bread rise?", texts.WORKLOAD_TEXTS[5]),
    ("What did the engineers find?", texts.WORKLOAD_TEXTS[6]),
    ("When will the repairs end?", " ".join(texts.WORKLOAD_TEXTS)),
]
_EXAMPLE = [{"question": question, "context": context} for question, context in QUESTIONS[:2]]

TASK = Task(
    predict=predict,
    answer=answer,
    compare=compare,
    figures=decision_figures("agreement on spans"),
    limits=lambda options: _LIMITS,
    http=HttpForm(
        "a list of [question, context] pairs, or of objects with those keys",
        read=lambda runner, inputs: _read_pairs(as_list(inputs)),
        write=lambda answers, options: [found._asdict() for found in answers],
        options=texts.Truncation,
        cost=_cost,
        spreads=True,
        is_long=lambda pair: len(pair[1]) > MOST_CHARACTERS // 8,
    ),
    takes="pairs",
    answers_in=answers_in,
    read_examples=lambda file, runner, reference: read_questions(file).rows,
    metric=metric,
    workload=lambda manifests: Workload(f"{len(QUESTIONS)} built-in questions", QUESTIONS, {"truncate": True}),
    preprocessing=texts.PREPROCESSING,
    pyfunc=Pyfunc(_schemas, lambda root, manifest: _EXAMPLE, _predict_for_mlflow, switches=("truncate",)),
)
