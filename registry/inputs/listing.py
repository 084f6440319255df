"""A list of files, such as pictures or recordings: one on each line, or in a column of a table."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from registry.errors import InputError
from registry.inputs.examples import DataFile
from registry.inputs.text.formats import read_table
from registry.inputs.text.grid import read_lines
from registry.inputs.text.source import open_source
from registry.inputs.text.table import Column, Row, Table

log = logging.getLogger("ortship")

_NAMES = {"audio", "image", "picture", "path", "file", "filename", "filepath", "wav"}


def listed_files(given: DataFile) -> Iterator[Path]:
    """The column is the one whose cells name files."""
    source = open_source(given)
    table = read_lines(source, _NAMES) if source.kind == "text" and not given.columns else None
    # A name may hold a comma, so lines that all name files are no table.
    if table is None or {_file_named(row.cells[0], table) is not None for row in table.head} != {True}:
        table = read_table(given, _NAMES)
    naming = [column for column in table.columns if any(_file_named(cell, table) for cell in column.values)]
    [column] = table.choose(file=naming or table.named(_NAMES))
    return (file for file, _ in rows_with_files(table, column))


def rows_with_files(table: Table, column: Column) -> Iterator[tuple[Path, Row]]:
    for row in table.rows:
        name = table.text(row, column)
        if path := _file_named(name, table):
            yield path, row
        elif table.has_header or row is not table.head[0] or "." in name or len(table.head) == 1:
            raise InputError(
                f"{table.place(row)} names {name[:200]!r}, which is no file. Give paths from the list's own folder."
            )
        else:
            log.info("Took the start of %s, to line %d, for its heading.", table.path.name, row.at)


def _file_named(name: str, table: Table) -> Path | None:
    """A list that was written on Windows parts its folders with backslashes."""
    with contextlib.suppress(OSError, RuntimeError):  # a name that is too long, or an unknown user's home
        path = table.path.parent / Path(name.replace("\\", "/")).expanduser()
        if path.is_file():
            return path
    return None
