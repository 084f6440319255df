"""A file of the user's examples, and an even sample of them. Each task reads its own kind."""

import hashlib
import json
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from registry.errors import InputError

Takes = Literal["texts", "pairs", "texts or pairs", "pictures", "audio", "tensors"]
Element = TypeVar("Element")


@dataclass(frozen=True)
class DataFile:
    """A file or a folder, and how to read it where that is not to be detected."""

    path: str | Path
    encoding: str | None = None
    columns: str | None = None


@dataclass(frozen=True)
class Examples(Generic[Element]):
    rows: Sequence[Element]  # a sample, where the file has many
    summary: dict[str, Any]  # what was read, for the export's JSON. It holds none of the file's text.


def eval_file(path: str | Path | None, encoding: str | None, columns: str | None) -> DataFile | None:
    if path is None:
        if encoding or columns:
            raise InputError("--eval-encoding and --eval-columns describe the --eval file, and none was given.")
        return None
    if not isinstance(path, str | Path) or not path or not Path(path).expanduser().exists():
        raise InputError(f"{str(path)[:300]!r} does not exist. Give --eval the path of the examples.")
    return DataFile(Path(path).expanduser(), encoding, columns)


def sample(items: Iterable[Element], size: int) -> tuple[list[Element], int]:
    """Up to `size` items in their order, the same ones every time, and how many there were."""
    kept: list[tuple[int, Element]] = []
    chance, count = random.Random(0), 0
    for count, item in enumerate(items, 1):
        if count <= size:
            kept.append((count, item))
            continue
        place = int(chance.random() * count)
        if place < size:
            kept[place] = count, item
    return [item for _, item in sorted(kept)], count


def identity_of(examples: Sequence[Any]) -> str:
    """The same for the same examples, however the file spelled or ordered them."""
    return "sha256:" + hashlib.sha256("\n".join(sorted(map(json.dumps, examples))).encode()).hexdigest()
