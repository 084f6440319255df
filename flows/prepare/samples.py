"""A recipe's samples as arrays, checked against each other."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from flows.prepare.nesting import Nest, flatten
from registry.errors import InputError
from registry.tensors import Array, Feeds

_FORM = 'a list of dicts by the argument names of forward(), as in [{"x": tensor}]'


@dataclass(frozen=True)
class Schema:
    """What all samples share."""

    dtypes: Mapping[str, np.dtype[Any]]  # of the inputs, in order
    ranks: Mapping[str, int]
    constants: Mapping[str, Any]  # arguments that are not tensors, which an export fixes
    nests: Mapping[str, Nest] = field(default_factory=dict)  # arguments that hold some of the above
    arguments: Sequence[str] = ()  # of forward()


def schema_of(samples: Any) -> Schema:
    given = _listed(samples, "samples")[0]
    first, nests = flatten(given, _is_leaf)
    arrays = {name: _array(value, f"{name!r} in samples[0]") for name, value in first.items() if _is_tensor(value)}
    dtypes = {name: np.dtype(np.float32) if array.dtype.kind == "f" else array.dtype for name, array in arrays.items()}
    constants = {name: value for name, value in first.items() if name not in arrays}
    for name, value in constants.items():
        if not _is_plain(value):
            raise InputError(
                f"{name!r} in samples[0] is a {type(value).__name__}, and a graph takes only tensors, alone or in "
                "dicts, lists or dataclasses. Wrap the module in one whose forward() takes each tensor as an argument."
            )
    if not arrays:
        raise InputError(f"samples[0] holds no tensor. The samples must be {_FORM}.")
    return Schema(dtypes, {name: array.ndim for name, array in arrays.items()}, constants, nests, list(given))


def to_feeds(samples: Any, schema: Schema, where: str) -> list[Feeds]:
    return [_feeds(sample, schema, f"{where}[{index}]") for index, sample in enumerate(_listed(samples, where))]


def refuse_empty(samples: Sequence[Feeds], where: str) -> None:
    for index, feeds in enumerate(samples):
        for name, array in feeds.items():
            if array.size == 0:
                raise InputError(
                    f"{name!r} in {where}[{index}] is empty, with the shape {list(array.shape)}. Give it at least one "
                    "value. If it is a cache, start its axis's range at 0."
                )


def digest_of(feeds: Feeds) -> bytes:
    digest = hashlib.sha256()
    for name, array in feeds.items():
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.digest()


def as_array(value: Any) -> Array:
    """NumPy has no bfloat16, so that becomes float32."""
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value)


def bytes_in(feeds: Feeds) -> int:
    return sum(array.nbytes for array in feeds.values())


def _listed(samples: Any, where: str) -> Sequence[Mapping[str, Any]]:
    if isinstance(samples, Mapping):
        samples = [samples]
    if isinstance(samples, str) or not isinstance(samples, Sequence) or len(samples) == 0:
        raise InputError(f"The recipe's {where} must be {_FORM}, with at least one.")
    for index, sample in enumerate(samples):
        if not isinstance(sample, Mapping) or not all(isinstance(name, str) and name for name in sample):
            raise InputError(f"{where}[{index}] is a {type(sample).__name__}. The {where} must be {_FORM}.")
    return samples


def _feeds(sample: Mapping[str, Any], schema: Schema, place: str) -> Feeds:
    sample, _ = flatten(sample, _is_leaf)
    given = {name for name, value in sample.items() if value is not None}
    expected = {*schema.dtypes, *(name for name, value in schema.constants.items() if value is not None)}
    if given != expected:
        raise InputError(
            f"{place} has the keys {sorted(given)}, not {sorted(expected)}. A graph has one set of inputs: "
            "give an optional input in every sample or in none."
        )
    for name, value in schema.constants.items():
        if not _is_plain(sample.get(name)) or sample.get(name) != value:
            raise InputError(
                f"{name!r} differs between samples[0] and {place}. Make it a tensor, keep it fixed, or leave it out "
                "if forward() does not read it."
            )
    feeds = {}
    for name, dtype in schema.dtypes.items():
        array = _array(sample[name], f"{name!r} in {place}")
        if array.ndim != schema.ranks[name] or not np.can_cast(array.dtype, dtype, "same_kind"):
            raise InputError(
                f"{name!r} in {place} is {array.dtype} with {array.ndim} dimensions, "
                f"not {dtype} with {schema.ranks[name]}. Give an input one type and rank throughout."
            )
        if dtype.kind == "f" and np.isnan(array).any():
            raise InputError(f"{name!r} in {place} holds NaN. Give samples like the model's real inputs.")
        feeds[name] = np.array(array, dtype, order="C")
    return feeds


def _is_leaf(value: Any) -> bool:
    return _is_tensor(value) or _is_plain(value)


def _is_tensor(value: Any) -> bool:
    if isinstance(value, list):  # of numbers, as a tokenizer returns them
        return _holds_numbers(value)
    return isinstance(value, torch.Tensor | np.ndarray | np.generic)


def _holds_numbers(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(map(_holds_numbers, value))
    return isinstance(value, int | float)


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str | None)


def _array(value: Any, place: str) -> Array:
    try:
        array = as_array(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{place} is not a dense tensor ({error}). Pad its rows to one length.") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"{place} has the type {array.dtype}. Inputs are real numbers, integers or booleans.")
    return array
