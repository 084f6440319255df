"""Turn one layer group's weights into integers for one way of quantizing its input."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from flows.graph.editor import made_by
from flows.graph.layer_groups import Layer, LayerGroup
from flows.variants.quantize import rotation, rounding
from flows.variants.quantize.calibration import Range, Statistics
from flows.variants.quantize.rounding import Feedback
from registry.tensors import Array

# How the input gets its scale: from calibration, from each call, from each row, or from each block of a row.
Mode = Literal[
    "static", "dynamic", "per-token", "blockwise", "fp32", "rotated static", "rotated dynamic", "rotated per-token"
]
ROTATED: Mapping[Mode, Mode] = {
    "static": "rotated static",
    "dynamic": "rotated dynamic",
    "per-token": "rotated per-token",
}
BLOCK = 32

_STRENGTHS = (0.3, 0.5, 0.7, 0.85, 1.0)
_WORTH_A_MULTIPLY = 0.8  # smoothing costs a pass over the input, so it has to cut the error by a fifth
_ORDINARY = 0.9  # the share of channels that are not outliers
_ORDINARY_AFTER_A_NORM = 0.5  # a norm's channels have light tails, so calibration foretells their ranges well
_SAMPLED_COLUMNS = 128
_LEFT_BY_FEEDBACK = 0.2  # the share of the weights' rounding error that GPTQ typically cannot undo
_ZERO_POINTS = (128, 96, 64, 40, 24, 12, 1)


@dataclass(frozen=True)
class IntegerLayer:
    values: Array  # int8 [inputs, outputs]
    scales: Array  # [outputs], or [blocks, outputs]; for a table [rows, 1]
    bias: Array


@dataclass(frozen=True)
class Smoothing:
    """SmoothQuant: input channel k is divided by `divisors[k]`, and its weights are multiplied by the same."""

    strength: float
    divisors: Array
    error: float  # the expected squared error of an output row
    zero_point: int  # for per-token scales


def unrotated(mode: Mode) -> Mode:
    return next((plain for plain, rotated in ROTATED.items() if rotated == mode), mode)


def is_rotated(mode: Mode) -> bool:
    return mode in ROTATED.values()


def rotated_range(statistics: Statistics, divisors: Array) -> Range:
    rows = rotation.rotate_rows(np.vstack([statistics.reservoir, statistics.peak_rows]) / divisors)
    largest = float(np.abs(rows).max())
    return Range(-largest, largest)


def choose_smoothing(group: LayerGroup, statistics: Statistics, mode: Mode) -> Smoothing:
    """The strength with the least expected error."""
    variance = statistics.variance * (_LEFT_BY_FEEDBACK if statistics.has_covariance else 1)
    stride = math.ceil(group.size / group.channels / _SAMPLED_COLUMNS)
    matrices = (layer.matrix() for layer in group.layers)
    parts = [(np.einsum("kn,kn->k", matrix, matrix), matrix[:, ::stride].copy()) for matrix in matrices]
    energy, columns = np.sum([part[0] for part in parts], axis=0), np.hstack([part[1] for part in parts])
    columns = np.ascontiguousarray(columns[:, columns.any(axis=0)])
    # Only outliers get a range of their own. The rest share one, since what was quiet in calibration may not stay so.
    ordinary = _ORDINARY_AFTER_A_NORM if made_by(group.layers[0].node.inputs[0], "LayerNormalization") else _ORDINARY
    absmax = np.maximum(statistics.absmax, max(float(np.quantile(statistics.absmax, ordinary)), 1e-12))
    norms = np.sqrt(np.maximum(energy, max(float(np.median(energy)) / 4, 1e-24)))

    def with_strength(strength: float) -> Smoothing:
        divisors = absmax**strength / norms ** (1 - strength) if strength else np.ones_like(absmax)
        divisors = (divisors / np.median(divisors)).astype(np.float32)
        input_noise, zero_point = _input_noise(statistics, divisors, mode)
        weight_noise = _weight_noise(columns * divisors[:, None], mode) * stride
        error = np.sum(input_noise * divisors**2 * energy) + np.sum(weight_noise * variance / divisors**2)
        return Smoothing(strength, divisors, float(error), zero_point)

    plain = with_strength(0.0)
    smoothed = min(map(with_strength, _STRENGTHS), key=lambda smoothing: smoothing.error)
    return smoothed if smoothed.error < _WORTH_A_MULTIPLY * plain.error else plain


def _input_noise(statistics: Statistics, divisors: Array, mode: Mode) -> tuple[Array | float, int]:
    """The variance that rounding adds to each smoothed input channel, and the best zero point for rows."""
    if unrotated(mode) == "static":
        whole = rotated_range(statistics, divisors) if is_rotated(mode) else statistics.range(divisors)
        return float(whole.unsigned()[0]) ** 2 / 12, 128
    rows = statistics.reservoir / divisors
    if is_rotated(mode):
        rows = rotation.rotate_rows(rows)
    if mode == "blockwise":
        scales = np.maximum.reduceat(np.abs(rows), np.arange(0, len(divisors), BLOCK), axis=1) / rounding.LIMIT
        return np.repeat(np.mean(scales**2, axis=0), BLOCK)[: len(divisors)] / 12, 128
    if unrotated(mode) == "per-token":
        high, low = rows.max(axis=1), rows.min(axis=1)
        noise = {zero: float(np.mean(np.maximum(high / (255 - zero), -low / zero) ** 2)) / 12 for zero in _ZERO_POINTS}
        return min(noise.values()), min(noise, key=noise.__getitem__)
    return float(Range(rows.min(), rows.max()).unsigned()[0]) ** 2 / 12, 128


def _weight_noise(weights: Array, mode: Mode) -> Array | float:
    """The variance that rounding adds to each row of weights, summed over its columns."""
    if not weights.size:
        return 0.0
    if is_rotated(mode):
        weights = rotation.rotate_weights(weights)
    if mode == "blockwise":
        return np.repeat(np.sum(rounding.block_scales(weights, BLOCK) ** 2, axis=1), BLOCK)[: len(weights)] / 12
    return float(np.sum(rounding.column_scales(weights) ** 2)) / 12


def dense_feedback(statistics: Statistics, divisors: Array, mode: Mode) -> Feedback | None:
    """GPTQ's error feedback for the input as the integer product sees it, if the covariance was kept."""
    covariance = statistics.covariance()
    if covariance is None:
        return None
    covariance /= divisors
    covariance /= divisors[:, None]
    if is_rotated(mode):
        covariance = rotation.rotate_weights(rotation.rotate_rows(covariance))
    return rounding.error_feedback(covariance, statistics.rows)


def quantize_dense(
    layer: Layer, divisors: Array, mode: Mode, feedback: Feedback | None, mean: Array | None
) -> IntegerLayer:
    """Quantize a layer: with `feedback` by GPTQ's rounding, and with the inputs' `mean` with bias correction."""
    weights, blockwise = layer.matrix() * divisors[:, None], mode == "blockwise"
    mean = np.zeros_like(divisors) if mean is None else mean / divisors
    if is_rotated(mode):
        weights, mean = rotation.rotate_weights(weights), rotation.rotate_rows(mean)
    scales = rounding.block_scales(weights, BLOCK) if blockwise else rounding.column_scales(weights)
    per_weight = np.repeat(scales, BLOCK, axis=0)[: len(weights)] if blockwise else scales
    if feedback is None:
        values = rounding.round_nearest(weights / per_weight, paired=not blockwise)
    else:
        values = rounding.round_with_feedback(weights, per_weight, feedback, paired=not blockwise)
    correction = mean @ (weights - values * per_weight)
    return IntegerLayer(values, scales, (layer.bias_or_zeros() + correction).astype(np.float32))


def quantize_conv(layer: Layer, feedback: Feedback | None, mean: Array | None, absmax: float) -> IntegerLayer:
    weights = layer.matrix()
    depthwise = layer.weight.shape[1] == 1 and layer.node.attributes.get_int("group", 1) == layer.width > 1
    scales = rounding.column_scales(weights, paired=not depthwise)  # that kernel multiplies in 16 bits throughout
    bias = layer.bias_or_zeros()
    # The bias is stored in 32 bits at the product of both scales. A dead channel's tiny weights must leave it room.
    least_scales = np.abs(bias) / max(absmax, 1e-20) / 2**16
    scales = rounding.nonzero(np.maximum(np.where(weights.any(axis=0), scales, 0), least_scales))
    if feedback is None:
        values = rounding.round_nearest(weights / scales, paired=not depthwise)
    else:
        values = rounding.round_with_feedback(weights, scales, feedback)
    if mean is not None:
        conv_groups, channels = layer.node.attributes.get_int("group", 1), layer.weight.shape.numpy()[1]
        lost = (weights - values * scales).reshape(-1, channels, conv_groups, layer.width // conv_groups).sum(axis=0)
        bias = bias + np.einsum("gc,cgo->go", mean.reshape(conv_groups, channels), lost).ravel()
    return IntegerLayer(values, scales, bias.astype(np.float32))


def quantize_table(layer: Layer) -> IntegerLayer:
    table = layer.matrix()
    scales = rounding.nonzero(np.maximum(table.max(axis=1), -table.min(axis=1)) / rounding.LIMIT)[:, None]
    table /= scales
    return IntegerLayer(np.rint(table, out=table).astype(np.int8), scales, np.zeros(0, np.float32))
