"""Random values in the place of a private input.

They follow a few rounded figures of the whole input, and none of one feature: with one row, those would be the row.
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from flows.prepare.axes import AxisSizes
from flows.prepare.derive import Deriver, Pattern
from registry.tensors import Array, Feeds

# In the order in which they are tried. The later ones are for modules that refuse the more lifelike.
KINDS = ("normal", "uniform", "special tokens", "positive definite", "loud", "small")
_STUDIED = 16  # samples


class Drawer:
    """Draws arrays like those that one input has in the samples."""

    def __init__(self, name: str, arrays: Sequence[Array], deriver: Deriver) -> None:
        self.pattern, self.random = deriver.patterns[name], deriver.random
        values = np.concatenate([array.ravel() for array in arrays]).astype(np.float64)
        values = values[np.isfinite(values)]
        self.whole = bool((values == values.round()).all())
        self.low, self.high = _range(values, self.whole)
        spread = values.std() if values.min() < values.max() else abs(values[0]) / 4
        self.spread = float(2 ** np.round(np.log2(spread)))
        self.mean = round(values.mean() / self.spread * 2) * self.spread / 2
        rows = [_rows(array).astype(np.float64) for array in arrays]
        self.sums_to_one = self.low >= 0 and all(np.allclose(part.sum(axis=1), 1, atol=1e-3) for part in rows)
        self.unit_length = all(np.allclose(np.linalg.norm(part, axis=1), 1, atol=1e-3) for part in rows)
        self.special = _special_tokens(rows) if self.pattern.kind == "ids" else []

    def draw(self, kind: str, real: Array, sizes: AxisSizes) -> Array:
        drawn = self._normalized(self._values(kind, real.shape))
        if self.whole:
            drawn = drawn.round()
        if kind == "special tokens":
            drawn = np.where(np.isin(drawn, self.special), self.high, drawn)
            drawn = np.where(np.isin(real, self.special), real, drawn)
        if self.pattern.pad is not None and self.high > 1 and not self.sums_to_one:
            drawn[_padding(real, self.pattern.pad)] = self.pattern.pad
        if self.pattern.kind != "ids":
            return drawn
        valid = self.pattern.rules.applied(drawn, sizes, self.random)
        return drawn if valid is None else valid

    def _values(self, kind: str, shape: tuple[int, ...]) -> Array:
        if kind == "small":
            return self.random.random(shape)
        if kind == "positive definite" and len(shape) > 1 and shape[-1] == shape[-2]:
            factor = self.random.standard_normal(shape)
            return np.asarray(self.spread * (factor @ factor.swapaxes(-1, -2) / shape[-1] + np.eye(shape[-1])))
        uniform = self.random.uniform(self.low, self.high, shape)
        if kind == "loud" and not self.whole:
            return 4 * uniform
        if kind != "normal" or (self.pattern.kind == "ids" and self.high > 1):
            return uniform
        normal = self.random.normal(self.mean, self.spread, shape)
        return np.where((self.low < normal) & (normal < self.high), normal, uniform)

    def _normalized(self, drawn: Array) -> Array:
        if drawn.ndim == 0 or drawn.shape[-1] == 1:
            return drawn
        if self.sums_to_one and self.whole:
            return np.asarray(drawn == drawn.max(axis=-1, keepdims=True), np.float64)
        if self.sums_to_one:
            return np.asarray(drawn / drawn.sum(axis=-1, keepdims=True))
        if self.unit_length:
            return np.asarray(drawn / np.linalg.norm(drawn, axis=-1, keepdims=True))
        return drawn


def drawers(samples: Sequence[Feeds], deriver: Deriver) -> dict[str, Drawer]:
    """One for each private input. Zeros alone are not private."""
    found = {}
    for name, pattern in deriver.patterns.items():
        arrays = [feeds[name] for feeds in samples if feeds[name][np.isfinite(feeds[name])].any()]
        if arrays and _is_private(name, arrays, pattern):
            found[name] = Drawer(name, arrays[:: max(len(arrays) // _STUDIED, 1)], deriver)
    return found


def _is_private(name: str, arrays: Sequence[Array], pattern: Pattern) -> bool:
    """Masks, lengths and positions are not. One-hot rows and flags look like masks, and are."""
    if pattern.kind in ("lengths", "positions"):
        return False
    if pattern.kind != "mask":
        return True
    if "mask" in name.lower() or pattern.values.min() < 0:
        return False
    rows = [row for array in arrays for row in _rows(array)]
    changes_once = all(np.count_nonzero(row[1:] != row[:-1]) <= 1 for row in rows)
    one_end_is_shared = len({row[0] for row in rows}) == 1 or len({row[-1] for row in rows}) == 1
    return not (changes_once and one_end_is_shared)


def _range(values: Array, whole: bool) -> tuple[float, float]:
    """Ends that keep the values' sign. Whole numbers may be indices, so they never go past the highest."""
    low, high = min(values.min(), 0), max(values.max(), 0)
    if whole:
        return (values.min() if 0 < 2 * values.min() < high else low), high
    ends = np.array([low, high])
    with np.errstate(divide="ignore"):
        low, high = np.sign(ends) * 2 ** np.ceil(np.log2(np.abs(ends)))
    return low, high


def _special_tokens(samples: Sequence[Array]) -> list[float]:
    """The ids that start or end some row and are in every row."""
    rows = list(chain.from_iterable(samples))
    ends = {row[0] for row in rows} | {row[-1] for row in rows}
    return sorted(ends.intersection(*rows))


def _padding(real: Array, pad: float) -> Array:
    """The positions along the second axis after which a row holds nothing but `pad`."""
    filled = (real == pad).reshape(*real.shape[:2], -1).all(axis=2)
    return np.logical_and.accumulate(filled[:, ::-1], axis=1)[:, ::-1]


def _rows(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1] if array.ndim else 1)
