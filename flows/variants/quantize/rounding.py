"""Round weights to int8 so that they are exact on every x86 CPU, and so that their errors cancel.

Without VNNI, the kernel adds the products of each two adjacent inputs in 16 bits and saturates. With activations up
to 255, that cannot happen while no such pair of weights sums beyond 128 in magnitude. Keeping to that costs about
a third of a bit and no time. The usual 7-bit weights cost a whole bit, and the kernel that cannot saturate
(`session.x64quantprecision`, or uint8 weights) takes over twice as long, with VNNI too.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import cholesky

from registry.tensors import Array

LIMIT = 127
PAIR_LIMIT = 128
_DOUBT = 0.3  # the damping where rows are as many as inputs; high, since the rows of one sample are alike
_PANEL = 64  # rows whose errors are passed on in one matrix product


@dataclass(frozen=True)
class Feedback:
    """How GPTQ passes each weight's rounding error on to the weights that are rounded after it."""

    order: Array  # the inputs, by their turn to be rounded
    shares: Array  # [turn, earlier turn]: how much of that earlier error this weight can undo


def column_scales(weights: Array, paired: bool = True) -> Array:
    """The smallest scale for each output channel at which its weights, and their pairs, stay in range."""
    scales = np.maximum(weights.max(axis=0), -weights.min(axis=0)) / LIMIT
    if paired and len(weights) > 1:
        pairs = weights[0:-1:2] + weights[1::2]
        scales = np.maximum(scales, np.maximum(pairs.max(axis=0), -pairs.min(axis=0)) / PAIR_LIMIT)
    return nonzero(scales)


def block_scales(weights: Array, block: int) -> Array:
    """A scale for each `block` inputs of each output channel."""
    return nonzero(np.maximum.reduceat(np.abs(weights), np.arange(0, len(weights), block)) / LIMIT)


def nonzero(scales: Array) -> Array:
    return np.where(scales > 1e-30, scales, 1).astype(np.float32)


def round_nearest(scaled: Array, paired: bool = True) -> Array:
    """Round weights that are already divided by their scales."""
    rounded = np.clip(np.rint(scaled), -LIMIT, LIMIT)
    if paired:
        rounded[1::2] = _within_pair_limit(rounded[0:-1:2], rounded[1::2])
    return rounded.astype(np.int8)


def error_feedback(covariance: Array, rows: int) -> Feedback:
    """Factor the inputs' covariance as U D U', with U upper triangular and ones on its diagonal.

    The loudest inputs come first, so that the most weights are left to undo their errors. The fewer the calibration
    rows, the less their correlations are trusted, and the less an input is trusted to stay as quiet as it was.
    """
    variance = np.maximum(np.diagonal(covariance), 0)
    doubt = _DOUBT * len(variance) / rows
    damping = 0.01 * variance + doubt * (variance + np.median(variance)) + max(0.001 * float(variance.mean()), 1e-20)
    order = np.argsort(-variance, kind="stable")
    backwards = order[::-1]
    damped = covariance.take(backwards, axis=0).take(backwards, axis=1)
    damped[np.diag_indices_from(damped)] += damping[backwards]
    # The matrix is symmetric, and its transpose is in the order that LAPACK works on in place.
    upper = cholesky(damped.T, lower=True, overwrite_a=True, check_finite=False)[::-1, ::-1]
    return Feedback(order, np.ascontiguousarray((upper / np.diagonal(upper)).T, np.float32))


def round_with_feedback(weights: Array, scales: Array, feedback: Feedback, paired: bool = True) -> Array:
    """Round row after row, each making up for the errors of those before it (the method of GPTQ and LDLQ)."""
    order, shares = feedback.order, feedback.shares
    scales = np.broadcast_to(scales, weights.shape)
    # A row that is not rounded yet stays zero, and so limits no partner. The spare row is an odd last one's partner.
    rounded, errors = np.zeros((len(weights) + 1, weights.shape[1]), np.float32), np.empty_like(weights)
    for start in range(0, len(weights), _PANEL):
        panel = slice(start, start + _PANEL)
        targets = weights[order[panel]] + shares[panel, :start] @ errors[:start]
        for turn, target in enumerate(targets, start):
            index = order[turn]
            target += shares[turn, start:turn] @ errors[start:turn]
            row = np.minimum(np.maximum(np.rint(target / scales[index]), -LIMIT), LIMIT)
            rounded[index] = _within_pair_limit(rounded[index ^ 1], row) if paired else row
            errors[turn] = weights[index] - rounded[index] * scales[index]
    return rounded[:-1].astype(np.int8)


def _within_pair_limit(first: Array, second: Array) -> Array:
    return np.minimum(np.maximum(second, -PAIR_LIMIT - first), PAIR_LIMIT - first)
