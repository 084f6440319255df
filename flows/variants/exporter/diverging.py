"""Find the first layer whose code the graph does not follow.

Exporters rename and fuse, so layers are matched to the graph by value: on the traced input each layer's tensors are
found among the graph's, and on the failing input those same pairs are compared, in the order that they ran.
"""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from flows.graph import onnx_files
from flows.graph.sessions import probing
from flows.prepare.flat import Flat, leaves
from flows.prepare.isolation import working_copy
from registry.measuring.ordinary import largest_ordinary
from registry.tensors import Array, Feeds

_MOST_BYTES = 256 * 2**20  # of the layers' tensors; the graph's own come to several times that


@dataclass(frozen=True)
class _LayerTensor:
    """A tensor as it entered or left a layer."""

    made_by: str  # the layer whose own code produced it
    array: Array


def first_diverging_layer(flat: Flat, model: Path, traced: Feeds, failing: Feeds) -> str | None:
    """Name the layer. Returns None where that cannot be told, as for a model too large to hold every tensor."""
    if onnx_files.has_side_file(model):
        return None
    try:
        known, suspect = _layer_tensors(flat, traced), _layer_tensors(flat, failing)
        graph = onnx_files.load(model)
        names = []
        for node in graph.graph:
            names += [value.name for value in node.outputs if value.name]
        with probing(graph, names, threads=None) as run:
            on_trace, values = run(traced), run(failing)
        pairs = {}
        for key, seen in known.items():
            pairs[key] = [name for name in names if _close(seen.array, on_trace[name])]
    except Exception:  # a diagnosis must never replace the failure that it explains
        return None
    for key, seen in suspect.items():
        if key not in known:
            return seen.made_by  # it called a layer that the trace never did
        if pairs[key] and not any(_close(seen.array, values[name]) for name in pairs[key]):
            return seen.made_by
    # The graph is wrong on the traced input too: the fault follows the last tensor that it still has.
    last = max((index for index, found in enumerate(pairs.values()) if found), default=-1)
    return next((seen.made_by for seen in list(known.values())[last + 1 :]), None)


def _layer_tensors(flat: Flat, feeds: Feeds) -> dict[tuple[object, ...], _LayerTensor]:
    copy = working_copy(flat, share_weights=True)
    assert isinstance(copy, Flat)
    names = {part: f"{name} ({type(part).__name__})" for name, part in copy.model.named_modules()}
    names[copy.model] = f"{type(copy.model).__name__}.forward itself"
    seen: dict[tuple[object, ...], _LayerTensor] = {}
    calls: Counter[str] = Counter()
    running: list[str] = []

    def record(event: str, made_by: str, result: Any) -> None:
        calls[event] += 1
        for path, value in leaves(result):
            if isinstance(value, torch.Tensor) and value.numel():
                seen[event, calls[event], path] = _LayerTensor(made_by, value.numpy(force=True).copy())
        if sum(item.array.nbytes for item in seen.values()) > _MOST_BYTES:
            raise MemoryError

    def entering(part: torch.nn.Module, args: Any, kwargs: Any) -> None:
        if running:
            record(f"into {names[part]}", running[-1], (args, kwargs))
        running.append(names[part])

    def leaving(part: torch.nn.Module, _: Any, result: Any) -> None:
        record(f"out of {names[part]}", running.pop(), result)

    for part in names:
        part.register_forward_pre_hook(entering, with_kwargs=True)
        part.register_forward_hook(leaving)
    copy.run(feeds)
    return seen


def _close(expected: Array, actual: Any) -> bool:
    if not isinstance(actual, np.ndarray) or expected.shape != actual.shape:
        return False
    largest = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=0)
    if not np.allclose(expected.ravel()[:16], actual.ravel()[:16], rtol=0, atol=1e-4 * largest):
        return False  # most candidates differ at once
    return np.allclose(expected, actual, rtol=1e-6, atol=1e-4 * largest_ordinary(expected))
