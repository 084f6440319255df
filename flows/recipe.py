"""What to export."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from registry.bundle.evidence import Tolerance
from registry.bundle.golden import Case
from registry.bundle.manifest import Source, Text
from registry.tensors import Run

if TYPE_CHECKING:
    import torch

Inputs = Mapping[str, Any]
Value = TypeVar("Value")
Metric = Callable[[Run], Mapping[str, float] | float]


@dataclass(frozen=True)
class TaskSetup:
    """An entry of the task table, and what the manifest must say for it to be served."""

    name: str = "tensors"
    text: Text | None = None  # how text becomes the inputs
    options: Mapping[str, Any] = field(default_factory=dict)  # read by that task alone
    evaluation_texts: Sequence[Sequence[str]] = ()  # the rows of each evaluation sample
    evaluation_kinds: Sequence[str] = ()  # of each evaluation sample; the gate judges each kind on its own too
    search_kinds: Sequence[str] = ()
    examples: Sequence[Any] = ()  # for the task's metric
    cases: Sequence[Case] = ()  # whole answers to evaluate, where one takes several calls
    search_cases: Sequence[Case] = ()
    adapt: Callable[[Any], Any] | None = None  # from the prepared Job to the one that the task needs


@dataclass(frozen=True)
class Provenance:
    """What the version and its run record about the weights and the data. It changes no measurement."""

    source: Source | None = None
    metric_data: str | None = None  # identifies the data behind the metric
    notes: Sequence[str] = ()
    parameters: Mapping[str, object] = field(default_factory=dict)  # logged with the run
    report: Mapping[str, object] = field(default_factory=dict)  # joins the export's JSON
    built_in_samples: bool = False  # no sample is the user's, so they are stored as they are


@dataclass(frozen=True)
class Recipe:
    """A module and a few sample inputs; everything else is inferred unless it is stated.

    module: a torch module, or the path of an ONNX file that stands in for one.
    samples: tensors or arrays by the argument names of `forward()`. The first has the typical shape.
    axes: the dynamic axes by input, as in `{"x": {0: "batch", 2: "frames"}}`.
    ranges: `(min, max)` or `(min, typical, max)` by axis name.
    outputs: names for the outputs, in order.
    tolerances: limits by variant name or precision. The fields that are set replace the defaults.
    metric: scores a `feeds -> outputs` callable on the task, higher being better. A drop fails the variant.
    search_metric: the same on other rows, to steer the int8 search. Without it, `metric` steers.
    calibration, search, evaluation: disjoint samples for those three jobs, in place of a split of `samples`.
    files: more files to ship, as bytes or paths, by their name in the bundle. `model.files` gives them back.
    task: how callers' inputs become tensors. By default they pass tensors.
    provenance: where the weights and the data came from.
    without_user_text: makes the same recipe with none of the user's text in its evaluation samples, files or
        provenance. Those are what an export stores, unless `user_text=True`. Without it, random inputs are stored.
    """

    module: torch.nn.Module | str | Path
    samples: Sequence[Inputs]
    _: KW_ONLY
    axes: Mapping[str, Mapping[int, str]] | None = None
    ranges: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    outputs: Sequence[str] | None = None
    tolerances: Mapping[str, Tolerance] = field(default_factory=dict)
    metric: Metric | None = None
    search_metric: Metric | None = None
    calibration: Sequence[Inputs] | None = None
    search: Sequence[Inputs] | None = None
    evaluation: Sequence[Inputs] | None = None
    files: Mapping[str, bytes | str | Path] = field(default_factory=dict, repr=False)
    task: TaskSetup = field(default_factory=TaskSetup, repr=False)
    provenance: Provenance = field(default_factory=Provenance, repr=False)
    without_user_text: Callable[[], Recipe] | None = field(default=None, repr=False)

    def with_source(self, source: Source) -> Recipe:
        return replace(self, provenance=replace(self.provenance, source=source))


Recipes = Mapping[str, Recipe]  # by graph


def lead_of(by_graph: Mapping[str, Value]) -> Value:
    """That of the first graph, which speaks for the version where all graphs agree."""
    return next(iter(by_graph.values()))
