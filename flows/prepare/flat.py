"""Give any module the calling convention of a graph: tensors in order, and a flat tuple back."""

import contextlib
import dataclasses
import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from flows.failures import explain
from flows.prepare.isolation import plain_torch
from flows.prepare.nesting import Nest, nested
from flows.prepare.noise_in_torch import SeededNoise
from flows.prepare.samples import as_array
from registry.errors import HostError, InputError
from registry.faults import is_out_of_memory
from registry.tensors import Feeds, Outputs


class Flat(nn.Module):
    """`constants` are the samples' arguments that are not tensors; `outputs` renames the results in order.

    `nests` are the arguments that hold inputs and constants in containers. `seed` names the input that is no
    argument, and that the module's noise follows.
    """

    def __init__(
        self,
        model: nn.Module,
        inputs: Sequence[str],
        constants: Mapping[str, Any],
        outputs: Sequence[str] | None,
        nests: Mapping[str, Nest] | None = None,
        seed: str | None = None,
    ) -> None:
        super().__init__()
        self.model, self.inputs, self.constants, self.outputs = model, tuple(inputs), dict(constants), outputs
        self.nests, self.seed = dict(nests or {}), seed
        self.training = False

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(value for _, value in self.leaves(*tensors) if isinstance(value, torch.Tensor))

    def leaves(self, *tensors: torch.Tensor) -> list[tuple[str, Any]]:
        values = dict(zip(self.inputs, tensors, strict=True)) | self.constants
        with SeededNoise(values.pop(self.seed)) if self.seed else contextlib.nullcontext():
            return list(leaves(self.model(**nested(values, self.nests))))

    def tensors(self, feeds: Feeds) -> tuple[torch.Tensor, ...]:
        """The feeds as tensors in order. They are copies, unless the module says that it never writes to them."""
        if getattr(self.model, "writes_to_inputs", True):
            return tuple(torch.tensor(feeds[name]) for name in self.inputs)
        with warnings.catch_warnings(action="ignore"):  # torch warns of arrays that are read-only
            return tuple(torch.as_tensor(feeds[name]) for name in self.inputs)

    def run(self, feeds: Feeds) -> Outputs:
        found = [(path, value) for path, value in self._call(feeds) if isinstance(value, torch.Tensor)]
        if not found:
            raise InputError("The module returns no tensor. Return a tensor, or a tuple or dict of tensors.")
        names = self.outputs or _output_names([path for path, _ in found], self.inputs)
        if len(names) != len(found):
            raise InputError(f"The recipe names {len(names)} outputs, but the module returns {len(found)} tensors.")
        for name, (_, value) in zip(names, found, strict=True):
            if value.is_complex() or value.layout != torch.strided:
                raise InputError(f"The output {name!r} is complex or sparse. Return dense, real tensors.")
        return {name: as_array(value).copy() for name, (_, value) in zip(names, found, strict=True)}

    def left_out(self, feeds: Feeds) -> list[str]:
        """The parts of the result that a graph cannot return."""
        others = [(path, value) for path, value in self._call(feeds) if not isinstance(value, torch.Tensor)]
        return [f"{path} ({type(value).__name__})" for path, value in others]

    def _call(self, feeds: Feeds) -> list[tuple[str, Any]]:
        with plain_torch():
            tensors = self.tensors(feeds)
            try:
                return self.leaves(*tensors)
            except Exception as error:
                shapes = ", ".join(f"{name} {list(feeds[name].shape)}" for name in self.inputs)
                if is_out_of_memory(error):
                    raise HostError(f"This host ran out of memory while the module ran on {shapes}") from error
                raise InputError(f"The module does not run on {shapes}: {explain(error)}.") from error


def leaves(result: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """What nested tuples, dicts and dataclasses hold, each with its path. None is skipped."""
    if isinstance(result, Mapping):
        items = list(result.items())
    elif isinstance(result, tuple | list):
        items = list(zip(getattr(result, "_fields", range(len(result))), result, strict=True))
    elif dataclasses.is_dataclass(result):
        items = [(field.name, getattr(result, field.name)) for field in dataclasses.fields(result)]
    else:
        if result is not None:
            yield path or "output", result
        return
    for key, value in items:
        parent = path or ("output" if str(key).isdigit() else "")
        yield from leaves(value, f"{parent}_{key}" if parent else str(key))


def check_arguments(module: nn.Module, names: Sequence[str]) -> None:
    try:
        signature = inspect.signature(module.forward)
    except ValueError:  # a TorchScript module
        return
    parameters = signature.parameters.values()
    takes = f"{type(module).__name__}.forward() takes {', '.join(signature.parameters) or 'no arguments'}"
    unknown = [name for name in names if name not in signature.parameters]
    if unknown and not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        advice = "Keys are its argument names."
        if len(parameters) == 1 and len(names) > 1:
            advice += f" If it takes a dict, write each sample as {{{next(iter(signature.parameters))!r}: {{...}}}}."
        raise InputError(f"The samples have the key {unknown[0]!r}, but {takes}. {advice}")
    try:
        signature.bind(**dict.fromkeys(names))
    except TypeError as error:
        raise InputError(f"The samples do not fit: {error}. {takes}.") from None


def _output_names(paths: Sequence[str], inputs: Sequence[str]) -> list[str]:
    names: list[str] = []
    for name in paths:
        while name in inputs or name in names:  # a graph has one namespace
            name += "_out"
        names.append(name)
    return names
