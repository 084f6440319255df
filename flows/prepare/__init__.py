"""From a recipe to a job: infer what the recipe leaves open, by running a copy of its model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from flows.job import Job
from flows.prepare import splits
from flows.prepare.axes import (
    BATCH,
    Axes,
    infer_axes,
    input_specs,
    label,
    names_of,
    output_specs,
    sizes_of,
    stated_axes,
    with_batch,
)
from flows.prepare.derive import study
from flows.prepare.flat import Flat, check_arguments
from flows.prepare.isolation import untouched_random_state, unwrapped, working_copy
from flows.prepare.ranges import inferred_range, stated_range, sweep
from flows.prepare.samples import Layout, bytes_in, digest_of, layout_of, to_feeds
from flows.prepare.trials import Trials
from flows.recipe import Recipe
from registry.errors import InputError
from registry.files import sha256_of
from registry.manifest import Axis, Signature, Source
from registry.tensors import Feeds, Run

__all__ = ["describe_source", "prepare", "untouched_random_state"]

_SETS = ("calibration", "search", "evaluation")


@dataclass(frozen=True)
class _Subject:
    """The model and its samples, whether it is a module or a file."""

    module: Flat | Path
    reference: Run
    samples: list[Feeds]
    stated: Mapping[str, list[Feeds]]
    notes: Sequence[str]
    axes: Axes | None = None

    @property
    def every_sample(self) -> list[Feeds]:
        return [*self.samples, *(feeds for listed in self.stated.values() for feeds in listed)]


def prepare(recipe: Recipe) -> Job:
    if not isinstance(recipe, Recipe):
        raise InputError(f"Expected a flows.Recipe(module, samples), not a {type(recipe).__name__}.")
    with untouched_random_state():
        subject = _from_file(recipe) if isinstance(recipe.module, str | Path) else _from_module(recipe)
        everything = subject.every_sample
        trials = Trials(subject.reference, study(everything, _axes(recipe, subject)), set(map(digest_of, everything)))
        _first_runs(trials, subject)
        seen = [sizes_of(trials.axes, sample) for sample in everything]
        plan = splits.Plan(_ranges(recipe, subject, trials), seen)
        sets, notes = _sets(subject, trials, plan)
        first, typical = subject.samples[0], plan.corner("opt")
        open_ended = [axis for axis in plan.ranges if axis not in recipe.ranges]
        return Job(
            module=subject.module,
            reference=subject.reference,
            signature=Signature(
                inputs=input_specs(trials.axes, first), outputs=output_specs(trials.seen), axes=dict(plan.ranges)
            ),
            trace=_trace(subject, trials, sets),
            typical=first if seen[0] == typical else trials.make(everything, typical, new=False) or first,
            calibration=sets["calibration"],
            search=sets["search"],
            evaluation=sets["evaluation"],
            notes=(*subject.notes, *notes),
            probe_sizes=()
            if recipe._extras.rollout or recipe._extras.text
            else sweep(plan.ranges, plan.smallest, open_ended),
        )


def describe_source(recipe: Recipe) -> Source:
    if recipe._extras.source:
        return recipe._extras.source
    if isinstance(recipe.module, str | Path):
        path = Path(recipe.module).expanduser()
        return Source(kind="onnx", name=path.name, sha256=sha256_of(path) if path.is_file() else None)
    return Source(kind="module", name=type(unwrapped(recipe.module)).__name__)


def _from_module(recipe: Recipe) -> _Subject:
    if not isinstance(recipe.module, torch.nn.Module):
        kind = type(recipe.module).__name__
        raise InputError(f"The recipe's module must be a torch.nn.Module or the path of an ONNX file, not a {kind}.")
    layout = layout_of(recipe.samples)
    samples, stated = _read_sets(recipe, layout)
    outputs = [recipe.outputs] if isinstance(recipe.outputs, str) else recipe.outputs
    if outputs and len({*filter(None, map(str, outputs)), *layout.dtypes}) != len(outputs) + len(layout.dtypes):
        raise InputError(f"The recipe's outputs {list(outputs)} must differ from each other and from the inputs.")
    made_for_export = describe_source(recipe).kind != "module"
    model = working_copy(recipe.module, share_weights=made_for_export)
    check_arguments(model, [*layout.dtypes, *layout.constants])
    for name, weight in model.named_parameters():
        if not weight.sum().isfinite() and not weight.isfinite().all():
            raise InputError(f"The module's weight {name} holds NaN or infinity. Export an earlier checkpoint.")
    flat = Flat(model, list(layout.dtypes), layout.constants, outputs)
    subject = _Subject(flat, flat.run, samples, stated, ())
    notes = []
    if others := {str(weight.dtype) for weight in recipe.module.parameters() if weight.is_floating_point()} - {
        "torch.float32"
    }:
        notes.append(f"The weights are {min(others).removeprefix('torch.')}; the reference and the export are fp32.")
    if fixed := [f"{name}={value!r}" for name, value in layout.constants.items() if value is not None]:
        notes.append(f"Not tensors, and so fixed in the graph: {', '.join(fixed)}.")
    if dropped := flat.left_out(min(subject.every_sample, key=bytes_in)):
        notes.append(f"Not tensors, and so left out of the outputs: {', '.join(dropped[:8])}.")
    return replace(subject, notes=notes)


def _from_file(recipe: Recipe) -> _Subject:
    from flows.prepare import onnx_model  # onnx is slow to import, and a reused export has no need of it

    path = Path(str(recipe.module)).expanduser()
    if recipe.outputs:
        raise InputError("An ONNX file keeps its own output names. Leave `outputs` out of the recipe.")
    interface = onnx_model.read_interface(path)
    given = {name: getattr(recipe, name) for name in ("samples", *_SETS)}
    read = {name: onnx_model.read_samples(samples, interface) for name, samples in given.items()}
    samples, stated = _read_sets(replace(recipe, **read), interface.layout)
    note = f"The reference is the ONNX file {path.name} itself: nothing here was compared with a PyTorch model."
    subject = _Subject(path, onnx_model.run_file(path), samples, stated, [note])
    return replace(subject, axes=onnx_model.declared_axes(interface, subject.every_sample))


def _read_sets(recipe: Recipe, layout: Layout) -> tuple[list[Feeds], dict[str, list[Feeds]]]:
    samples = to_feeds(recipe.samples, layout, "samples")
    stated = {name: to_feeds(getattr(recipe, name), layout, name) for name in _SETS if getattr(recipe, name)}
    return list({digest_of(sample): sample for sample in samples}.values()), stated


def _axes(recipe: Recipe, subject: _Subject) -> Axes:
    everything = subject.every_sample
    if (given := recipe.axes if recipe.axes is not None else subject.axes) is not None:
        return stated_axes(given, everything)
    axes, smallest = infer_axes(everything), min(everything, key=bytes_in)
    return next((wider for wider in with_batch(axes, smallest) if _is_batched(subject, wider, smallest)), axes)


def _is_batched(subject: _Subject, axes: Axes, sample: Feeds) -> bool:
    """Whether the model takes one more row, and an output then has one more."""
    trials, sizes = Trials(subject.reference, study(subject.every_sample, axes), set()), sizes_of(axes, sample)
    before = trials.run(sample)
    if not trials.make([sample], {**sizes, BATCH: sizes[BATCH] + 1}):
        return False
    return [array.shape for array in before.values()] != [array.shape for array in trials.seen[-1][1].values()]


def _first_runs(trials: Trials, subject: _Subject) -> None:
    """Run the smallest samples that between them move every axis, which shows the outputs' shapes."""
    smallest, *others = sorted(subject.every_sample, key=bytes_in)
    first = trials.run(smallest)
    for axis, size in sizes_of(trials.axes, smallest).items():
        if other := next((feeds for feeds in others if sizes_of(trials.axes, feeds)[axis] != size), None):
            trials.run(other)
    again = trials.run(smallest)
    for name, array in first.items():
        noise = 1e-5 * np.abs(array.astype(float)).max(initial=0)
        if array.shape != again[name].shape or not np.allclose(array, again[name], rtol=0, atol=noise):
            raise InputError(
                f"In eval mode the model gives another {name!r} each time for the same input, so no export can match "
                "it. Look for F.dropout without training=self.training, noise drawn in forward(), or state kept "
                "between calls; pass noise and state in as inputs."
            )


def _ranges(recipe: Recipe, subject: _Subject, trials: Trials) -> dict[str, Axis]:
    everything, known = subject.every_sample, names_of(trials.axes)
    if unknown := [axis for axis in recipe.ranges if axis not in known]:
        raise InputError(
            f"ranges names {unknown[0]!r}, but the dynamic axes are: {', '.join(known) or 'none'}. "
            'Name yours in the recipe, as in axes={"x": {1: "length"}}.'
        )
    smallest = min(everything, key=bytes_in)
    base, ranges = sizes_of(trials.axes, smallest), {}
    for axis in base:
        seen = [sizes_of(trials.axes, sample)[axis] for sample in everything]

        def usable(size: int, axis: str = axis, largest: int = max(seen)) -> bool:
            sizes = {**base, axis: size}
            affordable = size <= largest + 1 or trials.stored_bytes(smallest, sizes) <= splits.PROBE_BYTES
            return affordable and trials.make(everything, sizes, new=False) is not None

        stated = recipe.ranges.get(axis)
        ranges[axis] = inferred_range(axis, seen, usable) if stated is None else stated_range(axis, stated, seen)
    return ranges


def _sets(subject: _Subject, trials: Trials, plan: splits.Plan) -> tuple[splits.Sets, list[str]]:
    samples, stated = subject.samples, subject.stated
    if not stated and BATCH in plan.ranges:
        samples = splits.in_smaller_batches(samples, trials.axes, trials, plan.ranges[BATCH].min)
    sets = splits.share_out(samples, stated)
    real = {name: list(listed) or samples[:1] for name, listed in sets.items()}
    held_out = len(sets["evaluation"])
    sets["evaluation"] += splits.probes(
        trials, plan, sets["evaluation"], real["evaluation"], wide="evaluation" not in stated
    )
    for name in (name for name in _SETS if name not in stated):
        sets[name] += splits.top_up(trials, plan, name, sets[name], real[name])
    if not sets["evaluation"]:
        raise InputError("No new input could be derived from the sample. Give the recipe several different samples.")
    for name in ("calibration", "search"):
        sets[name] = sets[name] or sets["calibration"] or samples[:1]
    return sets, _notes(sets, held_out, trials, plan)


def _notes(sets: splits.Sets, held_out: int, trials: Trials, plan: splits.Plan) -> list[str]:
    notes, total = [], len(sets["evaluation"])
    if held_out < total:
        advice = " Give more real samples for better int8 evidence." if held_out < 4 else ""
        notes.append(
            f"{total - held_out} of the {total} evaluation inputs were derived from the samples, "
            f"by resizing and perturbing them.{advice}"
        )
    fitted = {digest_of(feeds) for name in ("calibration", "search") for feeds in sets[name]}
    if shared := sum(digest_of(feeds) in fitted for feeds in sets["evaluation"]):
        notes.append(f"{shared} of the evaluation samples are also calibration or search samples, which flatters int8.")
    for axis, span in plan.ranges.items():
        inside = (label({**plan.smallest, axis: size}) for size in range(span.min, min(span.max, span.min + 4096)))
        if gap := next((sizes for sizes in inside if sizes in trials.rejections), None):
            notes.append(f"The model itself does not take every size in the range of {axis}: it rejects {gap}.")
    return notes


def _trace(subject: _Subject, trials: Trials, sets: splits.Sets) -> Feeds:
    """The first sample, but with no axis of size 1, which an exporter would take for a fixed size."""
    evaluated = set(map(digest_of, sets["evaluation"]))
    first = next((feeds for feeds in subject.samples[:1] if digest_of(feeds) not in evaluated), sets["calibration"][0])
    sizes = sizes_of(trials.axes, first)
    if min(sizes.values(), default=2) > 1:
        return first
    return trials.make([first], {axis: max(size, 2) for axis, size in sizes.items()}) or first
