"""Texts with what a model should write for each, such as translations or summaries, from a file."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from registry.errors import InputError
from registry.inputs.examples import DataFile
from registry.inputs.text.cells import NumberedRow, Table, one_text
from registry.inputs.text.scored import OPTION, Examples, open_eval

MAX_TARGETS = 1000
_TEXT_NAMES = {"text", "source", "src", "input", "inputs", "prompt", "document", "article", "dialogue", "question"}
_TARGET_NAMES = {"target", "targets", "tgt", "output", "reference", "translation", "summary", "highlights", "answer"}


class Targets(Examples[tuple[str, str]]):
    @property
    def identity(self) -> str:
        """The same for the same rows, however the file spelled or ordered them."""
        return "sha256:" + hashlib.sha256(json.dumps(sorted(self.rows)).encode()).hexdigest()


def read_targets(given: DataFile) -> Targets:
    file = open_eval(given, _TEXT_NAMES | _TARGET_NAMES)
    chosen = file.asked or _columns(file.table, file.path)
    if len(chosen) != 2 or chosen[0] == chosen[1]:
        raise InputError(f"{OPTION} takes two columns, TEXT,TARGET, not {given.columns!r}.")
    found = file.sampled((_example(row, chosen, file.path) for row in file.table.rows), chosen, MAX_TARGETS)
    return Targets(found.rows, found.summary)


def _columns(table: Table, path: Path) -> list[int]:
    """By their names. A table with no header has the text first, and then the target."""
    texts, targets = table.named(_TEXT_NAMES), table.named(_TARGET_NAMES)
    if len(texts) == len(targets) == 1:
        return texts + targets
    if not table.names and len(table.columns) == 2 and table.has_words(0):
        return [0, 1]
    raise InputError(
        f"{path} needs a column of texts and one of what the model should write, and it is not clear which they are "
        f"among {table.preview(table.columns)}. Name them text and target, or pass {OPTION} TEXT,TARGET."
    )


def _example(row: NumberedRow, columns: Sequence[int], path: Path) -> tuple[str, str]:
    text, target = (one_text(row, column, path) for column in columns)
    if not (text and target):
        raise InputError(f"Line {row[0]} of {path} lacks its text or its target. Complete or remove it.")
    return text, target
