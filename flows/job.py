"""What the steps of the pipeline hand to each other."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flows.builder_options import BuildOptions
from registry.bundle.coverage import Coverage
from registry.bundle.evidence import Candidate, Tolerance
from registry.bundle.golden import Case, Sample
from registry.bundle.manifest import EngineNeeds
from registry.bundle.signature import Signature
from registry.tasks import tensors
from registry.tasks.runner import Runner
from registry.tasks.task import Task
from registry.tensors import Feeds, Run

if TYPE_CHECKING:
    import torch

    from registry.evidence.evaluation import Scorer


@dataclass(frozen=True)
class Job:
    """A recipe with nothing left to infer. The three sets of samples are disjoint."""

    module: torch.nn.Module | Path  # fp32, on the CPU, in eval mode: tensors in signature order -> a flat tuple
    reference: Run  # the checkpoint itself
    signature: Signature
    trace: Feeds
    typical: Feeds  # where latency is measured
    calibration: Sequence[Feeds]
    search: Sequence[Feeds]
    evaluation: Sequence[Feeds]  # the recipe's own first and in order, then any probes
    notes: Sequence[str] = ()
    probe_sizes: Sequence[Mapping[str, int]] = ()  # more axis sizes to check an exporter at; not stored
    probe_padding: bool = False  # whether callers arrange masks and lengths themselves
    stand_ins: Sequence[Feeds] = ()  # stored as the golden samples, where the evaluation samples are private
    task: Task = field(default_factory=lambda: tensors.TASK)
    task_options: Mapping[str, Any] = field(default_factory=dict)
    cases: Sequence[Case] = ()  # whole answers to evaluate
    search_cases: Sequence[Case] = ()
    search_kinds: Sequence[str] = ()  # of each search sample, where they have any
    # Where a sample is only the start of an answer: its calls and its case, given a reference and whether to store it.
    expand: Callable[[Run, Feeds, bool], tuple[Sequence[Sample], Sequence[Case]]] | None = None
    search_calls: Sequence[Sample] = ()  # the search samples with the checkpoint's outputs, if those are known
    runner_with: Callable[[Run], Runner] | None = None  # the version in fp32, with this graph's `run` replaced
    is_built_in: bool = False  # the module is a task's own, so the user has no code and no recipe to change
    has_independent_parts: bool = False  # though it has no batch, parts of one input must not affect each other
    search_metric: Scorer | None = None
    search_saw_metric: bool = False  # the search metric is the one that the evidence reports


Jobs = Mapping[str, Job]  # by graph


@dataclass(frozen=True)
class Build:
    """What a builder is given: one variant to write into `folder`, from its parent's ONNX file."""

    parent: Path
    folder: Path
    job: Job
    tolerance: Tolerance
    options: BuildOptions = field(default_factory=BuildOptions)
    threads: int = 1
    golden: Sequence[Sample] = ()  # only onnx may read them: the other variants are judged on them
    onnx: Path | None = None  # the fp32 graph, whichever variant is the parent


@dataclass(frozen=True)
class Built:
    """One variant's files in their folder, not yet measured."""

    model: Path | None  # the file that ONNX Runtime opens; None where the build failed
    settings: Mapping[str, Any] = field(default_factory=dict)
    reason: str = ""  # why the build failed, or what else a reader should know
    session_config: Mapping[str, str] = field(default_factory=dict)
    candidates: Sequence[Candidate] = ()
    needs: EngineNeeds | None = None
    coverage: Coverage | None = None
    only_values: Mapping[str, tuple[float, ...]] = field(default_factory=dict)  # by input, where it takes no others
    packs_tokens: bool = False
    wrong: bool = False  # the builder found it wrong, for `reason`, whatever the golden samples show
    slower_on: str = ""  # a kind of CPU on which it is estimated to be slower than its parent
    # Told why this one failed its gate, it puts a more exact one in its place. With none, it leaves the files alone.
    more_exact: Callable[[str], Built | None] | None = None
