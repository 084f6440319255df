"""Which column holds a model's labels, and which of them a cell means. `options` has `labels` and `activation`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from registry.inputs.text.cells import key, mostly, number, number_or_flag
from registry.inputs.text.table import Column, Table

_SURE_NAMES = {"label", "labels", "goldlabel", "ラベル"}
LABEL_NAMES = _SURE_NAMES | {"class", "category", "target"}
_SYNONYMS = ({"pos", "positive", "true", "yes"}, {"neg", "negative", "false", "no"}, {"neu", "neutral"})
Options = Mapping[str, Any]


def label_columns(table: Table, options: Options) -> list[Column]:
    """The columns that may hold the labels. Names beat indices, since a data set has an order of its own."""
    holding, spelled = [], []
    for column in table.columns:
        as_flags = are_flags(column.values, options)
        fitting = [cell for cell in column.values if truth_of(cell, options, as_flags=as_flags) is not None]
        if 2 * len(fitting) > len(column.values) and not column.is_id:
            holding.append(column)
        if any(number_or_flag(cell) is None for cell in fitting):
            spelled.append(column)
    named = table.named(LABEL_NAMES)
    found = table.named(_SURE_NAMES) or [column for column in named if column in holding]
    found = found or [column for column in holding if column in spelled or not named] or named
    if len(found) == 1 and found[0].holds_numbers:
        return [column for column in spelled if _names_the_indices(table, column, found[0])][:1] or found
    return found or beside_the_text(table)


def beside_the_text(table: Table) -> list[Column]:
    return [column for column in table.columns if column not in table.texts()] if len(table.columns) == 2 else []


def _names_the_indices(table: Table, names: Column, indices: Column) -> bool:
    if key(names.label) in {key(indices.label) + ending for ending in ("text", "name", "str")}:
        return True
    pairs = {(names.cell(row), indices.cell(row)) for row in table.head}
    return len(pairs) == len(dict(pairs)) == len({index for _, index in pairs}) < len(table.head)


def one_hot_columns(table: Table, options: Options) -> list[Column]:
    """A column of 0 and 1 for each of the model's labels, in the model's order. Empty where the table has none."""
    columns = []
    for label in options["labels"]:
        named = table.named({key(label)})
        if len(named) != 1 or not mostly(named[0].values, lambda cell: number_or_flag(cell) in (0, 1)):
            return []
        columns += named
    return [] if options["activation"] == "none" or table.named(_SURE_NAMES) else columns


def are_flags(cells: Sequence[str], options: Options) -> bool:
    """Whether the cells hold a 0 or a 1 for every label, as in [1, 0], and so are no lists of indices."""
    count = len(options["labels"])
    are_decimals = all(cell in ("0,0", "1,0") for cell in cells)  # as a German spreadsheet writes 0 and 1
    return count > 1 and not are_decimals and all(_flagged(cell, count) is not None for cell in cells)


def truth_of(cell: str, options: Options, *, as_flags: bool) -> float | tuple[int, ...] | None:
    """The indices of the cell's labels, or a regression's value. None for a cell that is no label of this model."""
    labels, activation = options["labels"], options["activation"]
    if activation == "none":
        return number(cell)
    if as_flags or (len(labels) == 1 and number_or_flag(cell) in (0, 1)):
        flagged = _flagged(cell, len(labels))
        return flagged if activation == "sigmoid" or len(labels) == 1 or len(flagged or ()) == 1 else None
    index = _index_of(cell, labels)
    if index is not None or activation != "sigmoid":
        return None if index is None else (index,)
    parts = filter(None, (part.strip(" '\"") for part in re.split("[,;|]", cell.strip("[]"))))
    indices = [_index_of(part, labels) for part in parts]
    if None in indices or len(set(indices)) != len(indices):  # a row of zeros and ones repeats an index
        return None
    return tuple(sorted(index for index in indices if index is not None))


def accepted(options: Options) -> str:
    if options["activation"] == "none":
        return "a number"
    shown = ", ".join(map(repr, options["labels"][:12]))
    several = "; separate several with semicolons" if options["activation"] == "sigmoid" else ""
    return f"one of the model's labels ({shown}) or its index from 0{several}"


def _flagged(cell: str, count: int) -> tuple[int, ...] | None:
    parts = [cell] if count == 1 else re.split(r"[,;|\s]+", cell.strip("[]() "))
    flags = [number_or_flag(part) for part in parts]
    if len(flags) != count or not set(flags) <= {0, 1}:
        return None
    return tuple(index for index, flag in enumerate(flags) if flag)


def _index_of(cell: str, labels: Sequence[str]) -> int | None:
    if cell in labels:
        return labels.index(cell)
    value = number_or_flag(cell) if list(labels) in (["LABEL_0", "LABEL_1"], ["0", "1"]) else number(cell)
    if value is None:
        keys, wanted = [key(label) for label in labels], key(cell)
        synonyms = next((words for words in _SYNONYMS if wanted in words and wanted not in keys), {wanted})
        return next((index for index, own in enumerate(keys) if own in synonyms), None)
    named_by_numbers = any(number(label) is not None for label in labels)  # then a number is never an index
    values = [number(label) for label in labels] if named_by_numbers else list(range(len(labels)))
    return next((index for index, own in enumerate(values) if own == value), None)
