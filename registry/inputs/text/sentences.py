"""Sentences from a file."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from registry.errors import InputError
from registry.inputs.text.cells import KEPT_CHARACTERS, Table, asked_names, key, sample, texts_of
from registry.inputs.text.decoding import TextFile, open_text
from registry.inputs.text.pairs import FIRST_NAMES, SECOND_NAMES
from registry.inputs.text.table import read_lines, read_table

log = logging.getLogger("ortship")

MAX_SENTENCES = 1024
WHOLE_LINES = "lines"  # as the column: each line is one text, whatever it holds
_TEXT_NAMES = {"text", "texts", "sentence", "sentences", "content", "utterance", "テキスト", "文", "文章", "本文"}
_KNOWN = _TEXT_NAMES | FIRST_NAMES | SECOND_NAMES


@dataclass(frozen=True)
class Sentences:
    name: str
    texts: tuple[str, ...]  # a sample, where the file has more than MAX_SENTENCES
    summary: dict[str, Any]  # what was read, for the export's JSON


def read_sentences(path: str | Path, *, encoding: str | None = None, column: str | None = None) -> Sentences:
    file = open_text(path, encoding, "--encoding")
    known = _KNOWN | asked_names(column)
    table, columns = find_sentences(file, column)
    empty_rows: list[int] = []
    texts = _texts(table, columns, empty_rows)
    first = next(texts, None)
    if first is None:
        where = f"its column {table.label(columns[0])} is empty" if table.head else "it has a header and no rows"
        raise InputError(f"{file.path} holds no sentences: {where}.")
    kept, count = sample(itertools.chain([first], texts), MAX_SENTENCES)
    if empty_rows:
        log.warning("%s has no text in %d rows, the first at line %d.", file.path.name, len(empty_rows), empty_rows[0])
    summary = {
        "file": file.path.name,
        "encoding": file.encoding,
        "format": table.format,
        "column": None if table.format == "lines" else ",".join(table.safe_label(at, known) for at in columns),
        "sentences": count,
        "rows_without_text": len(empty_rows),
        "sampled": len(kept),
    }
    return Sentences(file.path.name, tuple(kept), summary)


def find_sentences(file: TextFile, column: str | None) -> tuple[Table, list[int]]:
    """The file as a table, and its columns of text."""
    if column and key(column) == WHOLE_LINES:
        return read_lines(file, ()), [0]
    table = read_table(file, _KNOWN | asked_names(column), expect_columns=bool(column), chosen=bool(column))
    return table, table.find(column, file.path, "--column") if column else _sentence_column(table, file.path)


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


def _texts(table: Table, columns: Sequence[int], empty_rows: list[int]) -> Iterator[str]:
    """Every text of those columns. The lines of the rows that have none are added to `empty_rows`."""
    for at, cells in table.rows:
        filled = [cells[column] for column in columns if column < len(cells) and cells[column]]
        if not filled:
            empty_rows.append(at)
        for cell in filled:
            yield from (text[:KEPT_CHARACTERS] for text in texts_of(cell))


def _sentence_column(table: Table, path: Path) -> list[int]:
    if table.format == "lines" or not table.head:
        return [0]
    candidates, found = table.named(_TEXT_NAMES), table.text_columns(1)
    if not candidates:
        candidates = sorted([*found, *_rivals(table, found)])
    elif not any(column in found or _may_be_text(table, column) for column in candidates):
        candidates = [*candidates, *found]  # a column "sentence" may only number them
    # A chat's message holds its text, or a list of parts that do.
    parts = table.named({key(f"{table.label(column)}.text") for column in candidates})
    candidates = [column for column in candidates if column not in parts]
    if not candidates:
        raise InputError(
            f"{path} has no column of text for certain; it has {table.preview(table.columns)}. "
            "Name one 'text', or pass --column."
        )
    if len(candidates) > 1:
        raise InputError(
            f"{path} has several columns of text: {table.preview(candidates)}. Choose with --column, as in "
            f"--column {','.join(map(table.label, candidates[:2]))!r}. If each line is one text, pass --column lines."
        )
    [column] = candidates
    if _holds_tokens(table, column):
        raise InputError(
            f"{path} has lists of single words in {table.preview(candidates)}. Join each list into one text, "
            f"or pass --column {table.label(column)!r} to take each word for a text."
        )
    return [column, *parts]


def _may_be_text(table: Table, column: int) -> bool:
    return table.has_words(column) and not (table.is_id(column) or table.is_category(column))


def _rivals(table: Table, found: Sequence[int]) -> list[int]:
    """Columns of short texts, such as queries, which may be the ones meant although another's texts are longer."""
    others = [column for column in table.columns if found and column not in found and _may_be_text(table, column)]
    if all(map(table.is_category, found)):
        return others
    return [column for column in others if table.has_phrases(column)]


def _holds_tokens(table: Table, column: int) -> bool:
    cells = table.values(column)
    texts = [text for cell in cells for text in texts_of(cell)]
    words = [text for text in texts if " " not in text and (text.isascii() or len(text) <= 6)]
    return len(words) > max(3 * len(cells), 0.8 * len(texts))
