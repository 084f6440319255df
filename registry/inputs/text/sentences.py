"""Sentences from a file, or built in."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from registry.errors import InputError
from registry.inputs.examples import DataFile
from registry.inputs.text.cells import key, texts_of
from registry.inputs.text.formats import read_table
from registry.inputs.text.pairs import FIRST_NAMES, SECOND_NAMES
from registry.inputs.text.source import INPUT, Flags
from registry.inputs.text.table import KEPT_CHARACTERS, TEXT_NAMES, Column, Table, preview

log = logging.getLogger("ortship")

MAX_SENTENCES = 1024
SENTENCE_NAMES = TEXT_NAMES | FIRST_NAMES | SECOND_NAMES


@dataclass(frozen=True)
class Sentences:
    name: str
    texts: tuple[str, ...]  # a sample, where the file has more than MAX_SENTENCES
    summary: dict[str, Any]  # what was read, for the export's JSON


def read_sentences(
    path: str | Path, *, encoding: str | None = None, column: str | None = None, flags: Flags = INPUT
) -> Sentences:
    return sentences_in(read_table(DataFile(path, encoding, column), SENTENCE_NAMES, flags, may_be_lines=True))


def sentences_in(table: Table) -> Sentences:
    columns, empty_rows = sentence_columns(table), []

    def texts() -> Iterator[str]:
        for row in table.rows:
            cells = [cell for column in columns if (cell := column.cell(row))]
            if not cells:
                empty_rows.append(row.at)
            for cell in cells:
                yield from (text[:KEPT_CHARACTERS] for text in texts_of(cell))

    found = table.sampled(texts(), columns, MAX_SENTENCES, "sentences")
    if not found.rows:
        raise InputError(f"{table.path} holds no sentences: its column {columns[0].label} is empty.")
    if empty_rows:
        log.warning("%s has no text in %d rows, the first at line %d.", table.path.name, len(empty_rows), empty_rows[0])
    names = ",".join(found.summary.pop("columns"))
    more = {"column": None if table.format == "lines" else names, "rows_without_text": len(empty_rows)}
    return Sentences(table.path.name, tuple(found.rows), found.summary | more)


def sentence_columns(table: Table) -> list[Column]:
    if not table.head:
        raise InputError(f"{table.path} holds no sentences: it is empty, or has a header and no rows.")
    if table.asked or table.format == "lines":
        return table.asked or table.columns
    named, found, option = table.named(TEXT_NAMES), table.texts(), table.source.flags.columns
    short = [column for column in table.columns if column.has_words and not (column.is_id or column.is_category)]
    if not named:  # Short texts, such as queries, may be the ones meant although another column's are longer.
        all_repeat = all(column.is_category for column in found)
        candidates = found and found + [one for one in short if one not in found and (all_repeat or one.has_phrases)]
    else:  # A column "sentence" may only number them.
        candidates = named if set(named) & {*found, *short} else named + found
    # A chat's message holds its text, or a list of parts that do.
    parts = table.named({key(f"{column.name}.text") for column in candidates})
    candidates = [column for column in candidates if column not in parts]
    if len(candidates) != 1:
        raise InputError(
            f"{table.path} has {'several columns' if candidates else 'no column'} of text: "
            f"{preview(candidates or table.columns)}. Pass {option} with one or more, separated by commas. "
            f"If each line is one text, pass {option} lines."
        )
    [column] = candidates
    texts = [text for cell in column.values for text in texts_of(cell)]
    words = [text for text in texts if " " not in text and (text.isascii() or len(text) <= 6)]
    if len(words) > max(3 * len(column.values), 0.8 * len(texts)):
        raise InputError(
            f"{table.path} has lists of single words in {preview(candidates)}. Join each list into one text, "
            f"or pass {option} {column.label!r} to take each word for a text."
        )
    return [column, *parts]


def built_in_sentences() -> Sentences:
    """Those of the built-in texts that are plain sentences, on many topics and in many scripts."""
    by_kind = built_in_texts()
    texts = (*by_kind["sentences"], *by_kind["other languages"])
    summary = {"file": None, "encoding": "utf-8", "format": "lines", "column": None}
    counts = {"sentences": len(texts), "rows_without_text": 0, "sampled": len(texts)}
    return Sentences("the built-in set", texts, summary | counts)


def built_in_texts() -> dict[str, list[str]]:
    """Model-written texts like real traffic, by their kind. Each file holds one kind, with a text on each line."""
    by_kind = {}
    for path in sorted(Path(__file__).with_name("built_in").glob("*.txt")):
        by_kind[path.stem.replace("_", " ")] = path.read_text(encoding="utf-8").splitlines()
    return by_kind
