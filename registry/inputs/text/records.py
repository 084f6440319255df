"""JSON, Parquet and Arrow as a table whose columns are the records' keys at any depth."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from registry.errors import InputError, MissingExtraError
from registry.inputs.text.cells import cell_of, key
from registry.inputs.text.source import Source, unpacked
from registry.inputs.text.table import HEAD_ROWS, Row, Table

MAX_JSON_CHARACTERS = 64 * 2**20  # of one array or object, which cannot stream
Records = Iterator[tuple[int, Any]]  # each after the number of its line or row
_ROWS_AT_ONCE = 256


def read_json_records(source: Source, start: Sequence[str]) -> Table:
    """`start` is the first few lines."""
    first = start[0].strip()
    opens_a_document = first.endswith(("{", "[")) or (first.startswith("[") and not first.endswith("]"))
    is_lone_record = first.startswith("{") and source.suffix in (".jsonl", ".ndjson")
    if not opens_a_document and (len(start) > 1 or is_lone_record):
        return _table(source, "json", json_lines(source))
    # Numbers stay text, since pandas would make 1.0 of a 1 in a column with a gap.
    records = _records_in(json_document(source, parse_int=str), source)
    return _table(source, "json", enumerate(_by_question(records), 1))


def json_lines(source: Source) -> Records:
    for at, line in enumerate(source.content(MAX_JSON_CHARACTERS), 1):
        text = line.strip().removesuffix(",")
        if text and not text.startswith(("//", "#")):
            try:
                yield at, json.loads(text)
            except (ValueError, RecursionError) as error:
                raise InputError(
                    f"Line {at} of {source.path} is not valid JSON ({getattr(error, 'msg', error)}): {text[:60]!r}. "
                    "JSON Lines has one whole record on each line."
                ) from None


def json_document(source: Source, parse_int: type = int) -> Any:
    text = ""
    for line in source.content(MAX_JSON_CHARACTERS):
        text += line
        if len(text) > MAX_JSON_CHARACTERS:
            raise InputError(f"{source.path} is one JSON value of over 64 MiB. Save it as JSON Lines or Parquet.")
    try:
        return json.loads(text, parse_int=parse_int)
    except (ValueError, RecursionError) as error:
        way_out = f"Correct it. If each line is one text, pass {source.flags.columns} lines."
        raise InputError(f"{source.path} is not valid JSON: {error}. {way_out}") from None


def _records_in(document: Any, source: Source) -> Sequence[Any]:
    """An array, one under a key, or an object in any of pandas' orientations."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    if wrapped := [value for value in values if _all_are(value, dict)]:
        return wrapped[0] if len(wrapped) == 1 else [document]
    is_split = isinstance(document.get("columns"), list) and _all_are(document.get("data"), list)
    has_lists = _all_are(values, list) and len(set(map(len, values))) == 1
    if not (is_split or has_lists or _all_are(values, dict)):
        return values if all(map(str.isdecimal, document)) else [document]
    try:
        import pandas
    except ImportError:
        raise MissingExtraError("pandas", "tables") from None
    try:
        if is_split:
            frame = pandas.DataFrame(document["data"], columns=document["columns"], dtype=object)
        else:
            frame = pandas.DataFrame(document, dtype=object)
            is_numbered = all(str(name).isdecimal() for name in frame.index) and len(frame) >= len(document)
            if not (has_lists or is_numbered or any(key(name) in source.known for name in document)):
                frame = frame.T
        if not frame.columns.is_unique:
            raise ValueError("two columns have one name")
        return frame.to_dict("records")
    except (ValueError, TypeError) as error:
        raise InputError(f"{source.path} is no table ({error}). Save it as JSON Lines.") from None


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


def read_arrow(source: Source, parts: Sequence[Path]) -> Table:
    """Parquet, Feather or Arrow."""
    return _table(source, "arrow", enumerate(itertools.chain.from_iterable(map(_arrow_records, parts)), 1))


def _arrow_records(path: Path) -> Iterator[dict[str, Any]]:
    try:
        from pyarrow import ArrowException, ipc, parquet
    except ImportError:
        raise MissingExtraError("pyarrow", "tables") from None
    with unpacked(path) as stream:
        try:
            if stream.peek(4).startswith(b"PAR1"):
                reader = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
                batches = reader.iter_batches(_ROWS_AT_ONCE, use_threads=False)
            elif stream.peek(4).startswith(b"ARRO"):
                reader = ipc.open_file(stream)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = ipc.open_stream(stream)
            for batch in batches:
                for start in range(0, len(batch), _ROWS_AT_ONCE):
                    yield from _with_class_names(batch.slice(start, _ROWS_AT_ONCE))
        except (ArrowException, OSError, ValueError) as error:
            raise InputError(f"{path} cannot be read as Parquet or Arrow ({error}). Save it again.") from None


def _with_class_names(batch: Any) -> list[dict[str, Any]]:
    """A column of Hugging Face's class indices gets their names beside it, as NAME_text."""
    records, stored = batch.to_pylist(), json.loads((batch.schema.metadata or {}).get(b"huggingface", b"{}"))
    for column, feature in stored.get("info", {}).get("features", {}).items():
        item = feature.get("feature", feature) if isinstance(feature, dict) else None  # A list has one for each item.
        if isinstance(item, dict) and item.get("_type") == "ClassLabel":
            names = dict(enumerate(item.get("names", ())))
            for record in records:
                indices = record[column] if isinstance(record.get(column), list) else [record.get(column)]
                record.setdefault(f"{column}_text", [names.get(index) for index in indices])
    return records


def _table(source: Source, format: str, records: Records) -> Table:
    """The first records name the columns. A key may change its spelling later, as from "text" to "Text"."""
    head = list(itertools.islice(records, HEAD_ROWS))
    has_keys = bool(head) and isinstance(head[0][1], dict)
    keys: dict[str, str] = {}  # by the name as it was first spelled
    for _, record in head if has_keys else ():
        fields = _fields(record)
        respelled = {keys[name] for name in keys if name not in fields}
        keys |= {name: key(name) for name in fields if key(name) not in respelled}
    text_keys: set[str] = set()

    def row(at: int, record: Any) -> Row:
        if isinstance(record, dict) != has_keys:
            raise InputError(f"Record {at} of {source.path} is not of the same kind as the first ones.")
        if not has_keys:
            items = record if isinstance(record, list) else [record]
            if any(isinstance(item, dict) for item in items):
                raise InputError(f"Record {at} of {source.path} is a list of objects. Put it under a key.")
            return Row(at, [cell_of(_fields(item).get("", [])) for item in items])
        fields = _fields(record)
        others = {key(name): values for name, values in fields.items() if name not in keys}
        if others.keys() - keys.values() and text_keys - set(map(key, fields)):
            raise InputError(f"Record {at} of {source.path} has other keys than the first ones. Give all the same.")
        return Row(at, [cell_of(fields.get(name) or others.get(keys[name], [])) for name in keys])

    table = Table(source, format, list(keys), itertools.starmap(row, itertools.chain(head, records)))
    text_keys.update(key(column.name) for column in table.texts())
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
