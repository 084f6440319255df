"""The task's entry in the table: its limits, its figures and its HTTP form."""

from collections.abc import Sequence
from typing import Any

from pydantic import Field

from registry.bundle.evidence import Evidence, Tolerance
from registry.measuring import units
from registry.tasks.flow import browser, evidence, program
from registry.tasks.flow.chunks import chunk_by_chunk
from registry.tasks.http import Fields, HttpForm
from registry.tasks.json_tensors import example_feeds, read_feeds
from registry.tasks.limits import TENSOR_LIMITS, Figure, changed, correlation
from registry.tasks.task import Curve, OpenVariant, OwnEvidence, Task

_LIMITS = changed(
    TENSOR_LIMITS,
    full=Tolerance(rollout_rel_l2=1e-3),
    half=Tolerance(rollout_rel_l2=0.02),
    reduced=Tolerance(rel_l2_worst=0.02, rollout_rel_l2=0.05),
)
_FIGURES = {
    "rollout_rel_l2": Figure("relative L2 after a rollout", "Rollout rel. L2", of_every_row=True),
    "rollout_cosine": correlation("cosine"),
}
_STREAMING = {
    "unchunked_rel_l2": Figure(
        "relative L2 from the checkpoint with no chunks, which no gate judges: listen to both", "From unchunked"
    ),
    "first_chunk_ms": Figure("time to the first chunk", "First chunk", units.milliseconds),
    "real_time_factor": Figure("time to solve an utterance over the time to speak it", "RTF", "{:.2g}".format),
}
_BY_STEP = Curve(
    "Error by rollout step",
    "Each variant runs on its own earlier outputs, so errors compound.",
    "Step of the rollout",
    "Worst relative L2 error of the state",
    evidence.errors_by_step,
)


class Sampling(Fields):
    seed: int = Field(0, ge=0)
    steps: int | None = Field(None, ge=1, le=64)


def _measure(opened: OpenVariant, answers: Sequence[program.Answer], passed: bool) -> dict[str, Any]:
    from registry.tasks.flow.gpu_loops import try_gpu_loops  # it imports ONNX Runtime, which `show` does without

    return evidence.FlowEvidence(
        rollout=evidence.parity_by_step(opened.cases, answers),
        streaming=evidence.measure_streaming(opened.runner, opened.cases),
        shortcuts=try_gpu_loops(opened) if passed else (),
    ).fields()


def _accelerate(opened: OpenVariant, measured: Evidence) -> Any:
    from registry.tasks.flow.gpu_loops import accelerate

    return accelerate(opened, measured)


TASK = Task(
    predict=program.predict,
    answer=program.answer,
    compare=program.compare,
    figures=_FIGURES,
    limits=lambda options: _LIMITS,
    http=HttpForm(
        "an object with mu, spks, cond and optionally mask, as nested lists",
        read=lambda runner, inputs: [program.checked_names(read_feeds(runner.signature, inputs))],
        write=lambda answers, options: program.mel_of(answers[0]),
        options=Sampling,
        example=lambda runner: example_feeds(runner, ("mu", "spks", "cond")),
    ),
    takes="tensors",
    likeness="rollout_cosine",
    as_served=chunk_by_chunk,
    own_evidence=OwnEvidence(_measure, evidence.figures_in, _STREAMING, evidence.notes_on, _BY_STEP),
    accelerate=_accelerate,
    in_browser=browser.PROGRAM,
)
