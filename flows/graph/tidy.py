"""Make an exported graph fit to ship: folded, with the signature's interface, and nothing of this machine in it."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from flows.graph.editor import operands, opset_of
from registry.bundle.signature import Signature, TensorSpec
from registry.errors import ExportError

_ANY_SIZE = 2**62
_WEIGHTS_APART_FROM_INPUTS = 4  # the IR version


def tidy(model: ir.Model, signature: Signature) -> None:
    """Every later step relies on this: functions are inlined, and layers with equal inputs share one input."""
    from onnxscript import optimizer  # slow to import, and a reused export has no need of it

    model.ir_version = max(model.ir_version, _WEIGHTS_APART_FROM_INPUTS)
    common.RemoveInitializersFromInputsPass()(model)
    _set_inputs(model.graph, signature)
    # The quantizers see a weight only where it feeds its operator directly, so even the largest are folded.
    with _only_slices_searched():
        optimizer.optimize_ir(model, input_size_limit=_ANY_SIZE, output_size_limit=2**20, should_fold=_should_fold)
    _restore_lost_constants(model)
    for value, spec in zip(model.graph.outputs, signature.outputs, strict=True):
        value.shape = ir.Shape(spec.shape)
    _clear_metadata(model)


def use_oldest_format(model: ir.Model) -> None:
    """Set the lowest IR version: a runtime that is old enough to need an old opset refuses a new one."""
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset_of(model))], ignore_unknown=True)
    model.ir_version = max(needed, _WEIGHTS_APART_FROM_INPUTS)


def _only_slices_searched() -> AbstractContextManager[object]:
    """The optimizer's rule for a pair of slices walks the whole graph for each node, even one that is no slice."""
    from onnxscript.rewriter.rules.common import slice_split_rule

    try_rewrite = slice_split_rule.try_rewrite

    def on_slices(model: ir.Model, graph: ir.Graph, node: ir.Node, **options: Any) -> Any:
        return try_rewrite(model, graph, node, **options) if node.op_type == "Slice" else None

    return mock.patch.object(slice_split_rule, "try_rewrite", on_slices)


def _should_fold(node: ir.Node) -> bool | None:
    return True if node.op_type == "Transpose" else None  # None leaves it to the optimizer, which spares QDQ nodes


def _restore_lost_constants(model: ir.Model) -> None:
    """Where one tensor is flattened twice, the optimizer gives both new shapes one name, and keeps only the last."""
    for graph in model.graphs():
        for node in graph:
            for value in operands(node):
                if value.const_value is not None and value.graph is None:
                    graph.register_initializer(value)


def _set_inputs(graph: ir.Graph, signature: Signature) -> None:
    """Name the axes as the signature does, and put back the inputs that the exporter dropped as unused."""
    found = {value.name: value for value in graph.inputs}
    if extra := set(found) - {spec.name for spec in signature.inputs}:
        raise ExportError(f"it renamed an input to {extra.pop()!r}")
    inputs = [found.get(spec.name) or _unused_input(spec) for spec in signature.inputs]
    renamed: dict[str | None, int | str] = {}
    for value, spec in zip(inputs, signature.inputs, strict=True):
        for old, new in zip(value.shape or (), spec.shape, strict=False):
            if isinstance(old, int) and old > 0 and isinstance(new, str):
                raise ExportError(f"it fixed {new} at {old}, because the model's code depends on that size")
            if isinstance(old, ir.SymbolicDim) and old.value:
                renamed[old.value] = new
        value.shape = ir.Shape(spec.shape)
    graph.inputs.clear()
    graph.inputs.extend(inputs)
    for node in graph.all_nodes():
        for value in node.outputs:
            if value.shape is not None:
                value.shape = ir.Shape(_renamed(dim, renamed) for dim in value.shape)


def _renamed(dim: int | ir.SymbolicDim, names: Mapping[str | None, int | str]) -> int | str | ir.SymbolicDim:
    return names.get(dim.value, dim) if isinstance(dim, ir.SymbolicDim) else dim


def _unused_input(spec: TensorSpec) -> ir.Value:
    return ir.val(spec.name, ir.DataType.from_numpy(np.dtype(spec.dtype)), spec.shape)


def _clear_metadata(model: ir.Model) -> None:
    """Exporters record stack traces, and with them local paths, on nearly everything."""
    common.ClearMetadataAndDocStringPass()(model)
    model.doc_string = None
    for graph in model.graphs():
        values = [*graph.inputs, *graph.initializers.values()]
        for node in graph:
            values += node.outputs
        for value in values:
            value.metadata_props.clear()
            value.doc_string = None
