"""Measure a candidate on the search samples: how much of the error budget it uses."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from flows.job import Job
from registry.bundle.evidence import Figures, Parity, Tolerance
from registry.bundle.golden import Case, Sample
from registry.evidence.evaluation import Scorer, score
from registry.evidence.gates import Gate, indices_by_kind
from registry.measuring.parity import RowError, row_errors, summarize
from registry.tasks.limits import PARITY_FIGURES
from registry.tasks.runner import Runner
from registry.tensors import Feeds, Outputs, Run

FEWEST_SAMPLES = 4

_FOLDS = 8  # a figure's spread between so many parts of the rows gives its standard error
_LEAST_SPREAD = 0.3  # of one row's figure, relative to the mean
_MOST_NOISE = 0.3  # relative; a wider margin would cost more than a second try at the gate does
_MOST_MARGIN_OF_A_KIND = 1.15  # the worst of several noisy kinds is already above its true value
_UNLIKE_TRAFFIC = 1.05  # real inputs are never quite like the samples
_FUTURE_ROWS = 1000  # the worst row's limit should hold for so many
_AMPLIFIED = 3
_MOST_METRIC_SHARE = 4  # a metric moves in steps, so a large share says little about how far off a plan is


@dataclass(frozen=True)
class SearchLimits:
    """What a candidate is held to."""

    samples: Sequence[Sample]
    gate: Gate
    cases: Sequence[Case]
    runner_with: Callable[[Run], Runner] | None
    metric: Scorer | None
    baseline: Mapping[str, float]  # the checkpoint's scores by that metric


@dataclass(frozen=True)
class Fidelity:
    """Each limit allows some squared error. `share` is the largest part used of any limit, so up to 1 passes."""

    parity: Parity
    share: float
    expected_share: float  # with the margin for samples not yet seen
    tightest: str  # the figure that uses that share
    hardest: tuple[int, ...]  # the samples, worst first
    agreement: Figures | None = None
    metric_fell: bool = False  # it met every other limit, and not the metric's


@dataclass(frozen=True)
class _Share:
    figure: str
    used: float
    expected: float


def search_limits(job: Job, tolerance: Tolerance, samples: Sequence[Sample]) -> SearchLimits:
    metric = job.search_metric if tolerance.metric_drop is not None else None
    gate = Gate(job.task, job.task_options, tolerance)
    return SearchLimits(samples, gate, job.search_cases, job.runner_with, metric, score(metric, job.reference))


def reference_samples(job: Job, most: int = FEWEST_SAMPLES, known: Sequence[Sample] = ()) -> list[Sample]:
    """Up to `most` search samples with the checkpoint's outputs. `known` is what an earlier call returned."""
    if job.search_calls:
        return list(job.search_calls)
    samples = list(known)
    for index in np.random.default_rng(0).permutation(len(job.search))[len(known) : most]:
        kind = job.search_kinds[index] if index < len(job.search_kinds) else ""
        samples.append(Sample(job.search[index], job.reference(job.search[index]), kind=kind))
    return samples


def fidelity_of(run: Run, limits: SearchLimits) -> Fidelity:
    """The limits that are slow to measure come last, and are measured only if those before them hold."""
    samples, gate = limits.samples, limits.gate
    outputs = [run(sample.inputs) for sample in samples]
    errors = row_errors([sample.outputs for sample in samples], outputs)
    shares = _call_shares(gate, samples, outputs, errors)
    for kind, indices in indices_by_kind(samples).items():
        own = [samples[index] for index in indices], [outputs[index] for index in indices]
        for found in _call_shares(gate.for_one_kind(), *own, [row for row in errors if row.sample in indices]):
            expected = min(found.expected, found.used * _MOST_MARGIN_OF_A_KIND)
            shares.append(_Share(f"{found.figure} on {kind}", found.used, expected))
    parity = summarize(errors)
    agreement = gate.judge_together(samples, outputs, parity).agreement
    if limits.cases and limits.runner_with and gate.limits_answers and all(found.used <= 1 for found in shares):
        answers = gate.task.answer(limits.runner_with(run), [case.item for case in limits.cases])
        agreement = gate.judge_cases(limits.cases, answers).agreement
        shares += _answer_shares(gate, [case.answer for case in limits.cases], answers)
    by_metric = 0.0
    if limits.metric and all(found.used <= 1 for found in shares):
        by_metric = _metric_share(run, limits)
    shares.append(_Share("the metric", by_metric, by_metric))
    tightest = max(shares, key=lambda found: found.expected)
    hardest = tuple(dict.fromkeys(row.sample for row in sorted(errors, key=lambda row: -row.rel_l2)))
    used = max(found.used for found in shares)
    return Fidelity(parity, used, tightest.expected, tightest.figure, hardest, agreement, metric_fell=by_metric > 1)


def _metric_share(run: Run, limits: SearchLimits) -> float:
    scores, baseline = score(limits.metric, run), limits.baseline
    drop = max((baseline[name] - value for name, value in scores.items() if name in baseline), default=0)
    return min(drop / max(limits.gate.tolerance.metric_drop or 0, 1e-30), _MOST_METRIC_SHARE)


def _call_shares(
    gate: Gate, samples: Sequence[Sample], outputs: Sequence[Outputs], errors: Sequence[RowError]
) -> list[_Share]:
    """The shares of parity's limits, and of the answers' where one call holds them whole."""
    folds = [summarize(errors[start::_FOLDS]).model_dump() for start in range(min(_FOLDS, len(errors)))]
    found, shares = summarize(errors).model_dump(), []
    alike = summarize(_like_the_worst(samples, errors)).model_dump()
    for name in PARITY_FIGURES:
        if name in gate.tolerance.limits:
            figures = alike | {name: found[name]} if name.endswith("_worst") else found
            shares.append(_share(gate, name, figures, folds, len(errors)))
    if gate.task.answers_in is None or not gate.limits_answers:
        return shares
    expected = gate.answers_in(samples, [sample.outputs for sample in samples])
    # A few hundred decisions hold one or two that changed, which says little. Larger errors, in both directions,
    # change several times as many, in proportion.
    amplified = []
    for factor in (_AMPLIFIED, -_AMPLIFIED):
        louder = [_amplified(sample.outputs, got, factor) for sample, got in zip(samples, outputs, strict=True)]
        amplified += gate.answers_in(samples, louder)
    counts = set()
    for name, figure in gate.task.figures.items():
        if figure.higher_is_better and not figure.is_correlation:
            counts.add(name)
    shares += _answer_shares(gate, expected, gate.answers_in(samples, outputs), gate.task.figures.keys() - counts)
    for count in _answer_shares(gate, expected * 2, amplified, counts):
        shares.append(_Share(count.figure, count.used / _AMPLIFIED**2, count.expected / _AMPLIFIED**2))
    return shares


def _like_the_worst(samples: Sequence[Sample], errors: Sequence[RowError]) -> Sequence[RowError]:
    """The rows from whose mean the worst one strays by chance.

    Where each call is one row, a short input errs more than a long one every time, and that gap is no tail.
    """
    if len(errors) != len(samples):
        return errors
    worst = samples[int(np.argmax([row.rel_l2 for row in errors]))]
    alike = [row for row, sample in zip(errors, samples, strict=True) if sample.size == worst.size]
    return alike if len(alike) >= FEWEST_SAMPLES else errors


def _amplified(expected: Feeds, got: Outputs, factor: float) -> Outputs:
    outputs = {}
    for name, want in expected.items():
        outputs[name] = got[name]
        if want.dtype.kind == "f":
            with np.errstate(invalid="ignore"):  # infinities
                outputs[name] = want + factor * np.nan_to_num(got[name] - want)
    return outputs


def _answer_shares(
    gate: Gate, expected: Sequence[object], got: Sequence[object], only: Collection[str] | None = None
) -> list[_Share]:
    names = [name for name in gate.task.figures if name in gate.tolerance.limits and (only is None or name in only)]
    if not names:
        return []
    found, folds = gate.task.compare(expected, got), []
    for start in range(min(_FOLDS, len(expected))):
        folds.append(gate.task.compare(expected[start::_FOLDS], got[start::_FOLDS]))
    return [_share(gate, name, found, folds, len(expected)) for name in names if name in found]


def _share(
    gate: Gate, name: str, found: Mapping[str, float], folds: Sequence[Mapping[str, float]], rows: int
) -> _Share:
    """A mean's margin is its standard error. The worst row's is how much worse the worst of many more would be."""
    figure = gate.figures[name]
    power = 1 if figure.is_correlation else 2

    def error(value: float) -> float:
        return max(1 - value if figure.higher_is_better else value, 0)

    own, allowed = error(found[name]) ** power, max(error(gate.tolerance.limits[name]) ** power, 1e-30)
    if figure.of_every_row or name.endswith("_worst"):
        mean = error(found.get(name.replace("_worst", "_mean"), found[name])) ** power if name != "max_abs" else 0
        # In an exponential tail, the worst of n lies above the mean by about the logarithm of n.
        growth = max(math.log(_FUTURE_ROWS) / math.log(max(rows, 16)), 1)
        expected = mean + (own - mean) * growth
    else:
        errors = [error(fold[name]) for fold in folds if name in fold] or [0]
        noise = float(np.std(errors)) / max(float(np.mean(errors)), 1e-30) / math.sqrt(max(len(errors) - 1, 1))
        expected = own * (1 + min(max(noise, _LEAST_SPREAD / math.sqrt(rows)), _MOST_NOISE)) ** power
    return _Share(figure.label, own / allowed, expected * _UNLIKE_TRAFFIC / allowed)
