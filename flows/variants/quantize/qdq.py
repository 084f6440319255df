"""Build the symmetric QDQ variant that TensorRT turns into an int8 engine."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from flows.graph import onnx_files
from flows.graph.editor import Editor
from flows.graph.layer_groups import NOTHING_TO_QUANTIZE, LayerGroup, find_layer_groups
from flows.graph.sessions import running
from flows.job import Build, Built
from flows.progress import log
from flows.variants.quantize.budget import Budget
from flows.variants.quantize.calibrated import Calibrated, Plan, calibrate
from flows.variants.quantize.costs import plan_cost
from flows.variants.quantize.fidelity import Fidelity, reference_samples, search_limits
from flows.variants.quantize.mixing import find_cheapest, measure_sensitivity, mixes_from
from flows.variants.quantize.rescaled import every_sample, fidelity_with, gated, rescaled_samples, wide_calibration
from flows.variants.quantize.rewrite import dequantized_kernel, repeat_relu, round_trip, write_plan
from flows.variants.quantize.schemes import count_modes, uniform_plan

# Its evidence on the CPU stands for the engine's arithmetic, so the CPU must not requantize it in its own way.
_AS_WRITTEN = {"session.disable_quant_qdq": "1"}


def build_qdq(build: Build) -> Built:
    """Standard operators only: int8 without zero points, weights by channel, and outputs and biases in fp32.

    The most sensitive layers stay in fp32 until the search samples meet the limits.
    """
    options = build.options.quantize
    model = onnx_files.load(build.parent)
    groups = [group for group in find_layer_groups(model) if group.kind != "table"]
    calibrated = calibrate(model, groups, wide_calibration(build), build.threads)
    if not calibrated.groups:
        return Built(None, reason=NOTHING_TO_QUANTIZE)
    # A layer that gets no static range on the CPU, because it sees few rows, has little to gain on a GPU.
    modes = uniform_plan(calibrated, "static", True, options.range_method).modes
    plan = Plan({group: mode for group, mode in modes.items() if mode == "static"}, method=options.range_method)
    plan = _meet_limits(build, calibrated, plan)
    path = build.folder / "model.onnx"
    onnx_files.save(_write(calibrated, plan), path)
    layers = count_modes(calibrated.groups, plan)
    settings = {"recipe": "symmetric smoothquant", "calibration_method": plan.method, "layers": layers}
    return gated(build, Built(path, settings, session_config=_AS_WRITTEN))


def _meet_limits(build: Build, calibrated: Calibrated, base: Plan) -> Plan:
    """The plan that meets the limits, or else the nearest. The CPU's times say nothing of an engine's."""
    job, budget = build.job, Budget(calibrated, build.options.quantize.budget)
    limits = search_limits(job, build.tolerance, reference_samples(job, budget.samples))
    rescaled = rescaled_samples(build, job.search)
    samples = [*limits.samples, *every_sample(rescaled)]
    tried: list[tuple[Plan, Fidelity]] = []

    def attempt(plan: Plan) -> float:
        if tried and not budget.allows():
            return math.inf
        with running(_write(calibrated, plan), calibrated.threads, _AS_WRITTEN) as run:
            fidelity = fidelity_with(rescaled, run, limits)
        budget.spend_on_trial(Plan({}), len(samples))  # a CPU runs these operators in fp32
        tried.append((plan, fidelity))
        layers = count_modes(calibrated.groups, plan)["static"]
        log.info("  %d layers in int8: worst relative L2 %.3g", layers, fidelity.parity.rel_l2_worst)
        return fidelity.expected_share

    share = attempt(base)
    if share > 1:
        seconds = budget.take_for_ranking()
        sensitivity = measure_sensitivity(calibrated, [base], _write_group, samples, tried[0][1], seconds)
        mixes = mixes_from(calibrated, base, sensitivity)
        find_cheapest(mixes, share, lambda mix: attempt(replace(base, modes=mix.choices)))
    return min(tried, key=lambda item: (max(item[1].expected_share, 1), plan_cost(calibrated, item[0])))[0]


def _write(calibrated: Calibrated, plan: Plan) -> ir.Model:
    return write_plan(calibrated, plan, _write_group, integer_sums=False)


def _write_group(editor: Editor, calibrated: Calibrated, plan: Plan, group: LayerGroup) -> list[ir.Value]:
    x = editor.values[group.input]
    if group.kind == "dense" and (smoothing := calibrated.smoothing(group, "static", smoothquant=True)).strength:
        x = editor.op("Mul", x, 1 / smoothing.divisors)
    x = round_trip(editor, x, *calibrated.ranges(True, plan.method)[group.input].symmetric())
    results = []
    for layer, integers in zip(group.layers, calibrated.integers(group, "static", smoothquant=True), strict=True):
        if group.kind == "conv":
            kernel = dequantized_kernel(editor, layer, integers)
            convolved = editor.op("Conv", x, kernel, integers.bias, **layer.node.attributes)
            results.append(repeat_relu(editor, layer.node, convolved))
        else:
            zeros = np.zeros(layer.width, np.int8)
            matrix = editor.op("DequantizeLinear", integers.values, integers.scales, zeros, axis=1)
            results.append(editor.op("Add", editor.op("MatMul", x, matrix), integers.bias))
    return results
