"""Rank the sites by how much each harms the outputs, and order the upgrades of precision by gain for their cost."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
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

_SWITCHES = "ortship_switches"
_PROBE_SECONDS = 0.5  # of samples for each measurement, where they are that quick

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
    """The outputs' mean squared error with one site quantized and the rest in fp32.

    Where `seconds` do not allow a run for each site, neighbours of one shape are measured together.
    """
    sites = sorted(plan.modes, key=lambda site: (site.kind, site.channels, site.size))
    with running(_switchable(calibrated, plan, sites), calibrated.threads, {}) as run:

        def outputs(sample: Feeds, on: Sequence[int]) -> Outputs:
            return run({**sample, _SWITCHES: np.isin(np.arange(len(sites)), on)})

        chosen, expected, start = [], [], time.monotonic()
        for sample in _middle_sized_first(samples):
            chosen.append(sample)
            expected.append(outputs(sample, ()))
            if (spent := time.monotonic() - start) > min(_PROBE_SECONDS, seconds / len(sites)) / 2:
                break
        harm = {}
        for group in np.array_split(np.arange(len(sites)), int(np.clip(seconds / spent, 1, len(sites)))):
            errors = row_errors(expected, [outputs(sample, group.tolist()) for sample in chosen])
            harm |= {sites[index]: float(np.mean([row.rel_l2**2 for row in errors])) / len(group) for index in group}
    return harm


def _middle_sized_first(samples: Sequence[Feeds]) -> list[Feeds]:
    sizes = np.array([sum(array.size for array in sample.values()) for sample in samples])
    return [samples[index] for index in np.argsort(np.abs(sizes - np.median(sizes)), kind="stable")]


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


def upgrades(calibrated: Calibrated, base: Plan, harm: Mapping[Site, float], ladder: Sequence[Mode]) -> list[Step]:
    """From `base`, each step takes the one change that removes the most error for the time that it adds."""
    choices = {site: dict(_choices(calibrated, site, base.mode(site), harm[site], ladder)) for site in base.modes}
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


def _choices(
    calibrated: Calibrated, site: Site, measured: Mode, harm: float, ladder: Sequence[Mode]
) -> Iterator[tuple[Mode, tuple[float, float]]]:
    """Each mode's error and cost. The error is the measured one, scaled as the site's own expected error changes."""
    yield measured, (harm, _cost(calibrated, site, measured))
    yield "fp32", (0.0, _cost(calibrated, site, "fp32"))
    if site.kind == "dense" and (local := calibrated.smoothing(site, measured, tuned=True).error) > 0:
        for mode in ladder:
            if (share := calibrated.smoothing(site, mode, tuned=True).error / local) < 1:
                yield mode, (harm * share, _cost(calibrated, site, mode))


def _cost(calibrated: Calibrated, site: Site, mode: Mode) -> float:
    per_row = site.size * _PER_PRODUCT.get(mode, _PER_INTEGER_PRODUCT) + site.channels * _PER_INPUT.get(mode, 0)
    if mode == "per-token":
        per_row += site.size / site.channels * _PER_RESCALED_OUTPUT
    return rows_per_call(calibrated, site) * per_row + site.size * (4 if mode == "fp32" else 1) * _PER_WEIGHT_BYTE
