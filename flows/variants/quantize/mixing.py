"""Mixed precision: raise the precision of the most sensitive layers, as far as the limits need and no further."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import chain

import numpy as np
import onnx_ir as ir

from flows.graph.editor import Editor
from flows.graph.layer_groups import LayerGroup, alike
from flows.graph.sessions import running
from flows.variants.quantize.calibrated import Calibrated, Plan
from flows.variants.quantize.costs import fp32_seconds, group_cost
from flows.variants.quantize.fidelity import Fidelity
from flows.variants.quantize.mixes import Mix, order_mixes
from flows.variants.quantize.rewrite import Writer
from flows.variants.quantize.weights import Mode, unrotated
from registry.bundle.golden import Sample
from registry.measuring.parity import row_errors
from registry.measuring.timer import TIE
from registry.tensors import Feeds, Outputs

Sensitivity = Mapping[LayerGroup, Mapping[Mode, float]]
FinerModes = Callable[[LayerGroup, Mode], Sequence[Mode]]

_SWITCHES = "ortship_switches"
_PROBE_SECONDS = 0.15  # of samples for each measurement, where they are that quick
_PROBED_SAMPLES = range(2, 17)
_SLOWDOWN = 2  # of a switchable graph, which computes every layer group twice
_MOST_ATTEMPTS = 4
_NEAR_ENOUGH = 0.7  # of the error budget: so little room is left that a cheaper plan would gain next to nothing


def measure_sensitivity(
    calibrated: Calibrated,
    plans: Sequence[Plan],
    write: Writer,
    samples: Sequence[Sample],
    fidelity: Fidelity,
    seconds: float,
) -> Sensitivity:
    """Each layer group's error under each plan. `fidelity` is that of the first plan."""
    inputs = _hard_and_ordinary(samples, fidelity)
    sensitivity: dict[LayerGroup, dict[Mode, float]] = {}
    for plan in plans:
        for group, error in group_errors(calibrated, plan, write, inputs, seconds / len(plans)).items():
            sensitivity.setdefault(group, {})[plan.mode(group)] = error
    return sensitivity


def _hard_and_ordinary(samples: Sequence[Sample], fidelity: Fidelity) -> list[Feeds]:
    """The inputs, by turns from the worst and the middle: there are limits on the worst row and on the mean."""
    order = fidelity.hardest
    turns = chain.from_iterable(zip(order, order[len(order) // 2 :], strict=False))
    ordered = [samples[index] for index in dict.fromkeys([*turns, *order])]
    large = 2 * np.mean([sample.size for sample in samples])  # these come last, since each is run many times
    return [sample.inputs for sample in sorted(ordered, key=lambda sample: bool(sample.size > large))]


def group_errors(
    calibrated: Calibrated, plan: Plan, write: Writer, samples: Sequence[Feeds], seconds: float
) -> dict[LayerGroup, float]:
    """The outputs' mean squared error with one layer group quantized and the rest in fp32, on the first few samples.

    Where `seconds` do not allow a run for each group, neighbours of one shape are measured together. The time of a run
    is estimated, so the result does not depend on the host's load.
    """
    groups, each_call = list(plan.modes), max(fp32_seconds(calibrated) * _SLOWDOWN, 1e-9)
    affordable = int(min(_PROBE_SECONDS, seconds / len(groups)) / each_call)
    samples = samples[: min(max(affordable, _PROBED_SAMPLES[0]), _PROBED_SAMPLES[-1])]
    size = math.ceil(len(groups) * len(samples) * each_call / max(seconds, 1e-3))
    subsets = []
    for similar in alike(groups):
        subsets += [similar[start : start + size] for start in range(0, len(similar), size)]
    with running(_switchable(calibrated, plan, write), calibrated.threads, {}) as run:

        def outputs(sample: Feeds, on: Sequence[LayerGroup]) -> Outputs:
            return run({**sample, _SWITCHES: np.array([group in on for group in groups])})

        expected = [outputs(sample, ()) for sample in samples]
        by_group: dict[LayerGroup, float] = {}
        for subset in subsets:
            errors = row_errors(expected, [outputs(sample, subset) for sample in samples])
            by_group |= dict.fromkeys(subset, float(np.mean([row.rel_l2**2 for row in errors])) / len(subset))
    return by_group


def _switchable(calibrated: Calibrated, plan: Plan, write: Writer) -> ir.Model:
    """Both forms of every layer group and an input that picks between them: one session serves every measurement."""
    editor = Editor(calibrated.model)
    switches = ir.val(_SWITCHES, ir.DataType.BOOL, [len(plan.modes)])
    editor.model.graph.inputs.append(switches)
    for index, group in enumerate(plan.modes):
        switch = editor.op("Gather", switches, np.int64(index))
        for layer, result in zip(group.layers, write(editor, calibrated, plan, group), strict=True):
            editor.replace(layer.output, editor.op("Where", switch, result, editor.values[layer.output]))
    return editor.finish()


def find_cheapest(mixes: Sequence[Mix[Mode]], share: float, attempt: Callable[[Mix[Mode]], float]) -> None:
    """Close in on the first mix that passes. `share` is the first's; each result corrects the next prediction.

    `attempt` measures a mix's share of the error budget, which is infinite where it could not.
    """
    failing, passing, last = 0, len(mixes), 0
    for _ in range(_MOST_ATTEMPTS):
        if passing - failing <= 1 or (passing < len(mixes) and mixes[passing].cost < mixes[failing].cost * TIE):
            return
        allowed = (1 + _NEAR_ENOUGH) / 2 * mixes[last].error / max(share, 1e-9)
        last = next((index for index in range(failing + 1, passing) if mixes[index].error <= allowed), passing - 1)
        share = attempt(mixes[last])
        if math.isinf(share) or _NEAR_ENOUGH < share <= 1:
            return
        if share <= 1:
            passing = last
        else:
            failing = last


def mixes_from(
    calibrated: Calibrated, base: Plan, sensitivity: Sensitivity, finer_modes: FinerModes | None = None
) -> list[Mix[Mode]]:
    """The way from `base` towards fp32, for as long as some product is in integers."""
    errors: dict[LayerGroup, dict[Mode, float]] = {}
    costs = {}
    for group, mode in base.modes.items():
        errors[group] = {"fp32": 0.0, **sensitivity[group]}
        if finer_modes and base.smoothquant:
            for finer in finer_modes(group, mode):
                errors[group].setdefault(finer, _predicted(calibrated, group, sensitivity[group], finer))
        costs[group] = {mode: group_cost(calibrated, group, mode) for mode in errors[group]}
    products = [group for group in base.modes if group.kind != "table"] or list(base.modes)
    mixes = order_mixes(base.modes, errors, costs)
    return [mix for mix in mixes if any(mix.choices[group] != "fp32" for group in products)]


def _predicted(calibrated: Calibrated, group: LayerGroup, measured: Mapping[Mode, float], mode: Mode) -> float:
    """A measured error, scaled as the group's expected error changes. Only a static range is like another."""
    like = next(iter(measured)) if unrotated(mode) == "static" else list(measured)[-1]
    known = calibrated.smoothing(group, like, smoothquant=True).error
    return measured[like] * calibrated.smoothing(group, mode, smoothquant=True).error / max(known, 1e-30)
