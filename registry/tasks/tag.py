"""The task `tag`: texts in, entities out, as from transformers' token-classification with "first" aggregation.

Unlike that, it reads all of a long text, parts words at punctuation with every tokenizer, and knows the schemes that
mark an entity's end, such as BIOES and BILOU.

Its `task_options` also hold `unknown_id`, the id of the tokenizer's unknown token; `added_ids`, those of the tokens
that it puts around a text; and `later_pieces`, in base64 a bit for each id, set if that token continues a word.
A version that was measured with a label for each token has `by_token`, and still answers that way.
"""

import base64
import itertools
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from registry.bundle.evidence import Tolerance
from registry.bundle.manifest import Manifest
from registry.errors import InputError
from registry.inputs.examples import DataFile
from registry.inputs.text.sentences import read_sentences
from registry.inputs.text.source import EVAL
from registry.inputs.text.tagged import read_tagged
from registry.tasks.batching import unpadded
from registry.tasks.entities import OUTSIDE, entity_f1, is_plain_bio, joins_a_word, kind_of, spans_of
from registry.tasks.http import HttpForm
from registry.tasks.limits import DECISION_LIMITS, changed, decision_figures
from registry.tasks.runner import Options, Runner
from registry.tasks.scores import changed_names, score_errors, scores_of
from registry.tasks.task import Pyfunc, Task, Workload
from registry.tasks.texts import (
    EXAMPLE_TEXTS,
    PREPROCESSING,
    WORKLOAD_TEXTS,
    Truncation,
    cost_of_text,
    encodings_of,
    in_chunks,
    read_texts,
    run_tokens,
    strings,
)
from registry.tasks.tokenizer import MOST_CHARACTERS
from registry.tasks.windows import TokenRow, WholeTokens, windows_over
from registry.tensors import MASK, Array, Feeds

log = logging.getLogger("ortship")

Entity = dict[str, Any]

# Of some thousands of words, a few always lie between two labels, and one such word makes or breaks an entity.
_LIMITS = changed(
    DECISION_LIMITS,
    half=Tolerance(agreement=0.98, metric_drop=2),
    reduced=Tolerance(agreement=0.96, score_error_worst=0.5, metric_drop=4),
)
_TEXTS_AT_ONCE = 1024  # every token's scores are held until its text is done


class Token(NamedTuple):
    id: int
    start: int  # in its text
    end: int
    word: int  # as the tokenizer numbers them. Some part a text only at spaces, or not at all.


class Example(NamedTuple):
    text: str
    entities: list[Entity]
    is_gold: bool  # the entities are the file's own, and not a reference model's


class Tagged(NamedTuple):
    """The whole answer to one text."""

    entities: list[Entity]
    scores: Array  # of each word and label
    labels: Sequence[str]


def predict(runner: Runner, texts: Any, *, truncate: bool = False) -> Any:
    """For each text a list of `{"entity_group", "score", "word", "start", "end"}`, or one list for a bare string.

    A long text is read in overlapping windows. With `truncate`, it is cut at the length limit instead.
    """
    if isinstance(texts, str):
        return predict(runner, [texts], truncate=truncate)[0]
    entities = []
    for chunk in in_chunks(strings(texts), _TEXTS_AT_ONCE):
        entities += [found.entities for found in answer(runner, chunk, truncate=truncate)]
    return entities


def answer(runner: Runner, texts: Sequence[str], *, truncate: bool = False) -> list[Tagged]:
    """A word has the label of its first piece, since taggers are trained on no other."""
    answers = []
    for text, (tokens, scores) in zip(texts, token_scores(runner, texts, truncate=truncate), strict=True):
        if _is_by_token(runner.options):
            words = [slice(index, index + 1) for index in range(len(tokens))]
        else:
            words = _words(text, tokens)
        word_scores = scores[[word.start for word in words]]
        entities = _entities(runner, text, [tokens[word] for word in words], word_scores)
        answers.append(Tagged(entities, word_scores, runner.options["labels"]))
    return answers


def token_scores(runner: Runner, texts: Sequence[str], *, truncate: bool) -> list[tuple[list[Token], Array]]:
    """Each text's tokens, and their scores for each label."""
    tokenizer = runner.tokenizer
    assert tokenizer is not None
    rows: list[TokenRow] = []
    planned = []
    for text, encoding in zip(texts, encodings_of(runner, texts, truncate=truncate, offsets=True), strict=True):
        shift = 0
        if truncate and tokenizer.text.options.get("truncate_left"):
            shift = len(text) - len(tokenizer.part_read(text))
        columns = zip(encoding.ids, encoding.offsets, encoding.word_ids, encoding.sequence_ids, strict=True)
        tokens = [Token(id_, a + shift, b + shift, word) for id_, (a, b), word, part in columns if part == 0]
        whole = WholeTokens(encoding)
        windows = windows_over(whole.texts[0], tokenizer.text.max_length - whole.added)
        rows += map(whole.row, windows)
        planned.append((tokens, windows))
    scores, found = iter(_row_scores(runner, rows)), []
    for tokens, windows in planned:
        found.append((tokens, _joined(windows, [next(scores) for _ in windows])))
    return found


def compare(expected: Sequence[Tagged], got: Sequence[Tagged]) -> dict[str, float]:
    """The F1 of the entities and, where both sides have the same words, each one's largest change of a probability."""
    places = [_places([found.entities for found in side]) for side in (expected, got)]
    figures = {"agreement": entity_f1(*places)}
    errors = [np.zeros(0)]
    for want, have in zip(expected, got, strict=True):
        if (want.scores.shape, want.labels) != (have.scores.shape, have.labels):
            return figures
        errors.append(np.abs(want.scores - have.scores).max(axis=1))
    return figures | score_errors(np.concatenate(errors))


def answers_in(options: Options, feeds: Feeds, outputs: Feeds) -> list[Tagged]:
    """With no text at hand, an entity's place counts words. Added tokens are no part of a text."""
    [logits] = outputs.values()
    in_text = (feeds[MASK] > 0) & ~np.isin(feeds["input_ids"], options.get("added_ids", []))
    bits = np.unpackbits(np.frombuffer(base64.b64decode(options.get("later_pieces", "")), np.uint8))
    opens_a_word = in_text & ~np.isin(feeds["input_ids"], np.flatnonzero(bits))
    answers, labels = [], options["labels"]
    for row, kept in zip(logits, opens_a_word, strict=True):
        scores = scores_of(options, row[kept])
        spans = spans_of([labels[best] for best in scores.argmax(axis=1)])
        entities = [{"entity_group": span.kind, "start": span.first, "end": span.last + 1} for span in spans]
        answers.append(Tagged(entities, scores, labels))
    return answers


def read_examples(file: DataFile, reference: Runner) -> tuple[list[Example], dict[str, Any]]:
    """The examples, and what was read. Where a file holds texts alone, the reference's entities are taken as right."""
    kinds = set(map(kind_of, reference.options["labels"])) - {OUTSIDE}
    tagged = read_tagged(file, lambda tag: kind_of(tag) in kinds, sorted(kinds))
    if tagged is not None:
        examples = [_gold_example(words, tags) for words, tags in tagged.rows]
        unknown = {kind for _, kind, _, _ in _places([example.entities for example in examples])} - kinds
        if unknown:
            log.warning("The model has no label for %s, so it misses every one.", ", ".join(sorted(unknown)[:8]))
        return examples, tagged.summary
    sentences = read_sentences(file.path, encoding=file.encoding, column=file.columns, flags=EVAL)
    log.info("%s has no tag for each word, so the reference model's entities are taken as right.", sentences.name)
    texts, examples = [text[:MOST_CHARACTERS] for text in sentences.texts], []
    for text, entities in zip(texts, predict(reference, texts), strict=True):
        # The examples identify the data, so they hold no score, whose last digits vary.
        examples.append(Example(text, [entity | {"score": 1} for entity in entities], is_gold=False))
    if not any(example.entities for example in examples):
        raise InputError(f"The model to compare with finds no entity in {file.path}. Give texts that hold some.")
    return examples, sentences.summary


def metric(runner: Runner, examples: Sequence[Example]) -> dict[str, float]:
    """Agreement with the examples' entities in kind and place, in points."""
    texts, expected, _ = zip(*examples, strict=True)
    return {"entity_f1": 100 * entity_f1(_places(expected), _places(predict(runner, texts)))}


def changed_entities(old: Manifest, new: Manifest) -> list[str]:
    was, now = ({kind_of(str(label)) for label in manifest.task_options.get("labels", ())} for manifest in (old, new))
    return changed_names("entity groups", was, now)


def _gold_example(words: Sequence[str], tags: Sequence[str]) -> Example:
    starts = [0, *itertools.accumulate(len(word) + 1 for word in words)]
    entities = []
    for span in spans_of(tags):
        entities.append({"entity_group": span.kind, "start": starts[span.first], "end": starts[span.last + 1] - 1})
    return Example(" ".join(words), entities, is_gold=True)


def _places(answers: Sequence[Sequence[Entity]]) -> list[tuple[int, str, int, int]]:
    return [
        (row, entity["entity_group"], entity["start"], entity["end"])
        for row, entities in enumerate(answers)
        for entity in entities
    ]


def _row_scores(runner: Runner, rows: Sequence[TokenRow]) -> list[Array]:
    """The scores of each row's tokens, without its padding."""
    assert runner.tokenizer is not None
    by_index = {}
    for batch, logits in run_tokens(runner, rows):
        for index, scores in zip(batch, scores_of(runner.options, logits), strict=True):
            by_index[index] = scores[unpadded(runner.tokenizer.text, len(rows[index][0]), len(scores))]
    return [by_index[index] for index in range(len(rows))]


def _joined(windows: Sequence[range], row_scores: Sequence[Array]) -> Array:
    """The scores of a text's tokens. A window takes over in the middle of the overlap, where it has context too."""
    first = covered = windows[0].start  # In every row, the window starts here.
    joined = np.empty((windows[-1].stop, row_scores[0].shape[1]), np.float32)
    for window, scores in zip(windows, row_scores, strict=True):
        skipped = (covered - window.start) // 2
        joined[window.start + skipped : window.stop] = scores[first + skipped : first + len(window)]
        covered = window.stop
    return joined[first:]


def _is_by_token(options: Options) -> bool:
    """Other schemes mark where an entity ends, and the pieces of a word would each repeat that mark."""
    return bool(options.get("by_token")) and is_plain_bio(options["labels"])


def _words(text: str, tokens: Sequence[Token]) -> list[slice]:
    """Where each word lies among the tokens."""
    firsts = [index for index, token in enumerate(tokens) if not (index and _continues(text, tokens[index - 1], token))]
    return [slice(first, stop) for first, stop in itertools.pairwise([*firsts, len(tokens)])]


def _continues(text: str, before: Token, token: Token) -> bool:
    if token.word != before.word:
        return False
    if token.start < before.end:  # They are bytes of one character.
        return True
    if text[before.start : before.end] in ("", " "):  # The mark of a word's start is a token of its own.
        return True
    return all(map(joins_a_word, text[before.end - 1 : token.start + 1]))


def _entities(runner: Runner, text: str, words: Sequence[Sequence[Token]], scores: Array) -> list[Entity]:
    assert runner.tokenizer is not None
    backend, unknown, labels = runner.tokenizer.backend, runner.options.get("unknown_id"), runner.options["labels"]
    decode = backend.decoder.decode if backend.decoder else " ".join
    by_token = _is_by_token(runner.options)
    entities = []
    for span in spans_of([labels[best] for best in scores.argmax(axis=1)]):
        part = slice(span.first, span.last + 1)
        tokens = list(itertools.chain.from_iterable(words[part]))
        pieces: list[Any] = [
            _valid(text[token.start : token.end]) if token.id == unknown else backend.id_to_token(token.id)
            for token in tokens
        ]
        start, end = tokens[0].start, tokens[-1].end
        if by_token:
            word = decode(pieces)
        else:
            # In a script with no spaces, an entity may start at a piece that WordPiece marks with ##.
            pieces[0] = pieces[0].removeprefix(getattr(backend.model, "continuing_subword_prefix", None) or "")
            word = decode(pieces).lstrip()
            start = end - len(text[start:end].lstrip())  # Some tokens take in the space before them.
        score = float(scores[part].max(axis=1).mean())
        entities.append({"entity_group": span.kind, "score": score, "word": word, "start": start, "end": end})
    return entities


def _valid(text: str) -> str:
    """The library takes no lone surrogate."""
    return text.encode(errors="replace").decode()


def _schemas(manifest: Manifest) -> tuple[Any, Any]:
    from mlflow.types import ColSpec, Schema, schema

    types = {"entity_group": "string", "score": "double", "word": "string", "start": "long", "end": "long"}
    entity = schema.Object([schema.Property(name, kind) for name, kind in types.items()])
    return Schema([ColSpec("string")]), Schema([ColSpec(schema.Array(entity), "entities")])


def _predict_for_mlflow(runner: Runner, table: Any, truncate: bool = False) -> Any:
    import pandas

    return pandas.DataFrame({"entities": predict(runner, table.iloc[:, 0].tolist(), truncate=truncate)})


TASK = Task(
    predict=predict,
    answer=answer,
    compare=compare,
    figures=decision_figures("entity F1"),
    limits=lambda options: _LIMITS,
    http=HttpForm(
        "a list of texts",
        read=read_texts,
        write=lambda answers, options: [found.entities for found in answers],
        options=Truncation,
        mlflow_row=lambda entities: {"entities": entities},
        cost=cost_of_text,
        spreads=True,
    ),
    answers_in=answers_in,
    read_examples=lambda file, runner, reference: read_examples(file, reference)[0],
    metric=metric,
    has_right_answers=lambda examples: any(example.is_gold for example in examples),
    conflicts=changed_entities,
    workload=lambda manifests: Workload(f"{len(WORKLOAD_TEXTS)} built-in texts", WORKLOAD_TEXTS),
    preprocessing=PREPROCESSING,
    pyfunc=Pyfunc(_schemas, lambda root, manifest: EXAMPLE_TEXTS, _predict_for_mlflow, switches=("truncate",)),
)
