"""Find nodes and constants in an ONNX graph, and rewrite a copy of it."""

import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from registry.tensors import Array

MICROSOFT = "com.microsoft"
_READING = threading.Lock()  # layers may share a tensor, and one thread must not unmap it under another


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("", 0)


def nodes_of(model: ir.Model, *op_types: str) -> list[ir.Node]:
    """The standard operators of these types, as a list that a rewrite does not change."""
    return [node for node in model.graph if node.domain == "" and node.op_type in op_types]


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = value.producer() if value is not None else None
    return node if node is not None and node.domain == "" and node.op_type in op_types else None


def only_reader(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The node of one of these types that alone reads `value`."""
    readers = value.consumers()
    if len(readers) != 1 or value.is_graph_output() or readers[0].graph is not value.graph:
        return None
    return readers[0] if readers[0].domain == "" and readers[0].op_type in op_types else None


def reachable(starts: Iterable[ir.Node], onward: Callable[[ir.Node], Iterable[ir.Node]]) -> set[ir.Node]:
    """The nodes that `onward` leads to, `starts` included. Shape reads no values, so a walk never enters it."""
    found: set[ir.Node] = set()
    waiting = list(starts)
    while waiting:
        node = waiting.pop()
        if node not in found and node.op_type != "Shape":
            found.add(node)
            waiting += onward(node)
    return found


def angle_nodes(graph: ir.Graph, is_last: Callable[[ir.Node], bool]) -> set[ir.Node]:
    """Every sine and cosine and what feeds it, back to the first node that `is_last`. Large angles need fp32."""
    starts = [node for node in graph if node.op_type in ("Sin", "Cos")]
    return reachable(starts, lambda node: () if is_last(node) else node.predecessors())


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def other_operand(node: ir.Node, value: ir.Value) -> ir.Value:
    first, second = operands(node)
    return second if first is value else first


def is_row(row: ir.Value, x: ir.Value) -> bool:
    """Whether it varies along the last axis alone, and adds no axis to `x`."""
    if not row.shape:
        return False
    *leading, width = row.shape
    keeps_rank = not leading or (x.shape is not None and len(x.shape) > len(leading))
    return keeps_rank and isinstance(width, int) and all(size == 1 for size in leading)


def name_of(value: ir.Value) -> str:
    return value.name or ""


def stored(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The tensor behind a constant, without reading it."""
    if value is None or value.is_graph_input():
        return None
    if identity := made_by(value, "Identity"):
        return stored(identity.inputs[0])
    return ir.convenience.get_const_tensor(value)


def read(tensor: ir.TensorProtocol) -> Array:
    """A private copy, so that the pages of a side file do not pile up in memory."""
    with _READING:
        array = np.array(tensor.numpy())
        if isinstance(tensor, ir.ExternalTensor):
            tensor.release()
    return array


def scalar(value: ir.Value | None) -> float | None:
    tensor = stored(value)
    return float(read(tensor).item()) if tensor is not None and tensor.size == 1 else None


class Editor:
    """Rewrites a copy of a model. Values go by name, and a replacement takes over the name of what it replaces."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model.clone()
        self.values = ir.convenience.create_value_mapping(self.model.graph)
        numbered = (f"ortship_{number}" for number in itertools.count())
        # A node keeps the name that it took from its first output, even after that output is renamed.
        taken = {*self.values, *((node.name or "").partition("_")[2] for node in self.model.graph.all_nodes())}
        self._names = (name for name in numbered if name not in taken)

    def constant(self, array: Any) -> ir.Value:
        tensor = ir.tensor(np.asarray(array, order="C"), name=next(self._names))
        value = ir.val(tensor.name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self.model.graph.register_initializer(value)
        return value

    def node(
        self, op_type: str, inputs: Sequence[Any], outputs: int = 1, domain: str = "", **attributes: Any
    ) -> ir.Node:
        """Inputs may be values, None for an omitted one, or arrays, which become constants."""
        values = [item if item is None or isinstance(item, ir.Value) else self.constant(item) for item in inputs]
        results = [ir.Value(name=next(self._names)) for _ in range(outputs)]
        node = ir.node(op_type, values, attributes, domain=domain, outputs=results, name=f"{op_type}_{results[0].name}")
        self.model.graph.append(node)
        if domain:
            self.model.opset_imports.setdefault(domain, 1)
        return node

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.node(op_type, inputs, **attributes).outputs[0]

    def replace(self, name: str, new: ir.Value) -> None:
        """Everything that read `name` now reads `new`, except the node that makes `new`."""
        old = self.values[name]
        old.name, new.name, new.type, new.shape = next(self._names), name, old.type, old.shape
        self.values[name] = new
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        for node, index in tuple(new.uses()):
            if node is new.producer():
                node.replace_input_with(index, old)

    def finish(self) -> ir.Model:
        self.model.graph.sort()
        passes.RemoveUnusedNodesPass()(self.model)
        return self.model
