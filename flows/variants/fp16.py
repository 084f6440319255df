"""Build the fp16 variant: matrix products in fp16, and in fp32 whatever fp16 cannot hold.

ONNX Runtime's CPU provider computes most fp16 operators in fp32, so parity there would not show an overflow. What
stays in fp32 is therefore decided from the graph's structure and from the ranges that its tensors really take.
"""

import gc
import tempfile
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from flows.graph import onnx_files
from flows.graph.editor import MICROSOFT, angle_nodes, made_by, operands, reachable
from flows.graph.fusion import checked_rewrite
from flows.graph.gpu_fusion import fuse_for_gpu
from flows.graph.peaks import Peaks, is_float, measure_peaks
from flows.graph.sessions import NO_PREPACKING
from flows.graph.transposes import shield_transposes
from flows.job import Build, Built, Job
from registry.bundle.golden import Sample
from registry.devices.hardware import cpu_quota
from registry.devices.session import open_session
from registry.tensors import Feeds

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
LARGEST = float(np.finfo(np.float16).max) / 4  # room for inputs that the samples do not cover
SMALLEST = float(np.finfo(np.float16).smallest_normal)

_CHECKED = 4  # samples on which the fused graph must equal the plain one
_FUSED_FOR = "ortship.fused_for"
_PRODUCTS = {"MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "Attention"}
# These go to fp16 when an input already is. Every other operator, norms and reductions among them, stays in fp32.
_FOLLOWERS = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Min", "Max", "Clip", "Where"),
    *("Relu", "LeakyRelu", "PRelu", "Elu", "Gelu", "Erf", "Tanh", "Sigmoid", "HardSigmoid", "HardSwish", "Softmax"),
    *("Concat", "Split", "Slice", "Gather", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Expand"),
    *("Tile", "Pad", "Identity", "Shape", "MaxPool", "AveragePool"),
}
# ONNX Runtime's norms sum in fp32 whatever their input is, so casts around them buy nothing. TensorRT's do not.
_FUSED_FOLLOWERS = {"LayerNormalization", "SkipLayerNormalization", "BiasGelu", "FastGelu", "RotaryEmbedding"}


def build_fp16(build: Build) -> Built:
    """Fuse the graph for CUDA, then convert it. It stays unfused where fusing would change its outputs.

    An opset that the user names is for a runtime that needs it, so the graph then keeps its own operators too.
    """
    pools = range_pools(build.job)
    if build.options.opset is not None:
        return write_fp16(build.parent, build.folder, pools, threads=build.threads)
    with tempfile.TemporaryDirectory(prefix="ortship-", ignore_cleanup_errors=True) as scratch:
        source = Path(scratch, "model.onnx")
        counts = _write_fused(build, source, [build.job.trace, *_draw(pools, _CHECKED)])
        gc.collect()  # graphs are cyclic, and the fused one holds its joined weights
        return write_fp16(source if counts else build.parent, build.folder, pools, threads=build.threads, fused=counts)


def range_pools(job: Job) -> list[Sequence[Feeds]]:
    """Ranges come from the calibration and search samples; the evaluation samples stay unseen."""
    return [pool for pool in (job.calibration, job.search) if len(pool)] or [[job.trace]]


def write_fp16(
    onnx: Path,
    folder: Path,
    pools: Sequence[Sequence[Feeds]],
    *,
    threads: int | None = None,
    fused: Mapping[str, int] | None = None,
) -> Built:
    """Convert a graph. `fused` counts what `fuse_for_gpu` did to it; without that, TensorRT takes the result."""
    model = _load_typed(onnx)
    samples = _draw(pools, 8 if onnx_files.weight_bytes(model) > onnx_files.SIDE_FILE_BYTES else 32)
    peaks = measure_peaks(model, samples, threads or cpu_quota())
    kept = kept_in_fp32(model.graph, peaks)
    converted = convert(model.graph, kept, _FOLLOWERS | _FUSED_FOLLOWERS if fused else _FOLLOWERS)
    if not converted:
        return Built(None, reason="it has no matrix product that is safe in fp16; use onnx or engine-fp32")
    passes.RemoveUnusedNodesPass()(model)
    shield_transposes(model)
    passes.NameFixPass()(model)
    if fused:
        model.metadata_props[_FUSED_FOR] = "cuda"
    onnx_files.save(model, folder / "model.onnx")
    settings = {"fp16_nodes": converted, "kept_in_fp32": dict(Counter(kept.values())), "range_samples": len(samples)}
    return Built(folder / "model.onnx", settings | {"nodes": len(model.graph), "fused": dict(fused or {})})


def is_fused(fp16: Path) -> bool:
    return _FUSED_FOR in onnx_files.load(fp16).metadata_props


def _write_fused(build: Build, path: Path, inputs: Sequence[Feeds]) -> dict[str, int]:
    """Write the fused graph, still in fp32, where a mistake shows. Returns how often each fusion applied."""
    outputs = list(map(open_session(build.parent, threads=build.threads, config=NO_PREPACKING).run, inputs))
    fuse = partial(fuse_for_gpu, signature=build.job.signature, samples=inputs, threads=build.threads)
    samples = list(map(Sample, inputs, outputs))
    model, counts = checked_rewrite("fusion", _load_typed(build.parent), fuse, samples, build.threads)
    if counts:
        onnx_files.save_for_now(model, path)
    return counts


def kept_in_fp32(graph: ir.Graph, peaks: Peaks) -> dict[ir.Node, str]:
    """The nodes that must stay in fp32 whatever their operator, each with its reason."""
    kept = {}
    for node in graph:
        sizes = [peaks[value] for value in (*operands(node), node, *node.outputs) if value in peaks]
        if not all(size <= LARGEST for size in sizes):  # NaN counts as an overflow
            kept[node] = "overflow"
        elif any(0 < size < SMALLEST for size in sizes):
            kept[node] = "underflow"
        elif _squares_or_divides(node):
            kept[node] = "norm"
    huge = [value for value in graph.initializers.values() if peaks.get(value, 0) > LARGEST]
    angles = angle_nodes(graph, _is_learned_layer)  # at 1000, fp16 resolves only half a radian
    return kept | dict.fromkeys(_masks(huge), "mask") | dict.fromkeys(angles, "angle")


def convert(graph: ir.Graph, kept: Mapping[ir.Node, str], followers: Collection[str]) -> int:
    """Rewrite the graph in place, leaving its inputs and outputs as they were. Returns the number of fp16 nodes."""
    halves: dict[ir.Value, ir.Value] = {}  # an fp32 tensor -> its fp16 form
    computed_in_half: set[ir.Value] = set()
    count = 0
    for node in list(graph):
        follows = node.op_type in followers and not computed_in_half.isdisjoint(node.inputs)
        typed = all(value.dtype is not None for value in (*operands(node), *node.outputs))
        starts = (node.op_type in _PRODUCTS or _is_lookup(node)) and is_float(node.outputs[0])
        wanted = (node not in kept and (follows or starts)) or _guards_softmax(node)
        if node.domain not in ("", MICROSOFT) or not typed or not wanted:
            continue
        count += 1
        for index, value in enumerate(node.inputs):
            if value is not None and is_float(value):
                if value not in halves:
                    halves[value] = _half_of(graph, value, node)
                node.replace_input_with(index, halves[value])
        for value in filter(is_float, node.outputs):
            full = _cast_back(graph, value, node)  # dropped later, unless an fp32 node reads it
            halves[full] = value
            computed_in_half.add(full)
    return count


def _load_typed(onnx: Path) -> ir.Model:
    model = onnx_files.load(onnx)
    passes.InlinePass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.RemoveInitializersFromInputsPass()(model)
    return passes.ShapeInferencePass(check_type=False, strict_mode=False)(model).model


def _draw(pools: Sequence[Sequence[Feeds]], count: int) -> list[Feeds]:
    random = np.random.default_rng(0)
    drawn = []
    for pool in pools:
        drawn += [pool[int(index)] for index in random.permutation(len(pool))[: count // len(pools)]]
    return drawn


def _is_matrix(value: ir.Value | None) -> bool:
    weight = value.const_value if value is not None else None
    return weight is not None and sum(size > 1 for size in weight.shape.numpy()) >= 2


def _is_learned_layer(node: ir.Node) -> bool:
    return node.op_type in _PRODUCTS and any(map(_is_matrix, node.inputs))


def _is_lookup(node: ir.Node) -> bool:
    return node.op_type == "Gather" and _is_matrix(node.inputs[0])


def _guards_softmax(node: ir.Node) -> bool:
    """`where(isnan(p), 0, p)`, which torch adds for rows that are all masked.

    Probabilities fit fp16, and TensorRT-RTX fails to fuse attention where this stands between the softmax and its cast.
    """
    if node.op_type != "Where":
        return False
    condition, fill, weights = operands(node)
    return bool(made_by(condition, "IsNaN") and fill.producer() is None and made_by(weights, "Softmax"))


def _squares_or_divides(node: ir.Node) -> bool:
    """The parts of a norm that is written out, which overflow on inputs only a little larger than the samples."""
    if node.op_type == "Div":
        return node.inputs[1] is not None and node.inputs[1].const_value is None
    return node.op_type == "Mul" and node.inputs[0] is node.inputs[1]


def _masks(huge: Sequence[ir.Value]) -> set[ir.Node]:
    """The nodes from a huge constant to what absorbs it. Unpadded samples would show only zeros here."""
    readers = [node for value in huge for node in value.consumers()]
    found = reachable(readers, lambda node: () if _absorbs_mask(node) else node.successors())
    return {node for node in found if node.op_type not in _PRODUCTS}


def _absorbs_mask(node: ir.Node) -> bool:
    """Whole numbers, such as the lengths that a mask was turned into, carry none of its size."""
    return node.op_type in (*_PRODUCTS, "Softmax") or node.outputs[0].dtype == ir.DataType.INT64


def _half_of(graph: ir.Graph, value: ir.Value, reader: ir.Node) -> ir.Value:
    half = ir.val(f"{value.name}.fp16", HALF, value.shape)
    if value.const_value is None:
        graph.insert_before(reader, ir.node("Cast", [value], {"to": int(HALF)}, outputs=[half]))
    else:
        half.const_value = ir.tensor(value.const_value.numpy().astype(np.float16), name=half.name)
        graph.register_initializer(half)
    return half


def _cast_back(graph: ir.Graph, value: ir.Value, producer: ir.Node) -> ir.Value:
    full = ir.val(value.name, FLOAT, value.shape)
    value.replace_all_uses_with(full, replace_graph_outputs=True)
    value.name, value.type = f"{full.name}.fp16", ir.TensorType(HALF)
    graph.insert_after(producer, ir.node("Cast", [value], {"to": int(FLOAT)}, outputs=[full]))
    return full
