"""What a task is: one program over named graphs, and one way to compare two of its answers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from registry.bundle.evidence import Evidence, Tolerance
from registry.bundle.golden import Case
from registry.bundle.manifest import Manifest, Variant
from registry.bundle.signature import Signature
from registry.inputs.examples import DataFile, Takes
from registry.tasks.http import HttpForm
from registry.tasks.limits import Figure
from registry.tasks.runner import Options, Runner
from registry.tensors import Feeds, Run

if TYPE_CHECKING:
    from registry.devices.session import Session


@dataclass(frozen=True)
class Pyfunc:
    """A task behind MLflow's pyfunc interface."""

    schemas: Callable[[Manifest], tuple[Any, Any]]  # MLflow's Schema of the inputs, and that of the outputs
    example: Callable[[Path, Manifest], Any]  # an input as JSON, or None; it is given the bundle's folder
    predict: Callable[..., Any]  # takes a runner, data that MLflow has held to the schema, and the switches
    packages: tuple[str, ...] = ()  # what it needs beyond ONNX Runtime and the bundle's tokenizer
    switches: tuple[str, ...] = ()  # MLflow's params, each of them false by default
    params: Callable[[Manifest], list[Any]] = lambda manifest: []  # MLflow's ParamSpec of any others


@dataclass(frozen=True)
class Preprocessing:
    """From one of a caller's items to tensors. A load replays it on the items that the export stored."""

    feeds: Callable[[Runner, Any], Feeds]  # the item is as JSON holds it
    slack: float = 0  # by how much a value may differ between hosts


@dataclass(frozen=True)
class Workload:
    """Items that any two interchangeable versions take, to time and compare them on."""

    label: str
    items: Sequence[Any]
    keywords: Mapping[str, Any] = field(default_factory=dict)  # for `answer`


class Index(Protocol):
    """Answers of one model that callers have stored and go on searching, though that model may be gone."""

    def conflicts(self, runner: Runner) -> list[str]:
        """Why another model's answers cannot be searched among these."""


@dataclass(frozen=True)
class OpenVariant:
    """A variant with a session for each graph, and the cases that it is held to."""

    root: Path
    variant: Variant
    tolerance: Tolerance
    sessions: Mapping[str, Session]
    runner: Runner
    cases: Sequence[Case]


@dataclass(frozen=True)
class Curve:
    """A chart in the report, with a line for each variant."""

    title: str
    caption: str
    x_label: str
    y_label: str
    points: Callable[[Evidence], Sequence[tuple[float, float]]]


@dataclass(frozen=True)
class OwnEvidence:
    """What a task measures beyond its `compare`, and how that is shown.

    measure: more fields for the evidence, given the variant's answers to the cases and whether it passed.
    figures, described: the numbers among those fields, and what each is.
    notes: sentences about those fields.
    """

    measure: Callable[[OpenVariant, Sequence[Any], bool], dict[str, Any]] = lambda opened, answers, passed: {}
    figures: Callable[[Evidence], dict[str, float]] = lambda evidence: {}
    described: Mapping[str, Figure] = field(default_factory=dict)
    notes: Callable[[Evidence], list[str]] = lambda evidence: []
    curve: Curve | None = None


@dataclass(frozen=True)
class BrowserProgram:
    """A task's program in JavaScript, for golden cases whose items are tensors by name.

    script: a module that exports `answer(graphs, item, options, mark)`, which returns tensors by name, and perhaps
        `asServed(graph, inputs, options)`. A graph has `run` and `signature`, and `mark(name)` records a time.
    read: the answer in those tensors.
    measure: more fields for the evidence, given the cases, the answers, and each answer's milliseconds by the name
        of a mark. Its end is marked "whole".
    """

    script: Path
    read: Callable[[Options, Feeds], Any]
    measure: Callable[[Options, Sequence[Case], Sequence[Any], Sequence[Mapping[str, float]]], dict[str, Any]]


@dataclass(frozen=True)
class Task:
    """An entry of the task table. Only the first six fields are needed.

    predict: `model.predict`. It takes a runner, the caller's inputs and any keywords.
    answer: the program. It takes a runner, a list of items and any keywords, and gives a whole answer for each item.
    compare: the figures by which two lists of answers differ. The export, the replay, `promote`, the audit and
        shadow traffic all judge by it.
    figures: describes each figure that is not one of parity's.
    limits: given the task's options, the limits for each class of precision. A class with none cannot pass.
    http: how `ortship serve` reads a request and writes the answers.
    takes: what `ortship predict` reads from its arguments or a file.
    likeness: the figure that shadow traffic tracks. It is 1 for equal answers.
    answers_in: reads the answers out of one call of a graph, so that golden samples serve as cases. A task that
        needs several calls for an answer has none, and its recipe records cases.
    takes_tensors: callers shape the tensors themselves, so an export probes sizes beyond its samples, and a version
        of any task can take the place of this one.
    read_examples: reads a file of examples for one runner. The second is the version that it is compared with.
    metric: scores a runner on those examples, higher being better.
    has_right_answers: false for examples that hold only a reference's answers, so the metric says who is nearer it.
        For a metric that an export recorded, it is given none.
    conflicts: why the second manifest cannot take the first's place, their signatures aside.
    index: for answers that callers store. It records a runner's answers to golden inputs of the manifests.
    workload: what to time two versions on. By default, golden samples.
    preprocessing: a load replays it. With one, callers need not see tensors, so two versions' signatures may differ.
    pyfunc: how MLflow's loaders call it. By default they run the bare graphs.
    as_served: wraps a graph's `run` where the program would not send it a golden sample in one call.
    quicker: options that make the program quicker and less exact. int8 gets them if it passes its gate with them.
    accelerate: at a load, opens what this model of GPU has shown to be quicker. It becomes `runner.accelerator`.
    in_browser: answers golden cases for `verify --browser`. Without it, a browser can compare only the graphs.
    """

    predict: Callable[..., Any]
    answer: Callable[..., list[Any]]
    compare: Callable[[Sequence[Any], Sequence[Any]], dict[str, float]]
    figures: Mapping[str, Figure]
    limits: Callable[[Options], Mapping[str, Tolerance]]
    http: HttpForm
    takes: Takes = "texts"
    likeness: str = "agreement"
    answers_in: Callable[[Options, Feeds, Feeds], list[Any]] | None = None
    takes_tensors: bool = False
    read_examples: Callable[[DataFile, Runner, Runner], Sequence[Any]] | None = None
    metric: Callable[[Runner, Any], Mapping[str, float]] | None = None
    has_right_answers: Callable[[Sequence[Any]], bool] = lambda examples: True
    conflicts: Callable[[Manifest, Manifest], list[str]] = lambda old, new: []
    index: Callable[[Runner, Sequence[Manifest]], Index] | None = None
    workload: Callable[[Sequence[Manifest]], Workload | None] | None = None
    preprocessing: Preprocessing | None = None
    pyfunc: Pyfunc | None = None
    as_served: Callable[[Run, Signature, Options], Run] = lambda run, signature, options: run
    quicker: Callable[[Options], Options] = lambda options: {}
    own_evidence: OwnEvidence = field(default_factory=OwnEvidence)
    accelerate: Callable[[OpenVariant, Evidence], Any] = lambda opened, evidence: None
    in_browser: BrowserProgram | None = None
