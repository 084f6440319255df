"""Evidence from shadow traffic or a canary: how a candidate did on real requests, beside the holder."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import ClassVar

from pydantic import Field

from registry.bundle.record import Record
from registry.evidence.from_servers import ServerEvidence, count_requests
from registry.measuring.units import milliseconds


class Traffic(Record):
    """One of the two versions. Its times are of the requests that both answered, each run alone."""

    name: str
    version: int
    variant: str
    p50_ms: float | None = None
    p95_ms: float | None = None


class Agreed(Record):
    name: str  # the task's measure, for which 1 is full agreement
    mean: float
    worst: float  # of one item where the task has such a figure, and else of one request
    count: int = Field(ge=1)


class ShadowEvidence(ServerEvidence):
    """It lies on the candidate's version, in one tag for each server process and holder."""

    TAG_PREFIX: ClassVar[str] = "mlflow.ortship.shadow."

    holder: Traffic
    candidate: Traffic
    requests: int = Field(ge=0)  # that the holder answered and the candidate was given
    items: int = Field(ge=0)
    errors: dict[str, int]  # how many of them it failed, by the kind of error
    agreement: Agreed | None = None
    canary: bool = False  # callers got its answers
    withdrawn: str = ""  # why a server stopped the canary

    @property
    def failed(self) -> int:
        return sum(self.errors.values())

    @property
    def is_adverse(self) -> bool:
        return bool(self.failed or self.withdrawn)

    @property
    def title(self) -> str:
        return "Canary" if self.canary else "Shadow traffic"


def by_holder(tags: Mapping[str, str]) -> list[ShadowEvidence]:
    """The evidence of all servers together: for each holder, one record of shadow traffic and one of canaries."""
    groups: dict[tuple[str, int, bool], list[ShadowEvidence]] = {}
    for evidence in ShadowEvidence.read_tags(tags).values():
        groups.setdefault((evidence.holder.name, evidence.holder.version, evidence.canary), []).append(evidence)
    return [_merge(group) for group in groups.values()]


def describe(evidence: ShadowEvidence) -> str:
    """As in "beside version 1: 240 requests, none failed; cosine 0.9990 on average and 0.9950 at worst; ..."."""
    holder, candidate, agreed = evidence.holder, evidence.candidate, evidence.agreement
    other_model = f" of {holder.name}" if holder.name != candidate.name else ""
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in evidence.errors.items())
    outcome = f"{evidence.failed:,} failed ({kinds})" if evidence.failed else "none failed"
    facts = [f"beside version {holder.version}{other_model}: {count_requests(evidence.requests)}, {outcome}"]
    if evidence.withdrawn:
        facts.append(f"withdrawn as a canary because {evidence.withdrawn}")
    if agreed is not None:
        facts.append(f"{agreed.name} {agreed.mean:.4f} on average and {agreed.worst:.4f} at worst")
    if candidate.p50_ms is not None and holder.p50_ms is not None:
        facts.append(f"p50 {milliseconds(candidate.p50_ms)} against the holder's {milliseconds(holder.p50_ms)}")
    return "; ".join(facts)


def _merge(runs: Sequence[ShadowEvidence]) -> ShadowEvidence:
    """Counts add up. Percentiles do not, so the times are those of the run that answered most."""
    largest = max(runs, key=lambda run: run.requests - run.failed)
    return largest.replace(
        requests=sum(run.requests for run in runs),
        items=sum(run.items for run in runs),
        errors=dict(sum((Counter(run.errors) for run in runs), Counter())),
        agreement=merge_agreements([run.agreement for run in runs if run.agreement is not None]),
        withdrawn=max(run.withdrawn for run in runs),
        measured_at=runs[-1].measured_at,
    )


def merge_agreements(parts: Sequence[Agreed]) -> Agreed | None:
    if not parts:
        return None
    count = sum(part.count for part in parts)
    mean = sum(part.mean * part.count for part in parts) / count
    return parts[0].replace(mean=mean, worst=min(part.worst for part in parts), count=count)
