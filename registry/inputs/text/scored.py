"""What the readers of an --eval file share: opening it, sampling its rows, and saying what was read."""

import hashlib
import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic

from registry.errors import InputError
from registry.inputs.examples import DataFile
from registry.inputs.text.cells import Element, Table, asked_names, sample
from registry.inputs.text.decoding import TextFile, open_text
from registry.inputs.text.table import read_table

OPTION = "--eval-columns"


@dataclass(frozen=True)
class Examples(Generic[Element]):
    rows: Sequence[Element]  # a sample, where the file has many
    summary: dict[str, Any]  # what was read, for the export's JSON. It holds none of the file's text.


@dataclass(frozen=True)
class EvalTable:
    file: TextFile
    table: Table
    known: Collection[str]  # the names that a header may hold
    asked: list[int]  # the columns that the user named, if any

    @property
    def path(self) -> Path:
        return self.file.path

    def sampled(
        self, rows: Iterable[Element], columns: Sequence[int], most: int, unit: str = "rows"
    ) -> Examples[Element]:
        kept, count = sample(rows, most)
        summary = summary_of(self.file, self.table, columns, self.known)
        return Examples(kept, summary | {unit: count, "sampled": len(kept)})


def open_eval(given: DataFile, names: Collection[str]) -> EvalTable:
    file, known = open_text(given.path, given.encoding, "--eval-encoding"), {*names, *asked_names(given.columns)}
    table = read_table(file, known, expect_columns=True, chosen=bool(given.columns))
    if not table.head:
        raise InputError(f"{file.path} holds no examples: it has a header and no rows.")
    return EvalTable(file, table, known, table.find(given.columns, file.path, OPTION) if given.columns else [])


def summary_of(file: TextFile, table: Table, columns: Sequence[int], known: Collection[str]) -> dict[str, Any]:
    names = [table.safe_label(column, known) for column in columns]
    return {"file": file.path.name, "encoding": file.encoding, "format": table.format, "columns": names}


def identity_of(examples: Sequence[Any]) -> str:
    """The same for the same examples, however the file spelled or ordered them."""
    return "sha256:" + hashlib.sha256("\n".join(sorted(map(json.dumps, examples))).encode()).hexdigest()
