"""Fold a multiplication by one row into the weights before it, which saves a pass over the tensor.

SmoothQuant's factors and a block's gate are such rows. They move into a layer norm's weights or an integer product's
scales, through any attention, ReLU, bias or other factor that stands between. A factor stays where it follows a GELU,
or a norm whose output a residual sum reads too.
"""

import numpy as np
import onnx_ir as ir

from flows.graph.editor import MICROSOFT, Editor, is_row, name_of, nodes_of, operands, read, stored
from flows.graph.packing import wrapped_attention

Place = tuple[ir.Node, int]  # one input of a node

_SCALES, _BIAS = 3, 6  # among the inputs of MatMulIntegerToFloat


def fold_factors(model: ir.Model) -> ir.Model:
    editor = Editor(model)
    for node in nodes_of(editor.model, "Mul"):
        if node.outputs[0].is_graph_output():
            continue
        for x, row in (operands(node), operands(node)[::-1]):
            places = _weights_behind(x, row) if is_row(row, x) else []
            if places:
                _scale(editor, places, row)
                editor.replace(name_of(node.outputs[0]), x)
                editor.model.graph.remove(node, safe=True)  # so that the next factor finds `x` with one reader
                break
    return editor.finish()


def _weights_behind(x: ir.Value, row: ir.Value, uses: int = 1) -> list[Place]:
    """The weights that can take the factors on behalf of `x`. There are none if anything else would see the change."""
    node = x.producer()
    if node is None or len(x.uses()) != uses or x.is_graph_output() or len(node.outputs) > 1:
        return []
    kind, inputs = (node.domain, node.op_type), operands(node)
    if kind == (MICROSOFT, "MatMulIntegerToFloat"):
        return _if_as_wide(node, (_SCALES, _BIAS), row)
    if kind == ("", "LayerNormalization") and node.attributes.get_int("axis", -1) == -1:
        return _if_as_wide(node, (1, 2), row)
    if kind == ("", "Mul"):
        return _weights_behind(inputs[0], row) or _weights_behind(inputs[1], row)
    if kind == ("", "Add") and stored(inputs[1]) is not None:
        bias, others = _if_as_wide(node, (1,), row), _weights_behind(inputs[0], row)
        return bias + others if bias and others else []
    factors = stored(row)
    if factors is None:
        return []
    if kind == ("", "Relu") and (read(factors) > 0).all():
        return _weights_behind(inputs[0], row)
    if kind == ("", "Attention") and len(node.inputs) <= 4 and _has_merged_heads(node):
        return _weights_behind(inputs[2], row)  # each output channel is a weighted mean of that channel's values
    if (attention := wrapped_attention(node)) and len(attention.inputs) <= 4 and _has_merged_heads(attention):
        return _weights_behind(operands(attention)[2], row, uses=3)  # twice if the call is packed, and once if not
    return []


def _has_merged_heads(attention: ir.Node) -> bool:
    heads = attention.attributes.get_int("q_num_heads")
    return heads is not None and heads == attention.attributes.get_int("kv_num_heads")


def _if_as_wide(node: ir.Node, indices: tuple[int, ...], row: ir.Value) -> list[Place]:
    """Those of the inputs that the node has, if each holds one weight for each factor."""
    weights = {index: value for index, value in enumerate(node.inputs) if index in indices and value is not None}
    as_wide = all(weight.shape and row.shape and weight.shape[-1] == row.shape[-1] for weight in weights.values())
    return [(node, index) for index in weights] if as_wide else []


def _scale(editor: Editor, places: list[Place], row: ir.Value) -> None:
    """Where the weights and the factors are both stored, ONNX Runtime multiplies them once, as it opens the model."""
    vector = row if len(row.shape or ()) == 1 else editor.op("Reshape", row, np.array([-1]))
    for node, index in places:
        weight = node.inputs[index]
        assert weight is not None
        scaled = editor.op("Mul", weight, vector)
        scaled.type, scaled.shape = weight.type, weight.shape
        node.replace_input_with(index, scaled)
