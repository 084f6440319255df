"""Sentences with a tag for each word, from CoNLL or from records with a list of tokens and a list of tags."""

from collections.abc import Callable, Sequence
from pathlib import Path

from registry.errors import InputError
from registry.inputs.examples import DataFile
from registry.inputs.text.cells import NumberedRow, Several, Table, asked_names, key
from registry.inputs.text.decoding import open_text
from registry.inputs.text.scored import OPTION, EvalTable, Examples
from registry.inputs.text.sentences import WHOLE_LINES
from registry.inputs.text.table import read_table

MAX_TAGGED = 3000
_WORD_NAMES = ("tokens", "words", "text", "sentence")  # the likeliest first

TaggedWords = tuple[Sequence[str], Sequence[str]]


def read_tagged(given: DataFile, is_known: Callable[[str], bool], kinds: Sequence[str]) -> Examples[TaggedWords] | None:
    """Returns None for a file of texts alone. `is_known` says whether a tag is of one of the model's `kinds`."""
    if given.columns and key(given.columns) == WHOLE_LINES:
        return None
    file, known = open_text(given.path, given.encoding, "--eval-encoding"), {*_WORD_NAMES, *asked_names(given.columns)}
    table = read_table(file, known, expect_columns=bool(given.columns), chosen=bool(given.columns))
    asked = table.find(given.columns, file.path, OPTION) if given.columns else []
    named = next(filter(None, (table.named({name}) for name in _WORD_NAMES)), [])
    if len(asked) == 1 or not (asked or named):
        return None
    words = (asked or named)[0]
    others = [column for column in asked[1:] or table.columns if column != words]
    known_tags = {column: sum(map(is_known, _all_tags(table, column))) for column in others}
    fitting = [column for column in others if _has_a_tag_for_each(table, words, column)]
    way_out = f"To score against the model's own answers, pass {OPTION} {table.label(words)}."
    if not fitting:
        if spans := [column for column in others if known_tags[column] and not table.has_phrases(column)]:
            raise InputError(
                f"{file.path} has entities in {table.preview(spans)}, but no tag for each word. Save it as CoNLL, or "
                f"as tokens with a list of tags. {way_out}"
            )
        return None
    tags = max(fitting, key=known_tags.__getitem__)
    if not known_tags[tags]:
        raise InputError(
            f"The tags of {file.path}, such as {', '.join(sorted(set(_all_tags(table, tags)))[:5])[:80]}, name none of "
            f"the model's kinds ({', '.join(kinds[:12])}). Write each tag as the model names it, and not as a number. "
            f"{way_out}"
        )
    rows = (_tagged_words(row, words, tags, file.path) for row in table.rows)
    return EvalTable(file, table, known, asked).sampled(rows, [words, tags], MAX_TAGGED, "sentences")


def _has_a_tag_for_each(table: Table, words: int, column: int) -> bool:
    """Whether for most texts of several words the column holds as many items, which are no text themselves."""
    fits = []
    for _, cells in table.head:
        own, items = _items(cells, words), _items(cells, column)
        if len(own) > 1:
            fits.append(len(items) == len(own) and items != own)
    is_prose = table.has_words(column) and table.has_phrases(column) and "O" not in _all_tags(table, column)
    return 2 * sum(fits) > len(fits) and not is_prose


def _all_tags(table: Table, column: int) -> list[str]:
    tags: list[str] = []
    for _, cells in table.head:
        tags += _items(cells, column)
    return tags


def _items(cells: Sequence[str], column: int) -> Sequence[str]:
    """A list's items, or what spaces part in one text."""
    cell = cells[column] if column < len(cells) else ""
    return cell.texts if isinstance(cell, Several) else cell.split()


def _tagged_words(row: NumberedRow, words: int, tags: int, path: Path) -> TaggedWords:
    at, cells = row
    found = _items(cells, words), _items(cells, tags)
    if len(found[0]) != len(found[1]):
        raise InputError(
            f"The sentence at {at} of {path} has {len(found[0])} words and {len(found[1])} tags. "
            "Give each word one tag, and put no space inside a word."
        )
    return found
