"""What is measured of a variant, and the limits on it, as a manifest and a tag hold them."""

from typing import TYPE_CHECKING, Literal, Self

from pydantic import ConfigDict

from registry.bundle.record import Record

CPU = "CPUExecutionProvider"

VariantStatus = Literal["passed", "failed", "unverified"]


class Tolerance(Record):
    """The limits of one variant, each named after its figure. Errors are ceilings, and None is not checked.

    Cosines and `agreement` are floors. A task may have more figures, which take limits in the same way.
    """

    model_config = ConfigDict(extra="allow")

    max_abs: float | None = None
    rel_l2_mean: float | None = None
    rel_l2_worst: float | None = None
    cosine_mean: float | None = None
    cosine_worst: float | None = None
    centered_cosine_mean: float | None = None
    centered_cosine_worst: float | None = None
    metric_drop: float | None = None  # of any task metric, in its own units, against the checkpoint
    agreement: float | None = None  # the share of equal decisions, or the rank correlation
    score_error_mean: float | None = None  # of a probability, or of a raw score where the task ranks
    score_error_worst: float | None = None

    if TYPE_CHECKING:

        def __init__(self, **limits: float | None) -> None: ...

    @property
    def limits(self) -> dict[str, float]:
        return {name: limit for name, limit in self if isinstance(limit, int | float)}

    def updated(self, changes: "Tolerance") -> Self:
        return self.replace(**changes.model_dump(exclude_unset=True))


class Parity(Record):
    """Distance from the checkpoint, over rows; with several outputs, the worst output's figures."""

    max_abs: float
    rel_l2_mean: float
    rel_l2_worst: float
    cosine_mean: float
    cosine_worst: float
    centered_cosine_mean: float
    centered_cosine_worst: float


class Figures(Record):
    """What a task's `compare` found, with a field for each figure."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, float]


class Latency(Record):
    shape: str
    p50_ms: float
    p95_ms: float
    runs: int
    unreliable: str = ""  # why these times say little, such as a busy host; nothing may be decided on them


class WorstSample(Record):
    shape: str
    output: str
    rel_l2: float
    cosine: float
    text: str | None = None


class Host(Record):
    cpu: str
    cpu_features: tuple[str, ...] = ()
    threads: int
    gpu: str | None = None
    gpu_architecture: int | None = None  # compute capability: 86 for SM 8.6
    system: str = ""
    libraries: dict[str, str] = {}


class Evidence(Record):
    """One variant measured on one provider of one host. Any other field is the task's own."""

    model_config = ConfigDict(extra="allow")

    provider: str  # an ONNX Runtime provider, or for the checkpoint "torch", "torch-fp32" or "torch-fp16"
    status: VariantStatus
    reasons: tuple[str, ...] = ()
    parity: Parity | None = None  # None where the outputs could not be compared
    agreement: Figures | None = None  # of the answers, where the tolerance limits more than parity
    by_kind: dict[str, Figures] = {}  # the means that have a limit, for each kind of sample
    latency: Latency | None = None  # at the typical shape
    latency_by_shape: tuple[Latency, ...] = ()
    answer_ms: float | None = None  # the slowest case's whole answer
    metrics: dict[str, float] = {}  # task metrics; higher is better
    batch_dependent: bool | None = None  # whether a row's output depends on the other rows of its batch
    worst: tuple[WorstSample, ...] = ()
    notes: tuple[str, ...] = ()  # what a reader should know of how it was measured
    graphs: dict[str, "Evidence"] = {}  # each graph's, where there are several
    host: Host
    measured_at: str

    @property
    def reliable_ms(self) -> float | None:
        """The median latency, if anything may be decided on it."""
        return self.latency.p50_ms if self.latency and not self.latency.unreliable else None

    def of_graph(self, name: str) -> "Evidence":
        return self.graphs.get(name, self)


class Candidate(Record):
    """One point of the int8 search, measured on the search samples."""

    name: str
    parity: Parity | None = None
    agreement: Figures | None = None
    latency_ms: float | None = None
    size: int | None = None
    meets_bar: bool = False  # it keeps the limits, with a margin for unseen samples
    chosen: bool = False
    note: str = ""
