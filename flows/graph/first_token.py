"""Where a head reads only the first token, compute only that row of the last layer.

That layer still needs every token's key and value. Its query, its attention and all that follows work row by row.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from flows.graph.editor import Editor, scalar, stored
from flows.graph.fusion import Fused

_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Pow", "Relu", "Tanh", "Sigmoid", "Erf", "Gelu", "FastGelu", "Identity"}


def keep_first_token(model: ir.Model) -> Fused:
    """The rewritten model and how many products it spares. The caller checks its outputs."""
    editor = Editor(model)
    nodes = _read_at_first_token(editor.model.graph)
    products = sum(node.op_type == "MatMul" for node in nodes)
    if not products:
        return model, {}
    rows: dict[ir.Value, ir.Value] = {}
    for node in nodes:
        node.outputs[0].shape = None
        for index in by_row(node):
            value = node.inputs[index]
            if value is None or value.producer() in nodes or same_for_all_rows(value):
                continue
            if value not in rows:
                rows[value] = editor.op("Slice", value, np.array([0]), np.array([1]), np.array([-2]))
            node.replace_input_with(index, rows[value])
    return editor.finish(), {"first_token_products": products}


def _read_at_first_token(graph: ir.Graph) -> list[ir.Node]:
    """The nodes that work row by row, and of whose output nothing but the first row is ever read."""
    found: list[ir.Node] = []
    for node in reversed(graph):
        output = node.outputs[0]
        if len(node.outputs) > 1 or output.is_graph_output() or not by_row(node):
            continue
        uses = output.uses()
        if uses and all(_takes_first(user) or (user in found and index in by_row(user)) for user, index in uses):
            found.append(node)
    return found


def _takes_first(node: ir.Node) -> bool:
    """Whether it is `x[:, 0]` of `[batch, tokens, channels]`. With an unknown rank, the outputs' check decides."""
    if node.op_type != "Gather" or node.attributes.get_int("axis", 0) != 1 or scalar(node.inputs[1]) != 0:
        return False
    source = node.inputs[0]
    return source is not None and (source.shape is None or source.shape.rank() == 3)


def by_row(node: ir.Node) -> Sequence[int]:
    """The inputs whose row i makes the output's row i. Rows lie along the last axis but one."""
    if node.op_type in _ELEMENTWISE:
        return range(len(node.inputs))
    if node.op_type == "MatMul" and stored(node.inputs[1]) is not None:
        return (0,)
    if node.op_type == "LayerNormalization" and node.attributes.get_int("axis", -1) == -1:
        return (0,)
    if node.op_type == "Attention" and not node.domain and not node.attributes.get_int("is_causal", 0):
        return (0, 3) if len(node.inputs) > 3 else (0,)  # the query, and any mask
    return ()


def same_for_all_rows(value: ir.Value) -> bool:
    tensor = stored(value)
    shape = value.shape if tensor is None else tensor.shape
    return shape is not None and shape.rank() < 2
