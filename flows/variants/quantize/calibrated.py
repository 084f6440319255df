"""A model with all that calibration learned about it, from which any mix of precisions can be written."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import onnx_ir as ir
from threadpoolctl import threadpool_limits

from flows.graph.layer_groups import Layer, LayerGroup
from flows.variants.quantize import clipping, convolutions, weights
from flows.variants.quantize.calibration import Range, Statistics, collect_histograms, collect_statistics, threshold
from flows.variants.quantize.rounding import Feedback
from flows.variants.quantize.weights import IntegerLayer, Mode, Smoothing
from registry.tensors import Feeds

_CORRELATION_BYTES = 1.5 * 2**30  # the widest layer groups beyond this are rounded to nearest
_MOST_THREADS = 4  # each holds several copies of a layer's weights and covariance
_FEW_ROWS = 1 / 8  # of the busiest layer's
_MOST_FEW_ROWS = 32
_MASK_MAGNITUDE = 1e8  # beyond it, a tensor holds a mask's stand-in for infinity


@dataclass(frozen=True)
class Plan:
    """How to quantize each layer group. A layer group that is not named stays in fp32."""

    modes: Mapping[LayerGroup, Mode]
    smoothquant: bool = True  # always together with GPTQ's rounding, bias correction and clipping around convolutions
    method: str = "minmax"  # of calibration

    def mode(self, group: LayerGroup) -> Mode:
        return self.modes.get(group, "fp32")


@dataclass(eq=False)
class Calibrated:
    """A model and its statistics. The methods cache their results, which the search asks for many times."""

    model: ir.Model
    groups: Sequence[LayerGroup]
    statistics: Mapping[str, Statistics]
    samples: Sequence[Feeds]
    threads: int | None
    _smoothing: dict[tuple[LayerGroup, Mode], Smoothing] = field(default_factory=dict)
    _integers: dict[object, list[IntegerLayer]] = field(default_factory=dict)
    _ranges: dict[tuple[bool, str], Mapping[str, Range]] = field(default_factory=dict)

    def rows_per_call(self, group: LayerGroup) -> float:
        if group.kind == "table":
            return 0
        strides = group.layers[0].node.attributes.get_ints("strides", ())
        return self.statistics[group.input].rows / len(self.samples) / math.prod(strides)

    def has_few_rows(self, group: LayerGroup) -> bool:
        """Such a layer, like a classifier's head, is bound by reading its weights and not by arithmetic."""
        return self.rows_per_call(group) <= min(self._most_rows * _FEW_ROWS, _MOST_FEW_ROWS)

    @cached_property
    def _most_rows(self) -> float:
        return max(map(self.rows_per_call, self.groups))

    def feedback(self, group: LayerGroup) -> Feedback | None:
        """GPTQ's error feedback, if the covariance was kept."""
        return self.statistics[group.input].feedback

    @cached_property
    def _patch_feedback(self) -> Mapping[Layer, Feedback | None]:
        convs = [group for group in self.groups if group.kind == "conv"]
        return convolutions.patch_feedback(self.model, convs, self.samples, self.threads)

    def smoothing(self, group: LayerGroup, mode: Mode, smoothquant: bool) -> Smoothing:
        if not smoothquant:
            return Smoothing(0.0, np.ones(group.channels, np.float32), error=0.0, zero_point=128)
        if (group, mode) not in self._smoothing:
            self._smoothing[group, mode] = weights.choose_smoothing(group, self.statistics[group.input], mode)
        return self._smoothing[group, mode]

    def integers(self, group: LayerGroup, mode: Mode, smoothquant: bool) -> list[IntegerLayer]:
        strength = self.smoothing(group, mode, smoothquant).strength if group.kind == "dense" else None
        layout = mode == "blockwise", weights.is_rotated(mode)
        key = (group, strength, layout, smoothquant) if group.kind != "table" else group
        if key not in self._integers:
            self._integers[key] = self._quantize(group, mode, smoothquant)
        return self._integers[key]

    def round_in_parallel(self, plan: Plan) -> None:
        """Compute the integers of the plan's dense layers ahead, one layer group to a thread.

        That is quicker than BLAS's own threads, as NumPy and SciPy each have a pool, and those spin against each other.
        """
        dense = [group for group, mode in plan.modes.items() if group.kind == "dense" and mode != "fp32"]
        with threadpool_limits(1, "blas"), ThreadPoolExecutor(min(self.threads or 1, _MOST_THREADS)) as pool:
            list(pool.map(lambda group: self.integers(group, plan.mode(group), plan.smoothquant), dense))

    def _quantize(self, group: LayerGroup, mode: Mode, smoothquant: bool) -> list[IntegerLayer]:
        if group.kind == "table":
            return [weights.quantize_table(group.layers[0])]
        mean = self.statistics[group.input].mean if smoothquant else None
        if group.kind == "conv":
            absmax = float(self.statistics[group.input].absmax.max())
            feedbacks = self._patch_feedback if smoothquant else {}
            return [weights.quantize_conv(layer, feedbacks.get(layer), mean, absmax) for layer in group.layers]
        divisors = self.smoothing(group, mode, smoothquant).divisors
        feedback = weights.dense_feedback(self.statistics[group.input], divisors, mode) if smoothquant else None
        return [weights.quantize_dense(layer, divisors, mode, feedback, mean) for layer in group.layers]

    def ranges(self, smoothquant: bool, method: str) -> Mapping[str, Range]:
        """The range of every watched tensor; for the input of a dense layer group, after its smoothing."""
        if (smoothquant, method) not in self._ranges:
            dense = [group for group in self.groups if group.kind == "dense"]
            divisors = {group.input: self.smoothing(group, "static", smoothquant).divisors for group in dense}
            ranges = {name: seen.range(divisors.get(name, np.ones(1))) for name, seen in self.statistics.items()}
            if method != "minmax":
                absmaxes = {name: whole.absmax for name, whole in ranges.items()}
                histograms = collect_histograms(self.model, absmaxes, divisors, self.samples, self.threads)
                for name, counts in histograms.items():
                    ranges[name] = ranges[name].within(threshold(counts, absmaxes[name], method))
            ranges = clipping.without_dead_negatives(self.model, ranges)
            if smoothquant:
                around_convolutions = {name: whole for name, whole in ranges.items() if name not in divisors}
                ranges |= clipping.least_error_ranges(self.model, around_convolutions, self.samples, self.threads)
            self._ranges[smoothquant, method] = ranges
        return self._ranges[smoothquant, method]


def calibrate(
    model: ir.Model, groups: Sequence[LayerGroup], samples: Sequence[Feeds], threads: int | None, correlate: bool = True
) -> Calibrated:
    """Collect statistics. Skip layer groups whose input was never seen, or holds a mask's huge values."""
    dense = sorted((group for group in groups if group.kind == "dense"), key=lambda group: group.channels)
    convs = [group for group in groups if group.kind == "conv"]
    axes = dict.fromkeys(convolutions.tensors_between(model, convs), 0)
    axes |= {group.input: 1 for group in convs} | {group.input: -1 for group in dense}
    affordable = np.cumsum([4.0 * group.channels**2 for group in dense]) <= _CORRELATION_BYTES
    correlated = {group.input for group, fits in zip(dense, affordable, strict=True) if fits and correlate}
    statistics = collect_statistics(model, axes, correlated, samples, threads)
    statistics = {name: seen for name, seen in statistics.items() if seen.absmax.max() < _MASK_MAGNITUDE}

    def usable(group: LayerGroup) -> bool:
        if group.kind == "conv":
            # The range of a tensor that a dense layer group reads is known only after that layer group's smoothing.
            ends = group.input, *(layer.output for layer in group.layers)
            return all(name in statistics and axes[name] != -1 for name in ends)
        return group.kind == "table" or group.input in statistics

    return Calibrated(model, [group for group in groups if usable(group)], statistics, samples, threads)
