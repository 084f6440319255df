"""Plain text that is not one text on each line: CoNLL, fastText's labels, and wrapped paragraphs."""

import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Sequence

from registry.errors import InputError
from registry.inputs.text.cells import cell_of, clean, mostly
from registry.inputs.text.source import Source
from registry.inputs.text.table import HEAD_ROWS, Row, Table

log = logging.getLogger("ortship")

_FASTTEXT_LABEL = re.compile(r"__label__([^\s,]+)\s*,?")
_ENTITY_TAG = re.compile(r"O|[BIESLU][-_]\S+")
_WORD_CLASS = re.compile(r"[A-Z$]{1,6}|\W+")
_COMMENT = re.compile(r"-DOCSTART-|# .*=|# \w+\s*$")
_MOST_LINES = 10_000  # in one sentence or paragraph


def read_corpus(source: Source) -> Table | None:
    """Returns None for a file of another form."""
    blocks = [lines for _, lines in _blocks(itertools.islice(source.lines(), HEAD_ROWS), source)]
    lines = list(itertools.chain.from_iterable(blocks))
    if mostly(lines, lambda line: line.startswith("__label__") or line.split()[-1].startswith("__label__")):
        return Table(source, "fasttext", ["text", "label"], _fasttext(source))
    has_blocks = 1 < len(blocks) <= len(lines) / 2
    if columns := _conll_columns(lines, has_blocks):
        names = ["text", *(f"tags{count}" for count in range(1, len(columns)))]
        return Table(source, "conll", names, _conll(source, *columns))
    if has_blocks and source.suffix in (".txt", ".md", "") and _are_wrapped(blocks):
        log.warning(
            "Each paragraph of %s is one text; %s lines takes each line.", source.path.name, source.flags.columns
        )
        rows = (Row(at, [clean(" ".join(lines))]) for at, lines in _blocks(source.lines(), source))
        return Table(source, "paragraphs", ["text"], rows)
    return None


def _blocks(lines: Iterable[str], source: Source) -> Iterator[tuple[int, list[str]]]:
    """The runs of lines between blank ones, each after the number of its first line."""
    numbered = ((at, line.strip()) for at, line in enumerate(lines, 1) if not _COMMENT.match(line))
    for is_filled, run in itertools.groupby(numbered, lambda item: bool(item[1])):
        if is_filled:
            places, block = zip(*itertools.islice(run, _MOST_LINES), strict=True)
            if len(block) == _MOST_LINES:
                raise InputError(f"The text at line {places[0]} of {source.path} has no end. Put a blank line there.")
            yield places[0], list(block)


def _fasttext(source: Source) -> Iterator[Row]:
    for at, line in enumerate(source.lines(), 1):
        if line.strip():
            yield Row(at, [clean(_FASTTEXT_LABEL.sub("", line)), cell_of(_FASTTEXT_LABEL.findall(line))])


def _fields(line: str) -> list[str]:
    return line.split("\t") if "\t" in line else line.split()


def _conll_columns(lines: Sequence[str], has_blocks: bool) -> list[int]:
    """Where each line holds one word with its tags, the column of the words and then those of the tags."""
    rows = list(map(_fields, lines))
    rows = [row for row in rows if len(row) == len(rows[0])]
    if len(rows) < max(0.9 * len(lines), 3):
        return []
    tags, words = [], []
    for index, cells in enumerate(zip(*rows, strict=True)):
        are_classes = index and has_blocks and all(map(_WORD_CLASS.fullmatch, cells))
        if are_classes or mostly(cells, _ENTITY_TAG.fullmatch, 0.89):
            tags.append(index)
        elif not mostly(cells, str.isdecimal):
            words.append(index)
    is_conll = tags and words and not mostly([row[words[0]] for row in rows], lambda cell: " " in cell)
    return [words[0], *tags] if is_conll else []


def _conll(source: Source, words: int, *tags: int) -> Iterator[Row]:
    for at, lines in _blocks(source.lines(), source):
        rows = [row for row in map(_fields, lines) if len(row) > words]
        if words:  # CoNLL-U lists a contraction as "1-2" above its parts.
            rows = [row for row in rows if not re.fullmatch(r"\d+[-.]\d+", row[0])]
        text = clean(" ".join(row[words] for row in rows))
        yield Row(at, [text, *(cell_of(row[index] for row in rows if len(row) > index) for index in tags)])


def _are_wrapped(blocks: Sequence[Sequence[str]]) -> bool:
    """Whether lines of about one length break off in the middle of sentences."""
    breaks = list(itertools.chain.from_iterable(map(itertools.pairwise, blocks)))
    width = max(len(line) for line, _ in breaks)
    runs_on = [len(line) > 0.8 * width and line[-1] not in ".!?" and not after[0].isupper() for line, after in breaks]
    has_sentences = mostly([" ".join(block) for block in blocks], re.compile(r'\. |[.!?"]$').search)
    return 30 <= width <= 120 and sum(runs_on) > len(breaks) / 2 and has_sentences
