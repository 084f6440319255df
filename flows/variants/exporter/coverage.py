"""From the sizes at which a graph was compared with its module to the sizes that may be served."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from flows.job import Job
from flows.prepare.axes import BATCH, AxisSizes, axes_of, sizes_of
from registry.bundle.coverage import Coverage, Span
from registry.bundle.golden import Sample
from registry.errors import RegistryError
from registry.faults import raise_if_host_fault
from registry.loading.rows import can_split, run_in_parts
from registry.measuring.parity import compare
from registry.tensors import Run

_SAME_ROWS = 1e-4  # relative L2; a smaller batch may use other kernels, which round otherwise
_SPLIT_SAMPLES = 3


@dataclass
class ProbeTally:
    """How the probes of sizes ended. One that was skipped is in neither list."""

    matched: list[AxisSizes] = field(default_factory=list)
    failed: list[AxisSizes] = field(default_factory=list)


def with_sizes_near(job: Job, thresholds: Collection[int]) -> Job:
    """Also probe both sides of each number that the module compares a size with, as far as the other probes go."""
    if not job.probe_sizes:
        return job
    base, *others = job.probe_sizes
    near = []
    for axis, span in job.signature.axes.items():
        planned = [span.min, span.max, *(sizes[axis] for sizes in others)]
        for threshold in sorted(thresholds):
            for size in range(max(threshold - 1, min(planned)), min(threshold + 1, max(planned)) + 1):
                near.append({**base, axis: size})
    return replace(job, probe_sizes=[base, *near, *others])


def coverage_of(run: Run, job: Job, samples: Sequence[Sample], tally: ProbeTally, *, guarded: bool) -> Coverage:
    """A guard reads the whole batch, so a `guarded` graph is never split. Nor is one whose parts would share noise."""
    axes = axes_of(job.signature)
    matched = [*tally.matched, *(sizes_of(axes, sample.inputs) for sample in samples)]
    spans, failed_at = {}, {}
    for axis, measured in job.signature.axes.items():
        good = {measured.min, measured.max, *(sizes[axis] for sizes in matched)}
        failed_at[axis] = {sizes[axis] for sizes in tally.failed} - good
        spans[axis] = _spans(sorted(good), failed_at[axis])
    batch = BATCH if BATCH in spans else next(iter(spans), None)
    if batch is None or guarded or job.signature.seeds:
        return Coverage(sizes=spans)
    if any(size > job.signature.axes[batch].min for size in failed_at[batch]):
        return Coverage(sizes=spans)
    return Coverage(sizes=spans, independent_axis=batch if _splits_alike(run, job, samples, batch) else None)


def _spans(good: Sequence[int], failed: Collection[int]) -> tuple[Span, ...]:
    """Join good sizes that have no failure between them. Some modules take only every n-th size."""
    first, step = good[0], 1
    if any(first < size < good[-1] for size in failed):
        step = math.gcd(*(size - first for size in good))
    spans = [Span(min=first, max=first, step=step)]
    for size in good[1:]:
        between = range(spans[-1].max, size, step)
        if any(other in between for other in failed):
            spans.append(Span(min=size, max=size, step=step))
        else:
            spans[-1] = spans[-1].replace(max=size)
    return tuple(spans)


def _splits_alike(run: Run, job: Job, samples: Sequence[Sample], axis: str) -> bool:
    """Whether a few batches give the module's answers when they run in the smallest parts."""
    signature, fewest = job.signature, job.signature.axes[axis].min
    batches = [sample for sample in samples if sizes_of(axes_of(signature), sample.inputs)[axis] >= 2 * fewest]
    batches = sorted(batches, key=lambda sample: sample.size)[:_SPLIT_SAMPLES]
    if not batches or not can_split(signature, axis):
        return False
    try:
        for sample in batches:
            joined = run_in_parts(run, signature, sample.inputs, axis, fewest)
            if not compare([sample.outputs], [joined]).rel_l2_worst <= _SAME_ROWS:
                return False
        return True
    except (RegistryError, ValueError) as error:  # outputs of other shapes cannot be joined
        raise_if_host_fault(error)
        return False
