"""Keep the user's data out of what is stored. The gates judge on it, and the golden samples are stand-ins."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from flows.job import Job
from flows.prepare import describe_source, prepare
from flows.prepare.axes import axes_of, sizes_of
from flows.prepare.derive import study
from flows.prepare.prober import Prober
from flows.prepare.rules import rounding_effect
from flows.prepare.samples import bytes_in
from flows.prepare.stand_ins import KINDS, drawers
from flows.prepare.subject import subject_of
from flows.recipe import Recipe
from registry.errors import InputError
from registry.tensors import Feeds

_NOTE = "The gates judged on your data, none of which is stored. The golden samples are {} stand-ins."
_WAY_OUT = (
    "Give the recipe `without_user_text=`, which makes one with harmless samples, or store yours with --user-text "
    "(user_text=True)."
)
_WAY_OUT_FOR_A_FILE = "Give it harmless samples, and store them with --user-text (user_text=True)."


def without_user_data(recipe: Recipe, job: Job) -> tuple[Recipe, Job]:
    """The recipe with only such files, texts and provenance as may be stored, and the job with its stand-ins."""
    stored, built_in = recipe, recipe.provenance.built_in_samples
    if recipe.without_user_text:
        harmless = recipe.without_user_text().with_source(describe_source(recipe))
        task = replace(harmless.task, examples=recipe.task.examples)  # they are scored, and never stored
        stored = replace(recipe, files=harmless.files, task=task, provenance=harmless.provenance)
    if built_in:
        return stored, job
    if recipe.without_user_text:
        stand_ins, kind = _evaluation_of(replace(harmless, module=recipe.module)), "the recipe's"
    elif recipe.task.cases:
        raise InputError(f"Your cases are not stored, and each load needs some to replay. {_WAY_OUT}")
    else:
        stored = replace(recipe, task=replace(recipe.task, evaluation_texts=(), evaluation_kinds=()))
        stand_ins, kind = _generated(recipe, job), "generated"
    return stored, replace(job, stand_ins=stand_ins, notes=(*job.notes, _NOTE.format(kind)))


def _evaluation_of(harmless: Recipe) -> Sequence[Feeds]:
    """Its other samples may still be the user's, so no input may be derived from those."""
    given = harmless.evaluation or None
    alone = replace(harmless, samples=given or harmless.samples, calibration=given, search=given)
    return prepare(alone).evaluation


def _generated(recipe: Recipe, job: Job) -> Sequence[Feeds]:
    """For each evaluation sample, the first kind of stand-in that the module answers.

    Its values are like those of the recipe's own samples, since derived ones do not keep all of their rules.
    """
    given = subject_of(recipe).every_sample
    deriver, smallest = study(given, axes_of(job.signature)), min(job.evaluation, key=bytes_in)
    prober, by_name = Prober(job.reference, deriver), drawers(given, deriver)
    prober.usual_rounding = rounding_effect(job.reference, smallest, job.reference(smallest))
    stand_ins = []
    for feeds in job.evaluation:
        sizes = sizes_of(deriver.axes, feeds)
        for kind in KINDS:
            drawn = dict(feeds)
            for name, drawer in by_name.items():
                drawn[name] = np.array(drawer.draw(kind, feeds[name], sizes), feeds[name].dtype, order="C")
            if not prober.accepts(drawn):
                continue
            # A detector that finds something in the real input must find something in its stand-in.
            if _has_values(prober.seen[-1][1]) or not _has_values(job.reference(feeds)):
                stand_ins.append(drawn)
                break
    if not stand_ins:
        raise InputError(
            f"Your samples are not stored, so the golden samples get random values for {', '.join(by_name)}, and the "
            f"model answers none of those. {_WAY_OUT_FOR_A_FILE if isinstance(job.module, Path) else _WAY_OUT}"
        )
    return stand_ins


def _has_values(outputs: Feeds) -> bool:
    return any(array.size for array in outputs.values())
