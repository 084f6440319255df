"""Try each exporter in turn, and keep the first graph that matches the module."""

import gc
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from flows.builder_options import EXPORTERS, OLDEST_OPSET
from flows.graph import onnx_files
from flows.graph.editor import opset_of
from flows.graph.sessions import LEAN_CONFIG, open_for_timing
from flows.graph.tidy import tidy, use_oldest_format
from flows.graph.transposes import shield_transposes
from flows.job import Build, Built, Job
from flows.prepare.axes import axes_of, sizes_of
from flows.prepare.flat import Flat
from flows.prepare.noise_in_onnx import lift_noise, refuse_random
from flows.progress import log
from flows.variants.exporter import advice, check
from flows.variants.exporter.coverage import ProbeTally, coverage_of, with_sizes_near
from flows.variants.exporter.diverging import first_diverging_layer
from flows.variants.exporter.guards import Findings
from flows.variants.exporter.tracing import quiet, trace
from registry.bundle.coverage import Coverage
from registry.bundle.golden import Sample
from registry.bundle.signature import shape_label
from registry.devices.session import open_session
from registry.errors import ExportError, InputError, RegistryError
from registry.faults import raise_if_host_fault
from registry.measuring.timer import TIE, race

DEFAULT_OPSET = 18
_FEWEST_SHAPES = 4


@dataclass(frozen=True)
class _Attempt:
    exporter: str
    folder: Path | None  # None where no file came of it
    problem: str = ""
    guarded_at: Sequence[str] = ()
    coverage: Coverage | None = None
    advice: str = ""
    only_rounding: bool = False
    caveat: str = ""  # where it differs on an input that has no agreed answer

    @property
    def rank(self) -> tuple[bool, ...]:
        """The lowest is the best."""
        return bool(self.problem), self.folder is None, not self.only_rounding, bool(self.caveat)


def build_onnx(build: Build) -> Built:
    """Write folder/model.onnx, and keep the session settings that measure faster for it."""
    built = _export(build)
    if built.model is None or built.wrong or onnx_files.has_side_file(built.model):
        return built  # a model with a side file is so wide that its time goes to matrix products, either way
    runs = [open_for_timing(built.model, build.threads, config) for config in ({}, LEAN_CONFIG)]
    stock, lean = race(runs, build.job.typical)
    return replace(built, session_config=LEAN_CONFIG) if lean * TIE < stock else built


def _export(build: Build) -> Built:
    job, folder, exporter, opset = build.job, build.folder, build.options.exporter, build.options.opset
    if opset is not None and opset not in range(OLDEST_OPSET, onnx.defs.onnx_opset_version() + 1):
        raise InputError(f"The opset must be from {OLDEST_OPSET} to {onnx.defs.onnx_opset_version()}, not {opset!r}.")
    folder.mkdir(parents=True, exist_ok=True)
    if not build.golden:
        build = replace(build, golden=[Sample(feeds, job.reference(feeds)) for feeds in job.evaluation])
    if isinstance(job.module, Path):
        built = _adopt(job, job.module, folder / "model.onnx", opset)
        run, tally = open_session(folder / "model.onnx").run, ProbeTally()
        mismatch = check.on_probes(run, job, build.tolerance, tally, whole_range=False)
        coverage = None if mismatch else coverage_of(run, job, build.golden, tally, guarded=False)
        return replace(built, coverage=coverage)
    opset = opset or DEFAULT_OPSET
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch:
        attempts, findings = [], Findings()  # what torchscript finds guides the probes of dynamo's graph too
        for name in [exporter] if exporter else EXPORTERS:
            attempts.append(_attempt(build, name, opset, Path(scratch) / name, findings))
            if not (attempts[-1].problem or attempts[-1].caveat):
                break
            log.info("  %s: %s", name, attempts[-1].problem or attempts[-1].caveat)
        problems = [f"{attempt.exporter}: {attempt.problem}" for attempt in attempts if attempt.problem]
        kept = min(attempts, key=lambda attempt: attempt.rank)
        if kept.problem and build.options.opset is None and (later := advice.later_opset(problems)):
            log.info("  trying opset %d", later)
            return _export(replace(build, options=replace(build.options, opset=later)))
        if kept.folder is None:
            why = ". ".join([*problems, advice.on_no_graph(job)])
            raise ExportError(f"The module could not be exported at opset {opset}. {why}.")
        for file in kept.folder.glob("model.onnx*"):
            shutil.move(file, folder / file.name)
    settings: dict[str, object] = {"exporter": kept.exporter, "opset": opset}
    if kept.problem:
        return Built(folder / "model.onnx", settings, reason=". ".join([*problems, kept.advice]), wrong=True)
    if problems:
        settings["passed_over"] = problems
    warnings = []
    if kept.caveat:
        warnings.append(f"The evidence covers no row that is all padding, so send none: {kept.caveat}.")
    if kept.guarded_at:
        warnings.append(
            f"The graph holds only the path that was traced at {'; '.join(kept.guarded_at[:5])}. An input that takes "
            f"another gets an InputError.{advice.on_other_paths(job)}"
        )
    if warnings:
        settings["warnings"] = warnings
    return Built(folder / "model.onnx", settings, coverage=kept.coverage)


def _attempt(build: Build, exporter: str, opset: int, folder: Path, findings: Findings) -> _Attempt:
    folder.mkdir()
    try:
        _write(build.job, exporter, opset, folder, findings)
    except Exception as error:  # an exporter can raise anything
        raise_if_host_fault(error)
        log.debug("%s raised", exporter, exc_info=True)
        return _Attempt(exporter, None, advice.describe_error(build.job, error))
    finally:
        gc.collect()  # graphs are cyclic and hold the weights
    try:
        return _checked(build, exporter, folder, findings)
    except RegistryError as error:
        raise_if_host_fault(error)
        return _Attempt(exporter, None, str(error).replace(str(folder), "")[:400].rstrip("."))


def _write(job: Job, exporter: str, opset: int, folder: Path, findings: Findings) -> None:
    with trace(job, exporter, opset, folder, findings) as model:
        if opset_of(model) != opset:
            raise ExportError(f"it wrote opset {opset_of(model)}, not {opset}")
        tidy(model, job.signature)
        refuse_random(model)
        shield_transposes(model)
        use_oldest_format(model)
        onnx_files.save(model, folder / "model.onnx")


def _checked(build: Build, exporter: str, folder: Path, findings: Findings) -> _Attempt:
    job, samples, tolerance = with_sizes_near(build.job, findings.thresholds), build.golden, build.tolerance
    assert isinstance(job.module, Flat)
    attempt = _Attempt(exporter, folder, guarded_at=() if exporter == "dynamo" else findings.guarded_at)
    model, tally, fixed_at = folder / "model.onnx", ProbeTally(), findings.places
    session = open_session(model, threads=build.threads)
    may_branch = bool(fixed_at) or exporter == "dynamo"  # dynamo does not say which sizes it fixed
    if onnx_files.has_side_file(model):  # slow to run, and the pipeline measures every sample anyway
        one_for_each_shape = {shape_label(job.signature, sample.inputs): sample for sample in samples}
        samples = sorted(one_for_each_shape.values(), key=lambda sample: sample.size)
        if job.is_built_in:  # Nearly every batch of texts has a shape of its own.
            samples = _at_the_ends(job, samples)
        elif not may_branch and len(samples) > _FEWEST_SHAPES:
            samples.pop()  # the largest can take longer than all the rest, and no other path is left for it to show
    mismatch = check.on_samples(session.run, job, samples, tolerance)
    mismatch = mismatch or check.on_probes(session.run, job, tolerance, tally, whole_range=may_branch)
    if mismatch is None:
        coverage = coverage_of(session.run, job, samples, tally, guarded=bool(attempt.guarded_at))
        return replace(attempt, coverage=coverage, caveat=str(check.on_empty_row(session.run, job, tolerance) or ""))
    parts, only_rounding = [str(mismatch)], advice.is_rounding(job, mismatch)
    if not (mismatch.raised or only_rounding):
        layer = first_diverging_layer(job.module, model, job.trace, mismatch.feeds)
        if layer:
            parts.append(f"the first layer that diverges is {layer}")
    if fixed_at and not (only_rounding or mismatch.guarded):
        parts.append(f"a tensor became a Python value at {'; '.join(fixed_at[:3])}")
    way_out = advice.on_mismatch(session.run, job, mismatch, fixed_at)
    return replace(attempt, problem="; ".join(parts), advice=way_out, only_rounding=only_rounding)


def _at_the_ends(job: Job, ordered: Sequence[Sample]) -> list[Sample]:
    """The few smallest samples, and for each axis the smallest at either end of its range. They come by size."""
    axes = axes_of(job.signature)
    kept = set(range(min(_FEWEST_SHAPES, len(ordered))))
    for axis in job.signature.axes:
        sizes = [sizes_of(axes, sample.inputs)[axis] for sample in ordered]
        kept |= {sizes.index(min(sizes)), sizes.index(max(sizes))}
    return [ordered[index] for index in sorted(kept)]


def _adopt(job: Job, source: Path, target: Path, opset: int | None) -> Built:
    """Write the user's own file, tidied. The pipeline measures the result against the original."""
    from onnxscript import version_converter

    model = onnx_files.load(source)
    lift_noise(model)
    wanted = opset or (DEFAULT_OPSET if opset_of(model) < OLDEST_OPSET else opset_of(model))
    try:
        _merge_repeated_nodes(model)
        tidy(model, job.signature)
        if opset_of(model) != wanted:
            with quiet():
                version_converter.convert_version(model, wanted, fallback=True)
            if opset_of(model) == wanted:
                use_oldest_format(model)
    except Exception as error:
        raise_if_host_fault(error)
        raise ExportError(f"{source.name} could not be rewritten: {advice.describe_error(job, error)}.") from error
    if opset and opset_of(model) != opset:
        way_out = "Leave out --opset (in Python, opset=)."
        raise ExportError(f"{source.name} has opset {opset_of(model)} and cannot be converted to {opset}. {way_out}")
    onnx_files.save(model, target)
    return Built(target, {"reference": source.name, "opset": opset_of(model)})


def _merge_repeated_nodes(model: ir.Model) -> None:
    """Tidying takes time with the square of the nodes, and most of a traced file's are repeated constants and sizes."""
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.LiftSubgraphInitializersToMainGraphPass()(model)
    passes.DeduplicateInitializersPass()(model)
    passes.CommonSubexpressionEliminationPass()(model)
