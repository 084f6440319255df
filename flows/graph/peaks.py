"""The largest magnitude that each tensor of a graph takes on real inputs."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from flows.graph import onnx_files
from flows.graph.editor import name_of, nodes_of
from flows.graph.sessions import NO_PREPACKING
from registry.bundle.evidence import CPU
from registry.devices.session import SIDE_FOLDER, session_options
from registry.devices.target import Target
from registry.tensors import Array, Feeds

FLOAT = ir.DataType.FLOAT
Peaks = dict[ir.Value | ir.Node, float]


def measure_peaks(model: ir.Model, samples: Iterable[Feeds], threads: int) -> Peaks:
    """The largest magnitude of every fp32 tensor. Each is reduced as soon as it exists, so none is held.

    An Attention node's scores are no tensor of the graph, and yet some kernels store them. They go by the node.
    """
    graph, outputs = model.graph, list(model.graph.outputs)
    attentions = [node for node in nodes_of(model, "Attention") if len(node.outputs) == 1]
    for index, node in enumerate(attentions):
        node.resize_outputs(4)
        node.outputs[1].name = node.outputs[2].name = ""
        node.outputs[3].name, node.outputs[3].dtype = f"ortship.scores.{index}", FLOAT
    watched = [value for value in graph.inputs if is_float(value)]
    for node in graph:
        watched += filter(is_float, node.outputs)
    probes = []
    for index, value in enumerate(watched):
        size = ir.node("Abs", [value], outputs=[ir.val(f"ortship.abs.{index}")])
        peak = ir.node("ReduceMax", size.outputs, {"keepdims": 0}, outputs=[ir.val(f"ortship.peak.{index}", FLOAT)])
        if producer := value.producer():
            graph.insert_after(producer, [size, peak])
        else:
            graph.insert_before(graph[0], [size, peak])
        graph.outputs.append(peak.outputs[0])
        probes += [size, peak]
    largest = _largest_outputs(model, [name_of(value) for value in graph.outputs[len(outputs) :]], samples, threads)
    del graph.outputs[len(outputs) :]
    graph.remove(probes, safe=True)
    peaks: Peaks = dict(zip(watched, map(float, largest), strict=True))
    for weight in filter(is_float, graph.initializers.values()):
        peaks[weight] = _peak(weight)
    for node in attentions:
        peaks[node] = peaks.pop(node.outputs[3])
        node.resize_outputs(1)
    return peaks


def _largest_outputs(model: ir.Model, names: list[str], samples: Iterable[Feeds], threads: int) -> Array:
    if not names:
        return np.zeros(0)
    options = session_options(Target(), threads, NO_PREPACKING, arena=False)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED  # the default order would run the probes last
    with onnx_files.openable(model) as (source, folder):
        options.add_session_config_entry(SIDE_FOLDER, str(folder))
        session = ort.InferenceSession(source, options, providers=[CPU])
        largest: Array = np.max([session.run(names, feeds) for feeds in samples], axis=0)
        del session  # it maps the file that is about to go
    return largest


def is_float(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.dtype == FLOAT


def _peak(weight: ir.Value) -> float:
    array = weight.const_value.numpy() if weight.const_value is not None else np.zeros(0)
    return float(max(array.max(initial=0), -array.min(initial=0)))
