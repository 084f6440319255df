"""From a recipe to a registered version. Start reading here."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, SupportsIndex

from flows.failures import naming_the_graph
from flows.garbage import only_new_objects_collected
from flows.job import Jobs
from flows.prepare import describe_source, prepare, untouched_random_state
from flows.prepare.chain import as_recipes, shipped_files, source_of
from flows.prepare.private import without_user_data
from flows.progress import log, step
from flows.publish.assets import checked_files
from flows.publish.register import check_name, keep_evidence, publish
from flows.publish.reuse import KEY_TAG, find_version, work_key
from flows.publish.tracking import export_run
from flows.recipe import Recipe, Recipes, lead_of
from flows.settings import Settings, check_tolerances, settings_from
from registry.bundle.manifest import Manifest
from registry.errors import BundleError, GateError, HostError, InputError, RegistryError
from registry.faults import describe_fault, is_gpu_fault, is_host_fault, is_out_of_memory
from registry.storage.opening import open_bundle
from registry.storage.store import Store
from registry.storage.store_errors import StoreDiskError


@dataclass(frozen=True)
class Exported:
    name: str
    version: int
    manifest: Manifest
    reused: bool  # the same work was already registered under this name
    report: Mapping[str, object]


def export(recipe: Recipe | Recipes, name: str, *, step: int | None = None, **options: Any) -> Exported:
    """Build, measure and register one version of `name`. `step` is the training step; see docs/export.md for options.

    A dict of recipes gives a version with a graph for each, which is promoted and loaded as one.
    Raises GateError, and registers nothing, where the fp32 ONNX or a variant in `require` does not pass.
    """
    if not isinstance(step, SupportsIndex | None):
        raise InputError(f"step must be a whole number, not {step!r}.")
    recipes = as_recipes(recipe)
    if step is not None:
        for graph, one in recipes.items():
            recipes[graph] = one.with_source(describe_source(one).replace(step=int(step)))
    return run(recipes, name, settings_from(options))


def run(given: Recipe | Recipes, name: str, settings: Settings) -> Exported:
    check_name(name)
    with untouched_random_state(), _failing_on_host_faults():
        recipes, jobs = _prepared(as_recipes(given), settings)
        store, key, report = Store(), work_key(recipes, jobs, settings), lead_of(recipes).provenance.report
        if settings.reuse and (version := find_version(store, name, key)):
            try:
                bundle = open_bundle(f"models:/{name}/{version}", store=store)
                bundle.check_stored()
                if shortfall := _shortfall(bundle.manifest, settings):
                    raise GateError(f"{shortfall}. That is the evidence of {bundle.label}, which is the same work.")
                return Exported(name, version, bundle.manifest, reused=True, report=report)
            except BundleError as error:
                log.warning("The same work was registered, but is damaged and is done again. %s", error)
        from flows.bundling import build_bundle  # slow to import, and reused work does without

        workspace = tempfile.TemporaryDirectory(prefix="ortship-", ignore_cleanup_errors=True)
        with export_run(store, name, _parameters(recipes, settings)) as run_id, workspace as folder:
            with only_new_objects_collected():
                manifest = build_bundle(Path(folder), recipes, jobs, settings)
            if shortfall := _shortfall(manifest, settings):
                keep_evidence(store, run_id, manifest)
                raise GateError(f"{shortfall}. Nothing was registered; the evidence is in MLflow run {run_id}.")
            with step(f"Registering {name}"):
                version = publish(store, run_id, Path(folder), name, tags={KEY_TAG: key})
    return Exported(name, version, manifest, reused=False, report=report)


def _prepared(given: Recipes, settings: Settings) -> tuple[Recipes, Jobs]:
    recipes, jobs = {}, {}
    for name, recipe in given.items():
        with naming_the_graph(name, given):
            for tolerances in (recipe.tolerances, settings.tolerances):
                check_tolerances(tolerances, recipe.task.name)
            job = prepare(recipe)
            if not settings.user_text:
                recipe, job = without_user_data(recipe, job)
            recipes[name], jobs[name] = replace(recipe, files=checked_files(recipe.files)), job
    checked_files(shipped_files(recipes))
    return recipes, jobs


def _shortfall(manifest: Manifest, settings: Settings) -> str:
    """Why the bundle must not become a version, or nothing."""
    if not manifest.passed:
        return f"The ONNX export does not match the checkpoint: {manifest.variants['onnx'].reason.rstrip('.')}"
    for name in settings.require:
        variant = manifest.variants.get(name)
        if variant is None:
            return f"{name} is required, and was not built"
        if variant.status != "passed":
            return f"{name} is required, and its status is {variant.status}: {variant.reason.rstrip('.')}"
    return ""


@contextlib.contextmanager
def _failing_on_host_faults() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        explained = isinstance(error, RegistryError) and not isinstance(error, HostError)
        if explained or isinstance(error, StoreDiskError) or not is_host_fault(error):
            raise
        cause = str(error).rstrip(".") if isinstance(error, HostError) else describe_fault(error)
        raise HostError(f"{cause}. Nothing was registered. {_way_out(error)}, and export again.") from error


def _way_out(fault: Exception) -> str:
    if is_out_of_memory(fault):
        return "Free some memory"
    if is_gpu_fault(fault):
        return "Run `ortship doctor`, fix what it reports"
    return f"Check the room in {tempfile.gettempdir()} (TMPDIR)"


def _parameters(recipes: Recipes, settings: Settings) -> dict[str, object]:
    source = source_of(recipes).model_dump(exclude_none=True)
    chosen = {"variants": ",".join(settings.variants), "int8_recipe": settings.quantize.recipe}
    chosen |= {f"source.{key}": value for key, value in source.items()}
    return {**lead_of(recipes).provenance.parameters, **chosen}
