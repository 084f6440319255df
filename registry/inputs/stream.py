"""Every input for a model, from a command's arguments or a file: in order, whole, and one at a time."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from registry.errors import InputError
from registry.inputs.examples import DataFile, Takes
from registry.inputs.images import find_images, is_image
from registry.inputs.listing import listed_files
from registry.inputs.speech import audio_under, is_audio
from registry.inputs.text.cells import Several, texts_of
from registry.inputs.text.formats import read_table
from registry.inputs.text.labelled import ITEM_NAMES, pair_columns
from registry.inputs.text.records import json_document, json_lines
from registry.inputs.text.sentences import SENTENCE_NAMES, sentence_columns
from registry.inputs.text.source import open_source


class Input(NamedTuple):
    place: str  # where it came from, for an error
    item: Any  # None for a row with no text


def from_arguments(words: Sequence[str], takes: Takes) -> Iterator[Input]:
    if takes == "pairs":
        if len(words) % 2:
            raise InputError('This model takes pairs, so give the texts in twos, as in "a question" "a passage".')
        for index, pair in enumerate(zip(words[::2], words[1::2], strict=True), 1):
            yield Input(f"Pair {index}", pair)
        return
    for index, word in enumerate(words, 1):
        if takes in ("pictures", "audio"):
            yield from _files_at(Path(word).expanduser(), takes)
        elif takes == "tensors":
            yield Input(f"Input {index}", _tensors(word))
        else:
            yield Input(f"Input {index}", word)


def from_file(given: DataFile, takes: Takes) -> Iterator[Input]:
    path = Path(given.path).expanduser()
    if takes in ("pictures", "audio"):
        if path.is_dir() or is_image(path) or is_audio(path.name):
            return _files_at(path, takes)
        return (Input(str(file), str(file)) for file in listed_files(given))
    if takes == "tensors":
        source = open_source(given)
        records = enumerate([json_document(source)], 1) if source.suffix == ".json" else json_lines(source)
        return (Input(f"Line {at} of {path}", record) for at, record in records)
    return _texts(given, takes)


def _files_at(path: Path, takes: Takes) -> Iterator[Input]:
    if not path.exists():
        raise InputError(f"{str(path)[:200]!r} does not exist. This model takes {takes}: give files or folders.")
    files = [path]
    if path.is_dir():
        files = find_images(path) if takes == "pictures" else audio_under(path)
    return (Input(str(file), str(file)) for file in files)


def _tensors(word: str) -> Any:
    try:
        return json.loads(word)
    except (ValueError, RecursionError):
        raise InputError(
            f"This model takes tensors, as a JSON object of nested lists by input name, not {word[:60]!r}."
        ) from None


def _texts(given: DataFile, takes: Takes) -> Iterator[Input]:
    table = read_table(given, SENTENCE_NAMES if takes == "texts" else ITEM_NAMES, may_be_lines=True)
    pairs = [] if takes == "texts" else pair_columns(table, any_two=takes == "pairs")
    if takes == "pairs" and not pairs:
        raise InputError(
            f"This model takes pairs, and it is not clear which two columns of {table.path} hold them. "
            "Name them query and document in a header, or pass --column FIRST,SECOND."
        )
    columns = pairs or sentence_columns(table)
    for row in table.rows:
        place, cells = table.place(row), [column.cell(row) for column in columns]
        if not any(cells):
            yield Input(place, None)
        elif pairs and any(isinstance(cell, Several) for cell in cells):
            raise InputError(f"{place} has several texts where one is needed. Give each pair a record of its own.")
        elif pairs:
            yield Input(place, tuple(cells))
        else:
            for cell in filter(None, cells):
                yield from (Input(place, text) for text in texts_of(cell))
