"""Pictures from a folder, with or without a subfolder for each class."""

import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from registry.bundle.files import sha256_of
from registry.errors import InputError
from registry.inputs.examples import sample
from registry.inputs.files import files_under
from registry.inputs.text.cells import key

log = logging.getLogger("ortship")

MAX_SCORED = 2000
_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".ppm", ".pgm"}


@dataclass(frozen=True)
class ClassFolders:
    examples: Sequence[tuple[Path, tuple[int, ...]]]  # each picture with the index of its label
    digests: frozenset[str]
    identity: str  # the same for the same pictures and labels
    summary: dict[str, Any]  # what was read, for the export's JSON


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def find_images(path: str | Path) -> list[Path]:
    """Every picture under a folder, by its suffix."""
    folder = Path(path).expanduser()
    if not folder.is_dir():
        raise InputError(f"{path} is not a folder. This model takes images: give a folder of them.")
    files = files_under(folder)
    images = [file for file in files if is_image(file)]
    if not images:
        raise InputError(f"{path} holds no pictures. Their names end in {', '.join(sorted(_SUFFIXES))}.")
    if len(files) > len(images):
        log.warning("%d files in %s are not named as pictures and are left out.", len(files) - len(images), path)
    return images


def read_class_folders(path: str | Path, labels: Sequence[str] = ()) -> ClassFolders:
    """A subfolder is named for a label, for one of the names that a label lists with commas, or for its index.

    With no labels, each subfolder is a class of its own.
    """
    folder, images = Path(path).expanduser(), find_images(path)
    places = [image.relative_to(folder).parts for image in images]
    loose = [parts[0] for parts in places if len(parts) == 1]
    if loose:
        raise InputError(f"{folder / loose[0]} has no class. Put each picture in a subfolder named for its label.")
    names = list(dict.fromkeys(parts[0] for parts in places))
    if labels:
        classes = {name: _class_of(name, labels, folder) for name in names}
        _check_numbering(classes, labels, folder)
    else:
        labels, classes = names, {name: index for index, name in enumerate(names)}
    examples, count = sample(
        ((image, (classes[parts[0]],)) for image, parts in zip(images, places, strict=True)), MAX_SCORED
    )
    rows = sorted((sha256_of(image), labels[index]) for image, (index,) in examples)
    identity = "sha256:" + hashlib.sha256(json.dumps(rows).encode()).hexdigest()
    summary = {"file": folder.resolve().name, "images": count, "sampled": len(examples), "classes": len(classes)}
    return ClassFolders(examples, frozenset(digest for digest, _ in rows), identity, summary)


def _check_numbering(classes: dict[str, int], labels: Sequence[str], folder: Path) -> None:
    """Folders that are named by index must count from 0, and none may share its class with another folder."""
    indexed = [name for name in classes if name.isdecimal() and not labels[classes[name]].isdecimal()]
    for name in indexed:
        if list(classes.values()).count(classes[name]) > 1:
            raise InputError(f"{folder / name} and another folder both stand for {labels[classes[name]]!r}. Join them.")
    if indexed and sorted(map(int, indexed)) == list(range(1, len(indexed) + 1)):
        raise InputError(
            f"The folders in {folder} may count from 1 or from 0, so 1 is {labels[0]!r} or {labels[1]!r}. "
            "Name them by their labels."
        )


def _class_of(name: str, labels: Sequence[str], folder: Path) -> int:
    whole = [index for index, label in enumerate(labels) if key(label) == key(name)]
    listed = [index for index, label in enumerate(labels) if key(name) in map(key, label.split(","))]
    numbered = []
    if name.isdecimal() and all(map(str.isdecimal, labels)):  # then a number is never an index
        numbered = [index for index, label in enumerate(labels) if int(label) == int(name)]
    elif name.isdecimal() and int(name) < len(labels):
        numbered = [int(name)]
    matches = whole or listed or numbered
    if len(matches) > 1:
        raise InputError(
            f"{folder / name} could be the label of index {' or '.join(map(str, matches))}. Name it by the index."
        )
    if not matches:
        shown = ", ".join(map(repr, labels[:8]))
        raise InputError(
            f"{folder / name} names none of the model's labels, such as {shown}. Name it by one, or by its index. "
            "If it holds the classes' folders, give its own path."
        )
    return matches[0]
