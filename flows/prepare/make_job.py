"""From a recipe to a job: the steps of `prepare`, in order."""

from dataclasses import replace

import numpy as np

from flows.job import Job
from flows.prepare.axes import input_specs, output_specs, sizes_of
from flows.prepare.derive import study
from flows.prepare.isolation import untouched_random_state
from flows.prepare.notes import gaps_in_ranges, narrowed_ranges, sample_notes
from flows.prepare.prober import Prober
from flows.prepare.ranges import SizeSpace, axis_ranges, dynamic_axes, measured_ranges, sizes_to_check
from flows.prepare.rules import rounding_effect
from flows.prepare.sample_sets import add_short_rows, sample_sets, trace_sample
from flows.prepare.samples import bytes_in, digest_of
from flows.prepare.seeds import require_noise
from flows.prepare.subject import Subject, subject_of
from flows.recipe import Recipe
from registry.bundle.signature import Signature
from registry.errors import InputError
from registry.measuring.ordinary import largest_ordinary
from registry.tasks.table import TASKS


def prepare(recipe: Recipe) -> Job:
    with untouched_random_state():
        subject = subject_of(recipe)
        everything = subject.every_sample
        deriver = study(everything, dynamic_axes(recipe, subject))
        prober = Prober(subject.reference, deriver, used=set(map(digest_of, everything)))
        _first_runs(prober, subject)
        seen = [sizes_of(prober.axes, sample) for sample in everything]
        space = SizeSpace(axis_ranges(recipe, subject, prober), seen, stated=recipe.ranges)
        takes_tensors = TASKS[recipe.task.name].takes_tensors
        sets = sample_sets(subject, prober, space)
        if subject.seed:
            require_noise(subject.reference, sets["evaluation"], subject.seed)
        trace = trace_sample(subject, prober, sets)
        if takes_tensors:
            add_short_rows(subject, prober, sets, trace)
        measured = measured_ranges(space, [sizes_of(prober.axes, feeds) for feeds in sets["evaluation"]])
        notes = [
            *sample_notes(subject, sets, prober),
            *(narrowed_ranges(space, measured) or gaps_in_ranges(prober, space)),
        ]
        open_ended = [
            axis for axis, span in space.ranges.items() if axis not in space.stated and span == measured[axis]
        ]
        space = replace(space, ranges=measured)
        first, typical = subject.samples[0], space.corner("opt")
        given = next((feeds for feeds in subject.samples if sizes_of(prober.axes, feeds) == typical), None)
        job = Job(
            module=subject.module,
            reference=subject.reference,
            signature=Signature(
                inputs=input_specs(prober.axes, first),
                outputs=output_specs(prober.seen),
                axes=dict(space.ranges),
                seeds=(subject.seed,) if subject.seed else (),
            ),
            trace=trace,
            typical=given or prober.make(everything, typical, new=False) or first,
            calibration=sets["calibration"],
            search=sets["search"],
            evaluation=sets["evaluation"],
            notes=(*subject.notes, *notes),
            probe_sizes=sizes_to_check(space.ranges, space.smallest, open_ended) if takes_tensors else (),
            probe_padding=takes_tensors,
            task=TASKS[recipe.task.name],
            task_options=recipe.task.options,
            is_built_in=recipe.provenance.source is not None and recipe.provenance.source.kind == "pretrained",
            cases=recipe.task.cases,
            search_cases=recipe.task.search_cases,
            search_kinds=recipe.task.search_kinds,
        )
        return recipe.task.adapt(job) if recipe.task.adapt else job


def _first_runs(prober: Prober, subject: Subject) -> None:
    """Run the smallest samples that between them move every axis, which shows the outputs' shapes."""
    smallest, *others = sorted(subject.every_sample, key=bytes_in)
    first = prober.run(smallest)
    for axis, size in sizes_of(prober.axes, smallest).items():
        other = next((feeds for feeds in others if sizes_of(prober.axes, feeds)[axis] != size), None)
        if other:
            prober.run(other)
    again = prober.run(smallest)
    prober.usual_rounding = rounding_effect(prober.reference, smallest, first)
    for name, array in first.items():
        noise = 1e-5 * largest_ordinary(array)
        if array.shape != again[name].shape or not np.allclose(array, again[name], rtol=0, atol=noise):
            raise InputError(
                f"In eval mode the model gives another {name!r} each time for the same input, so no export can match "
                "it. Look for F.dropout without training=self.training, state kept between calls, or a draw that no "
                "seed can fix, such as NumPy's or torch.multinomial. Pass such state and noise in as inputs."
            )
