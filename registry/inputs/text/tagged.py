"""Sentences with a tag for each word, from CoNLL or from records with a list of tokens and a list of tags."""

from collections.abc import Callable, Sequence

from registry.errors import InputError
from registry.inputs.examples import DataFile, Examples
from registry.inputs.text.cells import Several
from registry.inputs.text.formats import read_table
from registry.inputs.text.source import EVAL
from registry.inputs.text.table import Column, Row, Table, preview

MAX_TAGGED = 3000
_WORD_NAMES = ("tokens", "words", "text", "sentence")  # the likeliest first

TaggedWords = tuple[Sequence[str], Sequence[str]]


def read_tagged(given: DataFile, is_known: Callable[[str], bool], kinds: Sequence[str]) -> Examples[TaggedWords] | None:
    """Returns None for a file of texts alone. `is_known` says whether a tag is of one of the model's `kinds`."""
    table = read_table(given, _WORD_NAMES, EVAL, may_be_lines=True)
    named = table.asked or next(filter(None, (table.named({name}) for name in _WORD_NAMES)), [])
    if len(table.asked) == 1 or not named:
        return None
    words = named[0]
    others = [column for column in table.asked[1:] or table.columns if column is not words]
    known = {column: sum(map(is_known, _all_items(column))) for column in others}
    fitting = [column for column in others if _has_a_tag_for_each(table, words, column)]
    way_out = f"To score against the model's own answers, pass {EVAL.columns} {words.label}."
    if not fitting:
        if spans := [column for column in others if known[column] and not column.has_phrases]:
            raise InputError(
                f"{table.path} has entities in {preview(spans)}, but no tag for each word. Save it as CoNLL, or as "
                f"tokens with a list of tags. {way_out}"
            )
        return None
    tags = max(fitting, key=known.__getitem__)
    if not known[tags]:
        raise InputError(
            f"The tags in {table.path}, {preview([tags])}, name none of the model's kinds ({', '.join(kinds[:12])}). "
            f"Write each tag as the model names it, and not as a number. {way_out}"
        )

    def tagged(row: Row) -> TaggedWords:
        found = _items(words.cell(row)), _items(tags.cell(row))
        if len(found[0]) != len(found[1]):
            raise InputError(
                f"{table.place(row)} has {len(found[0])} words and {len(found[1])} tags. "
                "Give each word one tag, and put no space inside a word."
            )
        return found

    return table.sampled(map(tagged, table.rows), [words, tags], MAX_TAGGED, "sentences")


def _has_a_tag_for_each(table: Table, words: Column, column: Column) -> bool:
    """Whether for most texts of several words the column holds as many items, which are no text themselves."""
    pairs = [(_items(words.cell(row)), _items(column.cell(row))) for row in table.head]
    fits = [len(items) == len(own) and items != own for own, items in pairs if len(own) > 1]
    is_prose = column.has_words and column.has_phrases and "O" not in _all_items(column)
    return 2 * sum(fits) > len(fits) and not is_prose


def _all_items(column: Column) -> list[str]:
    return [item for cell in column.values for item in _items(cell)]


def _items(cell: str) -> Sequence[str]:
    """A list's items, or what spaces part in one text."""
    return cell.texts if isinstance(cell, Several) else cell.split()
