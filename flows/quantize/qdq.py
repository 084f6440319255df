"""Build the symmetric QDQ variant that TensorRT turns into an int8 engine."""

from pathlib import Path

import numpy as np

from flows import onnx_files
from flows.job import Built, Job
from flows.quantize.calibrated import Calibrated, calibrate
from flows.quantize.fusion import tidy
from flows.quantize.graph import Editor
from flows.quantize.options import SEARCH, QuantizeOptions
from flows.quantize.recipes import uniform_plan
from flows.quantize.rewrite import kernel_of, repeat_relu, round_trip
from flows.quantize.sites import NOTHING_TO_QUANTIZE, Site, find_sites

# Its evidence on the CPU stands for the engine's arithmetic, so the CPU must not requantize it in its own way.
_AS_WRITTEN = {"session.disable_quant_qdq": "1"}


def build_qdq(onnx: Path, folder: Path, job: Job, options: QuantizeOptions, *, threads: int | None = None) -> Built:
    """Standard operators only: int8 without zero points, weights by channel, and outputs and biases in fp32."""
    model = tidy(onnx_files.load(onnx))
    sites = [site for site in find_sites(model) if site.kind != "table"]
    calibrated = calibrate(model, sites, job.calibration, threads)
    if not calibrated.sites:
        return Built(None, reason=NOTHING_TO_QUANTIZE)
    method = "minmax" if options.method == SEARCH else options.method
    # What the CPU's recipe would not give a static range, because it sees few rows, has little to gain on a GPU.
    chosen = [site for site, mode in uniform_plan(calibrated, "static", True, method).modes.items() if mode == "static"]
    editor = Editor(model)
    for site in chosen:
        _write_site(editor, calibrated, site, method)
    onnx_files.save(editor.finish(), path := folder / "model.onnx")
    layers = sum(len(site.layers) for site in chosen)
    return Built(
        path,
        {"recipe": "symmetric smoothquant", "calibration_method": method, "quantized_layers": layers},
        session_config=_AS_WRITTEN,
    )


def _write_site(editor: Editor, calibrated: Calibrated, site: Site, method: str) -> None:
    x = editor.values[site.input]
    if site.kind == "dense" and (smoothing := calibrated.smoothing(site, "static", tuned=True)).strength:
        x = editor.op("Mul", x, 1 / smoothing.divisors)
    x = round_trip(editor, x, *calibrated.ranges(True, method)[site.input].symmetric())
    for layer, integers in zip(site.layers, calibrated.integers(site, "static", tuned=True), strict=True):
        zeros = np.zeros(layer.width, np.int8)
        if site.kind == "conv":
            kernel = editor.op("DequantizeLinear", kernel_of(layer, integers), integers.steps, zeros, axis=0)
            result = repeat_relu(
                editor, layer.node, editor.op("Conv", x, kernel, integers.bias, **layer.node.attributes)
            )
        else:
            matrix = editor.op("DequantizeLinear", integers.values, integers.steps, zeros, axis=1)
            result = editor.op("Add", editor.op("MatMul", x, matrix), integers.bias)
        editor.replace(layer.output, result)
