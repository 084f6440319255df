"""What a variant is held to: calls of each graph and whole cases, with the checkpoint's outputs and answers.

Each is one safetensors file. A case, and a variant's own outputs, keep their structure as JSON in its header.
"""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from registry.bundle import upgrade
from registry.bundle.files import describe_file
from registry.bundle.manifest import File, GoldenFile, Manifest, Variant
from registry.bundle.signature import Signature, shape_label
from registry.errors import BundleError
from registry.tensors import MASK, Array, Feeds

REPLAYED = 3
_PADDED = 0.9  # tokens fill less than this share of a padded sample
OWN_OUTPUTS_NOTE = (
    "The golden samples are stand-ins on which this variant is near or past its limits, so it was compared with its "
    "own outputs at export. Its parity with the checkpoint was measured then, on data that is not stored."
)
_ARRAY = "$array"  # in a header's JSON, the key of an object that stands for one of the file's tensors


@dataclass(frozen=True)
class Sample:
    """One call of a graph."""

    inputs: Feeds
    outputs: Feeds
    texts: tuple[str, ...] = ()
    path: str = ""  # in the bundle, if it was read from one
    kind: str = ""  # the samples of a kind are also judged on their own

    @property
    def size(self) -> int:
        return sum(array.size for array in self.inputs.values())

    @property
    def has_output(self) -> bool:
        return any(array.size for array in self.outputs.values())


@dataclass(frozen=True)
class Case:
    """One of a task's items with its whole answer. Both hold what JSON does, and arrays."""

    item: Any
    answer: Any
    path: str = ""


@dataclass(frozen=True)
class Golden:
    samples: Mapping[str, Sequence[Sample]]  # by graph
    cases: Sequence[Case] = ()


def write_samples(root: Path, folder: str, signature: Signature, samples: Sequence[Sample]) -> tuple[GoldenFile, ...]:
    shapes = [shape_label(signature, sample.inputs) for sample in samples]
    replayed = _choose_replayed(samples, shapes)
    entries = []
    for index, sample in enumerate(samples):
        tensors = {f"input.{name}": array for name, array in sample.inputs.items()}
        tensors |= {f"output.{name}": array for name, array in sample.outputs.items()}
        file = _save(root, f"{folder}{index:03}.safetensors", tensors)
        entry = GoldenFile(file=file, shape=shapes[index], replay=index in replayed, texts=sample.texts)
        entries.append(entry.replace(kind=sample.kind))
    return tuple(entries)


def write_cases(root: Path, cases: Sequence[Case]) -> tuple[GoldenFile, ...]:
    """Each load replays the smallest."""
    files = []
    for index, case in enumerate(cases):
        tree = {"item": case.item, "answer": case.answer}
        files.append(_save_tree(root, f"golden/case.{index:03}.safetensors", tree))
    smallest = min(files, key=lambda file: file.size, default=None)
    return tuple(GoldenFile(file=file, replay=file is smallest) for file in files)


def read_samples(root: Path, entries: Iterable[GoldenFile]) -> list[Sample]:
    samples = []
    for entry in entries:
        with _reading(entry.file.path, "a golden sample"):
            tensors = load_file(root / entry.file.path)
            inputs, outputs = _with_prefix(tensors, "input."), _with_prefix(tensors, "output.")
            if not outputs:
                raise ValueError("it holds no outputs")
        samples.append(Sample(inputs, outputs, entry.texts, entry.file.path, entry.kind))
    return samples


def read_cases(root: Path, entries: Iterable[GoldenFile]) -> list[Case]:
    cases = []
    for entry in entries:
        with _reading(entry.file.path, "a golden case"):
            tree = _load_tree(root / entry.file.path)
            if tree is not None:
                cases.append(Case(tree["item"], tree["answer"], entry.file.path))
    return cases


def read_golden(root: Path, manifest: Manifest) -> Golden:
    samples = {name: read_samples(root, graph.golden) for name, graph in manifest.graphs.items()}
    return Golden(samples, read_cases(root, manifest.cases))


def with_own_outputs(root: Path, name: str, variant: Variant, own: Mapping[str, Any]) -> Variant:
    """Store the variant's outputs and answers among its files. `own` has them by the path of the golden file."""
    file = _save_tree(root, f"{name}/own_outputs.safetensors", own)
    return variant.replace(files=(*variant.files, file), own_outputs=file.path)


def held_to(root: Path, variant: Variant, golden: Golden) -> Golden:
    """What this variant must reproduce: its own outputs where it has any stored, and else the checkpoint's."""
    if variant.own_outputs is None:
        return golden
    with _reading(variant.own_outputs, "a file of outputs"):
        own = dict(_load_tree(root / variant.own_outputs))
    samples = {}
    for graph, listed in golden.samples.items():
        samples[graph] = [replace(sample, outputs=own.get(sample.path, sample.outputs)) for sample in listed]
    return Golden(samples, [replace(case, answer=own.get(case.path, case.answer)) for case in golden.cases])


def _choose_replayed(samples: Sequence[Sample], shapes: Sequence[str]) -> set[int]:
    """The smallest samples of distinct shapes, so that a load stays quick. Empty outputs prove little."""
    by_shape: dict[str, int] = {}
    for index in sorted(range(len(samples)), key=lambda index: (not samples[index].has_output, samples[index].size)):
        by_shape.setdefault(shapes[index], index)
    chosen = list(by_shape.values())[:REPLAYED]
    padded = [index for index, sample in enumerate(samples) if _is_padded(sample)]
    if padded and set(padded).isdisjoint(chosen):  # a graph that packs its tokens takes another path for these
        chosen[REPLAYED - 1 :] = [min(padded, key=lambda index: samples[index].size)]
    return set(chosen)


def _is_padded(sample: Sample) -> bool:
    mask = sample.inputs.get(MASK)
    return mask is not None and int(np.count_nonzero(mask)) < _PADDED * mask.size


def _with_prefix(tensors: Feeds, prefix: str) -> dict[str, Array]:
    return {name.removeprefix(prefix): array for name, array in tensors.items() if name.startswith(prefix)}


def _save(root: Path, path: str, tensors: Feeds, metadata: dict[str, str] | None = None) -> File:
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    save_file({name: np.asarray(array, order="C") for name, array in tensors.items()}, root / path, metadata)
    return describe_file(root, root / path)


def _save_tree(root: Path, path: str, tree: Any) -> File:
    tensors: dict[str, Array] = {}

    def set_aside(array: Array) -> dict[str, str]:
        key = str(len(tensors))
        tensors[key] = array
        return {_ARRAY: key}

    header = {"tree": json.dumps(tree, default=set_aside)}
    return _save(root, path, tensors, header)


def _load_tree(path: Path) -> Any:
    tensors = load_file(path)
    with safe_open(path, "numpy") as file:
        header = file.metadata() or {}
    if "tree" not in header:
        return upgrade.case_in(tensors)
    return json.loads(header["tree"], object_hook=lambda found: tensors[found[_ARRAY]] if _ARRAY in found else found)


@contextlib.contextmanager
def _reading(path: str, what: str) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise BundleError(f"{path} is not {what} ({error}). Export again.") from None
