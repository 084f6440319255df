"""The named int8 schemes, which `--int8-recipe` chooses among. The search starts from the same plans."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from flows.graph.editor import opset_of
from flows.graph.layer_groups import LayerGroup, alike
from flows.variants.quantize import rotation
from flows.variants.quantize.calibrated import Calibrated, Plan
from flows.variants.quantize.costs import group_cost, plan_cost
from flows.variants.quantize.rewrite import PER_TOKEN_OPSET
from flows.variants.quantize.weights import ROTATED, Mode, unrotated
from registry.errors import ExportError
from registry.tensors import Feeds


class Scheme(NamedTuple):
    mode: Mode
    smoothquant: bool


SCHEMES = {
    "dynamic": Scheme("dynamic", smoothquant=False),
    "static": Scheme("static", smoothquant=False),
    "smoothquant": Scheme("static", smoothquant=True),
    "per-token": Scheme("per-token", smoothquant=True),
    "blockwise": Scheme("blockwise", smoothquant=True),
}
_SMALL = 0.01  # of a plan's cost
_WORTH_A_ROTATION = 2.5  # the share of a layer group's error that it must remove, over the share of cost that it adds
_MINOR_CONVOLUTIONS = 1.5  # how many times as costly a plan may get by leaving them in fp32


def allows_per_token(calibrated: Calibrated) -> bool:
    return opset_of(calibrated.model) >= PER_TOKEN_OPSET


def named_plan(calibrated: Calibrated, scheme: str, method: str) -> Plan:
    if scheme == "per-token" and not allows_per_token(calibrated):
        raise ExportError("Per-token int8 needs a graph of opset 18 or later. Export at a newer opset.")
    return uniform_plan(calibrated, *SCHEMES[scheme], method)


def uniform_plan(calibrated: Calibrated, mode: Mode, smoothquant: bool, method: str) -> Plan:
    """One mode wherever it applies. Convolutions have a static kernel only."""
    modes: dict[LayerGroup, Mode] = {}
    for group in calibrated.groups:
        if group.kind == "dense":
            # On few rows the finest scales cost nothing, and they need no calibrated range.
            modes[group] = "blockwise" if smoothquant and calibrated.has_few_rows(group) else mode
        elif group.kind == "table" or mode == "static":
            modes[group] = "static"
    return Plan(modes, smoothquant, method)


def without_small_layers(calibrated: Calibrated, plan: Plan) -> Plan:
    """Leave in fp32 each shape of dense layer that adds next to no time that way.

    Such layers tend to be a network's first and last. All of the signal passes through them, and not only a residual
    branch of it, so they cause the most error.
    """

    def added(group: LayerGroup) -> float:
        return group_cost(calibrated, group, "fp32") - group_cost(calibrated, group, plan.mode(group))

    limit = _SMALL * plan_cost(calibrated, plan)
    small = set()
    for similar in alike(group for group in plan.modes if group.kind == "dense"):
        if sum(map(added, similar)) < limit:
            small.update(similar)
    modes = {group: mode for group, mode in plan.modes.items() if group not in small}
    return replace(plan, modes=modes) if any(group.kind != "table" for group in modes) else plan


def with_rotations(calibrated: Calibrated, plan: Plan) -> Plan:
    """Rotate the inputs whose few large values cause most of their error."""
    modes = dict(plan.modes)
    for group, mode in plan.modes.items():
        if _can_rotate(calibrated, group, mode):
            plain, rotated = (calibrated.smoothing(group, one, smoothquant=True) for one in (mode, ROTATED[mode]))
            added = group_cost(calibrated, group, ROTATED[mode]) / group_cost(calibrated, group, mode) - 1
            if rotated.error < plain.error * (1 - _WORTH_A_ROTATION * added):
                modes[group] = ROTATED[mode]
    return replace(plan, modes=modes)


def without_convolutions(calibrated: Calibrated, plan: Plan) -> Plan | None:
    """The plan with its convolutions in fp32, where dense layers do most of the work, as in a speech encoder."""
    plain = replace(plan, modes={group: mode for group, mode in plan.modes.items() if group.kind != "conv"})
    is_minor = plan_cost(calibrated, plain) < _MINOR_CONVOLUTIONS * plan_cost(calibrated, plan)
    return plain if plain != plan and is_minor and any(group.kind == "dense" for group in plain.modes) else None


def finer_modes(calibrated: Calibrated, group: LayerGroup, mode: Mode) -> list[Mode]:
    """The modes that may be more exact than `mode`, and are still faster than fp32."""
    if group.kind != "dense" or mode == "blockwise":
        return []
    modes: list[Mode] = [unrotated(mode)]
    if allows_per_token(calibrated):
        modes.append("per-token")
    modes += [ROTATED[plain] for plain in modes if _can_rotate(calibrated, group, plain)]
    modes.append("blockwise")
    least, most = (group_cost(calibrated, group, one) for one in (mode, "fp32"))
    return [finer for finer in dict.fromkeys(modes) if least < group_cost(calibrated, group, finer) < most]


def _can_rotate(calibrated: Calibrated, group: LayerGroup, mode: Mode) -> bool:
    fits = group.kind == "dense" and group.channels % rotation.SIZE == 0
    return fits and mode in ROTATED and opset_of(calibrated.model) >= rotation.OPSET


def count_modes(groups: Sequence[LayerGroup], plan: Plan) -> dict[str, int]:
    """Layers by mode, tables aside."""
    return dict(Counter(plan.mode(group) for group in groups if group.kind != "table" for _ in group.layers))


def quantize_every_operator(onnx: Path, model: Path, samples: Sequence[Feeds], side_file: bool) -> None:
    """Run ONNX Runtime's static quantizer as it comes, for comparison. It quantizes masks, so transformers fail."""
    from onnxruntime.quantization import quantize_static

    feeds = iter(samples)
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    # The quantizer logs advice on the root logger, which would get a handler for good if it had none.
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        with np.errstate(all="ignore"):
            quantize_static(onnx, model, reader, use_external_data_format=side_file)
    finally:
        logging.root.removeHandler(handler)
