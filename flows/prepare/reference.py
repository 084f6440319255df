"""Run the checkpoint itself: its outputs, answers and task metrics are what the variants are measured against."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path

import numpy as np
import torch

from flows.failures import naming_the_graph
from flows.inputs.checkpoint import save_weights
from flows.job import Job, Jobs
from flows.prepare.samples import as_array
from flows.progress import step
from flows.recipe import Inputs, Metric, Recipes, TaskSetup, lead_of
from registry.bundle.evidence import CPU, Evidence
from registry.bundle.files import describe_folder
from registry.bundle.golden import Case, Golden, Sample
from registry.bundle.manifest import Manifest, Variant
from registry.bundle.signature import Signature
from registry.devices.hardware import cpu_quota, describe_host
from registry.errors import InputError, RegistryError
from registry.evidence.evaluation import Evaluation, Scorer, now
from registry.evidence.of_variant import combined
from registry.tasks.tokenizer import load_tokenizer
from registry.tensors import Feeds, Run


def evaluate_checkpoint(root: Path, manifest: Manifest, recipes: Recipes, jobs: Jobs, threads: int) -> Evaluation:
    """On the evaluation samples, which may be the user's."""
    setup, scorers, samples = lead_of(recipes).task, {}, {}
    cases = list(lead_of(jobs).cases)
    with step("Running the checkpoint on the evaluation samples"):
        for name, job in jobs.items():
            with naming_the_graph(name, jobs):
                samples[name], more = _answered(job, job.evaluation, TaskSetup() if job.stand_ins else setup)
            cases += more
            if metric := recipes[name].metric:
                scorers[name] = _scorer(metric, job.signature)
        tokenizer = load_tokenizer(root, setup.text) if setup.text and (cases or setup.examples) else None
        typical = {name: job.typical for name, job in jobs.items()}
        evaluation = Evaluation(manifest, Golden(samples, cases), threads, tokenizer, typical, scorers, setup.examples)
        baseline = evaluation.score_task(evaluation.runner({name: job.reference for name, job in jobs.items()}))
        for name, job in jobs.items():
            with naming_the_graph(name, jobs):
                baseline |= evaluation.score_graph(name, job.reference)
    return replace(evaluation, baseline=baseline)


def golden_to_store(recipes: Recipes, jobs: Jobs, evaluation: Evaluation) -> Golden:
    """The evaluation's own samples and cases, or stand-ins where those are private."""
    if not any(job.stand_ins for job in jobs.values()):
        return evaluation.golden
    setup, samples = lead_of(recipes).task, dict(evaluation.golden.samples)
    cases = list(setup.cases)
    with step("Running the checkpoint on the stand-ins"):
        for name, job in jobs.items():
            if job.stand_ins:
                samples[name], more = _answered(job, job.stand_ins, setup)
                cases += more
    return Golden(samples, cases)


def store_checkpoint(root: Path, jobs: Jobs, evaluation: Evaluation) -> Variant:
    host = describe_host(evaluation.threads or cpu_quota())
    host = host.replace(libraries=host.libraries | {"torch": str(torch.__version__)})
    (root / "checkpoint").mkdir()
    by_graph = {}
    for name, job in jobs.items():
        save_weights(job, root / "checkpoint" / evaluation.manifest.prefix(name, "/"))
        provider = CPU if isinstance(job.module, Path) else "torch"
        by_graph[name] = Evidence(provider=provider, status="passed", host=host, measured_at=now())
    evidence = combined(by_graph).replace(metrics=dict(evaluation.baseline))
    files = describe_folder(root, root / "checkpoint")
    return Variant(parent=None, kind="checkpoint", precision="fp32", status="passed", files=files, evidence=(evidence,))


def ready_to_quantize(name: str, recipes: Recipes, jobs: Jobs, quick: Run, evaluation: Evaluation) -> Job:
    """Add what steers the int8 search. A task's labelled examples are kept from it, for the evidence alone."""
    recipe, job = recipes[name], jobs[name]
    if job.expand:
        with step("Collecting the calls that whole answers make"):
            calibration = [call.inputs for feeds in job.calibration for call in job.expand(quick, feeds, False)[0]]
            calls: list[Sample] = []
            cases: list[Case] = []
            for feeds in job.search:
                more_calls, more_cases = job.expand(quick, feeds, False)
                calls += more_calls
                cases += more_cases
        search = [call.inputs for call in calls]
        job = replace(job, calibration=calibration, search=search, search_calls=calls, search_cases=cases)
    metric = recipe.search_metric or recipe.metric
    return replace(
        job,
        search_metric=_scorer(metric, job.signature) if metric else None,
        search_saw_metric=metric is recipe.metric,
    )


def _answered(job: Job, inputs: Sequence[Feeds], setup: TaskSetup) -> tuple[list[Sample], list[Case]]:
    """`setup` gives the texts and kinds of the first inputs."""
    samples: list[Sample] = []
    cases: list[Case] = []
    texts, kinds = chain(setup.evaluation_texts, repeat(())), chain(setup.evaluation_kinds, repeat(""))
    for feeds, rows, kind in zip(inputs, texts, kinds, strict=False):
        if job.expand:
            more_samples, more_cases = job.expand(job.reference, feeds, True)
            samples += more_samples
            cases += more_cases
        else:
            samples.append(Sample(feeds, job.reference(feeds), tuple(rows), kind=kind))
    return samples, cases


def _scorer(metric: Metric, signature: Signature) -> Scorer:
    def scores(run: Run) -> Mapping[str, float]:
        try:
            result = metric(lambda given: run(_as_feeds(given, signature)))
            named = result if isinstance(result, Mapping) else {"score": result}
            return {str(name): float(value) for name, value in named.items()}
        except RegistryError:
            raise
        except Exception as error:
            raise InputError(
                f"The recipe's metric raised {type(error).__name__}: {error}. It is given a function from tensors "
                "by input name to NumPy arrays by output name, and returns a number or a dict of numbers."
            ) from error

    return scores


def _as_feeds(given: Inputs, signature: Signature) -> Feeds:
    """The checkpoint would take tensors, lists and other types, which ONNX Runtime refuses."""
    given = {**dict.fromkeys(signature.seeds, 0), **given}  # every variant is scored on the same noise
    specs = [spec for spec in signature.inputs if spec.name in given]
    return {spec.name: np.asarray(as_array(given[spec.name]), spec.dtype, order="C") for spec in specs}
