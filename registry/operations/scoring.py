"""The task metrics of two versions: as their exports recorded them, or scored now on one file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from registry.bundle.manifest import Manifest
from registry.errors import InputError
from registry.evidence import summary
from registry.inputs.examples import DataFile
from registry.loading.load import open_model
from registry.loading.model import Model
from registry.loading.selection import LoadOptions
from registry.storage.bundle import Bundle
from registry.tasks.table import TASKS, task_of


@dataclass(frozen=True)
class Scores:
    variant: str
    metrics: Mapping[str, float]


def recorded(manifest: Manifest, variant: str) -> Scores:
    """Only an export records a task metric, so evidence that was attached later has none."""
    for evidence in manifest.variants[variant].evidence:
        if evidence.metrics:
            return Scores(variant, evidence.metrics)
    return Scores(variant, {})


def recorded_as_served(manifest: Manifest) -> list[Scores]:
    """The scores of `onnx`, then of what a CPU, a GPU and a host with TensorRT would load."""
    onnx, on_cpu = recorded(manifest, "onnx"), summary.served_on_cpu(manifest)
    found = [onnx, recorded(manifest, on_cpu.name) if on_cpu else onnx]
    for device in ("gpu", "tensorrt"):
        order = [recorded(manifest, name) for name in manifest.preference.get(device, ())]
        found.append(next((scores for scores in order if scores.metrics), onnx))
    return found


def on_same_data(old: Manifest, new: Manifest) -> bool:
    """A user's own metric names no data, and is taken at its word. Named data holds each label as its index."""
    if old.metric_data != new.metric_data:
        return False
    return old.metric_data is None or old.task_options.get("labels") == new.task_options.get("labels")


class FileScorer:
    """Scores variants of two versions on the examples of one file."""

    def __init__(self, file: DataFile, first: Model, second: Model) -> None:
        read = task_of(first.manifest).read_examples
        if first.task != second.task or read is None:
            scored = [name for name, task in TASKS.items() if task.read_examples]
            tasks = " and ".join(dict.fromkeys([first.task, second.task]))
            raise InputError(
                f"--eval scores two versions of one task among {', '.join(scored)}, and these have the task {tasks}. "
                "Leave it out. A recipe's own metric is scored by its export."
            )
        self._models = (first, second)
        self._examples = [read(file, model.runner, first.runner) for model in self._models]
        self._refuse_ambiguous_indices(file)
        self.has_right_answers = task_of(first.manifest).has_right_answers(self._examples[0])
        self.data = f"{len(self._examples[0]):,} examples of {Path(file.path).resolve().name}"

    def score(self, side: int, model: Model) -> Scores:
        """`model` is a variant of the first version for side 0, and of the second for side 1."""
        metric = task_of(model.manifest).metric
        assert metric is not None
        return Scores(model.variant, metric(model.runner, self._examples[side]))

    def score_as_served(self, side: int, bundle: Bundle) -> list[Scores]:
        """The scores of `onnx`, then of what a CPU and this host would load."""
        by_variant: dict[str, Scores] = {}
        found = []
        for options in (LoadOptions(variant="onnx"), LoadOptions(device="cpu"), None):
            model = open_model(bundle, options) if options else self._models[side]
            if model.variant not in by_variant:
                by_variant[model.variant] = self.score(side, model)
            found.append(by_variant[model.variant])
        return found

    def _refuse_ambiguous_indices(self, file: DataFile) -> None:
        was, now = (model.manifest.task_options.get("labels", []) for model in self._models)
        if was == now or sorted(was) != sorted(now):
            return
        for (*_, first), (*_, second) in zip(*self._examples, strict=True):
            if _named(first, was) != _named(second, now):
                raise InputError(
                    f"{file.path} gives labels by index, and the two versions order their labels differently. "
                    "Give each label by its name."
                )


def _named(truth: Any, labels: Sequence[str]) -> Any:
    return {labels[index] for index in truth} if isinstance(truth, tuple) else truth
