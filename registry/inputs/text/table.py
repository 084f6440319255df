"""A file of any format as columns and rows that stream, and the choice of the columns that a task needs."""

import itertools
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from registry.errors import InputError
from registry.inputs.examples import Element, Examples, sample
from registry.inputs.text.cells import Several, is_label, is_number, key, mostly, texts_of
from registry.inputs.text.source import Source

HEAD_ROWS = 200
KEPT_CHARACTERS = 32_000  # of each sampled text: about 8,000 tokens
TEXT_NAMES = {"text", "texts", "sentence", "sentences", "content", "utterance", "テキスト", "文", "文章", "本文"}
_ID_NAME = re.compile(
    r"(?i:(^|[\s_.-])([gu]?u?id|idx|index|key|no|nr|number|row|url|path|file))$|[a-z]I[Dd]$|番号$|^#$"
)
_ID = re.compile(
    r"(?![-+.\d]+[eE][-+]?\d+$)(?=.*[A-Za-z])(?=.*[\d/_@])[!-~]+"
)  # such as "conv-17" or a URL, but not 1e-5


class Row(NamedTuple):
    at: int  # the number of its line or record
    cells: list[str]


class Column:
    """What the first rows show of a column."""

    def __init__(self, index: int, name: str, head: Sequence[Row]) -> None:
        self.index, self.name, self.label = index, name, name or str(index + 1)
        self.values = values = list(filter(None, map(self.cell, head)))
        starts = [cell[:200] for cell in values]
        self.holds_numbers = mostly(values, is_number)
        self.has_words = mostly(starts, lambda cell: sum(map(str.isalpha, cell)) > sum(map(str.isdigit, cell)))
        self.has_phrases = mostly(values, lambda cell: any(" " in text for text in texts_of(cell)))
        self.is_prose = mostly(values, lambda cell: any(map(_is_prose, texts_of(cell))))
        self.is_category = 4 * len(set(values)) <= len(values)
        self.is_id = bool(_ID_NAME.search(unicodedata.normalize("NFKC", name))) or mostly(starts, _ID.fullmatch)

    def cell(self, row: Row) -> str:
        return row.cells[self.index] if self.index < len(row.cells) else ""


class Table:
    def __init__(self, source: Source, format: str, names: Sequence[str], rows: Iterator[Row]) -> None:
        """`names` is empty where there is no header."""
        self.source, self.path, self.format, self.has_header = source, source.path, format, bool(names)
        self.head = list(itertools.islice(rows, HEAD_ROWS))
        self.rows: Iterator[Row] = itertools.chain(self.head, rows)
        names = names or [""] * max((len(row.cells) for row in self.head), default=0)
        self.columns = [Column(index, name, self.head) for index, name in enumerate(names)]

    def named(self, names: Collection[str]) -> list[Column]:
        return [column for column in self.columns if column.name and key(column.name) in names]

    def texts(self, wanted: int = 1) -> list[Column]:
        """The columns of sentences. Single words may be ids or categories, and count where there is no other choice."""
        worded = [column for column in self.columns if column.has_words and 2 * len(column.values) > len(self.head)]
        prose = [column for column in worded if column.is_prose]
        others = [column for column in self.columns if column not in worded and column.values]
        if len(prose) < wanted and len(others) <= 1 and all(column.holds_numbers for column in others):
            return [column for column in worded if not column.is_id]
        return prose

    @cached_property
    def asked(self) -> list[Column]:
        """The columns that the user gave by name or by number from 1, separated by commas."""
        given, option, found = self.source.columns, self.source.flags.columns, []
        if not given:
            return []
        for part in [given] if self.named({key(given)}) else map(str.strip, given.split(",")):
            matches = self.named({key(part)}) or [column for column in self.columns if str(column.index + 1) == part]
            # The key that holds the records, as in "data.text", is no part of their columns' names.
            for name in (part.partition(".")[2], part.rpartition(".")[2]):
                matches = matches or self.named({key(name)})
            if not matches:
                raise InputError(f"{option}: {self.path} has no column {part!r}. It has {preview(self.columns)}.")
            if len(matches) > 1:
                numbers = " or ".join(str(column.index + 1) for column in matches)
                raise InputError(f"{option}: {self.path} has several columns called {part!r}. Give {numbers}.")
            found += matches
        return found

    def choose(self, **candidates: Sequence[Column]) -> list[Column]:
        """A column for each keyword: those that the user asked for, or else its only candidate."""
        option, usage = self.source.flags.columns, ",".join(candidates).upper()
        if not self.head:
            raise InputError(f"{self.path} holds no examples: it has a header and no rows.")
        chosen = self.asked or [columns[0] for columns in candidates.values() if len(columns) == 1]
        if len(set(chosen)) == len(chosen) == len(candidates):
            return chosen
        if self.asked:
            raise InputError(f"{option} takes {usage}, each a column of its own, not {self.source.columns!r}.")
        raise InputError(
            f"{self.path} needs the columns {', '.join(candidates)}, and it is not clear which they are among "
            f"{preview(self.columns)}. Use those names in a header, or pass {option} {usage}."
        )

    def place(self, row: Row) -> str:
        return f"{'Record' if self.format in ('json', 'arrow', 'documents') else 'Line'} {row.at} of {self.path}"

    def text(self, row: Row, column: Column, *, may_be_empty: bool = False) -> str:
        cell = column.cell(row)
        if isinstance(cell, Several):
            raise InputError(f"{self.place(row)} has {len(cell.texts)} values where one is needed. Give each a key.")
        if not (cell or may_be_empty):
            raise InputError(f"{self.place(row)} has nothing in column {column.label[:40]}. Complete or remove it.")
        return cell[:KEPT_CHARACTERS]

    def sampled(
        self, rows: Iterable[Element], columns: Sequence[Column], most: int, unit: str = "rows"
    ) -> Examples[Element]:
        kept, count = sample(rows, most)
        # A heading that is no known name may be a row of the user's data, so its number stands for it.
        names = [column.name if key(column.name) in self.source.known else str(column.index + 1) for column in columns]
        read = {"file": self.path.name, "encoding": self.source.encoding, "format": self.format, "columns": names}
        return Examples(kept, read | {unit: count, "sampled": len(kept)})


def preview(columns: Sequence[Column]) -> str:
    return ", ".join(f"{column.label[:40]} ({''.join(column.values[:1])[:30]!r})" for column in columns[:8]) or "none"


def _is_prose(text: str) -> bool:
    return not is_label(text) and (" " in text or not text.isascii())  # A URL or a hash is not.
