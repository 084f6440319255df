"""Rows of cells, what a cell or a column holds, and an even sample of the rows."""

import math
import random
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from registry.errors import InputError

HEAD_ROWS = 200
PREAMBLE_ROWS = 12  # a header lies among these
NumberedRow = tuple[int, list[str]]  # a line number and its cells

_SURROGATE = re.compile("[\ud800-\udfff]")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_ID_NAME = re.compile(
    r"(?i:(^|[\s_.-])([gu]?u?id|idx|index|key|no|nr|number|row|url|path|file))$|[a-z]I[Dd]$|番号$|^#$"
)
_ID = re.compile(r"(?=.*[A-Za-z])(?=.*[\d/_@])[!-~]+")
Element = TypeVar("Element")
KEPT_CHARACTERS = 32_000  # of each sampled text: about 8,000 tokens


class Several(str):
    """A cell with several texts, such as the messages of one chat."""

    texts: Sequence[str]

    def __new__(cls, texts: Sequence[str]) -> "Several":
        cell = super().__new__(cls, "; ".join(texts))
        cell.texts = texts
        return cell


@dataclass(frozen=True)
class Table:
    format: str  # such as "lines", "table" or "json"
    names: Sequence[str]  # empty where there is no header
    head: Sequence[NumberedRow]  # the first rows, to judge the columns by
    rows: Iterator[NumberedRow]  # every row, the head's too
    above: Sequence[NumberedRow] = ()  # the title and the header

    @property
    def columns(self) -> range:
        return range(len(self.names) or max((len(cells) for _, cells in self.head), default=0))

    def values(self, column: int) -> list[str]:
        return [cells[column] for _, cells in self.head if column < len(cells) and cells[column]]

    def label(self, column: int) -> str:
        return (self.names[column] if self.names else "") or str(column + 1)

    def safe_label(self, column: int, known_names: Collection[str]) -> str:
        """For a summary. A heading that is not a known name may be a row of data, so its number stands for it."""
        return self.label(column) if column in self.named(known_names) else str(column + 1)

    def preview(self, columns: Sequence[int]) -> str:
        shown = (f"{self.label(column)[:40]} ({next(iter(self.values(column)), '')[:30]!r})" for column in columns[:8])
        return ", ".join(shown) or "none"

    def named(self, names: Collection[str]) -> list[int]:
        return [column for column, name in enumerate(self.names) if key(name) in names]

    def text_columns(self, wanted: int) -> list[int]:
        """The columns that hold sentences in most rows.

        Single words are as likely to be ids or categories, so they count only where there is no other choice of text.
        """
        filled = [column for column in self.columns if 2 * len(self.values(column)) > len(self.head)]
        worded = [column for column in filled if self.has_words(column)]
        prose = [column for column in worded if mostly(self.values(column), _is_prose)]
        others = [column for column in self.columns if column not in worded and self.values(column)]
        only_choice = len(others) <= 1 and all(mostly(self.values(column), _is_number) for column in others)
        if len(prose) < wanted and only_choice:
            return [column for column in worded if not self.is_id(column)]
        return prose

    def has_words(self, column: int) -> bool:
        return mostly(self.values(column), _has_words)

    def has_phrases(self, column: int) -> bool:
        return mostly(self.values(column), lambda cell: any(" " in text for text in texts_of(cell)))

    def holds_numbers(self, column: int) -> bool:
        return mostly(self.values(column), _is_number)

    def is_category(self, column: int) -> bool:
        """Whether a few values fill it again and again."""
        values = self.values(column)
        return 4 * len(set(values)) <= len(values)

    def is_id(self, column: int) -> bool:
        """By its name, or by values such as "conv-17" and URLs."""
        if self.names and _ID_NAME.search(unicodedata.normalize("NFKC", self.names[column])):
            return True
        return mostly(self.values(column), lambda cell: bool(_ID.fullmatch(cell[:200])))

    def find(self, wanted: str, path: Path, option: str) -> list[int]:
        """Columns by name or by number from 1, separated by commas."""
        found = []
        for part in [wanted] if self.named({key(wanted)}) else [part.strip() for part in wanted.split(",")]:
            numbered = [column for column in self.columns if str(column + 1) == part]
            unwrapped = part.partition(".")[2]  # as in "data.text", where "data" holds the records
            matches = self.named({key(part)}) or numbered or self.named({key(unwrapped)} - {""})
            matches = matches or self.named({key(part.rpartition(".")[2])} - {""})
            if not matches:
                raise InputError(f"{option}: {path} has no column {part!r}. It has {self.preview(self.columns)}.")
            if len(matches) > 1:
                numbers = " or ".join(str(column + 1) for column in matches)
                raise InputError(f"{option}: {path} has several columns called {part!r}. Give its number, {numbers}.")
            found.append(matches[0])
        return found


def asked_names(columns: str | None) -> set[str]:
    """The names in an option such as --column. A row that holds one of them is the header."""
    parts = [columns, *columns.split(",")] if columns else []
    return {key(part) for part in parts if not part.strip().isdecimal()}


def one_text(row: NumberedRow, column: int, path: Path) -> str:
    """The cell's text, or nothing where the row has none."""
    at, cells = row
    cell = cells[column] if column < len(cells) else ""
    if isinstance(cell, Several):
        raise InputError(f"Record {at} of {path} has {len(cell.texts)} values where one is needed. Give each a key.")
    return cell[:KEPT_CHARACTERS]


def texts_of(cell: str) -> Sequence[str]:
    return cell.texts if isinstance(cell, Several) else [cell]


def clean(cell: str) -> str:
    if not cell.isascii():
        cell = unicodedata.normalize("NFC", _SURROGATE.sub("\ufffd", cell).replace("\xa0", " "))
    return cell.strip()


def key(name: str) -> str:
    """One spelling for "Sentence 1", "sentence_1" and "SENTENCE1"."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())


def number(cell: str) -> float | None:
    text = unicodedata.normalize("NFKC", cell[:64]).strip().replace("\u2212", "-").removesuffix("%").rstrip()
    value = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else math.nan
    return value if math.isfinite(value) else None


def number_or_flag(cell: str) -> float | None:
    return {"true": 1.0, "false": 0.0}.get(cell.lower(), number(cell))


def is_label(cell: str) -> bool:
    """Whether a cell could be a name or a category, and is no sentence."""
    text = cell.strip()
    wide = sum(unicodedata.east_asian_width(character) == "W" for character in text[:41])
    return len(text) + 4 * wide <= 40 and len(text.split()) <= 3 and not text.endswith(tuple(".!?。！？"))


def is_name(cell: str) -> bool:
    """Whether a cell could be a column's name, which may be longer than a label."""
    return len(cell) <= 80 and number(cell) is None and not cell.endswith(tuple(".!。！"))


def _is_number(cell: str) -> bool:
    return number(cell) is not None


def _has_words(cell: str) -> bool:
    return sum(map(str.isalpha, cell[:200])) > sum(map(str.isdigit, cell[:200]))


def _is_prose(cell: str) -> bool:
    if isinstance(cell, Several):
        return any(map(_is_prose, cell.texts))
    return not is_label(cell) and (" " in cell or not cell.isascii())  # a URL or a hash is not


def mostly(cells: Sequence[str], test: Callable[[str], bool]) -> bool:
    return sum(map(test, cells)) > len(cells) / 2


def sample(items: Iterable[Element], size: int) -> tuple[list[Element], int]:
    """Up to `size` items in their order, the same ones every time, and how many there were."""
    kept: list[tuple[int, Element]] = []
    chance, count = random.Random(0), 0
    for count, item in enumerate(items, 1):
        if count <= size:
            kept.append((count, item))
            continue
        place = int(chance.random() * count)
        if place < size:
            kept[place] = count, item
    return [item for _, item in sorted(kept)], count
