"""Texts with what a model should write for each, such as translations or summaries, from a file."""

import hashlib
import json

from registry.inputs.examples import DataFile, Examples
from registry.inputs.text.formats import read_table
from registry.inputs.text.source import EVAL

MAX_TARGETS = 1000
_TEXT_NAMES = {"text", "source", "src", "input", "inputs", "prompt", "document", "article", "dialogue", "question"}
_TARGET_NAMES = {"target", "targets", "tgt", "output", "reference", "translation", "summary", "highlights", "answer"}


class Targets(Examples[tuple[str, str]]):
    @property
    def identity(self) -> str:
        """The same for the same rows, however the file spelled or ordered them."""
        return "sha256:" + hashlib.sha256(json.dumps(sorted(self.rows)).encode()).hexdigest()


def read_targets(given: DataFile) -> Targets:
    table = read_table(given, _TEXT_NAMES | _TARGET_NAMES, EVAL)
    if table.has_header or not table.columns or not table.columns[0].has_words:
        text, target = table.choose(text=table.named(_TEXT_NAMES), target=table.named(_TARGET_NAMES))
    else:
        text, target = table.choose(text=table.columns[:1], target=table.columns[1:])
    rows = ((table.text(row, text), table.text(row, target)) for row in table.rows)
    found = table.sampled(rows, [text, target], MAX_TARGETS)
    return Targets(found.rows, found.summary)
