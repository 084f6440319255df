"""Look for an input on which an exported graph differs from the module."""

import contextlib
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from flows.job import Job
from flows.prepare.axes import AxisSizes, axes_of, label, sizes_of
from flows.prepare.derive import Deriver, study
from flows.prepare.padding import ARRANGEMENTS, EMPTY_ROW, SHORT_ROWS, arranged, one_at_a_time
from flows.prepare.rules import rounding_effect
from flows.prepare.samples import bytes_in, digest_of
from flows.variants.exporter.coverage import ProbeTally
from registry.bundle.coverage import guarded_place
from registry.bundle.evidence import Parity, Tolerance
from registry.bundle.golden import Sample
from registry.errors import HostError, InputError, RegistryError
from registry.evidence.gates import parity_failures
from registry.faults import raise_if_host_fault
from registry.measuring.ordinary import largest_ordinary
from registry.measuring.parity import IncomparableError, row_errors, summarize
from registry.tasks.limits import FP32_REL_L2
from registry.tensors import Array, Feeds, Outputs, Run

_SLOW_CALL_SECONDS = 0.5  # past this, larger inputs are not tried
_BUDGET_SECONDS = 15.0
_LARGEST_PROBE_BYTES = 32 * 2**20
_NEGLIGIBLE = 1e-5  # of the largest ordinary output on the traced input
_SLACK = 10  # these probes look for another computation, and the gate judges precision


@dataclass(frozen=True)
class Mismatch:
    where: str
    what: str
    feeds: Feeds
    raised: bool = False  # the graph gave no outputs at all
    rel_l2: float | None = None  # None where the outputs have no distance
    limit: str = "rel_l2_worst"  # the field of the tolerance that it broke
    enough: float = 0  # a value of that field that would hold
    guarded: bool = False  # it was a guard that raised

    def __str__(self) -> str:
        return f"at {self.where}, {self.what}"


def on_samples(run: Run, job: Job, samples: Sequence[Sample], tolerance: Tolerance) -> Mismatch | None:
    """Apply the gate that the pipeline will apply. A mismatch names the input that does worst."""
    actual = []
    for sample in samples:
        try:
            actual.append(run(sample.inputs))
        except RegistryError as error:
            raise_if_host_fault(error)
            return _failure(_where(job, sample.inputs), error, sample.inputs)
    try:
        errors = row_errors([sample.outputs for sample in samples], actual)
    except IncomparableError as error:
        return Mismatch(_where(job, samples[error.sample].inputs), str(error), samples[error.sample].inputs)
    parity = summarize(errors)
    reasons = parity_failures(parity, tolerance)
    if not reasons:
        return None
    worst = max(errors, key=lambda error: error.rel_l2)
    feeds = samples[worst.sample].inputs
    for broken in Parity.model_fields:
        if parity_failures(parity, Tolerance(**{broken: getattr(tolerance, broken)})):
            break
    what, enough = f"output {worst.output!r} differs ({reasons[0]})", 2 * getattr(parity, broken)
    return Mismatch(_where(job, feeds), what, feeds, rel_l2=worst.rel_l2, limit=broken, enough=enough)


@dataclass(frozen=True)
class _ProbeInput:
    where: str
    feeds: Feeds
    in_signature: bool = True  # elsewhere, an error is not a wrong answer
    kept: Array | None = None  # by row, the positions whose outputs mean anything
    sizes: AxisSizes | None = None  # where it is the sizes that are probed
    required: bool = False  # tried however slow the module is


def on_probes(run: Run, job: Job, tolerance: Tolerance, tally: ProbeTally, *, whole_range: bool) -> Mismatch | None:
    """Look for what tracing baked in: with other padding, and at many more sizes, whose outcomes go into `tally`.

    With `whole_range`, every size inside the ranges is tried, even on a slow module.
    """
    if not (job.probe_sizes or job.probe_padding):
        return None
    deriver = _deriver(job)
    padding = _padding_probes(job, deriver, [name for name in ARRANGEMENTS if name != EMPTY_ROW])
    probes = chain(padding, _lone_padding_probes(job, deriver), _size_probes(job, deriver, whole_range))
    return _first_mismatch(run, job, probes, tolerance.rel_l2_worst, tally)


def on_empty_row(run: Run, job: Job, tolerance: Tolerance) -> Mismatch | None:
    """Apart from the other probes, since attention over nothing has no agreed answer."""
    return _first_mismatch(run, job, _padding_probes(job, _deriver(job), [EMPTY_ROW]), tolerance.rel_l2_worst)


def differs(run: Run, job: Job, feeds: Feeds) -> bool:
    return _first_mismatch(run, job, [_ProbeInput("", feeds)], None) is not None


def differs_at_traced_sizes(run: Run, job: Job) -> bool:
    deriver = _deriver(job)
    derived = (deriver.derive(feeds, sizes_of(deriver.axes, job.trace)) for feeds in job.evaluation[:4])
    probes = chain((_ProbeInput("", feeds) for feeds in derived if feeds), _padding_probes(job, deriver, [SHORT_ROWS]))
    return _first_mismatch(run, job, probes, None) is not None


def _first_mismatch(
    run: Run, job: Job, probes: Iterable[_ProbeInput], gate: float | None, tally: ProbeTally | None = None
) -> Mismatch | None:
    limit = _SLACK * (gate or FP32_REL_L2)  # whatever the gate, a baked-in branch must be found
    deadline = time.monotonic() + _BUDGET_SECONDS
    floors: dict[str, float] = {}
    affordable = math.inf
    for probe in probes:
        if not probe.required and (bytes_in(probe.feeds) > affordable or time.monotonic() > deadline):
            continue
        # Where an odd input makes an output tiny, the runtimes' approximations of exp and tanh differ by more than it.
        floors = floors or {name: _NEGLIGIBLE * largest_ordinary(y) for name, y in job.reference(job.trace).items()}
        start = time.monotonic()
        expected = _reference(job, probe)
        if time.monotonic() - start > _SLOW_CALL_SECONDS or bytes_in(expected or {}) > _LARGEST_PROBE_BYTES:
            affordable = min(affordable, bytes_in(probe.feeds))
        mismatch = _compared(run, job, probe, expected, limit, floors) if expected else None
        # Outside the signature an error is no wrong answer. But a guard must not turn away padding that callers send.
        if mismatch and (probe.in_signature or not mismatch.raised or (mismatch.guarded and probe.sizes is None)):
            return mismatch
        if tally is None or probe.sizes is None:
            continue
        if expected and not mismatch:
            tally.matched.append(probe.sizes)
        elif not probe.in_signature or _only_module_raises(run, job, probe.feeds):
            tally.failed.append(probe.sizes)
    return None


def _only_module_raises(run: Run, job: Job, feeds: Feeds) -> bool:
    """Where the graph raises too, a caller gets an error anyway, and the fault may be the derived input's."""
    with contextlib.suppress(InputError):
        job.reference(feeds)
        return False
    try:
        run(feeds)
    except RegistryError:
        return False
    return True


def _deriver(job: Job) -> Deriver:
    return study([*job.calibration[:16], *job.evaluation], axes_of(job.signature), seed=1)


def _padding_probes(job: Job, deriver: Deriver, names: Sequence[str]) -> Iterator[_ProbeInput]:
    tried = {digest_of(job.trace)}
    for name in names if job.probe_padding else ():
        feeds, kept = arranged(deriver, job.trace, ARRANGEMENTS[name])
        if digest_of(feeds) not in tried:
            tried.add(digest_of(feeds))
            # Under a causal mask, padding that comes first attends to nothing, and nobody reads what it gives.
            counted = None if ARRANGEMENTS[name].place == "right" else kept
            yield _ProbeInput(f"{_where(job, feeds)} with {name}", feeds, kept=counted)


def _lone_padding_probes(job: Job, deriver: Deriver) -> Iterator[_ProbeInput]:
    for how, feeds in one_at_a_time(deriver, job.trace) if job.probe_padding else ():
        if digest_of(feeds) != digest_of(job.trace):
            yield _ProbeInput(f"{_where(job, feeds)} with {how}", feeds, in_signature=False)


def _size_probes(job: Job, deriver: Deriver, whole_range: bool) -> Iterator[_ProbeInput]:
    axes, ranges, source = deriver.axes, job.signature.axes, job.trace
    base = sizes_of(axes, source)
    for index, sizes in enumerate(job.probe_sizes):
        probe_bytes = 0.0
        for name, dims in axes.items():
            probe_bytes += source[name].nbytes * math.prod(sizes[axis] / base[axis] for axis in dims.values())
        if probe_bytes > _LARGEST_PROBE_BYTES:
            continue
        feeds = deriver.derive(source, sizes, padded=index % 3 == 0)
        inside = all(ranges[axis].min <= size <= ranges[axis].max for axis, size in sizes.items())
        if feeds:
            where = label(sizes) if inside else f"{label(sizes)}, outside the inferred range"
            yield _ProbeInput(where, feeds, inside, sizes=sizes, required=inside and whole_range)


def _reference(job: Job, probe: _ProbeInput) -> Outputs | None:
    """The module's outputs, where it answers. An infinity outside the signature is an overflow, and no answer."""
    try:
        outputs = job.reference(probe.feeds)
    except (InputError, HostError) as error:
        if isinstance(error, HostError) and probe.in_signature:
            raise
        return None
    if any(np.isnan(array).any() for array in outputs.values()) or not bytes_in(outputs):
        return None
    if probe.in_signature or not _holds_infinity(outputs) or _holds_infinity(job.reference(job.trace)):
        return outputs
    return None


def _holds_infinity(outputs: Outputs) -> bool:
    return any(np.isinf(array).any() for array in outputs.values())


def _compared(
    run: Run, job: Job, probe: _ProbeInput, expected: Outputs, limit: float, floors: Mapping[str, float]
) -> Mismatch | None:
    """How the outputs differ, if by more than rounding the input explains. Odd inputs can magnify rounding."""
    try:
        actual = run(probe.feeds)
    except RegistryError as error:
        if probe.in_signature:
            raise_if_host_fault(error)
        return _failure(probe.where, error, probe.feeds)
    try:
        errors = row_errors([_counted(expected, probe.kept)], [_counted(actual, probe.kept)])
    except IncomparableError as error:
        return Mismatch(probe.where, str(error), probe.feeds)
    errors = [error for error in errors if error.max_abs > floors.get(error.output, 0)]
    worst = max(errors, key=lambda error: error.rel_l2, default=None)
    if worst is None or worst.rel_l2 <= limit:
        return None
    if worst.rel_l2 <= _SLACK * rounding_effect(job.reference, probe.feeds, expected):
        return None
    what = f"output {worst.output!r} differs (relative L2 {worst.rel_l2:.3g})"
    return Mismatch(probe.where, what, probe.feeds, rel_l2=worst.rel_l2, enough=worst.rel_l2)


def _counted(outputs: Outputs, kept: Array | None) -> Outputs:
    """The outputs with zeros at the skipped positions, along the first dimension that has their number."""
    counted = dict(outputs)
    for name, array in outputs.items():
        if kept is not None and array.shape[:1] == kept.shape[:1] and kept.shape[1] in array.shape[1:]:
            along = array.shape.index(kept.shape[1], 1)
            shape = [1] * array.ndim
            shape[0], shape[along] = kept.shape
            counted[name] = np.where(kept.reshape(shape), array, 0)
    return counted


def _where(job: Job, feeds: Feeds) -> str:
    return label(sizes_of(axes_of(job.signature), feeds))


def _failure(where: str, error: Exception, feeds: Feeds) -> Mismatch:
    """ONNX Runtime's message without the places in its own source."""
    if place := guarded_place(error):
        return Mismatch(where, f"the module leaves the path that was traced at {place}", feeds, True, guarded=True)
    words = [word for word in str(error).split(" : ")[-1].split() if "/onnxruntime" not in word]
    node, found, detail = " ".join(words).partition("Status Message:")
    detail = detail.rpartition("was false.")[2] if found else ""
    text = node.replace("Non-zero status code returned while running", "in the") + detail.strip()
    return Mismatch(where, f"the graph fails: {text.strip()[:300].rstrip('.')}", feeds, raised=True)
