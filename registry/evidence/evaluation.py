"""What every variant of one checkpoint is measured against."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from registry.bundle.golden import Golden, Sample, read_golden
from registry.bundle.manifest import Manifest
from registry.bundle.signature import Signature, axis_sizes
from registry.errors import GateError
from registry.tasks.runner import GraphRunner, Runner
from registry.tasks.table import task_or_tensors
from registry.tasks.task import Task
from registry.tasks.tokenizer import Tokenizer, load_tokenizer
from registry.tensors import Feeds, Run

Scorer = Callable[[Run], Mapping[str, float]]


@dataclass(frozen=True)
class Evaluation:
    manifest: Manifest  # its graphs and its task count; an export has no variants in it yet
    golden: Golden
    threads: int | None = None
    tokenizer: Tokenizer | None = None
    typical: Mapping[str, Feeds] = field(default_factory=dict)  # where each graph's latency is measured
    scorers: Mapping[str, Scorer] = field(default_factory=dict)  # the metric of each graph that has its own
    examples: Sequence[Any] = ()  # for the task's metric
    baseline: Mapping[str, float] = field(default_factory=dict)  # the checkpoint's scores by both
    is_timed_again: bool = False  # the CPU's variants are timed side by side afterwards, so a quick look will do

    @classmethod
    def stored(cls, root: Path, manifest: Manifest, threads: int | None = None) -> "Evaluation":
        """From a bundle's own golden files, which hold no data for a metric."""
        return cls(manifest, read_golden(root, manifest), threads, tokenizer_for_cases(root, manifest))

    @property
    def task(self) -> Task:
        return task_or_tensors(self.manifest)

    def runner(self, runs: Mapping[str, Run]) -> Runner:
        graphs = {name: GraphRunner(run, self.manifest.graphs[name].signature) for name, run in runs.items()}
        return Runner(graphs, self.tokenizer, self.manifest.task_options)

    def as_served(self, graph: str, run: Run) -> Run:
        return self.task.as_served(run, self.manifest.graphs[graph].signature, self.manifest.task_options)

    def typical_feeds(self, graph: str) -> Feeds:
        signature = self.manifest.graphs[graph].signature
        return self.typical.get(graph) or nearest_typical(signature, self.golden.samples[graph])

    def score_graph(self, graph: str, run: Run) -> dict[str, float]:
        prefix = self.manifest.prefix(graph, ".")
        return {prefix + name: value for name, value in score(self.scorers.get(graph), run).items()}

    def score_task(self, runner: Runner) -> dict[str, float]:
        metric = self.task.metric
        return _finite(metric(runner, self.examples)) if metric and self.examples else {}


def tokenizer_for_cases(root: Path, manifest: Manifest) -> Tokenizer | None:
    return load_tokenizer(root, manifest.text) if manifest.text and manifest.cases else None


def score(metric: Scorer | None, run: Run) -> dict[str, float]:
    return _finite(metric(run)) if metric else {}


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def nearest_typical(signature: Signature, samples: Sequence[Sample]) -> Feeds:
    """The inputs whose dynamic axes are closest to their typical sizes."""
    inputs = (sample.inputs for sample in samples)
    return min(inputs, key=lambda feeds: distance_from_typical(signature, axis_sizes(signature, feeds)))


def distance_from_typical(signature: Signature, sizes: Mapping[str, int]) -> float:
    return sum(abs(math.log(max(sizes.get(name, 1), 1) / max(axis.opt, 1))) for name, axis in signature.axes.items())


def _finite(metrics: Mapping[str, float]) -> dict[str, float]:
    for name, value in metrics.items():
        if not math.isfinite(value):
            raise GateError(f"the task metric {name} is {value}")
    return dict(metrics)
