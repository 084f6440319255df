"""Rows whose header must be found: CSV and its kin, a workbook's sheet, and plain lines.

Python's csv module parses, since the quick parsers of pandas and pyarrow drop a stray quote with no error.
"""

import contextlib
import csv
import itertools
import logging
import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from statistics import mode
from typing import Any

from registry.errors import InputError, MissingExtraError
from registry.inputs.text.cells import cell_of, clean, is_label, is_number, key, mostly
from registry.inputs.text.source import LAYOUT, Source
from registry.inputs.text.table import HEAD_ROWS, TEXT_NAMES, Row, Table, preview

log = logging.getLogger("ortship")

_TOP_ROWS = 12  # a header lies among these
_ONE_COLUMN = "\x1f"  # as the separator


def read_lines(source: Source, headers: Collection[str] = TEXT_NAMES) -> Table:
    rows = (Row(at, [clean(part)]) for at, line in enumerate(source.lines(), 1) for part in line.splitlines())
    rows = (row for row in rows if row.cells[0])
    first = list(itertools.islice(rows, 1))
    if first and key(first[0].cells[0]) in headers:
        return _below(first, Table(source, "lines", first[0].cells, rows))
    return Table(source, "lines", [], itertools.chain(first, rows))


def read_excel(source: Source) -> Table:
    try:
        import openpyxl
    except ImportError:
        raise MissingExtraError("openpyxl", "tables") from None

    def has_name(sheet: Any) -> bool:
        top = itertools.chain.from_iterable(itertools.islice(sheet.values, _TOP_ROWS))
        return any(key(str(value)) in source.known for value in top)

    def rows() -> Iterator[Row]:
        try:
            with source.path.open("rb") as stream:
                sheets = openpyxl.load_workbook(stream, read_only=True, data_only=True).worksheets
                for sheet in sheets:
                    sheet.reset_dimensions()  # Some programs state them wrongly.
                sheets = list(filter(has_name, sheets)) or [sheet for sheet in sheets if any(map(any, sheet.values))]
                if len(sheets) != 1:
                    raise ValueError(f"it has {len(sheets)} sheets with data")
                for at, values in enumerate(sheets[0].values, 1):
                    yield Row(at, [cell_of([value]) for value in values])
        except Exception as error:  # openpyxl lets the errors of its zip and XML parsers through.
            raise InputError(f"{source.path} cannot be read ({error}). Save it again, as one sheet or CSV.") from None

    return _with_header(source, "excel", rows())


def read_delimited(source: Source, *, may_be_lines: bool) -> Table:
    head = list(itertools.islice(filter(str.strip, source.content()), HEAD_ROWS))
    is_table = not may_be_lines or source.suffix in (".csv", ".tsv", ".tab", ".psv")
    separator = _separator(head, source.known, is_table)
    if separator == _ONE_COLUMN and not is_table:
        return read_lines(source)
    table = _with_header(source, "table", _parse(source, separator))
    # Bars with a column of numbers make a table, but "1990, the year that we moved" does not.
    is_table = is_table or (separator == "|" and any(column.holds_numbers for column in table.columns))
    may_be_prose = separator in ",;|" and (not is_table or _is_prose(head, separator))
    if may_be_lines and may_be_prose and not table.has_header:
        raise InputError(
            f"{source.path} may be a table, with {preview(table.columns)}, or lines that hold {separator!r}. Pass "
            f"{source.flags.columns} with the number of its text, or {source.flags.columns} lines to take each whole."
        )
    if not (separator == "\t" and source.columns):  # GLUE's rows differ in length after the columns that matter.
        table.rows = _in_place(table, table.rows, separator)
    return table


def _separator(head: Sequence[str], known: Collection[str], is_table: bool) -> str:
    """The one that parts a header. Or else, of those that are in nearly every line, the one that parts them evenly."""
    evenness = {}
    for separator in "\t;|,":
        with contextlib.suppress(csv.Error):
            rows = list(csv.reader(head, delimiter=separator, skipinitialspace=True))
            headers = [len(cells) for cells in rows[:_TOP_ROWS] if _is_header(list(map(clean, cells)), known)]
            body = rows[min(_TOP_ROWS, len(rows) // 2) :]
            share = sum(len(cells) > 1 for cells in body) / len(body)
            if max(headers, default=0) > 1 and (is_table or share > 0.5):
                return separator
            if share >= 0.8 and not headers:
                even = max(Counter(len(cells) for cells in rows if len(cells) > 1).values())
                has_columns = even > max(len(rows) / 2, 2) or mostly([cells[0] for cells in rows], is_number)
                if is_table or separator == "\t" or (has_columns and not _is_prose(head, separator)):
                    evenness[separator] = even
    return max(evenness, key=evenness.__getitem__, default=_ONE_COLUMN)


def _is_prose(head: Sequence[str], separator: str) -> bool:
    """Whether in most lines it stands only inside numbers, as in "1,200", or between words and before a space."""

    def in_prose(line: str) -> bool:
        cells = re.sub(r"(?<=\d),(?=\d)", "", line.strip()).split(separator)
        return all(re.match(' [^"]', cell) for cell in cells[1:]) and not any(map(is_number, cells))

    return mostly([line for line in head if separator in line], in_prose)


def _parse(source: Source, separator: str) -> Iterator[Row]:
    def rows(quoting: Any) -> Iterator[Row]:
        reader = csv.reader(source.lines(), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
        at = 1
        try:
            for cells in reader:
                if not LAYOUT.fullmatch(separator.join(cells)):
                    yield Row(at, cells)
                at = reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"The row at line {at} of {source.path} is malformed ({error}). Close its quotes and double any "
                f"inside them, or pass {source.flags.columns} lines to take each line whole."
            ) from None

    quoting: Any = csv.QUOTE_MINIMAL
    if separator not in ",;":  # Such files are as often written with no quoting, and then a quote is just text.
        try:
            deque(rows(quoting), maxlen=0)
        except InputError:
            quoting = csv.QUOTE_NONE
    has_warned = False
    for at, cells in rows(quoting):
        if joined := [cell for cell in cells if "\n" in cell]:
            # Two stray quotes make one valid cell of all the rows between them. Their numbers give them away.
            numbered = cells[0].isdecimal() and re.search(rf"\n\d+[{separator}]", "".join(joined))
            if numbered or (is_number(cells[-1]) and re.search(rf"[{separator}][\d.]+\n", "".join(joined))):
                raise InputError(
                    f"The quote at line {at} of {source.path} runs on over the rows below it. Close it, or put quotes "
                    "around that text and double those inside."
                )
            if not has_warned:
                log.warning("In %s, the quotes at line %d join several lines into one text.", source.path.name, at)
            has_warned = True
        yield Row(at, list(map(clean, cells)))


def _in_place(table: Table, rows: Iterable[Row], separator: str) -> Iterator[Row]:
    """Refuse a row whose cells are out of place: an unquoted separator cuts a text, and a missing one shifts it."""
    usual = mode(len(row.cells) for row in table.head) if table.head else 0
    width = len(table.columns) if table.has_header else usual
    for row in rows:
        count = len(row.cells)
        is_shifted = 1 < count < width and table.columns[0].holds_numbers and not is_label(row.cells[0])
        may_be_title = count < width and row is table.head[0] and not table.has_header
        if any(row.cells[width:]) or count > max(width, usual) or is_shifted or may_be_title:
            raise InputError(
                f"{table.place(row)} has {count} fields where the table has {width}. Put quotes around a text that "
                f"holds {separator!r}, and a blank line below a title, or pass {table.source.flags.columns} lines."
            )
        yield row


def _with_header(source: Source, format: str, rows: Iterator[Row]) -> Table:
    rows = (row for row in rows if any(row.cells))
    head = list(itertools.islice(rows, HEAD_ROWS))
    count, names = _heading(head, source.known) if head else (0, [])
    return _below(head[:count], Table(source, format, names, itertools.chain(head[count:], rows)))


def _below(heading: Sequence[Row], table: Table) -> Table:
    """Say which rows were taken for a title or a header, where they may have been data."""
    is_plain_header = len(heading) == 1 and len(table.columns) > 1 and table.named(table.source.known)
    if heading and not is_plain_header:
        log.info("Took the start of %s, to line %d, for its heading.", table.path.name, heading[-1].at)
    return table


def _heading(head: Sequence[Row], known: Collection[str]) -> tuple[int, list[str]]:
    """How many rows lie above the data, and the header among them."""
    rows = [row.cells for row in head]
    top, body = rows[:_TOP_ROWS], rows[len(rows) // 2 :]
    if headers := [at for at, cells in enumerate(top) if _is_header(cells, known)]:
        at = headers[0] + (headers[0] + 1 in headers)  # The names of groups may lie above the columns' own.
        # Below whole rows of sentences, a row only happens to hold a name. One of them may be a lone column's title.
        whole = [cells for cells in top[:at] if _filled(cells) >= _filled(top[at]) and not all(map(_is_name, cells))]
        if len(whole) <= (_filled(top[at]) == 1):
            return at + 1, top[at]
    # A title fills fewer cells than the data does, but pandas leaves its index unnamed.
    width = mode(map(_filled, body))
    at = next((at for at, cells in enumerate(top) if _filled(cells) + (not cells[0]) >= width), 0)
    if _stands_out(top[at], rows[at + 1 :], known):
        return at + 1, top[at]
    # With no header, the first rows may be data that lacks a cell. A title is set off, or stands above numbers.
    is_set_off = head[at].at > head[at - 1].at + 1
    is_above_numbers = is_number(top[at][0]) and not any(is_number(cells[0]) for cells in top[:at])
    are_brief = all(_filled(cells) == 1 or all(map(is_label, cells)) for cells in top[:at])
    return at if are_brief and (is_set_off or is_above_numbers) else 0, []


def _stands_out(cells: Sequence[str], below: Sequence[list[str]], known: Collection[str]) -> bool:
    """A header has names above numbers, labels above sentences, or a known name beside long ones."""
    columns = list(zip(cells, itertools.zip_longest(*below, fillvalue=""), strict=False))
    if not all(map(_is_name, cells)):
        return False
    for index, (cell, column) in enumerate(columns):
        is_index = index == 0 and len(set(column)) == len(column) > 2
        if (cell or is_index) and mostly(column, is_number, 0.9):
            return True
    if any(cell and cell in column for cell, column in columns):  # A class recurs, and a name does not.
        return False
    if len(columns) == 1 and " " not in cells[0] and is_label(cells[0]) and all(" " in one for one in columns[0][1]):
        return True  # one word above phrases
    has_prose = any(mostly(column, lambda value: not is_label(value), 0.8) for _, column in columns)
    return (has_prose and all(map(is_label, cells))) or (len(cells) > 1 and any(key(cell) in known for cell in cells))


def _is_header(cells: Sequence[str], known: Collection[str]) -> bool:
    others = [cell for cell in cells if key(cell) not in known]
    return len(others) < len(cells) and all(is_label(cell) and not is_number(cell) for cell in others)


def _is_name(cell: str) -> bool:
    """Whether a cell could be a column's name, which may be longer than a label."""
    return len(cell) <= 80 and not is_number(cell) and not cell.endswith(tuple(".!。！"))


def _filled(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))
