"""Plain text that is not one text on each line: CoNLL, fastText's labels, and wrapped paragraphs."""

import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from registry.errors import InputError
from registry.inputs.text.cells import HEAD_ROWS, mostly
from registry.inputs.text.decoding import TextFile
from registry.inputs.text.records import Records

log = logging.getLogger("ortship")

_FASTTEXT_LABEL = re.compile(r"__label__([^\s,]+)\s*,?")
_ENTITY_TAG = re.compile(r"O|[BIESLU][-_]\S+")
_WORD_CLASS = re.compile(r"[A-Z$]{1,6}|\W+")
_COMMENT = re.compile(r"-DOCSTART-|# .*=|# \w+\s*$")
_MOST_LINES = 10_000  # in one sentence or paragraph


def corpus_records(file: TextFile) -> tuple[str, Records] | None:
    """The format's name and its records, or None for a file of another form."""
    head = [line.strip() for line in itertools.islice(file.lines(), HEAD_ROWS)]
    blocks = [lines for _, lines in _blocks(head, file)]
    lines = list(itertools.chain.from_iterable(blocks))
    if mostly(lines, lambda line: line.startswith("__label__") or line.split()[-1].startswith("__label__")):
        return "fasttext", _fasttext(file)
    has_blocks = 1 < len(blocks) <= len(lines) / 2
    if columns := _conll_columns(lines, has_blocks):
        return "conll", _conll(file, *columns)
    if has_blocks and file.suffix in (".txt", ".md", "") and _are_wrapped(blocks):
        log.warning("Reading each paragraph of %s as one text; --column lines takes each line.", file.path.name)
        return "paragraphs", ((at, {"text": " ".join(lines)}) for at, lines in _blocks(file.lines(), file))
    return None


def _blocks(lines: Iterable[str], file: TextFile) -> Iterator[tuple[int, list[str]]]:
    """The runs of lines between blank ones, each after the number of its first line."""
    numbered = ((at, line.strip()) for at, line in enumerate(lines, 1) if not _COMMENT.match(line))
    for is_filled, run in itertools.groupby(numbered, lambda item: bool(item[1])):
        block = list(itertools.islice(run, _MOST_LINES)) if is_filled else []
        if len(block) == _MOST_LINES:
            raise InputError(f"The text at line {block[0][0]} of {file.path} has no end. Part texts with blank lines.")
        if block:
            yield block[0][0], [line for _, line in block]


def _fasttext(file: TextFile) -> Records:
    for at, line in enumerate(file.lines(), 1):
        if line.strip():
            yield at, {"text": _FASTTEXT_LABEL.sub("", line), "label": _FASTTEXT_LABEL.findall(line)}


def _fields(line: str) -> list[str]:
    return line.split("\t") if "\t" in line else line.split()


def _conll_columns(lines: Sequence[str], has_blocks: bool) -> tuple[int, list[int]] | None:
    """Where each line holds one word with its tags, the column of the words and those of the tags."""
    rows = [_fields(line) for line in lines]
    width = len(rows[0]) if rows else 0
    rows = [row for row in rows if len(row) == width]
    if width < 2 or len(rows) < max(0.9 * len(lines), 3):
        return None
    tags, words = [], []
    for column, cells in enumerate(zip(*rows, strict=True)):
        is_tags = sum(bool(_ENTITY_TAG.fullmatch(cell)) for cell in cells) >= 0.9 * len(cells)
        if is_tags or (column and has_blocks and all(map(_WORD_CLASS.fullmatch, cells))):
            tags.append(column)
        elif not mostly(cells, str.isdecimal):
            words.append(column)
    if not (tags and words) or mostly([row[words[0]] for row in rows], lambda cell: " " in cell):
        return None
    return words[0], tags


def _conll(file: TextFile, column: int, tags: Sequence[int]) -> Records:
    for at, lines in _blocks(file.lines(), file):
        rows = [row for row in map(_fields, lines) if len(row) > column]
        if column:  # CoNLL-U lists a contraction as "1-2" above its parts
            rows = [row for row in rows if not re.fullmatch(r"\d+[-.]\d+", row[0])]
        record: dict[str, Any] = {"text": " ".join(row[column] for row in rows)}
        for number, tag in enumerate(tags, 1):
            record[f"tags{number}"] = [row[tag] for row in rows if len(row) > tag]
        yield at, record


def _are_wrapped(blocks: Sequence[Sequence[str]]) -> bool:
    """Whether lines of about one length break off in the middle of sentences."""
    breaks = list(itertools.chain.from_iterable(map(itertools.pairwise, blocks)))
    width = max(len(line) for line, _ in breaks)
    runs_on = [len(line) > 0.8 * width and line[-1] not in ".!?" and not after[0].isupper() for line, after in breaks]
    ends_sentences = mostly([block[-1] for block in blocks], lambda line: line.endswith(tuple('.!?"')))
    has_sentences = ends_sentences or mostly([" ".join(block) for block in blocks], lambda text: ". " in text)
    return 30 <= width <= 120 and sum(runs_on) > len(breaks) / 2 and has_sentences
