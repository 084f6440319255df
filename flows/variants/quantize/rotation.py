"""Rotate a layer's input in blocks of channels, and its weights to match (the idea of QuaRot).

After a GELU, a few values of a row are large and the rest are near zero, so one integer range rounds most of them
away. A Hadamard rotation spreads each large value over its block, and the range shrinks by several times. It costs
one small fp32 product.
"""

import numpy as np
from scipy.linalg import hadamard

from registry.tensors import Array

SIZE = 16
OPSET = 14  # the first whose Reshape can restore an empty tensor
# Without the signs, an offset that all channels share would pile up in the first output of each block.
_SIGNS = np.random.default_rng(0).choice([-1, 1], size=(SIZE, 1))
MATRIX = (_SIGNS * hadamard(SIZE) / np.sqrt(SIZE)).astype(np.float32)


def rotate_rows(rows: Array) -> Array:
    return (rows.reshape(-1, SIZE) @ MATRIX).reshape(rows.shape)


def rotate_weights(weights: Array) -> Array:
    """The weights, as [inputs, outputs], that give the same product with rotated rows."""
    return (MATRIX.T @ weights.reshape(-1, SIZE, weights.shape[1])).reshape(weights.shape)
