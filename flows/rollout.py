"""Turn the starts of rollouts into the states that the checkpoint really visits."""

from collections.abc import Sequence
from dataclasses import replace

from flows.job import Job
from registry.golden import Sample
from registry.manifest import Rollout
from registry.rollout import roll_out
from registry.tensors import Feeds, Outputs, Run


def visit(reference: Run, start: Feeds, rollout: Rollout) -> list[Sample]:
    """One sample for each call of a rollout. The first also holds the whole path."""
    calls: list[Sample] = []

    def recording(feeds: Feeds) -> Outputs:
        inputs = {**feeds, **{name: feeds[name].copy() for name in (rollout.state, rollout.time)}}
        outputs = reference(inputs)
        calls.append(Sample(inputs, outputs))
        return outputs

    states = tuple(state.copy() for state in roll_out(recording, start, rollout))
    return [replace(calls[0], states=states), *calls[1:]]


def golden_rollouts(job: Job, rollout: Rollout) -> list[Sample]:
    """Whole rollouts up to the typical length; beyond it the first call alone, since attention is quadratic."""
    typical = job.typical[rollout.state].size
    samples = []
    for start in job.evaluation:
        whole = start[rollout.state].size <= typical
        samples += visit(job.reference, start, rollout) if whole else [Sample(start, job.reference(start))]
    return samples


def with_visited_states(job: Job, rollout: Rollout, golden: Sequence[Sample], quantized: bool) -> Job:
    """Calibrate and search on the states at every step's time, not on noise alone."""

    def states(starts: Sequence[Feeds]) -> list[Feeds]:
        return [call.inputs for start in starts for call in visit(job.reference, start, rollout)]

    # One call of each rollout is enough to choose an exporter; the variant is then measured on all of them.
    calls = [sample for sample in golden if sample.states]
    job = replace(job, evaluation=[call.inputs for call in calls], expected=[dict(call.outputs) for call in calls])
    return replace(job, calibration=states(job.calibration), search=states(job.search)) if quantized else job
