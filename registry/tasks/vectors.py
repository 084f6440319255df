"""What the tasks that give vectors share: comparing them, and whether two models' can share an index."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from registry.measuring import parity
from registry.tasks.runner import Runner
from registry.tensors import Array

# Quantized forms of one encoder stay near 0.99; encoders with different weights or pooling fall well below.
INDEX_COSINE_MEAN = 0.98
INDEX_COSINE_WORST = 0.9
INDEX_LENGTH_CHANGE = 0.05

Encode = Callable[[Runner, Sequence[Any]], Array]


def compare_vectors(expected: Sequence[Array] | Array, got: Sequence[Array] | Array) -> dict[str, float]:
    """A vector is the graph's output as it is, so these are the figures of parity."""
    return parity.compare([{"vector": np.array(expected)}], [{"vector": np.array(got)}]).model_dump()


def unit_length(vectors: Sequence[Array] | Array) -> Array:
    """In float64, so that their dot products are cosines."""
    exact = np.array(vectors, np.float64)
    unit: Array = exact / np.maximum(np.linalg.norm(exact, axis=1, keepdims=True), 1e-30)
    return unit


@dataclass(frozen=True)
class Vectors:
    """An encoder's vectors for some items. They stand for an index that was built with that encoder."""

    encode: Encode
    items: Sequence[Any]
    kind: str  # of the items, as in "golden texts"
    vectors: Array

    @classmethod
    def of(cls, runner: Runner, encode: Encode, items: Sequence[Any], kind: str) -> Vectors:
        return cls(encode, items, kind, encode(runner, items))

    def conflicts(self, runner: Runner) -> list[str]:
        if not self.items:
            return [f"there are no {self.kind} to compare the vectors on"]
        before, after = self.vectors, self.encode(runner, self.items)
        if before.shape != after.shape:
            return [f"its vectors have {after.shape[-1]} dimensions, not {before.shape[-1]}"]
        figures = compare_vectors(before, after)
        mean, worst = figures["cosine_mean"], figures["cosine_worst"]
        if not (mean >= INDEX_COSINE_MEAN and worst >= INDEX_COSINE_WORST):
            return [
                f"its vectors differ on {len(self.items)} {self.kind}: cosine {mean:.3f} on average and "
                f"{worst:.3f} at worst, where one index needs {INDEX_COSINE_MEAN} and {INDEX_COSINE_WORST}"
            ]
        ratio = float(np.median(np.linalg.norm(after, axis=1) / np.maximum(np.linalg.norm(before, axis=1), 1e-30)))
        if not abs(ratio - 1) <= INDEX_LENGTH_CHANGE:
            return [f"its vectors are {ratio:.2f} times as long, which changes dot products and distances"]
        return []
