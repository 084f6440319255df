"""Evidence from the audit: whether a variant kept its limits on real requests, beside the same version's `onnx`."""

import hashlib
from collections.abc import Mapping
from typing import ClassVar, Self

from pydantic import Field

from registry.evidence.from_servers import ServerEvidence, count_requests
from registry.evidence.sequential import AuditState

_PRECEDENCE = ("inconclusive", "holding", "failing")


class AuditEvidence(ServerEvidence):
    TAG_PREFIX: ClassVar[str] = "mlflow.ortship.audit."

    variant: str
    provider: str
    state: AuditState
    requests: int = Field(ge=0)  # that were judged
    reason: str = ""  # the limit that it missed
    moved_to: str | None = None  # the variant that the server took instead

    @property
    def is_adverse(self) -> bool:
        return self.state == "failing"

    @property
    def weight(self) -> tuple[int, bool, int]:
        return _PRECEDENCE.index(self.state), self.moved_to is not None, self.requests

    def tag_key(self, report_id: str) -> str:
        """Every server audits, and MLflow's list of versions gives each tag a line, so servers share one.

        A failure has another, which no report of a sound variant can overwrite.
        """
        subject = hashlib.sha256(f"{self.variant} {self.provider}".encode()).hexdigest()[:12]
        return self.TAG_PREFIX + subject + (".failing" if self.is_adverse else "")

    def replaces(self, stored: Self) -> bool:
        return self.weight >= stored.weight


def by_variant(tags: Mapping[str, str]) -> list[AuditEvidence]:
    """The longest audit with the most decisive state. A variant that failed on any server is failing."""
    groups: dict[tuple[str, str], list[AuditEvidence]] = {}
    for evidence in AuditEvidence.read_tags(tags).values():
        groups.setdefault((evidence.variant, evidence.provider), []).append(evidence)
    return [max(group, key=lambda evidence: evidence.weight) for group in groups.values()]


def describe(evidence: AuditEvidence) -> str:
    """As in "of int8 on CPU: failing after 40 requests; mean cosine 0.99100 is under 0.998; a server moved to onnx"."""
    device = evidence.provider.removesuffix("ExecutionProvider")
    facts = [f"of {evidence.variant} on {device}: {evidence.state} after {count_requests(evidence.requests)}"]
    if evidence.reason:
        facts.append(evidence.reason)
    if evidence.moved_to:
        facts.append(f"a server moved to {evidence.moved_to}")
    return "; ".join(facts)
