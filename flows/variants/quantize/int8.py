"""Build the int8 variant: by the search, or by a named scheme."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from flows.builder_options import EVERY_OPERATOR, SEARCH
from flows.graph import onnx_files
from flows.graph.conv1d import use_2d_convolutions
from flows.graph.first_token import keep_first_token
from flows.graph.flash import LONG, use_flash_attention
from flows.graph.folding import fold_factors
from flows.graph.fusion import checked_rewrite, fuse
from flows.graph.layer_groups import NOTHING_TO_QUANTIZE, find_layer_groups
from flows.graph.packing import PACKED_ATTENTION, pack_tokens
from flows.graph.sessions import LEAN_CONFIG, count_kernels
from flows.job import Build, Built, Job
from flows.prepare.axes import BATCH
from flows.progress import log
from flows.variants.quantize import schemes
from flows.variants.quantize.budget import Budget
from flows.variants.quantize.calibrated import Calibrated, Plan, calibrate
from flows.variants.quantize.costs import slower_on
from flows.variants.quantize.equalize import equalize
from flows.variants.quantize.fidelity import FEWEST_SAMPLES, reference_samples, search_limits
from flows.variants.quantize.rescaled import gated, rescaled_samples, wide_calibration
from flows.variants.quantize.rewrite import write_plan
from flows.variants.quantize.search import Search, Trial
from flows.variants.quantize.weights import is_rotated
from registry.bundle.coverage import guarded_place
from registry.bundle.evidence import Candidate

_LISTED_LAYERS = 10
_MOST_TRIES = 3  # at the gate. Each spends some of the evaluation samples' independence


def build_int8(build: Build) -> Built:
    return _first_to_hold(build, _build(build))


def _first_to_hold(build: Build, built: Built) -> Built:
    """Climb the ladder for as long as a step fails on rescaled inputs."""
    built = gated(build, built)
    if built.wrong and built.more_exact:
        return built.more_exact(built.reason) or built
    return built


def _build(build: Build) -> Built:
    """Write folder/model.onnx. Only the calibration and search samples are looked at."""
    onnx, folder, job, threads, options = build.parent, build.folder, build.job, build.threads, build.options.quantize
    path = folder / "model.onnx"
    if options.recipe == EVERY_OPERATOR:
        if any(guarded_place(node.name) for node in onnx_files.load(onnx).graph):
            reason = f"{EVERY_OPERATOR} would clip the values that the module branches on. Choose another int8 recipe"
            return Built(None, reason=reason)
        schemes.quantize_every_operator(onnx, path, job.calibration, onnx_files.has_side_file(onnx))
        return Built(path, {"recipe": EVERY_OPERATOR, **count_kernels(path, {}, job.trace, threads)})

    model = onnx_files.load(onnx)
    if not find_layer_groups(model):
        return Built(None, reason=NOTHING_TO_QUANTIZE)
    searching = options.recipe == SEARCH
    samples = reference_samples(job)
    model, fusions = fuse(model, job.signature, job.trace, samples[:FEWEST_SAMPLES], threads)
    model, spared = checked_rewrite("a shorter last layer", model, keep_first_token, samples[:FEWEST_SAMPLES], threads)
    is_long = any(axis.opt >= LONG for axis in job.signature.axes.values())
    fusions |= spared
    if not is_long:  # long rows gain more from FlashAttention
        model, packed = pack_tokens(model, job.signature, job.trace, samples[:FEWEST_SAMPLES], threads)
        fusions |= packed
    log.info("  calibrating on %d samples", len(job.calibration))
    correlate = searching or schemes.SCHEMES[options.recipe].smoothquant
    if correlate:
        model = equalize(model, job.calibration, threads)
    groups = find_layer_groups(model)
    if searching:  # convolutions have a static kernel only
        needs_ranges = any(group.kind == "conv" for group in groups)
    else:
        needs_ranges = schemes.SCHEMES[options.recipe].mode == "static"
    calibration = wide_calibration(build) if needs_ranges else job.calibration
    calibrated = calibrate(model, groups, calibration, threads, correlate)
    if not calibrated.groups:
        return Built(None, reason=NOTHING_TO_QUANTIZE)

    def write(plan: Plan) -> ir.Model:
        calibrated.round_in_parallel(plan)
        written = use_2d_convolutions(fold_factors(write_plan(calibrated, plan)))
        return use_flash_attention(written) if is_long else written  # on short rows, the choice would cost time

    if not searching:
        plan = schemes.named_plan(calibrated, options.recipe, options.range_method)
        if not plan.modes:
            return Built(None, reason=f"{options.recipe} int8 does not quantize convolutions; try static")
        onnx_files.save(write(plan), path)
        return _described(build, calibrated, options.recipe, plan, fusions)

    budget = Budget(calibrated, options.budget)
    limits = search_limits(job, build.tolerance, reference_samples(job, budget.samples, samples))
    rescaled = rescaled_samples(build, job.search)
    search = Search(calibrated, limits, rescaled, job.typical, write, _takes_batches(job), options, budget, path)
    best = search.run()
    if best.fidelity is None:
        path.unlink()
        return Built(None, reason=f"no candidate ran: {best.failure}")
    return _offered(build, search, best, fusions, refused={})


def _described(build: Build, calibrated: Calibrated, name: str, plan: Plan, fusions: Mapping[str, int]) -> Built:
    """The plan that the folder holds."""
    path = build.folder / "model.onnx"
    kernels = count_kernels(path, LEAN_CONFIG, build.job.trace, build.threads)
    if rotations := sum(map(is_rotated, plan.modes.values())):  # they are products, but not the model's own
        kernels |= {"rotations": rotations, "float_matmuls": max(kernels.get("float_matmuls", 0) - rotations, 0)}
    settings = {"recipe": name, **_plan_settings(calibrated, plan), "fusions": fusions, **kernels}
    slower, packs = slower_on(calibrated, plan), PACKED_ATTENTION in fusions
    return Built(path, settings, session_config=LEAN_CONFIG, slower_on=slower, packs_tokens=packs)


def _offered(
    build: Build, search: Search, chosen: Trial, fusions: Mapping[str, int], refused: Mapping[int, str]
) -> Built:
    """One step of the ladder. `refused` has the gate's reason for each earlier step, by its place among the trials."""

    place, tries = search.trials.index(chosen), len(refused) + 1

    def more_exact(why: str) -> Built | None:
        trial = search.more_exact(chosen)
        if trial is None:
            return None
        return _first_to_hold(build, _offered(build, search, trial, fusions, {**refused, place: why}))

    built = _described(build, search.calibrated, chosen.name, chosen.plan, fusions)
    earlier = f"try {tries} at the gate, which failed each less exact candidate" if refused else ""
    candidates = []
    for index, trial in enumerate(search.trials):
        candidates.append(_candidate(trial, trial is chosen, refused.get(index)))
    return replace(
        built,
        settings={**built.settings, **_search_settings(search), "gate_tries": tries},
        reason="; ".join(filter(None, (_remark(build.job, search, chosen), earlier))),
        candidates=candidates,
        more_exact=more_exact if tries < _MOST_TRIES else None,
    )


def _takes_batches(job: Job) -> bool:
    """Whether one call may hold rows, or chunks of a stream, that must not affect each other."""
    batch = job.signature.axes.get(BATCH)
    if job.has_independent_parts or (batch and batch.max > 1):
        return True
    return any(spec.shape[0] != 1 for spec in job.signature.inputs if spec.shape)


def _plan_settings(calibrated: Calibrated, plan: Plan) -> dict[str, Any]:
    dense = [group for group in calibrated.groups if group.kind == "dense" and plan.mode(group) != "fp32"]
    strengths = [calibrated.smoothing(group, plan.mode(group), plan.smoothquant).strength for group in dense]
    return {
        "layers": schemes.count_modes(calibrated.groups, plan),
        "int8_tables": sum(group.kind == "table" and plan.mode(group) != "fp32" for group in calibrated.groups),
        "smoothing_strengths": sorted(set(strengths) - {0}),
        "calibration_method": plan.method,
        "calibration_samples": len(calibrated.samples),
    }


def _search_settings(search: Search) -> dict[str, Any]:
    budget = search.budget
    settings: dict[str, Any] = {"search_seconds": round(budget.spent, 1), "search_cut_short": budget.ran_out}
    errors = {group: max(by_mode.values()) for group, by_mode in search.sensitivity.items()}
    total = sum(errors.values())
    if total:
        ranked = sorted(errors.items(), key=lambda item: -item[1])[:_LISTED_LAYERS]
        settings["most_sensitive"] = {group.label: round(error / total, 3) for group, error in ranked}
    return settings


def _candidate(trial: Trial, chosen: bool, refusal: str | None) -> Candidate:
    fidelity = trial.fidelity
    near = fidelity is not None and fidelity.share <= 1 < fidelity.expected_share
    note = "within the limits, but with no margin" if near else trial.failure
    return Candidate(
        name=trial.name,
        parity=fidelity.parity if fidelity else None,
        agreement=fidelity.agreement if fidelity else None,
        latency_ms=trial.milliseconds,
        size=trial.size,
        meets_bar=trial.expected_share <= 1 or (near and chosen),
        chosen=chosen,
        note=f"it failed the gate: {refusal}" if refusal else note,
    )


def _remark(job: Job, search: Search, chosen: Trial) -> str:
    if chosen.fidelity and chosen.fidelity.share > 1:
        count, ran_out = len(search.trials), search.budget.ran_out
        advice = "raise --int8-budget or int8_budget=" if ran_out else "loosen int8's tolerance to serve it"
        return f"none of {count} candidates met the limits in the search, and this is the nearest: {advice}"
    if job.search_saw_metric and any(trial.fidelity and trial.fidelity.metric_fell for trial in search.trials):
        return "the metric chose among the candidates, which flatters its score: give the recipe a search_metric"
    return ""
