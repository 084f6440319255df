"""Write a plan into the graph, as the operators that ONNX Runtime's CPU kernels run in integers."""

from collections.abc import Callable, Mapping, Sequence, Set

import numpy as np
import onnx_ir as ir

from flows.graph.editor import MICROSOFT, Editor, made_by, name_of, operands, opset_of
from flows.graph.layer_groups import Layer, LayerGroup, after_relu
from flows.variants.quantize import rotation
from flows.variants.quantize.calibrated import Calibrated, Plan
from flows.variants.quantize.calibration import Range
from flows.variants.quantize.rounding import LIMIT
from flows.variants.quantize.weights import BLOCK, IntegerLayer, is_rotated, rotated_range, unrotated
from registry.tensors import Array

Writer = Callable[[Editor, Calibrated, Plan, LayerGroup], list[ir.Value]]

PER_TOKEN_OPSET = 21
_AXES_AS_INPUTS_OPSET = 18


def write_group(editor: Editor, calibrated: Calibrated, plan: Plan, group: LayerGroup) -> list[ir.Value]:
    """Add the integer form of a layer group beside its fp32 form. Returns the output of each layer."""
    mode = plan.mode(group)
    integers = calibrated.integers(group, mode, plan.smoothquant)
    if group.kind == "table":
        return _table(editor, group, integers[0])
    x = editor.values[group.input]
    if group.kind == "conv":
        ranges = calibrated.ranges(plan.smoothquant, plan.method)
        x = x if made_by(x, "DequantizeLinear") else round_trip(editor, x, *ranges[group.input].unsigned())
        return [_conv(editor, x, *pair, ranges) for pair in zip(group.layers, integers, strict=True)]
    if plan.smoothquant:
        x = _with_tanh_gelu(editor, x, group)
    smoothing = calibrated.smoothing(group, mode, plan.smoothquant)
    if smoothing.strength:
        x = editor.op("Mul", x, 1 / smoothing.divisors)
    if mode == "blockwise":
        is_lone_row = calibrated.has_few_rows(group) and calibrated.rows_per_call(group) <= 1
        if is_lone_row and group.channels % BLOCK == 0 and opset_of(editor.model) >= _AXES_AS_INPUTS_OPSET:
            return _in_two_parts(editor, x, integers)
        return [_blockwise(editor, x, layer, layer.bias) for layer in integers]
    if is_rotated(mode):
        blocks = editor.op("MatMul", editor.op("Reshape", x, np.array([-1, rotation.SIZE])), rotation.MATRIX)
        x = editor.op("Reshape", blocks, editor.op("Shape", x), allowzero=1)
    if unrotated(mode) == "per-token":
        return _per_token(editor, x, integers, smoothing.zero_point)
    if unrotated(mode) == "dynamic":
        quantized, scale, zero = editor.node("DynamicQuantizeLinear", [x], outputs=3).outputs
    else:
        if is_rotated(mode):
            whole = rotated_range(calibrated.statistics[group.input], smoothing.divisors)
        else:
            whole = calibrated.ranges(plan.smoothquant, plan.method)[group.input]
        scale, zero = map(editor.constant, whole.unsigned())
        quantized = editor.op("QuantizeLinear", x, scale, zero)
    return [_product(editor, quantized, scale, zero, layer, layer.bias) for layer in integers]


def write_plan(calibrated: Calibrated, plan: Plan, write: Writer = write_group, integer_sums: bool = True) -> ir.Model:
    """The quantized model. With `integer_sums`, sums and pools between integer convolutions stay in integers."""
    editor = Editor(calibrated.model)
    first_nodes = {group.layers[0].node: group for group in calibrated.groups if plan.mode(group) != "fp32"}
    integer_sums = integer_sums and any(group.kind == "conv" for group in first_nodes.values())
    smoothed = {group.input for group in calibrated.groups if group.kind == "dense"}
    for node in calibrated.model.graph:
        if group := first_nodes.get(node):
            for layer, result in zip(group.layers, write(editor, calibrated, plan, group), strict=True):
                editor.replace(layer.output, result)
        elif integer_sums and node.op_type in ("Add", "MaxPool", "GlobalAveragePool"):
            _stay_in_integers(editor, node, calibrated.ranges(plan.smoothquant, plan.method), smoothed)
    return editor.finish()


def _with_tanh_gelu(editor: Editor, x: ir.Value, group: LayerGroup) -> ir.Value:
    """GELU's tanh form, where the layers alone read its result. It errs by 0.0005 at most, far less than rounding."""
    gelu = operands(group.layers[0].node)[0].producer()
    if gelu is None or gelu.op_type != "Gelu" or len(gelu.outputs[0].uses()) > len(group.layers):
        return x
    return editor.op("FastGelu", editor.values[name_of(operands(gelu)[0])], domain=MICROSOFT)


def _product(
    editor: Editor, x: ir.Value, scale: object, zero: object, layer: IntegerLayer, bias: Array | None
) -> ir.Value:
    return editor.op("MatMulIntegerToFloat", x, layer.values, scale, layer.scales, zero, None, bias, domain=MICROSOFT)


def _per_token(editor: Editor, x: ir.Value, layers: Sequence[IntegerLayer], zero: int) -> list[ir.Value]:
    """Each row gets the scale that just fits it around one fixed zero point, so rows never affect each other."""
    last = np.array([-1])
    above = editor.op("Mul", editor.op("ReduceMax", x, last), np.float32(1 / (255 - zero)))
    below = editor.op("Mul", editor.op("ReduceMin", x, last), np.float32(-1 / zero))
    scales = editor.op("Max", above, below, np.float32(1e-30))
    zeros = editor.op("Expand", np.uint8(zero), editor.op("Shape", scales))
    quantized = editor.op("QuantizeLinear", x, scales, zeros, axis=-1, block_size=len(layers[0].values))
    products = [_product(editor, quantized, np.float32(1), np.uint8(zero), layer, None) for layer in layers]
    scaled = [editor.op("Mul", product, scales) for product in products]
    return [editor.op("Add", rows, layer.bias) for rows, layer in zip(scaled, layers, strict=True)]


def _blockwise(editor: Editor, x: ir.Value, layer: IntegerLayer, bias: Array | None) -> ir.Value:
    channels, width = layer.values.shape
    padded = np.pad(layer.values.T, ((0, 0), (0, -channels % BLOCK)))
    blocks = (padded.view(np.uint8) ^ 0x80).reshape(width, -1, BLOCK)  # the operator's zero point is 128
    shape = {"K": channels, "N": width, "bits": 8, "block_size": BLOCK}
    inputs = x, blocks, layer.scales.T, None, None, bias
    return editor.op("MatMulNBits", *inputs, domain=MICROSOFT, accuracy_level=4, **shape)  # level 4: int8 arithmetic


def _in_two_parts(editor: Editor, x: ir.Value, layers: Sequence[IntegerLayer]) -> list[ir.Value]:
    """Multiply `x` as the kernel would round it, and what that rounding loses as a second row.

    A lone row, such as the time's, steers every other, so its error counts many times. A second row costs little,
    since the weights are read only once.
    """
    first = np.array([0])
    blocks = editor.op("Reshape", x, np.array([-1, BLOCK]))
    largest = editor.op("ReduceMax", editor.op("Abs", blocks), np.array([-1]))
    scales = editor.op("Max", editor.op("Div", largest, np.float32(LIMIT)), np.float32(1e-30))
    on_grid = editor.op("Mul", editor.op("Round", editor.op("Div", blocks, scales)), scales)
    rounded = editor.op("Reshape", on_grid, editor.op("Shape", x), allowzero=1)
    parts = [editor.op("Unsqueeze", part, first) for part in (rounded, editor.op("Sub", x, rounded))]
    both = editor.op("Concat", *parts, axis=0)
    sums = [editor.op("ReduceSum", _blockwise(editor, both, layer, None), first, keepdims=0) for layer in layers]
    return [editor.op("Add", total, layer.bias) for total, layer in zip(sums, layers, strict=True)]


def _table(editor: Editor, group: LayerGroup, table: IntegerLayer) -> list[ir.Value]:
    values, scales = editor.constant(table.values), editor.constant(table.scales)

    def look_up(indices: ir.Value) -> ir.Value:
        rows = editor.op("Cast", editor.op("Gather", values, indices), to=ir.DataType.FLOAT.value)
        return editor.op("Mul", rows, editor.op("Gather", scales, indices))

    return [look_up(editor.values[name_of(operands(layer.node)[1])]) for layer in group.layers]


def round_trip(editor: Editor, x: ir.Value, scale: object, zero: object) -> ir.Value:
    return editor.op("DequantizeLinear", editor.op("QuantizeLinear", x, scale, zero), scale, zero)


def dequantized_kernel(editor: Editor, layer: Layer, integers: IntegerLayer) -> ir.Value:
    width, channels, *taps = layer.weight.shape.numpy()
    kernel = np.moveaxis(integers.values.T.reshape(width, *taps, channels), -1, 1)
    return editor.op("DequantizeLinear", kernel, integers.scales, np.zeros(width, np.int8), axis=0)


def _conv(editor: Editor, x: ir.Value, layer: Layer, integers: IntegerLayer, ranges: Mapping[str, Range]) -> ir.Value:
    """The QDQ pattern that ONNX Runtime turns into QLinearConv."""
    kernel = dequantized_kernel(editor, layer, integers)
    bias_scales = integers.scales * _parameters(x)[0]
    counts = np.clip(np.rint(integers.bias / bias_scales.astype(np.float64)), -(2**30), 2**30).astype(np.int32)
    bias = editor.op("DequantizeLinear", counts, bias_scales, axis=0)
    result = editor.op("Conv", x, kernel, bias, **layer.node.attributes)
    return round_trip(editor, repeat_relu(editor, layer.node, result), *ranges[layer.output].unsigned())


def _stay_in_integers(editor: Editor, node: ir.Node, ranges: Mapping[str, Range], smoothed: Set[str]) -> None:
    name = name_of(after_relu(node.outputs[0]))
    inputs = [editor.values[name_of(value)] for value in operands(node)]
    if name in smoothed or len(node.outputs) > 1 or not all(made_by(value, "DequantizeLinear") for value in inputs):
        return
    if node.op_type == "MaxPool":
        pooled = editor.op("MaxPool", *inputs, **node.attributes)
        editor.replace(name_of(node.outputs[0]), round_trip(editor, pooled, *_parameters(inputs[0])))
    elif name in ranges:
        result = repeat_relu(editor, node, editor.op(node.op_type, *inputs))
        editor.replace(name, round_trip(editor, result, *ranges[name].unsigned()))


def repeat_relu(editor: Editor, original: ir.Node, result: ir.Value) -> ir.Value:
    relu = after_relu(original.outputs[0]).producer()
    if relu is None or relu is original:
        return result
    limits = [None if limit is None else editor.values[name_of(limit)] for limit in relu.inputs[1:]]
    return editor.op(relu.op_type, result, *limits)


def _parameters(dequantized: ir.Value) -> list[Array]:
    """The scale and zero point that `round_trip` gave a tensor."""
    node = made_by(dequantized, "DequantizeLinear")
    return [value.const_value.numpy() for value in operands(node)[1:] if value.const_value] if node else []
