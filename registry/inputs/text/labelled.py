"""Texts or pairs from a file, for a model with a trained head: alone, or each with its right label."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from registry.errors import InputError
from registry.inputs.examples import DataFile
from registry.inputs.text.cells import NumberedRow, Table, asked_names, key, number, one_text, sample
from registry.inputs.text.decoding import TextFile, open_text
from registry.inputs.text.labels import LABEL_NAMES, accepted, are_flags, label_columns, one_hot_columns, truth_of
from registry.inputs.text.pairs import FIRST_NAMES, MAX_PAIRS, SECOND_NAMES
from registry.inputs.text.questions import CONTEXT_NAMES, QUESTION_NAMES
from registry.inputs.text.scored import OPTION, Examples, open_eval, summary_of
from registry.inputs.text.sentences import MAX_SENTENCES, WHOLE_LINES, read_sentences
from registry.inputs.text.table import read_table

log = logging.getLogger("ortship")

Item = str | tuple[str, str]  # a text, or a pair of them

_FIRSTS = FIRST_NAMES | {"text", "sentence", "query", "question", "premise"}
_SECONDS = SECOND_NAMES | {"textpair", "document", "passage", "answer", "hypothesis"}
_MOST_UNLABELLED = 0.1  # of the rows. Where -1 is commoner, it is a class such as negative.
_MOST_CLASSES = 256
_KNOWN = _FIRSTS | _SECONDS | LABEL_NAMES | CONTEXT_NAMES


@dataclass(frozen=True)
class Labelled:
    items: Sequence[Item]  # a sample, where the file has more than MAX_PAIRS
    truths: Sequence[Any]  # for each, the indices of its labels; for a regression, its value
    summary: dict[str, Any]  # what was read, for the export's JSON


def read_items(
    path: str | Path, *, encoding: str | None, column: str | None, any_two: bool
) -> tuple[Sequence[Item], dict[str, Any]]:
    """Pairs where the file holds them, and otherwise sentences."""
    file = open_text(path, encoding, "--encoding")
    found = find_pairs(file, column, any_two=any_two)
    if found is None:
        sentences = read_sentences(path, encoding=encoding, column=column)
        return sentences.texts, sentences.summary
    table, chosen = found
    items, count = sample((_item(row, chosen, file.path) for row in table.rows), MAX_SENTENCES)
    return items, summary_of(file, table, chosen, _KNOWN) | {"pairs": count, "sampled": len(items)}


def find_pairs(file: TextFile, column: str | None, *, any_two: bool) -> tuple[Table, list[int]] | None:
    """The table, where two of its columns are asked for or named as a pair, or with `any_two` hold text."""
    if column and key(column) == WHOLE_LINES:
        return None
    table = read_table(file, _KNOWN | asked_names(column), expect_columns=bool(column), chosen=bool(column))
    chosen = table.find(column, file.path, "--column") if column else _named_texts(table)
    if not column and not any_two and table.named({"answer"}):  # a classifier may be meant to read either alone
        return None
    questions, contexts = table.named(QUESTION_NAMES), table.named(CONTEXT_NAMES)
    if any_two and not column and len(questions) == len(contexts) == 1:  # and not the question with its answer
        chosen = questions + contexts
    if any_two and not column and len(chosen) != 2:
        chosen += table.named({"positive", "pos"})
        if len(chosen) != 2 or not all(map(table.has_words, chosen)):
            chosen = table.text_columns(1)
    return (table, chosen) if len(chosen) == 2 and table.head else None


def read_labelled(
    path: str | Path, options: Mapping[str, Any], *, encoding: str | None, columns: str | None
) -> Labelled:
    """`options` are the model's `labels` and `activation`. A label is given by its name or its index."""
    file = open_eval(DataFile(path, encoding, columns), _KNOWN)
    texts, labels = _chosen_columns(file.table, columns, options, file.path)
    found = file.sampled(_examples(file.table, texts, labels, options, file.path), texts + labels, MAX_PAIRS)
    return Labelled([item for item, _ in found.rows], [truth for _, truth in found.rows], found.summary)


def read_named_classes(given: DataFile, labels: Sequence[str]) -> Examples[tuple[Item, str]] | None:
    """Single texts, each with a class that is named in words. Returns None for pairs, indices or the model's labels."""
    file = open_eval(given, _KNOWN)
    table = file.table
    names = file.asked[-1:] or table.named({"labeltext", "labelname"}) or table.named(LABEL_NAMES)
    if not names and len(table.columns) == 2:
        names = [column for column in table.columns if column not in table.text_columns(1)]
    texts = file.asked[:-1] or _named_texts(table) or [at for at in table.text_columns(1) if at not in names]
    if len(names) != 1 or len(texts) != 1 or table.holds_numbers(names[0]):
        return None
    if set(map(key, table.values(names[0]))) <= set(map(key, labels)):
        return None
    spellings: dict[str, str] = {}
    rows = ((_item(row, texts, file.path), _class_name(row, names[0], file.path, spellings)) for row in table.rows)
    found = file.sampled(rows, texts + names, MAX_PAIRS)
    count = len({name for _, name in found.rows})
    if not 2 <= count <= _MOST_CLASSES:
        raise InputError(f"{file.path} names {count} classes, and zero-shot scoring takes 2 to {_MOST_CLASSES}.")
    return found


def _class_name(row: NumberedRow, column: int, path: Path, spellings: dict[str, str]) -> str:
    """A class keeps its first spelling, or "Food" would be a rival of "food"."""
    name = one_text(row, column, path)
    if not name:
        raise InputError(f"Line {row[0]} of {path} lacks its label. Complete or remove it.")
    return spellings.setdefault(key(name).rstrip("."), name)


def _examples(
    table: Table, texts: Sequence[int], labels: Sequence[int], options: Mapping[str, Any], path: Path
) -> Iterator[tuple[Item, Any]]:
    """Rows with -1 have no label, as in Hugging Face's data sets, if they are few and the last label is in use."""
    as_flags = len(labels) > 1 or are_flags(table.values(labels[0]), options)
    count, unlabelled, first_unlabelled, has_last = 0, 0, 0, False
    for at, cells in table.rows:
        count += 1
        cell = ";".join(cells[column] for column in labels if column < len(cells))
        truth = truth_of(cell, options, as_flags=as_flags)
        if truth is None and number(cell or _index_beside(table, cells, labels[0])) == -1:
            unlabelled, first_unlabelled = unlabelled + 1, first_unlabelled or at
        elif truth is None:
            raise InputError(f"Line {at} of {path} has the label {cell[:40]!r}. Give {accepted(options)}.")
        else:
            has_last = has_last or truth == (len(options["labels"]) - 1,)
            yield _item((at, cells), texts, path), truth
    if unlabelled and (unlabelled > _MOST_UNLABELLED * count or not has_last):
        raise InputError(
            f"Line {first_unlabelled} of {path} has the label '-1'. Give {accepted(options)}. "
            "If -1 marks a row with no label, remove those rows."
        )
    if unlabelled:
        log.warning("Left out %d rows of %s whose label is -1, which marks no label.", unlabelled, path.name)


def _index_beside(table: Table, cells: Sequence[str], column: int) -> str:
    """A row with no name in `label_text` may have -1 in `label`."""
    return next((cells[at] for at in table.named(LABEL_NAMES) if at != column and at < len(cells)), "")


def _named_texts(table: Table) -> list[int]:
    firsts, seconds = table.named(_FIRSTS), table.named(_SECONDS)
    return firsts + seconds if len(firsts) == 1 and len(seconds) <= 1 else []


def _chosen_columns(
    table: Table, columns: str | None, options: Mapping[str, Any], path: Path
) -> tuple[list[int], list[int]]:
    """One or two columns of text, and the column of labels or a column for each label."""
    one_hot = one_hot_columns(table, options)
    if columns:
        chosen = table.find(columns, path, OPTION)
        if one_hot and len(chosen) <= 2 and all(map(table.has_phrases, chosen)):
            return chosen, one_hot
        if len(set(chosen)) != len(chosen) or len(chosen) not in (2, 3):
            raise InputError(f"{OPTION} takes TEXT,LABEL or FIRST,SECOND,LABEL, not {columns!r}.")
        return chosen[:-1], chosen[-1:]
    labels = one_hot or label_columns(table, options)
    texts = [column for column in table.text_columns(1) if column not in labels]
    named = _named_texts(table)
    if named and set(texts) <= set(named):
        texts = named
    elif len(texts) != 1:
        texts = []
    if not texts or not (one_hot or len(labels) == 1):
        raise InputError(
            f"{path} needs a column of text, or two for pairs, and one of labels, and it is not clear which they are "
            f"among {table.preview(table.columns)}. Name them text, text_pair and label in a header, or pass {OPTION} "
            "TEXT,LABEL or FIRST,SECOND,LABEL."
        )
    return texts, labels


def _item(row: NumberedRow, columns: Sequence[int], path: Path) -> Item:
    at, texts = row[0], [one_text(row, column, path) for column in columns]
    if not all(texts):
        raise InputError(f"Line {at} of {path} lacks a text. Complete or remove it.")
    return texts[0] if len(texts) == 1 else (texts[0], texts[1])
