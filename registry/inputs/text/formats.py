"""Which format a file has: by its content, or else by its suffix."""

import itertools
import re
from collections.abc import Collection
from dataclasses import replace

from registry.errors import InputError
from registry.inputs.examples import DataFile
from registry.inputs.files import files_under, read_json
from registry.inputs.text.cells import clean, key
from registry.inputs.text.corpora import read_corpus
from registry.inputs.text.grid import read_delimited, read_excel, read_lines
from registry.inputs.text.records import MAX_JSON_CHARACTERS, read_arrow, read_json_records
from registry.inputs.text.source import INPUT, Flags, Source, open_source
from registry.inputs.text.table import Row, Table

WHOLE_LINES = "lines"  # as the column: each line is one text, whatever it holds


def read_table(given: DataFile, names: Collection[str], flags: Flags = INPUT, *, may_be_lines: bool = False) -> Table:
    """A row with one of `names`, or with a name that the user asked for, is the header."""
    asked = [given.columns, *given.columns.split(",")] if given.columns else []
    source = open_source(given, {*names, *(key(name) for name in asked if not name.strip().isdecimal())} - {""}, flags)
    if key(given.columns or "") == WHOLE_LINES:
        return read_lines(replace(source, columns=None), ())
    if source.kind == "folder":
        return _read_folder(source)
    if source.kind == "arrow":
        return read_arrow(source, [source.path])
    if source.kind == "excel":
        return read_excel(source)
    if source.suffix in (".yaml", ".yml"):
        raise InputError(f"{source.path} is YAML. Save it as JSON or CSV, or with one text on each line.")
    start = list(itertools.islice(filter(str.strip, source.content(MAX_JSON_CHARACTERS)), 3))
    if not start:
        raise InputError(f"{source.path} is empty: it holds nothing but blank lines. Give a file with text in it.")
    has_objects = all(re.fullmatch(r'\s*\{\s*".*\},?\s*', line) for line in start)
    has_array = re.match(r'\s*\[\s*[\[{]?\s*"', "".join(start))
    if source.suffix in (".json", ".jsonl", ".ndjson") or has_objects or has_array:
        return read_json_records(source, start)
    return read_corpus(source) or read_delimited(source, may_be_lines=may_be_lines and not given.columns)


def _read_folder(source: Source) -> Table:
    """A data set that Hugging Face saved, the parts of a Parquet table, or one document in each .txt file."""
    folder = source.path
    if splits := read_json(folder / "dataset_dict.json").get("splits"):
        raise InputError(f"{folder} holds the splits {splits}. Give the folder of one of them.")
    files = files_under(folder)
    parts = [file for file in files if file.suffix in (".parquet", ".arrow") and not file.name.startswith("cache-")]
    if len({(file.parent, re.sub(r"[-_]?\d.*", "", file.name)) for file in parts}) > 1:
        raise InputError(f"{folder} holds several tables, such as {parts[0].name} and {parts[-1].name}. Give one.")
    if parts:
        return read_arrow(source, parts)
    if not files or any(file.suffix.lower() not in (".txt", ".md") for file in files):
        raise InputError(f"{folder} is a folder, and holds neither a data set nor only .txt files. Give a file in it.")
    texts = ("".join(replace(source, path=file, kind="text").lines()) for file in files)
    return Table(source, "documents", ["text"], (Row(at, [clean(text)]) for at, text in enumerate(texts, 1)))
