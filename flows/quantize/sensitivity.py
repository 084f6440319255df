"""Rank the sites by how much each harms the outputs, and order the upgrades of precision by gain for their cost."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from flows.quantize.calibrated import Calibrated, Plan
from flows.quantize.graph import Editor, running
from flows.quantize.rewrite import write_site
from flows.quantize.sites import Site
from flows.quantize.weights import Mode
from registry.parity import row_errors
from registry.tensors import Feeds, Outputs

Harm = Mapping[Site, Mapping[Mode, float]]

_SWITCHES = "ortship_switches"
_PROBE_SECONDS = 0.3  # of samples for each measurement, where they are that quick

# Rough costs in nanoseconds on one core. They only order the upgrades: each candidate's time is measured.
_PER_PRODUCT: Mapping[Mode, float] = {"blockwise": 0.009, "fp32": 0.011}
_PER_INTEGER_PRODUCT = 0.003
_PER_INPUT: Mapping[Mode, float] = {"static": 0.1, "dynamic": 0.25, "per-token": 0.3}
_PER_RESCALED_OUTPUT = 0.3
_PER_WEIGHT_BYTE = 0.05


@dataclass(frozen=True)
class Step:
    """A plan on the way from all integers to all fp32, with its predicted error and cost."""

    plan: Plan
    error: float
    cost: float


def rows_per_call(calibrated: Calibrated, site: Site) -> float:
    if site.kind == "table":
        return 0
    strides = site.layers[0].node.attributes.get_ints("strides", ())
    return calibrated.statistics[site.input].rows / len(calibrated.samples) / math.prod(strides)


def measure_harm(calibrated: Calibrated, plan: Plan, samples: Sequence[Feeds], seconds: float) -> dict[Site, float]:
    """The outputs' mean squared error with one site quantized and the rest in fp32, on the first few samples.

    Where `seconds` do not allow a run for each site, neighbours of one shape are measured together.
    """
    sites = list(plan.modes)
    with running(_switchable(calibrated, plan, sites), calibrated.threads, {}) as run:

        def outputs(sample: Feeds, on: Sequence[Site]) -> Outputs:
            return run({**sample, _SWITCHES: np.array([site in on for site in sites])})

        outputs(samples[0], ())  # the first call is the slowest
        expected, start = [], time.monotonic()
        for sample in samples:
            expected.append(outputs(sample, ()))
            spent = time.monotonic() - start
            if len(expected) >= 2 and spent > min(_PROBE_SECONDS, seconds / len(sites)) / 2:
                break
        harm = {}
        for group in _groups(sites, size=math.ceil(len(sites) * spent / max(seconds, 1e-3))):
            errors = row_errors(expected, [outputs(sample, group) for sample in samples[: len(expected)]])
            harm |= dict.fromkeys(group, float(np.mean([row.rel_l2**2 for row in errors])) / len(group))
    return harm


def _groups(sites: Sequence[Site], size: int) -> list[list[Site]]:
    alike: dict[object, list[Site]] = {}
    for site in sites:
        alike.setdefault((site.kind, site.channels, site.size), []).append(site)
    return [row[start : start + size] for row in alike.values() for start in range(0, len(row), max(size, 1))]


def _switchable(calibrated: Calibrated, plan: Plan, sites: Sequence[Site]) -> ir.Model:
    """Both forms of every site and an input that picks between them: one session serves every measurement."""
    editor = Editor(calibrated.model)
    switches = ir.val(_SWITCHES, ir.DataType.BOOL, [len(sites)])
    editor.model.graph.inputs.append(switches)
    for index, site in enumerate(sites):
        switch = editor.op("Gather", switches, np.int64(index))
        for layer, result in zip(site.layers, write_site(editor, calibrated, plan, site), strict=True):
            editor.replace(layer.output, editor.op("Where", switch, result, editor.values[layer.output]))
    return editor.finish()


def upgrades(calibrated: Calibrated, base: Plan, harm: Harm, ladder: Sequence[Mode]) -> list[Step]:
    """From `base`, each step takes the one change that removes the most error for the time that it adds."""
    choices = {
        site: {
            mode: (error, _cost(calibrated, site, mode))
            for mode, error in _errors(calibrated, site, harm[site], ladder).items()
        }
        for site in base.modes
    }
    modes = dict(base.modes)

    def worth(site: Site, mode: Mode) -> float:
        (error, cost), (new_error, new_cost) = choices[site][modes[site]], choices[site][mode]
        return (error - new_error) / max(new_cost - cost, 1e-9)

    steps = []
    while any(mode != "fp32" for mode in modes.values()):
        error, cost = np.sum([choices[site][mode] for site, mode in modes.items()], axis=0)
        steps.append(Step(Plan(dict(modes), base.tuned, base.method), float(error), float(cost)))
        site, mode = max(((site, mode) for site in modes for mode in choices[site]), key=lambda change: worth(*change))
        if worth(site, mode) <= 0:
            break
        modes[site] = mode
    return steps


def _errors(
    calibrated: Calibrated, site: Site, measured: Mapping[Mode, float], ladder: Sequence[Mode]
) -> dict[Mode, float]:
    """A mode that was not measured gets the last measured error, scaled as the site's own expected error changes."""
    errors: dict[Mode, float] = {"fp32": 0.0}
    last = list(measured)[-1]
    if site.kind == "dense" and (local := calibrated.smoothing(site, last, tuned=True).error) > 0:
        errors |= {mode: measured[last] * calibrated.smoothing(site, mode, tuned=True).error / local for mode in ladder}
    return {**errors, **measured}


def _cost(calibrated: Calibrated, site: Site, mode: Mode) -> float:
    per_row = site.size * _PER_PRODUCT.get(mode, _PER_INTEGER_PRODUCT) + site.channels * _PER_INPUT.get(mode, 0)
    if mode == "per-token":
        per_row += site.size / site.channels * _PER_RESCALED_OUTPUT
    return rows_per_call(calibrated, site) * per_row + site.size * (4 if mode == "fp32" else 1) * _PER_WEIGHT_BYTE
