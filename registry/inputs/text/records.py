"""JSON, Parquet and Arrow as a table whose columns are the records' keys at any depth."""

import itertools
import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from registry.errors import InputError, MissingExtraError
from registry.inputs.text.cells import HEAD_ROWS, PREAMBLE_ROWS, NumberedRow, Several, Table, clean, key
from registry.inputs.text.decoding import TextFile

MAX_JSON_CHARACTERS = 64 * 2**20  # of one array or object, which cannot stream
Records = Iterator[tuple[int, Any]]  # each after the number of its line or row
_ROWS_AT_ONCE = 256


def records_table(kind: str, records: Records, path: Path) -> Table:
    """A key may change its spelling from one record to the next, as from "text" to "Text"."""
    first = list(itertools.islice(records, HEAD_ROWS))
    keyed = bool(first) and isinstance(first[0][1], dict)
    names: list[str] = []
    for _, record in first if keyed else ():
        fields = _fields(record)
        respelled = {key(name) for name in names if name not in fields}
        names += [name for name in fields if name not in names and key(name) not in respelled]
    keys = [key(name) for name in names]
    text_keys: set[str] = set()

    def row(at: int, record: Any) -> NumberedRow:
        if isinstance(record, dict) != keyed:
            raise InputError(f"Record {at} of {path} is not of the same kind as the first ones.")
        if not keyed:
            items = record if isinstance(record, list) else [record]
            if any(isinstance(item, dict) for item in items):
                raise InputError(f'Record {at} of {path} is a list of objects. Put it under a key, such as "messages".')
            return at, [_cell(_fields(item).get("", [])) for item in items]
        fields = _fields(record)
        others = {key(name): values for name, values in fields.items() if name not in names}
        if others.keys() - keys and text_keys - set(map(key, fields)):
            raise InputError(
                f"Record {at} of {path} has other keys than the first ones, which have {', '.join(names[:8])}. "
                "Give every record the same keys."
            )
        return at, [_cell(fields.get(name) or others.get(own, [])) for name, own in zip(names, keys, strict=True)]

    head = [row(*item) for item in first]
    table = Table(kind, names, head, itertools.chain(head, itertools.starmap(row, records)))
    if keyed:
        text_keys.update(keys[column] for column in table.text_columns(1))
    return table


def _fields(record: Any) -> dict[str, list[Any]]:
    """The values by their path of keys, as in "messages.content". The items of a list share one path."""
    fields: dict[str, list[Any]] = {}
    pending = [("", record)]
    while pending:
        path, value = pending.pop()
        if isinstance(value, dict):
            pending += [(f"{path}.{name}" if path else str(name), part) for name, part in reversed(value.items())]
        elif isinstance(value, list) and path in ("tokens", "words") and all(isinstance(word, str) for word in value):
            fields[path] = [" ".join(value)]
        elif isinstance(value, list):
            pending += [(path, item) for item in reversed(value)]
        else:
            fields.setdefault(path, []).append(value)
    return fields


def _cell(values: Iterable[Any]) -> str:
    texts = []
    for value in values:
        is_missing = value is None or value != value  # pandas marks a gap with NaN
        if not is_missing and not isinstance(value, bytes) and (text := clean(str(value))):
            texts.append(text)
    return Several(texts) if len(texts) > 1 else "".join(texts)


def json_records(file: TextFile, known_names: Collection[str]) -> Records:
    start, *more = itertools.islice(filter(None, map(str.strip, file.content(MAX_JSON_CHARACTERS))), 2)
    opens_a_document = start.endswith(("{", "[")) or (start.startswith("[") and not start.endswith("]"))
    is_lone_record = start.startswith("{") and file.suffix in (".jsonl", ".ndjson")
    if opens_a_document or not (more or is_lone_record):
        return enumerate(_by_question(_rows_of(read_document(file), known_names)), 1)
    return json_lines(file)


def json_lines(file: TextFile) -> Records:
    for at, line in enumerate(file.content(MAX_JSON_CHARACTERS), 1):
        text = line.strip().removesuffix(",")
        if text and not text.startswith(("//", "#")):
            try:
                record = json.loads(text)
            except (ValueError, RecursionError) as error:
                raise InputError(
                    f"Line {at} of {file.path} is not valid JSON ({getattr(error, 'msg', error)}): {text[:60]!r}. "
                    "JSON Lines has one whole record on each line."
                ) from None
            yield at, record


def read_document(file: TextFile) -> Any:
    text = ""
    for line in file.content(MAX_JSON_CHARACTERS):
        text += line
        if len(text) > MAX_JSON_CHARACTERS:
            raise InputError(f"{file.path} is one JSON value of over 64 MiB. Save it as JSON Lines or Parquet.")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{file.path} is not valid JSON: {error}. Correct it. If each line is one text, pass --column lines."
        ) from None


def _rows_of(document: Any, known_names: Collection[str]) -> Sequence[Any]:
    """The records of a JSON value, in any of pandas' orientations or under one key."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    lists = [value for value in values if isinstance(value, list)]
    if isinstance(document.get("columns"), list) and _all_are(document.get("data"), list):
        return [dict(zip(map(str, document["columns"]), row, strict=False)) for row in document["data"]]
    if wrapped := [value for value in lists if _all_are(value, dict)]:
        return wrapped[0] if len(wrapped) == 1 else [document]
    if _all_are(values, list) and len(set(map(len, values))) == 1:
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if all(map(str.isdecimal, document)) and not _all_are(values, dict):
        return values
    if _all_are(values, dict) and all(value.keys() == values[0].keys() for value in values):
        names_columns = any(key(name) in known_names for name in document)
        is_numbered = all(map(str.isdecimal, values[0])) and len(values[0]) >= len(values)
        if not (names_columns or is_numbered):
            return values
        return [dict(zip(document, (value[index] for value in values), strict=True)) for index in values[0]]
    return [document]


def _by_question(records: Iterable[Any]) -> Iterator[Any]:
    """SQuAD keeps questions in paragraphs, and those in articles. Each question becomes a record, with its context."""
    for record in records:
        if isinstance(record, dict) and _all_are(record.get("paragraphs"), dict) and "qas" in record["paragraphs"][0]:
            yield from _by_question(record["paragraphs"])
        elif isinstance(record, dict) and "context" in record and isinstance(record.get("qas"), list):
            for asked in record["qas"]:
                yield {"context": record["context"], **asked} if isinstance(asked, dict) else asked
        else:
            yield record


def _all_are(values: Any, kind: type) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(value, kind) for value in values)


def arrow_records(file: TextFile) -> Iterator[dict[str, Any]]:
    """Parquet, Feather or Arrow. A column of Hugging Face's class indices gets their names beside it, as NAME_text."""
    try:
        import pyarrow
    except ImportError:
        raise MissingExtraError("pyarrow", "tables") from None
    for path in file.parts:
        try:
            for batch in _batches(path):
                classes = _class_names(batch.schema)
                for start in range(0, len(batch), _ROWS_AT_ONCE):
                    for record in batch.slice(start, _ROWS_AT_ONCE).to_pylist():
                        for name, names in classes.items():
                            record.setdefault(f"{name}_text", _named(record.get(name), names))
                        yield record
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise InputError(f"{path} cannot be read as Parquet or Arrow ({error}). Save it again.") from None


def _named(indices: Any, names: dict[int, str]) -> Any:
    return [names.get(index) for index in indices] if isinstance(indices, list) else names.get(indices)


def _class_names(schema: Any) -> dict[str, dict[int, str]]:
    stored = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    classes = {}
    for column, feature in stored.get("info", {}).get("features", {}).items():
        item = feature.get("feature", feature) if isinstance(feature, dict) else None  # A list has one for each item.
        if isinstance(item, dict) and item.get("_type") == "ClassLabel":
            classes[column] = dict(enumerate(item.get("names", ())))
    return classes


def _batches(path: Path) -> Iterator[Any]:
    from pyarrow import ipc, parquet

    with path.open("rb") as stream:
        mark = stream.read(4)
        stream.seek(0)
        if mark == b"PAR1":
            yield from parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False).iter_batches(_ROWS_AT_ONCE)
        elif mark == b"ARRO":
            reader = ipc.open_file(stream)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            yield from ipc.open_stream(stream)


def excel_rows(path: Path, known_names: Collection[str]) -> Iterator[NumberedRow]:
    """The rows of the workbook's one filled sheet, or of the one that has a known name near its top."""
    try:
        import openpyxl
    except ImportError:
        raise MissingExtraError("openpyxl", "tables") from None
    with path.open("rb") as stream:
        try:
            sheets = openpyxl.load_workbook(stream, read_only=True, data_only=True).worksheets
            for sheet in sheets:
                sheet.reset_dimensions()  # some programs state them wrongly
            filled = [sheet for sheet in sheets if any(map(any, sheet.values))]
            filled = [sheet for sheet in filled if _has_name(sheet, known_names)] or filled
            if len(filled) != 1:
                raise InputError(f"{path} has {len(filled)} sheets with data. Save the one that you mean by itself.")
            for at, values in enumerate(filled[0].values, 1):
                cells = [_cell([value]) for value in values]
                if any(cells):
                    yield at, cells
        except InputError:
            raise
        except Exception as error:  # openpyxl lets the errors of its zip and XML parsers through
            raise InputError(f"{path} cannot be read as a workbook ({error}). Save it again, or as CSV.") from None


def _has_name(sheet: Any, names: Collection[str]) -> bool:
    top = itertools.chain.from_iterable(itertools.islice(sheet.values, PREAMBLE_ROWS))
    return any(key(str(value)) in names for value in top)
