"""A model's fingerprint: text that an edit changes, and that a new process or another machine does not."""

import argparse
import contextlib
import dataclasses
import enum
import functools
import hashlib
import inspect
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from flows.failures import is_users_file
from flows.prepare.flat import Flat, leaves
from flows.prepare.isolation import plain_torch
from registry.tensors import Feeds

_DEEPEST = 8
_TORCH_STATE = frozenset(vars(torch.nn.Module()))


def fingerprint_model(flat: Flat, feeds: Feeds) -> Iterator[str]:
    """The weights; each layer's code and settings, which hold the branches not taken; and one call's operations."""
    stored = dict(flat.named_parameters()) | dict(flat.named_buffers())
    yield fingerprint(stored)
    visited: set[int] = set()
    for name, part in flat.named_modules():
        settings = {key: value for key, value in vars(part).items() if key not in _TORCH_STATE}
        yield f"{name} {type(part).__qualname__} {fingerprint(settings)}"
        if isinstance(part, torch.jit.ScriptModule):
            yield getattr(part, "code", "")
        for item in (type(part), *settings.values(), *part._forward_pre_hooks.values(), *part._forward_hooks.values()):
            if callable(item):
                yield from fingerprint_code(item, visited)
    with plain_torch():
        inputs = flat.tensors(feeds)
        with _Operations([*stored.values(), *inputs]) as operations:
            flat(*inputs)
    yield from operations.lines


def fingerprint_code(item: Any, visited: set[int] | None = None) -> Iterator[str]:
    """The user's own function or class: its bytecode, and what it names. A library's version stands for its code."""
    visited = set() if visited is None else visited
    if id(item) in visited:
        return
    if isinstance(item, functools.partial):
        yield fingerprint([item.args, item.keywords])
        yield from fingerprint_code(item.func, visited)
    elif isinstance(item, types.MethodType | staticmethod | classmethod):
        owner = getattr(item, "__self__", None)
        if not isinstance(owner, torch.nn.Module | type):
            yield fingerprint(getattr(owner, "__dict__", None))
        yield from fingerprint_code(item.__func__, visited)
    elif isinstance(item, property):
        yield from fingerprint_code(item.fget, visited)
    elif isinstance(item, type):
        visited.add(id(item))
        for base in filter(_is_users_class, item.__mro__):
            for name, member in vars(base).items():
                if callable(member) or not name.startswith("__"):
                    yield from fingerprint_code(member, visited)
    elif isinstance(item, types.FunctionType):
        visited.add(id(item))
        yield item.__qualname__
        yield from fingerprint_code(getattr(item, "__wrapped__", None), visited)
        if is_users_file(item.__code__.co_filename):
            yield fingerprint([item.__code__, item.__defaults__, item.__kwdefaults__])
            for value in _named_by(item):
                yield from fingerprint_code(value, visited)
    elif callable(item) and not isinstance(item, torch.nn.Module) and _is_users_class(type(item)):
        visited.add(id(item))
        yield fingerprint(getattr(item, "__dict__", None))
        yield from fingerprint_code(type(item), visited)
    else:
        yield fingerprint(item)


def fingerprint(value: Any, depth: int = 0) -> str:
    """Data by its content, and any other object by its type alone, since a repr may hold an address."""
    if isinstance(value, bool | int | float | complex | str | PurePath | enum.Enum | torch.dtype | np.generic | None):
        return repr(value)
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_quantized:
        raw = value.detach().cpu().resolve_conj().contiguous().view(-1).view(torch.uint8).numpy()
        return f"{value.dtype} {list(value.shape)} {hashlib.sha256(raw.data).hexdigest()}"
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return f"{value.dtype} {value.shape} {fingerprint(value.tobytes())}"
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    parts = _parts_of(value) if depth < _DEEPEST else None
    if parts is not None:
        prints = [fingerprint(part, depth + 1) for part in parts]
        return f"[{', '.join(sorted(prints) if isinstance(value, set | frozenset) else prints)}]"
    return type(value).__qualname__


def _parts_of(value: Any) -> Any:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, torch.utils.data.DataLoader):
        return value.dataset, value.batch_size
    if isinstance(value, torch.utils.data.Dataset | argparse.Namespace | types.SimpleNamespace):
        return vars(value).items()
    if isinstance(value, BaseModel):
        return value.model_dump(exclude_unset=True).items()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        public = (field.name for field in dataclasses.fields(value) if not field.name.startswith("_"))
        return [(name, getattr(value, name, None)) for name in public]
    return None


class _Operations(TorchFunctionMode):
    """Records each torch call with its plain arguments, and the content of every tensor that comes from outside."""

    def __init__(self, known: list[torch.Tensor]) -> None:
        self.numbers = WeakIdKeyDictionary({tensor: str(n) for n, tensor in enumerate(known)})
        self.lines: list[str] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = []
        for _, value in leaves((args, kwargs)):
            is_known = isinstance(value, torch.Tensor) and value in self.numbers
            arguments.append(self.numbers[value] if is_known else fingerprint(value))
        self.lines.append(f"{getattr(func, '__name__', '')} {list(kwargs or ())} {arguments}")
        result = func(*args, **(kwargs or {}))
        for path, value in leaves(result):
            if isinstance(value, torch.Tensor):
                self.numbers[value] = f"{len(self.lines)} {path}"
        return result


def _is_users_class(cls: type) -> bool:
    functions = (inspect.unwrap(member) for member in vars(cls).values() if isinstance(member, types.FunctionType))
    return any(is_users_file(f.__code__.co_filename) for f in functions if isinstance(f, types.FunctionType))


def _named_by(function: types.FunctionType) -> Iterator[Any]:
    """The globals that it reads, its closure, and what it takes from the user's other modules."""
    names = list(_names_in(function.__code__))
    for value in (function.__globals__[name] for name in names if name in function.__globals__):
        if not isinstance(value, types.ModuleType):
            yield value
        elif is_users_file(getattr(value, "__file__", None) or "<frozen>"):
            yield from (vars(value)[name] for name in names if name in vars(value))
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # an empty cell
            yield cell.cell_contents


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
