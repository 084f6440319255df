"""Hold a quantized variant to its limits on quieter, louder and shifted inputs too.

A range calibrated on a few float samples clips larger values and rounds smaller ones away. Each change is judged
alone, so that it cannot flatter the means of the real samples, and only by the limits on the worst row.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from flows.job import Build, Built, Job
from flows.prepare.axes import BATCH
from flows.variants.quantize.fidelity import Fidelity, SearchLimits, fidelity_of
from registry.bundle.evidence import Tolerance
from registry.bundle.golden import Sample
from registry.devices.session import open_session
from registry.errors import RegistryError
from registry.evidence.gates import parity_failures
from registry.faults import raise_if_host_fault
from registry.measuring.parity import IncomparableError, compare
from registry.tensors import Array, Feeds, Run

Rescaled = Mapping[str, Sequence[Sample]]  # by the name of the change

# A factor, and a shift in standard deviations.
_CHANGES = {"20 times quieter": (0.05, 0), "4 times louder": (4, 0), "shifted up": (1, 2), "shifted down": (1, -2)}
_SOURCES = 3  # samples for each change
_NO_SIGNAL = re.compile(r"(^|_)(t|time|times|timesteps?|sigmas?|probs?|probabilities|positions?|lengths?)$|mask", re.I)
_MOST_PIXEL_VALUES = 3 * 256
_BLOCKED = -1e4  # an additive mask holds values at or under this


def rescaled_samples(build: Build, sources: Sequence[Feeds]) -> Rescaled:
    """Changed copies of a few sources that the model accepts, with its outputs. Built-in tasks get none."""
    job = build.job
    signals = _signals(job) if job.probe_padding and job.expand is None else {}
    if not signals or _worst_row_limits(build.tolerance) == Tolerance():
        return {}
    fp32 = open_session(build.parent, threads=build.threads).run
    found: dict[str, list[Sample]] = {}
    for change, (factor, shift) in _CHANGES.items():
        for source in sources[:_SOURCES]:
            feeds = dict(source)
            for name, bounds in signals.items():
                feeds[name] = _changed(source[name], factor, shift, bounds)
            try:
                outputs = job.reference(feeds)
                compare([outputs], [fp32(feeds)])
            except RegistryError as error:  # the model refuses this input, or answers NaN
                raise_if_host_fault(error)
                continue
            found.setdefault(change, []).append(Sample(feeds, outputs))
    return found


def every_sample(rescaled: Rescaled) -> list[Sample]:
    return list(itertools.chain.from_iterable(rescaled.values()))


def wide_calibration(build: Build) -> list[Feeds]:
    """The calibration samples and their changed copies, for layers that can only have a calibrated range."""
    own = build.job.calibration
    return [*own, *(sample.inputs for sample in every_sample(rescaled_samples(build, own)))]


def fidelity_with(rescaled: Rescaled, run: Run, limits: SearchLimits) -> Fidelity:
    """The shares are the worst of any change. `hardest` counts on from the search samples into `every_sample`."""
    fidelity, start = fidelity_of(run, limits), len(limits.samples)
    gate = replace(limits.gate, tolerance=_worst_row_limits(limits.gate.tolerance))
    for change, samples in rescaled.items():
        found = fidelity_of(run, replace(limits, samples=samples, gate=gate, cases=(), metric=None))
        fidelity = replace(fidelity, share=max(fidelity.share, found.share))
        if found.expected_share > fidelity.expected_share:
            hardest = (start + found.hardest[0], *fidelity.hardest)
            fidelity = replace(fidelity, expected_share=found.expected_share, hardest=hardest)
            fidelity = replace(fidelity, tightest=f"{found.tightest} on inputs that are {change}")
        start += len(samples)
    return fidelity


def gated(build: Build, built: Built) -> Built:
    """Fail a finished variant that breaks a limit on changed copies of the evaluation samples."""
    if built.model is None or not (rescaled := rescaled_samples(build, build.job.evaluation)):
        return built
    run = open_session(built.model, threads=build.threads, config=built.session_config).run
    for change, samples in rescaled.items():
        try:
            parity = compare([sample.outputs for sample in samples], [run(sample.inputs) for sample in samples])
            failures = parity_failures(parity, _worst_row_limits(build.tolerance))
        except IncomparableError as error:
            failures = [str(error)]
        if failures:
            reason = f"{failures[0]} on inputs that are {change}"
            return replace(built, wrong=True, reason="; ".join(filter(None, (reason, built.reason))))
    return built


def _worst_row_limits(tolerance: Tolerance) -> Tolerance:
    """An absolute limit is left out, since it speaks of the samples' own scale."""
    return Tolerance(rel_l2_worst=tolerance.rel_l2_worst, cosine_worst=tolerance.cosine_worst)


def _signals(job: Job) -> dict[str, tuple[float, float]]:
    """The inputs whose scale is free to change, with the bounds that they must keep."""
    signals = {}
    for spec in job.signature.inputs:
        given = job.calibration[0][spec.name]  # later samples may be derived, and have noise added
        if given.dtype.kind != "f" or given.size == 0 or _NO_SIGNAL.search(spec.name):
            continue
        if all(size in (1, BATCH) for size in spec.shape) and len(job.signature.inputs) > 1:
            continue  # one number for each row is a setting, such as a time
        low = min(float(feeds[spec.name].min()) for feeds in job.calibration)
        high = max(float(feeds[spec.name].max()) for feeds in job.calibration)
        is_mask = low <= _BLOCKED and high <= 0
        if is_mask or _is_normalized(given) or (given.any() and (given == given.round()).all()):
            continue
        if len(np.unique(given)) <= min(_MOST_PIXEL_VALUES, given.size / 4) and given.ndim > 2:
            signals[spec.name] = low, high  # pixels, however they were normalized
        elif low >= 0:
            signals[spec.name] = 0, (1 if high <= 1 else np.inf)
        else:
            signals[spec.name] = -np.inf, (0 if high <= 0 else np.inf)
    return signals


def _is_normalized(array: Array) -> bool:
    """Whether it holds probabilities, their logarithms or unit vectors along some axis."""
    with np.errstate(over="ignore"):
        for terms in (array, np.exp(array), array**2):
            if any(np.allclose(terms.sum(axis), 1, atol=1e-3) for axis in range(array.ndim)):
                return True
    return False


def _changed(array: Array, factor: float, shift: float, bounds: tuple[float, float]) -> Array:
    """Zeros stay, since they may be padding."""
    moved = np.clip(array * factor + shift * array.std(), *bounds)
    return np.where(array == 0, array, moved).astype(array.dtype)
