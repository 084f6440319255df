"""Build the mobile variant. Only the calibration and search samples steer it."""

import gc
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from flows.graph import onnx_files
from flows.graph.editor import Editor
from flows.graph.fusion import fuse
from flows.graph.layer_groups import NOTHING_TO_QUANTIZE, find_layer_groups
from flows.graph.sessions import LEAN_CONFIG
from flows.job import Build, Built
from flows.progress import log
from flows.variants.mobile.fold import fold_time
from flows.variants.mobile.forms import ByForm, Forms, expected_errors, form_costs, plain_form, write_form, write_forms
from flows.variants.mobile.search import find_cheapest, mixes_from_cheapest
from flows.variants.quantize.budget import Budget
from flows.variants.quantize.calibrated import Calibrated, Plan, calibrate
from flows.variants.quantize.fidelity import Fidelity, SearchLimits, reference_samples, search_limits
from flows.variants.quantize.mixes import total
from flows.variants.quantize.mixing import group_errors
from flows.variants.quantize.rescaled import Rescaled, fidelity_with, gated, rescaled_samples
from registry.bundle.evidence import Candidate
from registry.bundle.golden import Sample
from registry.devices.session import open_session
from registry.tasks.flow import task as flow
from registry.tasks.flow.rollout import rollout_of

_SHARE_OF_TIME = 0.3  # of the search's budget, for ranking the layer groups


@dataclass(frozen=True)
class _Attempt:
    forms: Forms
    folder: Path
    size: int
    fidelity: Fidelity

    @property
    def layers(self) -> dict[str, int]:
        return dict(sorted(Counter(form for group, form in self.forms.items() for _ in group.layers).items()))

    @property
    def name(self) -> str:
        return ", ".join(f"{count} {form}" for form, count in self.layers.items())


def build_mobile(build: Build) -> Built:
    job, threads, budget = build.job, build.threads, build.options.quantize.budget
    model, trace, tables = onnx_files.load(build.parent), job.trace, 0
    whole_bytes = onnx_files.weight_bytes(model)
    only_values = {}
    if job.task is flow.TASK:
        rollout = rollout_of(job.task_options)
        trace = {**trace, rollout.time: np.zeros_like(trace[rollout.time])}
        model, tables = fold_time(model, rollout, trace, threads)
        only_values = {rollout.time: tuple(rollout.times.tolist())} if tables else {}
    folded_bytes = whole_bytes - onnx_files.weight_bytes(model)
    samples = reference_samples(job)
    model, fusions = fuse(model, job.signature, trace, samples, threads)
    log.info("  calibrating on %d samples", len(job.calibration))
    calibrated = calibrate(model, find_layer_groups(model), job.calibration, threads)
    if not calibrated.groups:
        return Built(None, reason=NOTHING_TO_QUANTIZE)
    costs = form_costs(calibrated)
    samples = reference_samples(job, Budget(calibrated, budget).samples, samples)
    with tempfile.TemporaryDirectory(prefix="ortship-", dir=build.folder.parent, ignore_cleanup_errors=True) as scratch:
        trials = _search(build, calibrated, costs, search_limits(job, build.tolerance, samples), Path(scratch))
        passing = [trial for trial in trials if trial.fidelity.expected_share <= 1]
        if passing:
            best = min(passing, key=lambda trial: total(costs, trial.forms))
        else:
            best = min(trials, key=lambda trial: trial.fidelity.expected_share)
        for file in best.folder.iterdir():
            file.replace(build.folder / file.name)
    built = Built(
        build.folder / "model.onnx",
        {"layers": best.layers, "time_tables": tables, "folded_bytes": folded_bytes, "fusions": fusions},
        session_config=LEAN_CONFIG,
        candidates=[_candidate(trial, chosen=trial is best) for trial in trials],
        only_values=only_values,
    )
    return gated(build, built)


def _search(build: Build, calibrated: Calibrated, costs: ByForm, limits: SearchLimits, scratch: Path) -> list[_Attempt]:
    trials: list[_Attempt] = []
    rescaled = rescaled_samples(build, build.job.search)

    def attempt(forms: Forms) -> float:
        trial = next((trial for trial in trials if trial.forms == forms), None)
        if trial is None:
            trial = _measure(build, calibrated, forms, limits, rescaled, scratch / str(len(trials)))
            trials.append(trial)
            gc.collect()  # graphs are cyclic and hold the weights
        return trial.fidelity.expected_share

    plain = {group: plain_form(calibrated, group) for group in calibrated.groups}
    share = attempt(plain)
    if share > 0:  # else there is no limit that the search can judge, and nothing would stop 4 bits
        errors = _errors(calibrated, plain, limits.samples, build.options.quantize.budget * _SHARE_OF_TIME)
        find_cheapest(mixes_from_cheapest(errors, costs), total(errors, plain), share, attempt)
    return trials


def _measure(
    build: Build, calibrated: Calibrated, forms: Forms, limits: SearchLimits, rescaled: Rescaled, folder: Path
) -> _Attempt:
    # ONNX Runtime holds a single file's weights twice, and those of a side file once.
    onnx_files.save(write_forms(calibrated, forms), folder / "model.onnx", weights_apart=True)
    session = open_session(folder / "model.onnx", threads=build.threads, config=LEAN_CONFIG)
    fidelity = fidelity_with(rescaled, session.run, limits)
    trial = _Attempt(forms, folder, sum(file.stat().st_size for file in folder.iterdir()), fidelity)
    verdict = "meets the limits" if fidelity.expected_share <= 1 else "fails, or leaves no margin on the limits"
    worst = fidelity.parity.rel_l2_worst
    log.info("  %s: %.3g MB, worst relative L2 %.3g; %s", trial.name, trial.size / 1e6, worst, verdict)
    return trial


def _errors(calibrated: Calibrated, plain: Forms, samples: Sequence[Sample], seconds: float) -> ByForm:
    """Measure each layer group alone in its plain form, on the judged outputs, and predict its other forms."""
    log.info("  ranking %d groups of layers by their effect on the outputs", len(plain))
    editor = Editor(calibrated.model)
    editor.model.graph.outputs.clear()
    editor.model.graph.outputs.extend(editor.values[name] for name in samples[0].outputs)
    measured = group_errors(
        replace(calibrated, model=editor.finish()),
        Plan(dict.fromkeys(plain, "per-token")),  # it only names the layer groups
        lambda editor, calibrated, _, group: write_form(editor, calibrated, group, plain[group]),
        [sample.inputs for sample in samples],
        seconds,
    )
    return {group: expected_errors(calibrated, group, error) for group, error in measured.items()}


def _candidate(trial: _Attempt, chosen: bool) -> Candidate:
    meets_bar = trial.fidelity.expected_share <= 1
    return Candidate(name=trial.name, parity=trial.fidelity.parity, size=trial.size, meets_bar=meets_bar, chosen=chosen)
