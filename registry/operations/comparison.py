"""Two versions side by side on this host, on the same inputs."""

import functools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from registry.bundle.evidence import Figures
from registry.bundle.golden import read_cases, read_samples
from registry.devices.engines import within_profile
from registry.errors import InputError, RegistryError
from registry.evidence.evaluation import distance_from_typical
from registry.inputs.examples import eval_file
from registry.loading.compatibility import index_conflicts, manifest_conflicts
from registry.loading.load import open_model
from registry.loading.model import Model
from registry.loading.selection import LoadOptions
from registry.measuring.timer import time_in_rounds
from registry.operations.moves import notice
from registry.operations.scoring import FileScorer, on_same_data, recorded
from registry.storage.bundle import Bundle, Uri
from registry.storage.opening import open_bundle
from registry.tasks.table import TASKS, task_of
from registry.tasks.task import Workload

MAX_SAMPLES = 8
_TURN_SECONDS = 0.02
_TURN_CALLS = 20


@dataclass(frozen=True)
class Timing:
    """Medians over interleaved rounds. A ratio is the second's time over the first's."""

    inputs: str
    first_ms: float
    second_ms: float
    ratio: float
    ratio_low: float  # the quartiles of the rounds' ratios
    ratio_high: float
    rounds: int


@dataclass(frozen=True)
class Side:
    name: str
    version: int
    variant: str
    provider: str
    threads: int
    size: int
    metrics: Mapping[str, float]  # task metrics, as recorded at export or as scored now


@dataclass(frozen=True)
class Comparison:
    first: Side
    second: Side
    task: str  # whose `compare` gave the difference: `tensors` where the two have no task in common
    timing: Timing | None  # None where no inputs suit both
    difference: Figures | None  # None where their answers have no common form
    metrics_comparable: bool  # scored on the same data
    signature_conflicts: Sequence[str]  # why the second could not take the first's place
    index_conflicts: Sequence[str]
    scored_on: str | None = None  # the examples, where the task metrics were scored now


@dataclass(frozen=True)
class SharedWork:
    """Items that both versions take, and the task that answers them."""

    task: str
    workload: Workload

    def answer(self, model: Model, count: int | None = None) -> list[Any]:
        return TASKS[self.task].answer(model.runner, self.workload.items[:count], **self.workload.keywords)


def compare(
    first: Uri,
    second: Uri,
    *,
    device: str = "auto",
    variant: str | None = None,
    threads: int | None = None,
    evaluation: str | Path | None = None,
    eval_encoding: str | None = None,
    eval_columns: str | None = None,
) -> Comparison:
    """Load two versions as `load` would, and run both on the same inputs.

    evaluation: examples, as an export takes them, on which to score both. A tagger is scored against the first.
    """
    file = eval_file(evaluation, eval_encoding, eval_columns)
    bundles = [open_bundle(uri) for uri in (first, second)]
    for bundle in {bundle.name: bundle for bundle in bundles}.values():
        notice(bundle)
    old, new = (open_model(bundle, LoadOptions(device, variant, threads)) for bundle in bundles)
    scorer = FileScorer(file, old, new) if file else None
    sides = []
    for side, model in enumerate((old, new)):
        scores = scorer.score(side, model) if scorer else recorded(model.manifest, model.variant)
        size, metrics = model.manifest.variants[model.variant].size, scores.metrics
        sides.append(Side(model.name, model.version, model.variant, model.provider, model.threads, size, metrics))
    timed = shared_work(bundles, (old, new))
    judged = timed and (_stored_cases(bundles[0], new) or timed)
    return Comparison(
        first=sides[0],
        second=sides[1],
        task=judged.task if judged else old.task,
        timing=time_side_by_side(old, new, timed) if timed else None,
        difference=_difference(old, new, judged) if judged else None,
        metrics_comparable=scorer is not None or on_same_data(old.manifest, new.manifest),
        signature_conflicts=manifest_conflicts(old.manifest, new.manifest),
        index_conflicts=index_conflicts(old, new),
        scored_on=scorer.data if scorer else None,
    )


def shared_work(bundles: Sequence[Bundle], models: Sequence[Model]) -> SharedWork | None:
    """The task's own workload, or golden samples of the first bundle that has some which both models take."""
    first, second = models
    own = task_of(first.manifest).workload
    if own and first.task == second.task:
        workload = own([first.manifest, second.manifest])
        return SharedWork(first.task, workload) if workload else None
    for bundle in bundles:
        try:
            work = SharedWork("tensors", _golden_workload(bundle, models))
            if work.answer(first, 1) and work.answer(second, 1):
                return work
        except InputError:
            continue
    return None


def _golden_workload(bundle: Bundle, models: Sequence[Model]) -> Workload:
    """Each item calls every graph once. The first item has their typical sizes."""
    manifest, shapes = bundle.manifest, []
    items: list[dict[str, Any]] = [{} for _ in range(MAX_SAMPLES)]
    for name, graph in manifest.graphs.items():
        entries = sorted(graph.golden, key=lambda entry: distance_from_typical(graph.signature, entry.sizes))
        for model in models:
            axes = model.manifest.graphs.get(name, graph).signature.axes
            entries = [entry for entry in entries if within_profile(entry, axes)]
        entries, items = entries[: len(items)], items[: len(entries)]
        shapes += [manifest.prefix(name, " at ") + entry.shape for entry in entries[:1]]
        samples = read_samples(bundle.fetch(entry.file for entry in entries), entries)
        for item, sample in zip(items, samples, strict=True):
            item |= {manifest.prefix(name, ".") + key: array for key, array in sample.inputs.items()}
    return Workload(", ".join(shapes), items)


def _stored_cases(bundle: Bundle, other: Model) -> SharedWork | None:
    """A task that takes several calls for an answer is compared on whole answers."""
    entries = [entry for entry in bundle.manifest.cases if entry.replay]
    if not entries or bundle.manifest.task != other.task:
        return None
    cases = read_cases(bundle.fetch(entry.file for entry in entries), entries)
    return SharedWork(other.task, Workload("golden cases", [case.item for case in cases])) if cases else None


def time_side_by_side(first: Model, second: Model, work: SharedWork) -> Timing:
    """The two take turns, and swap places each round, so that a busy host slows both alike."""
    count = 1 if TASKS[work.task].takes_tensors else None  # An item of tensors is a whole batch.
    calls = [functools.partial(work.answer, model, count) for model in (first, second)]
    take_turns = functools.partial(time_in_rounds, calls, turn_seconds=_TURN_SECONDS, turn_calls=_TURN_CALLS)
    take_turns(least=1, most=1, seconds=0)  # warms both up
    before, after = take_turns(least=5, most=21, seconds=3)
    ratios = [new / old for old, new in zip(before, after, strict=True)]
    low, middle, high = statistics.quantiles(ratios, method="inclusive")
    first_ms, second_ms = statistics.median(before), statistics.median(after)
    return Timing(work.workload.label, first_ms, second_ms, middle, low, high, len(ratios))


def _difference(first: Model, second: Model, work: SharedWork) -> Figures | None:
    try:
        return Figures.model_validate(TASKS[work.task].compare(work.answer(first), work.answer(second)))
    except RegistryError:
        return None
