"""Make a prepared job into a student's: each sample starts a rollout, and a streaming graph gains its cache.

Called without a cache, a streaming recipe's module is the unchunked model, and the job is prepared on that. Called
with one, it masks by chunk and also returns the cache's new rows. Every sample is a whole utterance with an empty
cache: its activations are a stream's, and no cache has to be stored.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from flows.job import Job
from flows.prepare.flat import Flat
from flows.prepare.recorder import record
from registry.bundle.golden import Case, Sample
from registry.bundle.manifest import MAIN
from registry.bundle.signature import Axis, TensorSpec
from registry.tasks.flow.chunks import frame_axis
from registry.tasks.flow.program import mel_of
from registry.tasks.flow.rollout import Chunks, Rollout, rollout_of
from registry.tasks.runner import Runner
from registry.tensors import Feeds, Outputs, Run

CACHED = "cached"  # the axis that counts a cache's rows


def with_rollouts(job: Job) -> Job:
    rollout, unchunked = rollout_of(job.task_options), job.reference
    whole = rollout.replace(chunks=None).model_dump()  # the checkpoint takes an utterance in one call
    typical_size = job.typical[rollout.state].size

    def expand(reference: Run, start: Feeds, golden: bool) -> tuple[Sequence[Sample], Sequence[Case]]:
        size = start[rollout.state].size
        if golden and size > typical_size:  # attention is quadratic, so only the first call is measured
            return [Sample(start, reference(start))], []
        recorded = record(job.task, Runner.of_graph(reference, job.signature, options=whole), start)
        [case], calls = recorded.cases, recorded.samples[MAIN]
        if golden and size == typical_size and len(calls) > 2:
            calls = [calls[0], calls[-1]]  # the rollout runs the steps between, and shorter samples judge each alone
        if golden and rollout.chunks and size == typical_size:
            plain = {name: array for name, array in start.items() if name != rollout.chunks.cache}
            [answer] = job.task.answer(Runner.of_graph(unchunked, job.signature, options=whole), [plain])
            case.answer["unchunked"] = mel_of(answer)
        return calls, [case]

    # A rollout starts at time 0, whatever time a sample was given or derived with.
    started = _with_samples(job, lambda feeds: {**feeds, rollout.time: np.zeros_like(feeds[rollout.time])})
    started = replace(started, expand=expand)
    return _with_cache(started, rollout, rollout.chunks) if rollout.chunks else started


def _with_cache(job: Job, rollout: Rollout, chunks: Chunks) -> Job:
    assert isinstance(job.module, Flat)
    signature, axis = job.signature, frame_axis(job.signature, rollout)
    names, span = [spec.name for spec in signature.outputs], signature.axes[axis]
    module = Flat(job.module.model, [*job.module.inputs, chunks.cache], job.module.constants, [*names, chunks.rows])

    def cached(feeds: Feeds, frames: int = 0) -> Feeds:
        return {**feeds, chunks.cache: np.zeros((1, 1 + frames, chunks.width), np.float32)}

    def reference(feeds: Feeds) -> Outputs:
        outputs = module.run(feeds)
        return {name: outputs[name] for name in names}  # the rows are judged by what later chunks make of them

    return replace(
        _with_samples(job, cached),
        module=module,
        reference=reference,
        signature=signature.replace(
            inputs=(*signature.inputs, TensorSpec(name=chunks.cache, dtype="float32", shape=(1, CACHED, chunks.width))),
            outputs=(*signature.outputs, TensorSpec(name=chunks.rows, dtype="float32", shape=(1, axis, chunks.width))),
            axes=signature.axes | {CACHED: Axis(min=1, opt=1 + span.opt // 2, max=span.max)},
        ),
        trace=cached(job.trace, chunks.frames),  # an exporter would take a size of 1 for a fixed one
        has_independent_parts=True,
    )


def _with_samples(job: Job, change: Callable[[Feeds], Feeds]) -> Job:
    return replace(
        job,
        typical=change(job.typical),
        calibration=list(map(change, job.calibration)),
        search=list(map(change, job.search)),
        evaluation=list(map(change, job.evaluation)),
    )
