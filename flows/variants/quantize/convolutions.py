"""What calibration learns about convolutions alone: the patches that they see, and the tensors between them."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from flows.graph.editor import name_of, nodes_of, operands
from flows.graph.layer_groups import Layer, LayerGroup, after_relu
from flows.graph.sessions import inner_tensors
from flows.variants.quantize.calibration import Statistics
from flows.variants.quantize.rounding import Feedback
from registry.tensors import Array, Feeds

_LARGEST_PATCH = 1024  # values. Larger ones belong to late layers, whose rounding errors average out
_PATCHES_A_SAMPLE = 512


def tensors_between(model: ir.Model, convs: Sequence[LayerGroup]) -> list[str]:
    """The outputs of the convolutions and of the residual sums, which can all stay in integers.

    A last global pool is left out. It gives one row for each picture, so calibration cannot foretell its range.
    """
    names = {layer.output: None for group in convs for layer in group.layers}
    inputs = {group.input for group in convs}
    for node in nodes_of(model, "Add"):
        if all(name_of(value) in names or name_of(value) in inputs for value in operands(node)):
            names[name_of(after_relu(node.outputs[0]))] = None
    return list(names)


def patch_feedback(
    model: ir.Model, convs: Sequence[LayerGroup], samples: Sequence[Feeds], threads: int | None
) -> dict[Layer, Feedback | None]:
    """GPTQ's error feedback for each layer. Neighbouring pixels are alike, so their weights' errors can cancel."""
    inputs: dict[Layer, str] = {}
    for group in convs:
        inputs |= dict.fromkeys(filter(_has_small_patches, group.layers), group.input)
    statistics: dict[Layer, Statistics] = {}
    random = np.random.default_rng(0)
    for tensors in inner_tensors(model, inputs.values(), samples, threads):
        for layer, name in inputs.items():
            patches = _some_patches(tensors[name], layer.weight.shape.numpy()[2:], random)
            if patches is not None:
                if layer not in statistics:
                    statistics[layer] = Statistics(patches, correlate=True)
                statistics[layer].add(patches)
    return {layer: seen.feedback for layer, seen in statistics.items()}


def _has_small_patches(layer: Layer) -> bool:
    attributes = layer.node.attributes
    is_plain = attributes.get_int("group", 1) == 1 and set(attributes.get_ints("dilations", (1,))) == {1}
    return is_plain and layer.weight.size // layer.width <= _LARGEST_PATCH


def _some_patches(tensor: Array, taps: Sequence[int], random: np.random.Generator) -> Array | None:
    """Random patches as rows, in the order of `Layer.matrix`. Returns None where the tensor holds no whole patch."""
    if not tensor.size or np.less(tensor.shape[2:], taps).any():
        return None
    windows = sliding_window_view(tensor, tuple(taps), axis=tuple(range(2, tensor.ndim)))
    windows = np.moveaxis(windows, 1, -1)  # the batch, the positions, the taps, the channels
    places = windows.shape[: tensor.ndim - 1]
    chosen = random.permutation(np.prod(places))[:_PATCHES_A_SAMPLE]
    return windows[np.unravel_index(chosen, places)].reshape(len(chosen), -1)
