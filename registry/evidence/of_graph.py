"""The evidence of one graph: parity on its golden samples, and its latency."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from registry.bundle.evidence import CPU, Evidence, Host, Latency, WorstSample
from registry.bundle.golden import Sample
from registry.bundle.signature import Signature, shape_label
from registry.errors import GateError, RegistryError
from registry.evidence.evaluation import Evaluation, now
from registry.evidence.gates import Gate
from registry.faults import raise_if_host_fault
from registry.measuring.busy import free_share
from registry.measuring.parity import IncomparableError, RowError, compare, row_errors, summarize
from registry.measuring.timer import latency_of_slow_calls, measure_latencies, measure_latency, why_unreliable
from registry.tensors import Array, Feeds, Outputs, Run

_WORST_KEPT = 5
_SHAPES_TIMED = 4
_TOO_SLOW_TO_REPEAT = 2000  # milliseconds

Times = Mapping[str, Sequence[float]]  # the milliseconds of the golden calls, by shape


def measure_graph(graph: str, run: Run, provider: str, host: Host, evaluation: Evaluation, gate: Gate) -> Evidence:
    signature, samples = evaluation.manifest.graphs[graph].signature, evaluation.golden.samples[graph]
    blank = Evidence(provider=provider, status="failed", host=host, measured_at=now())
    run = evaluation.as_served(graph, naming_the_shape(run, signature))
    try:
        outputs, times = _run_all(run, signature, samples)
        errors = _row_errors(signature, samples, outputs)
        verdict = gate.judge_calls(samples, outputs, summarize(errors))
        metrics = evaluation.score_graph(graph, run)
        typical, threads = evaluation.typical_feeds(graph), host.threads if provider == CPU else 1
        is_quick = evaluation.is_timed_again and provider == CPU
        latency = _typical_latency(run, signature, typical, times, threads, is_quick)
        by_shape = _latency_by_shape(run, signature, samples, times, latency)
        batch_dependent = _depends_on_other_rows(run, signature, samples, outputs)
    except GateError as error:
        return blank.replace(reasons=(str(error),))
    worst, reasons = _worst_samples(signature, samples, errors), verdict.reasons
    if reasons:
        reasons[-1] += f" (worst at {worst[0].shape})"
    reasons += gate.judge_metrics(metrics, evaluation.baseline)
    return blank.replace(
        status="failed" if reasons else "passed",
        reasons=tuple(reasons),
        parity=verdict.parity,
        agreement=verdict.agreement,
        by_kind=verdict.by_kind,
        latency=latency,
        latency_by_shape=by_shape,
        metrics=metrics,
        batch_dependent=batch_dependent,
        worst=worst,
    )


def time_typical(run: Run, signature: Signature, feeds: Feeds, threads: int = 1) -> Latency:
    """`threads` is how many cores the run needs to itself."""
    [latency] = measure_latencies([partial(run, feeds)], shape_label(signature, feeds), threads)
    return latency


def naming_the_shape(run: Run, signature: Signature) -> Run:
    """A run that fails is evidence, unless the host is at fault."""

    def guarded(feeds: Feeds) -> Outputs:
        try:
            return run(feeds)
        except RegistryError as error:
            raise_if_host_fault(error)
            raise GateError(f"it does not run at {shape_label(signature, feeds)}: {str(error)[:400]}") from error

    return guarded


def one_for_each_timed_shape(signature: Signature, samples: Sequence[Sample]) -> dict[str, int]:
    """The index of a sample by its shape, for a few shapes from the smallest to the largest."""
    by_shape = {}
    for index in sorted(range(len(samples)), key=lambda index: samples[index].size):
        by_shape[shape_label(signature, samples[index].inputs)] = index
    shapes = list(by_shape.items())
    return dict(shapes[round(place)] for place in np.linspace(0, len(shapes) - 1, _SHAPES_TIMED))


def _run_all(run: Run, signature: Signature, samples: Sequence[Sample]) -> tuple[list[Outputs], Times]:
    outputs: list[Outputs] = []
    times: dict[str, list[float]] = {}
    for sample in samples:
        start = time.perf_counter()
        outputs.append(run(sample.inputs))
        milliseconds = (time.perf_counter() - start) * 1000
        times.setdefault(shape_label(signature, sample.inputs), []).append(milliseconds)
    return outputs, times


def _row_errors(signature: Signature, samples: Sequence[Sample], outputs: Sequence[Outputs]) -> list[RowError]:
    if not any(sample.has_output for sample in samples):
        raise GateError("the checkpoint's outputs are empty on every sample; give samples on which it finds something")
    try:
        return row_errors([sample.outputs for sample in samples], outputs)
    except IncomparableError as error:
        raise GateError(f"{error} at {shape_label(signature, samples[error.sample].inputs)}") from None


def _typical_latency(
    run: Run, signature: Signature, feeds: Feeds, times: Times, threads: int, is_quick: bool
) -> Latency:
    shape = shape_label(signature, feeds)
    earlier = times.get(shape, ())
    if known := latency_of_slow_calls(earlier, shape, threads):
        return known
    if not is_quick:
        return time_typical(run, signature, feeds, threads)
    latency = measure_latency(partial(run, feeds), shape, earlier)
    return latency.replace(unreliable=why_unreliable([free_share(threads)], rounds=()))


def _latency_by_shape(
    run: Run, signature: Signature, samples: Sequence[Sample], times: Times, typical: Latency
) -> tuple[Latency, ...]:
    latencies = []
    for shape, index in one_for_each_timed_shape(signature, samples).items():
        if shape == typical.shape:
            latencies.append(typical)
        elif known := latency_of_slow_calls(times[shape], shape, threads=1):
            latencies.append(known)
        elif (last := times[shape][-1]) > _TOO_SLOW_TO_REPEAT:
            latencies.append(Latency(shape=shape, p50_ms=last, p95_ms=last, runs=1))
        else:
            latencies.append(measure_latency(partial(run, samples[index].inputs), shape, times[shape]))
    return tuple(latency.replace(unreliable=typical.unreliable) for latency in latencies)


def _depends_on_other_rows(
    run: Run, signature: Signature, samples: Sequence[Sample], outputs: Sequence[Outputs]
) -> bool | None:
    """Fill a batch with copies of one row: the shapes and kernels stay, so any change came from the other rows."""
    batch = next((spec.shape[0] for spec in signature.inputs if spec.shape), None)
    batched = {spec.name for spec in signature.inputs if spec.shape[:1] == (batch,)}
    changed = []
    for sample, result in sorted(zip(samples, outputs, strict=True), key=lambda pair: pair[0].size):
        rows = max((len(sample.inputs[name]) for name in batched), default=0)
        by_row = [name for name, array in result.items() if array.shape[:1] == (rows,)]
        if rows < 2 or not by_row:
            continue
        for row in (0, rows - 1):
            with contextlib.suppress(GateError, IndexError):  # a model need not take this made-up input
                alone = run({**sample.inputs, **{name: sample.inputs[name][[row] * rows] for name in batched}})
                changed += [_differs(result[name][row], alone[name][row]) for name in by_row]
        if len(changed) >= 6:
            break
    return any(changed) if changed else None


def _differs(first: Array, second: Array) -> bool:
    try:
        return compare([{"row": first[None]}], [{"row": second[None]}]).rel_l2_worst > 1e-5
    except IncomparableError:
        return bool(np.size(first) or np.size(second))


def _worst_samples(signature: Signature, samples: Sequence[Sample], errors: list[RowError]) -> tuple[WorstSample, ...]:
    worst = []
    for error in sorted(errors, key=lambda error: -error.rel_l2)[:_WORST_KEPT]:
        sample = samples[error.sample]
        text = sample.texts[error.row][:300] if error.row < len(sample.texts) else None
        shape = shape_label(signature, sample.inputs)
        worst.append(WorstSample(shape=shape, output=error.output, rel_l2=error.rel_l2, cosine=error.cosine, text=text))
    return tuple(worst)
