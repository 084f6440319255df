"""Texts or pairs from a file, for a model with a trained head: alone, or each with its right label."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from registry.errors import InputError
from registry.inputs.examples import DataFile, Examples
from registry.inputs.text import labels
from registry.inputs.text.cells import key, number
from registry.inputs.text.formats import read_table
from registry.inputs.text.labels import LABEL_NAMES, Options
from registry.inputs.text.pairs import FIRST_NAMES, MAX_PAIRS, SECOND_NAMES
from registry.inputs.text.questions import CONTEXT_NAMES, QUESTION_NAMES
from registry.inputs.text.sentences import MAX_SENTENCES, SENTENCE_NAMES, sentences_in
from registry.inputs.text.source import EVAL
from registry.inputs.text.table import Column, Row, Table

log = logging.getLogger("ortship")

Item = str | tuple[str, str]  # a text, or a pair of them

_FIRSTS = FIRST_NAMES | {"text", "sentence", "query", "question", "premise"}
_SECONDS = SECOND_NAMES | {"textpair", "document", "passage", "answer", "hypothesis"}
ITEM_NAMES = SENTENCE_NAMES | _FIRSTS | _SECONDS | LABEL_NAMES | CONTEXT_NAMES
_MOST_UNLABELLED = 0.1  # of the rows. Where -1 is commoner, it is a class such as negative.
_MOST_CLASSES = 256


@dataclass(frozen=True)
class Labelled:
    items: Sequence[Item]  # a sample, where the file has more than MAX_PAIRS
    truths: Sequence[Any]  # for each, the indices of its labels; for a regression, its value
    summary: dict[str, Any]  # what was read, for the export's JSON


def read_items(
    path: str | Path, *, encoding: str | None, column: str | None, any_two: bool
) -> tuple[Sequence[Item], dict[str, Any]]:
    """Pairs where the file holds them, and otherwise sentences."""
    table = read_table(DataFile(path, encoding, column), ITEM_NAMES, may_be_lines=True)
    if pair := pair_columns(table, any_two=any_two):
        found = table.sampled((_item(table, row, pair) for row in table.rows), pair, MAX_SENTENCES, "pairs")
        return found.rows, found.summary
    sentences = sentences_in(table)
    return sentences.texts, sentences.summary


def pair_columns(table: Table, *, any_two: bool) -> list[Column]:
    """Two columns that are asked for or named as a pair, or with `any_two` that hold text. Otherwise none."""
    questions, contexts = table.named(QUESTION_NAMES), table.named(CONTEXT_NAMES)
    if table.asked:
        found = table.asked
    elif not any_two:  # A classifier may be meant to read a question or its answer alone.
        found = [] if table.named({"answer"}) else _named_texts(table)
    else:
        found = questions + contexts if len(questions) == len(contexts) == 1 else _named_texts(table)
        if len(found) != 2:
            found += table.named({"positive", "pos"})
            found = found if len(found) == 2 and all(column.has_words for column in found) else table.texts()
    return found if len(found) == 2 and table.head else []


def read_labelled(path: str | Path, options: Options, *, encoding: str | None, columns: str | None) -> Labelled:
    """A label is given by its name or its index."""
    table = read_table(DataFile(path, encoding, columns), ITEM_NAMES, EVAL)
    one_hot = labels.one_hot_columns(table, options)
    if len(table.asked) > 2 or not all(column.has_phrases for column in table.asked):
        one_hot = []  # The user chose the label's column.
    truths = one_hot or labels.label_columns(table, options)
    texts, named = [column for column in table.texts() if column not in truths], _named_texts(table)
    # Only names or the user say that two columns are a pair.
    if named and set(texts) <= set(named):
        texts = named
    is_pair = len(table.asked) == (2 if one_hot else 3) if table.asked else len(named) == 2 and texts == named
    wanted = {"text": texts[:1], "text_pair": texts[1:]} if is_pair else {"text": texts}
    if one_hot:
        texts = table.choose(**wanted)
    else:
        *texts, label = table.choose(**wanted, label=truths)
        truths = [label]
    found = table.sampled(_examples(table, texts, truths, options), texts + truths, MAX_PAIRS)
    return Labelled([item for item, _ in found.rows], [truth for _, truth in found.rows], found.summary)


def read_named_classes(given: DataFile, own_labels: Sequence[str]) -> Examples[tuple[Item, str]] | None:
    """Single texts, each with a class that is named in words. Returns None for pairs, indices or the model's labels."""
    table = read_table(given, ITEM_NAMES, EVAL)
    names = table.asked[-1:] or table.named({"labeltext", "labelname"}) or table.named(LABEL_NAMES)
    names = names or labels.beside_the_text(table)
    texts = table.asked[:-1] or _named_texts(table) or [column for column in table.texts() if column not in names]
    if len(names) != 1 or len(texts) != 1 or names[0].holds_numbers:
        return None
    if set(map(key, names[0].values)) <= set(map(key, own_labels)):
        return None
    spellings: dict[str, str] = {}

    def example(row: Row) -> tuple[Item, str]:
        """A class keeps its first spelling, or "Food" would be a rival of "food"."""
        name = table.text(row, names[0])
        return _item(table, row, texts), spellings.setdefault(key(name).rstrip("."), name)

    found = table.sampled(map(example, table.rows), texts + names, MAX_PAIRS)
    count = len({name for _, name in found.rows})
    if not 2 <= count <= _MOST_CLASSES:
        raise InputError(f"{table.path} names {count} classes, and zero-shot scoring takes 2 to {_MOST_CLASSES}.")
    return found


def _examples(table: Table, texts: list[Column], truths: list[Column], options: Options) -> Iterator[tuple[Item, Any]]:
    """Rows with -1 have no label, as in Hugging Face's data sets, if they are few and the last label is in use."""
    as_flags = len(truths) > 1 or labels.are_flags(truths[0].values, options)
    indices = table.named(LABEL_NAMES)  # A row with no name in `label_text` may have -1 in `label`.
    count, unlabelled, first, has_last = 0, 0, 0, False
    for row in table.rows:
        count += 1
        cell = ";".join(column.cell(row) for column in truths)
        truth = labels.truth_of(cell, options, as_flags=as_flags)
        if truth is not None:
            has_last = has_last or truth == (len(options["labels"]) - 1,)
            yield _item(table, row, texts), truth
        elif number(cell or "".join(column.cell(row) for column in indices)) == -1:
            unlabelled, first = unlabelled + 1, first or row.at
        else:
            raise InputError(f"{table.place(row)} has the label {cell[:40]!r}. Give {labels.accepted(options)}.")
    if unlabelled and (unlabelled > _MOST_UNLABELLED * count or not has_last):
        raise InputError(
            f"Line {first} of {table.path} has the label '-1'. Give {labels.accepted(options)}. "
            "If -1 marks a row with no label, remove those rows."
        )
    if unlabelled:
        log.warning("Left out %d rows of %s whose label is -1, which marks no label.", unlabelled, table.path.name)


def _named_texts(table: Table) -> list[Column]:
    firsts, seconds = table.named(_FIRSTS), table.named(_SECONDS)
    return firsts + seconds if len(firsts) == 1 and len(seconds) <= 1 else []


def _item(table: Table, row: Row, columns: Sequence[Column]) -> Item:
    first, *second = (table.text(row, column) for column in columns)
    return (first, second[0]) if second else first
