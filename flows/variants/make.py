"""Build one variant from its parent and measure it. An export and `build-engine` both do it here, with no torch."""

import gc
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from flows.builder_options import BuildOptions
from flows.failures import naming_the_graph
from flows.graph.sessions import open_for_timing
from flows.job import Build, Built, Jobs
from flows.progress import log, step
from flows.variants.engine.build import check_profile, engine_notes, missing_runtime
from flows.variants.runtimes import oldest_runtime
from flows.variants.table import VARIANTS, spec_of, with_parents
from registry.bundle.evidence import Tolerance
from registry.bundle.files import describe_folder
from registry.bundle.manifest import Manifest, Part, Variant
from registry.devices.engines import plugin_paths
from registry.devices.hardware import cpu_quota
from registry.devices.machine import this_machine
from registry.devices.nvidia import nvidia_gpus
from registry.evidence.evaluation import Evaluation
from registry.evidence.here import measure_on, placements_here
from registry.faults import raise_if_host_fault
from registry.measuring.busy import free_threads
from registry.tasks.runner import Runner
from registry.tensors import Run

Result = TypeVar("Result", bound=Built | None)


def buildable(asked: Sequence[str], manifest: Manifest, options: BuildOptions) -> tuple[list[str], list[str]]:
    """The variants to build, parents first, and a note for what cannot be built here."""
    check_profile([graph.signature for graph in manifest.graphs.values()], options.engine)
    others = [name for name in asked if VARIANTS[name].kind != "engine"]
    if len(others) == len(asked):
        return with_parents(asked), []
    if why := missing_runtime(options.engine):
        return with_parents(others), [f"There is no engine: {why}"]
    return with_parents(asked), engine_notes(options.engine)


def make_variant(
    name: str,
    root: Path,
    done: Mapping[str, Variant],
    jobs: Jobs,
    evaluation: Evaluation,
    tolerances: Mapping[str, Tolerance],
    options: BuildOptions,
) -> Variant:
    """`tolerances` are by graph. A build that raises gives a failed variant, unless it is that of `onnx`."""
    spec, manifest = spec_of(name), evaluation.manifest
    assert spec is not None
    variant = Variant(parent=spec.parent, kind=spec.kind, precision=spec.precision, status="failed")
    if not tolerances:
        return variant.replace(reason=f"not built, because the task {manifest.task} has no limits for {spec.precision}")
    blank, parent = variant.replace(tolerance=next(iter(tolerances.values()))), done[spec.parent]
    if parent.status != "passed":
        return blank.replace(reason=f"not built, because its parent {spec.parent} failed")
    built = {}
    for graph, job in jobs.items():
        build = Build(
            parent=root / (parent.parts.get(graph, Part()).model or ""),
            folder=root / name / manifest.prefix(graph, "/"),
            job=replace(job, runner_with=_among_fp32(graph, root, done, evaluation)),
            tolerance=tolerances[graph],
            options=options,
            threads=free_threads(evaluation.threads or cpu_quota()),  # a builder's races mean nothing if threads wait
            golden=evaluation.golden.samples[graph],
            onnx=root / str(done["onnx"].parts[graph].model) if "onnx" in done else None,
        )
        build.folder.mkdir(parents=True)
        with step(f"Building {manifest.prefix(graph, ' in ')}{name}"), naming_the_graph(graph, jobs):
            built[graph] = _guarded(name, build.folder, partial(spec.build, build))
    draft: _Draft | None = _Draft(name, root, manifest, blank, parent, tolerances, built)
    while draft:
        measured = draft.without_broken_graphs()
        variant = _measured_at_its_quickest(name, root, measured.variant(), evaluation, options)
        draft = measured.more_exact(variant) or measured.leaving_as_parent(_failures_by_graph(variant))
    return measured.with_reasons(variant)


@dataclass(frozen=True)
class _Draft:
    """A variant's graphs as they are built so far. Each change returns a new draft, to be measured in its turn."""

    name: str
    root: Path
    manifest: Manifest
    blank: Variant
    parent: Variant
    tolerances: Mapping[str, Tolerance]
    built: Mapping[str, Built]
    left: frozenset[str] = frozenset()  # the graphs that have their parent's part

    def variant(self) -> Variant:
        parts, files = {}, list(describe_folder(self.root, self.root / self.name))
        for graph, result in self.built.items():
            if graph in self.left:
                parts[graph] = self.parent.parts[graph]
                files += self.parent.files_of(graph)
            else:
                parts[graph] = _part(self.root, result, self.tolerances[graph])
        variant = self.blank.replace(parts=parts, files=tuple(files))
        if variant.is_built and variant.kind == "onnx":
            models = [self.root / str(part.model) for part in parts.values()]
            return variant.replace(oldest_runtime=oldest_runtime(*models))
        return variant

    def more_exact(self, measured: Variant) -> "_Draft | None":
        """Ask the builders for another try: those of the graphs that failed, or all if only whole answers did."""
        if measured.status != "failed" or not measured.evidence or measured.evidence[0].parity is None:
            return None
        finer = {}
        for graph, why in (_failures_by_graph(measured) or dict.fromkeys(self.built, measured.reason)).items():
            if ask := self.built[graph].more_exact:
                label, folder = self.manifest.prefix(graph, " in ") + self.name, self._folder(graph)
                with step(f"Looking for a more exact {label}, since {why}"):
                    if found := _guarded(self.name, folder, partial(ask, why)):
                        finer[graph] = found
        return replace(self, built={**self.built, **finer}) if finer else None

    def without_broken_graphs(self) -> "_Draft":
        broken = {graph: result.reason for graph, result in self.built.items() if result.wrong or not result.model}
        return self.leaving_as_parent(broken) or self

    def leaving_as_parent(self, failures: Mapping[str, str]) -> "_Draft | None":
        """Give the graphs that failed their parent's part, as long as another graph keeps its own."""
        failed = failures.keys() - self.left
        if not failed or self.name == "onnx" or self.blank.kind != "onnx" or failed | self.left == self.built.keys():
            return None
        built = dict(self.built)
        for graph in failed:
            built[graph] = Built(None, reason=f"it is left as {self.blank.parent}, since {failures[graph]}")
            shutil.rmtree(self._folder(graph), ignore_errors=True)
        return replace(self, built=built, left=self.left | failed)

    def with_reasons(self, variant: Variant) -> Variant:
        reasons = [self.manifest.prefix(graph, ": ") + one.reason for graph, one in self.built.items() if one.reason]
        if any(result.wrong for result in self.built.values()):
            return variant.replace(status="failed", reason="; ".join(reasons))
        return variant.replace(reason="; ".join(filter(None, (variant.reason, *reasons))))

    def _folder(self, graph: str) -> Path:
        return self.root / self.name / self.manifest.prefix(graph, "/")


def _among_fp32(graph: str, root: Path, done: Mapping[str, Variant], evaluation: Evaluation) -> Callable[[Run], Runner]:
    """For a search that answers whole cases. The other graphs run as `onnx`, which is quicker than torch."""

    def runner_with(run: Run) -> Runner:
        runs = {graph: run}
        for name, part in done["onnx"].parts.items():
            if name != graph:
                runs[name] = open_for_timing(root / str(part.model), evaluation.threads, part.session_config)
        return evaluation.runner(runs)

    return runner_with


def _guarded(name: str, folder: Path, build: Callable[[], Result]) -> Result | Built:
    try:
        return build()
    except Exception as error:
        raise_if_host_fault(error)
        if name == "onnx":
            raise
        log.debug("Building %s raised", name, exc_info=True)
        shutil.rmtree(folder)
        return Built(None, reason=f"the build stopped with {type(error).__name__}: {str(error)[:500]}")
    finally:
        gc.collect()  # graphs are cyclic and hold the weights; the next step needs that memory


def _part(root: Path, built: Built, tolerance: Tolerance) -> Part:
    return Part(
        model=built.model.relative_to(root).as_posix() if built.model else None,
        tolerance=tolerance,
        settings=dict(built.settings),
        session_config=dict(built.session_config),
        candidates=tuple(built.candidates),
        needs=built.needs,
        coverage=built.coverage,
        only_values=dict(built.only_values),
        slower_on=built.slower_on,
        packs_tokens=built.packs_tokens,
    )


def _failures_by_graph(variant: Variant) -> dict[str, str]:
    failures = {}
    for graph in variant.parts:
        if variant.evidence and (reasons := variant.evidence[0].of_graph(graph).reasons):
            failures[graph] = "; ".join(reasons)
    return failures


def _measured_at_its_quickest(
    name: str, root: Path, variant: Variant, evaluation: Evaluation, options: BuildOptions
) -> Variant:
    """A variant that exists for its speed takes the task's quicker options, unless it fails with them."""
    spec, quicker = spec_of(name), evaluation.task.quicker(evaluation.manifest.task_options)
    if spec and spec.only_if_faster and quicker and variant.is_built:
        measured = _measured(name, root, variant.replace(task_options=dict(quicker)), evaluation, options)
        named = " and ".join(f"the {option.replace('_', ' ')}" for option in quicker)
        if measured.status == "passed":
            return measured.replace(reason=f"measured and served with {named}")
        log.info("  It goes without %s, with which %s.", named, measured.reason)
    return _measured(name, root, variant, evaluation, options)


def _measured(name: str, root: Path, variant: Variant, evaluation: Evaluation, options: BuildOptions) -> Variant:
    """The first evidence decides: the CPU's for an ONNX variant, the GPU's for an engine."""
    if not variant.is_built:
        return variant
    plugins = plugin_paths(options.engine.plugins)
    with step(f"Measuring {name}"):
        placements, skipped = placements_here(evaluation.manifest, variant, this_machine(), plugins=plugins)
        measured = measure_on(placements, root, variant, evaluation)
    if variant.engine and skipped and not nvidia_gpus():  # no package would help
        skipped = ["there is no NVIDIA GPU here to run it"]
    if not measured.evidence:
        why = "; ".join(reason.rstrip(".") for reason in (*skipped, *measured.skipped))
        return variant.replace(status="unverified", reason=f"{why}. Run `ortship verify` on the target host.")
    first = measured.evidence[0]
    return variant.replace(status=first.status, reason="; ".join(first.reasons), evidence=measured.evidence)
