"""Write a bundle: run the checkpoint, then build and measure each variant."""

import contextlib
from dataclasses import replace
from pathlib import Path

import registry
from flows.job import Jobs
from flows.prepare.chain import metric_data_of, notes_of, shipped_files, source_of
from flows.prepare.isolation import torch_threads
from flows.prepare.on_gpu import reference_on_gpu
from flows.prepare.reference import evaluate_checkpoint, golden_to_store, ready_to_quantize, store_checkpoint
from flows.progress import log
from flows.publish.assets import write_files
from flows.recipe import Recipes, lead_of
from flows.settings import Settings
from flows.variants.make import buildable, make_variant
from flows.variants.own_outputs import held_to_stand_ins
from flows.variants.table import preference_of, tolerances_for
from flows.variants.timing import timed_together
from registry.bundle.golden import Golden, read_golden, write_cases, write_samples
from registry.bundle.manifest import MANIFEST_NAME, Graph, Manifest
from registry.devices.hardware import cpu_quota
from registry.errors import GateError
from registry.evidence.evaluation import now


def build_bundle(root: Path, recipes: Recipes, jobs: Jobs, settings: Settings) -> Manifest:
    manifest, options = _outline(root, recipes, jobs), settings.build_options
    names, skipped = buildable(settings.variants, manifest, options)
    if lacking := [name for name in settings.require if name not in names]:
        raise GateError(f"{lacking[0]} is required, and cannot be built here. {' '.join(skipped)}")
    notes = [*manifest.notes, *skipped]
    for note in notes:
        log.info("Note: %s", note)
    threads = settings.threads or cpu_quota()
    with torch_threads(threads), contextlib.ExitStack() as on_gpu:
        quick = {name: on_gpu.enter_context(reference_on_gpu(job)) for name, job in jobs.items()}
        evaluation = evaluate_checkpoint(root, manifest, recipes, quick, threads)
        manifest = _with_golden(root, manifest, golden_to_store(recipes, quick, evaluation))
        evaluation = replace(evaluation, manifest=manifest, is_timed_again=True)
        if len(names) > 1:
            jobs = {name: ready_to_quantize(name, recipes, jobs, quick[name].reference, evaluation) for name in jobs}
    has_stand_ins = any(job.stand_ins for job in jobs.values())
    stored = replace(evaluation, golden=read_golden(root, manifest)) if has_stand_ins else None
    stated = {graph: (recipe.tolerances, settings.tolerances) for graph, recipe in recipes.items()}
    variants = {"checkpoint": store_checkpoint(root, jobs, evaluation)}
    for name in names:
        tolerances = tolerances_for(name, manifest, evaluation.baseline, stated)
        variant = make_variant(name, root, variants, jobs, evaluation, tolerances, options)
        if stored:
            variant = held_to_stand_ins(name, root, variant, variants[str(variant.parent)], stored, options)
        variants[name] = variant
        if variant.status == "failed":
            log.warning("%s failed: %s", name, variant.reason)
        if name in settings.require and variant.status != "passed":
            break
    variants, preference = preference_of(timed_together(root, variants, jobs, evaluation))
    for graph, part in variants["onnx"].parts.items():
        notes += [manifest.prefix(graph, ": ") + warning for warning in part.settings.get("warnings", ())]
    manifest = manifest.replace(variants=variants, preference=preference, notes=tuple(notes), created_at=now())
    (root / MANIFEST_NAME).write_bytes(manifest.to_bytes())
    return manifest


def _outline(root: Path, recipes: Recipes, jobs: Jobs) -> Manifest:
    """All that is known before anything has run. It has no variant yet, and so cannot be validated."""
    setup = lead_of(recipes).task
    return Manifest.model_construct(
        created_at=now(),
        created_by=f"ortship {registry.__version__}",
        source=source_of(recipes),
        task=setup.name,
        task_options=dict(setup.options),
        text=setup.text,
        graphs={name: Graph(signature=job.signature) for name, job in jobs.items()},
        variants={},
        preference={},
        assets=write_files(root, shipped_files(recipes)),
        metric_data=metric_data_of(recipes),
        notes=notes_of(recipes, jobs),
    )


def _with_golden(root: Path, manifest: Manifest, golden: Golden) -> Manifest:
    graphs = {}
    for name, graph in manifest.graphs.items():
        folder = f"golden/{manifest.prefix(name, '/')}"
        graphs[name] = graph.replace(golden=write_samples(root, folder, graph.signature, golden.samples[name]))
    return manifest.replace(graphs=graphs, cases=write_cases(root, golden.cases))
