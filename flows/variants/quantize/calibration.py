"""Watch activations and choose their ranges. Every sample counts, whatever its shape, and memory stays constant."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from scipy.linalg.blas import ssyrk
from scipy.special import rel_entr

from flows.graph import onnx_files
from flows.graph.sessions import inner_tensors
from flows.variants.quantize import rotation
from flows.variants.quantize.rounding import Feedback, error_feedback
from registry.tensors import Array, Feeds

BINS = 2048
_RESERVOIR_ROWS = 192
_MOST_GATHERED_BYTES = 128 * 2**20
PERCENTILE = 99.999
_LEVELS = 128


@dataclass(frozen=True)
class Range:
    low: float
    high: float

    @property
    def absmax(self) -> float:
        return max(self.high, -self.low)

    def within(self, limit: float) -> "Range":
        return Range(max(self.low, -limit), min(self.high, limit))

    def unsigned(self) -> tuple[np.float32, np.uint8]:
        """The scale and zero point for uint8, with zero exact."""
        low, high = min(self.low, 0.0), max(self.high, 0.0)
        scale = (high - low) / 255 if high - low > 1e-30 else 1.0
        return np.float32(scale), np.uint8(round(-low / scale))

    def symmetric(self) -> tuple[np.float32, np.int8]:
        return np.float32(self.absmax / 127 if self.absmax > 1e-30 else 1.0), np.int8(0)


class Statistics:
    """Running statistics of one tensor, by channel. A row is one position: a token, a frame or a pixel."""

    def __init__(self, first: Array, correlate: bool, keep_peaks: bool = False) -> None:
        channels = first.shape[1]
        self.rows = 0
        self.low, self.high = np.full(channels, np.inf, np.float32), np.full(channels, -np.inf, np.float32)
        self.reservoir = first[:0]  # a uniform sample of the rows: those with the smallest random keys
        self._keys = np.empty(0)
        self._random = np.random.default_rng(0)
        self._origin = first.mean(axis=0)  # sums are taken about it, so that float32 does not cancel
        self._sum, self._squares = np.zeros(channels), np.zeros(channels)
        self._products = np.zeros((channels, channels), np.float32, order="F") if correlate else None
        # For each channel, the values of its rotation's block in the row where that channel was largest.
        self._peaks = np.zeros((channels, rotation.SIZE), np.float32) if keep_peaks else None

    def add(self, rows: Array) -> None:
        self.rows += len(rows)
        before = self.absmax
        self.low, self.high = np.minimum(self.low, rows.min(axis=0)), np.maximum(self.high, rows.max(axis=0))
        if self._peaks is not None:
            grown = np.flatnonzero(self.absmax > before)
            blocks = rows.reshape(len(rows), -1, rotation.SIZE)
            self._peaks[grown] = blocks[np.abs(rows[:, grown]).argmax(axis=0), grown // rotation.SIZE]
        centered = rows - self._origin
        self._sum += centered.sum(axis=0)
        self._squares += np.einsum("rc,rc->c", centered, centered)
        if self._products is not None:
            # This fills the upper triangle alone, and in place.
            self._products = ssyrk(1.0, centered.T, beta=1.0, c=self._products, overwrite_c=True)
        keys = np.concatenate([self._keys, self._random.random(len(rows))])
        drawn = np.sort(np.argsort(keys)[:_RESERVOIR_ROWS])
        old, new = drawn[drawn < len(self.reservoir)], drawn[drawn >= len(self.reservoir)] - len(self.reservoir)
        self.reservoir, self._keys = np.concatenate([self.reservoir[old], rows[new]]), keys[drawn]

    @property
    def absmax(self) -> Array:
        return np.maximum(self.high, -self.low)

    @property
    def mean(self) -> Array:
        return (self._origin + self._sum / self.rows).astype(np.float32)

    @property
    def variance(self) -> Array:
        return np.maximum(self._squares / self.rows - (self._sum / self.rows) ** 2, 0).astype(np.float32)

    def range(self, divisors: Array) -> Range:
        """The range of the whole tensor, once each channel is divided."""
        return Range(float((self.low / divisors).min()), float((self.high / divisors).max()))

    @property
    def peak_rows(self) -> Array:
        """Rows that between them hold each channel's largest value, among its real neighbours in a rotation."""
        assert self._peaks is not None
        return self._peaks.reshape(-1, rotation.SIZE, rotation.SIZE).swapaxes(0, 1).reshape(rotation.SIZE, -1)

    @property
    def has_covariance(self) -> bool:
        return self._products is not None

    @property
    def feedback(self) -> Feedback | None:
        """GPTQ's error feedback, if the covariance was kept."""
        covariance = self.covariance()
        return None if covariance is None else error_feedback(covariance, self.rows)

    def covariance(self) -> Array | None:
        if self._products is None:
            return None
        covariance = np.ascontiguousarray(self._products + self._products.T)
        covariance[np.diag_indices_from(covariance)] /= 2
        covariance /= self.rows
        offset = (self._sum / self.rows).astype(np.float32)
        covariance -= np.outer(offset, offset)
        return covariance


def collect_statistics(
    model: ir.Model, axes: Mapping[str, int], correlate: Collection[str], samples: Iterable[Feeds], threads: int | None
) -> dict[str, Statistics]:
    """`axes` gives the channel axis of each tensor. One that is always empty gets no statistics."""
    statistics: dict[str, Statistics] = {}
    most_bytes = min(onnx_files.weight_bytes(model), _MOST_GATHERED_BYTES)
    with np.errstate(all="ignore"):
        for name, rows in _gathered_rows(inner_tensors(model, axes, samples, threads), axes, most_bytes):
            if name not in statistics:
                keep_peaks = axes[name] == -1 and rows.shape[1] % rotation.SIZE == 0
                statistics[name] = Statistics(rows, name in correlate, keep_peaks)
            statistics[name].add(rows)
    return statistics


def _gathered_rows(samples: Iterable[Feeds], axes: Mapping[str, int], most_bytes: int) -> Iterator[tuple[str, Array]]:
    """Each tensor's rows, from many samples at a time.

    BLAS is slow on a few rows. Its threads also spin after a call, and would slow each next run of the graph.
    """
    gathered: dict[str, list[Array]] = {}
    held = 0
    for tensors in samples:
        for name, tensor in tensors.items():
            if tensor.size and tensor.ndim and tensor.dtype == np.float32:
                gathered.setdefault(name, []).append(_rows(tensor, axes[name]))
                held += tensor.nbytes
        if held > most_bytes:
            yield from _emptied(gathered)
            held = 0
    yield from _emptied(gathered)


def _emptied(gathered: dict[str, list[Array]]) -> Iterator[tuple[str, Array]]:
    for name in list(gathered):
        parts = gathered.pop(name)
        yield name, parts[0] if len(parts) == 1 else np.concatenate(parts)


def collect_histograms(
    model: ir.Model,
    absmaxes: Mapping[str, float],
    divisors: Mapping[str, Array],
    samples: Iterable[Feeds],
    threads: int | None,
) -> dict[str, Array]:
    """Count magnitudes in equal bins from zero to each tensor's absmax, after dividing it along its last axis."""
    histograms = {name: np.zeros(BINS, np.int64) for name, absmax in absmaxes.items() if absmax > 0}
    for tensors in inner_tensors(model, histograms, samples, threads):
        for name, tensor in tensors.items():
            places = np.abs(tensor) * (np.float32(BINS / absmaxes[name]) / divisors.get(name, np.float32(1)))
            bins = np.minimum(places.astype(np.int32), BINS - 1)
            histograms[name] += np.bincount(bins.ravel(), minlength=BINS)
    return histograms


def _rows(tensor: Array, axis: int) -> Array:
    if axis == 0:  # no channels: the tensor as a whole
        return np.array([[tensor.min()], [tensor.max()]])
    return np.moveaxis(tensor, axis, -1).reshape(-1, tensor.shape[axis])


def threshold(counts: Array, absmax: float, method: str) -> float:
    """The magnitude beyond which values are clipped, from their histogram."""
    counts = counts.astype(np.float64)
    if method == "percentile":
        bins = int(np.searchsorted(np.cumsum(counts), counts.sum() * PERCENTILE / 100)) + 1
    else:
        bins = _entropy_bins(counts)
    return absmax * bins / len(counts)


def _entropy_bins(counts: Array) -> int:
    """Where the clipped distribution loses least, by Kullback-Leibler divergence, when merged into 128 levels."""
    # Zero is exact at any threshold. A spike there, as after a ReLU, would only pull the threshold down.
    counts = np.concatenate([counts[1:2], counts[1:]])
    return min(range(len(counts), _LEVELS - 1, -16), key=lambda bins: _divergence(counts, bins))


def _divergence(counts: Array, bins: int) -> float:
    kept = counts[:bins]
    clipped = kept.copy()
    clipped[-1] += counts[bins:].sum()
    level, used = np.arange(bins) * _LEVELS // bins, clipped > 0
    merged = (np.bincount(level, kept) / np.maximum(np.bincount(level, used), 1))[level] * used
    if not merged.any():
        return np.inf
    return float(rel_entr(clipped / clipped.sum(), np.maximum(merged / counts.sum(), 1e-12)).sum())
