"""Keep the weights out of the file that TorchScript's exporter writes, and put them into the graph afterwards.

It would copy each of them five times over, which takes most of a large model's export and of its memory.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import onnx_ir as ir
import torch

from flows.variants.exporter.replacements import patched

_SMALLEST_WEIGHT = 4096  # values; a smaller tensor may decide a shape

Weights = dict[str, torch.Tensor]


@contextlib.contextmanager
def weights_set_aside() -> Iterator[Weights]:
    """Yield the weights, which the exporter finds later. It writes each as an input of the graph."""
    weights: Weights = {}

    def infer_shapes(original: Any, graph: Any, parameters: Mapping[str, Any], *others: Any) -> Any:
        return original(graph, _without_weights(parameters), *others)

    def deduplicate(original: Any, *arguments: Any) -> dict[str, Any]:  # the last pass to change the parameters
        parameters = original(*arguments)
        weights.update({name: value for name, value in parameters.items() if _is_weight(value)})
        return _without_weights(parameters)

    passes = {
        "_jit_pass_onnx_graph_shape_type_inference": infer_shapes,
        "_jit_pass_onnx_deduplicate_initializers": deduplicate,
    }
    with patched((torch._C, name, stand_in) for name, stand_in in passes.items()):
        yield weights


def attach_weights(graph: ir.Graph, weights: Weights) -> None:
    for value in list(graph.inputs):
        if value.name in weights:
            array = weights[value.name].detach().contiguous().numpy()
            array.flags.writeable = False  # it may be the module's own memory
            graph.inputs.remove(value)
            value.const_value = ir.tensor(array, name=value.name)
            value.shape = ir.Shape(array.shape)
            graph.register_initializer(value)


def _without_weights(parameters: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in parameters.items() if not _is_weight(value)}


def _is_weight(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == torch.float32 and value.numel() >= _SMALLEST_WEIGHT
