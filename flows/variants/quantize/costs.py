"""What a plan costs, in nanoseconds on one nominal core.

The search chooses by these and never by a clock, so that every host makes the same choice, however busy it is. They are
ONNX Runtime's rough rates on the two kinds of x86 CPU, and a file may be served on either.
"""

from dataclasses import dataclass

from flows.graph.layer_groups import LayerGroup
from flows.variants.quantize import rotation
from flows.variants.quantize.calibrated import Calibrated, Plan
from flows.variants.quantize.weights import Mode, is_rotated, unrotated


@dataclass(frozen=True)
class _Rates:
    """Of one multiplication and addition."""

    fp32: float
    integer: float
    blockwise: float  # slower than fp32, so it gains only on a few rows, whose time goes to reading the weights


_CPUS = {"without VNNI": _Rates(0.022, 0.0103, 0.033), "with VNNI": _Rates(0.011, 0.003, 0.012)}
_PER_WEIGHT = {"fp32": 0.22, "blockwise": 0.1}  # to read it
_PER_INTEGER_WEIGHT = 0.08
_PER_INPUT = {"static": 0.1, "dynamic": 0.2, "per-token": 0.35}
_PER_RESCALED_OUTPUT = 0.5
_CALL_OVERHEAD = 20_000  # a smaller difference between two plans is lost in it


def group_cost(calibrated: Calibrated, group: LayerGroup, mode: Mode) -> float:
    """The mean over the kinds of CPU, for a call of the calibration samples' mean size."""
    return sum(_cost_on(rates, calibrated, group, mode) for rates in _CPUS.values()) / len(_CPUS)


def plan_cost(calibrated: Calibrated, plan: Plan) -> float:
    return sum(group_cost(calibrated, group, plan.mode(group)) for group in calibrated.groups)


def call_seconds(calibrated: Calibrated, plan: Plan) -> float:
    """The time of one call's products."""
    return sum(group_cost(calibrated, group, plan.mode(group)) for group in _products(calibrated)) / 1e9


def fp32_seconds(calibrated: Calibrated) -> float:
    return call_seconds(calibrated, Plan({}))


def slower_on(calibrated: Calibrated, plan: Plan) -> str:
    """A kind of CPU on which the plan is slower than fp32, or nothing."""
    for kind, rates in _CPUS.items():
        added = 0.0
        for group in _products(calibrated):
            added += _cost_on(rates, calibrated, group, plan.mode(group)) - _cost_on(rates, calibrated, group, "fp32")
        if added > _CALL_OVERHEAD:
            return f"a CPU {kind}"
    return ""


def _products(calibrated: Calibrated) -> list[LayerGroup]:
    """A table is left out. It has a cost only so that the file stays small."""
    return [group for group in calibrated.groups if group.kind != "table"]


def _cost_on(rates: _Rates, calibrated: Calibrated, group: LayerGroup, mode: Mode) -> float:
    scaling = unrotated(mode)
    per_product = {"fp32": rates.fp32, "blockwise": rates.blockwise}.get(mode, rates.integer)
    per_row = group.size * per_product + group.channels * _PER_INPUT.get(scaling, 0)
    if scaling == "per-token":
        per_row += group.size / group.channels * _PER_RESCALED_OUTPUT
    if is_rotated(mode):
        per_row += group.channels * rotation.SIZE * rates.fp32
    return calibrated.rows_per_call(group) * per_row + group.size * _PER_WEIGHT.get(mode, _PER_INTEGER_WEIGHT)
