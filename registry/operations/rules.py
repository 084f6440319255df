"""What a model's policies ask of `promote`, `approve` and `rollback`."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from registry.bundle import trust
from registry.bundle.policy import Policy, PolicyError, pinned_policy
from registry.operations import review
from registry.operations.moves import Ledger
from registry.operations.review import MAX_SLOWDOWN, UNUSABLE, Criteria
from registry.operations.scoring import on_same_data
from registry.storage.bundle import Bundle
from registry.storage.inventory import stored_hashes
from registry.storage.move_tags import Check
from registry.storage.opening import open_bundle
from registry.storage.outside import SERVING_STAGES
from registry.storage.policies import read_model_tags, require_met, stored_policy
from registry.storage.reference import Reference
from registry.storage.store import Store

log = logging.getLogger("ortship")
POLICY = "policy"  # the name of its check
_METRIC = "task metric"


@dataclass(frozen=True)
class Rules:
    """The model's stored policy and that of ORTSHIP_POLICY. Both hold, so that the variable cannot loosen the other."""

    store: Store
    policies: Sequence[Policy]
    model_tags: Mapping[str, str]

    @classmethod
    def read(cls, store: Store, name: str) -> "Rules":
        model_tags = read_model_tags(store, name)
        policies = [policy for policy in (stored_policy(name, model_tags), pinned_policy()) if policy]
        return cls(store, policies, model_tags)

    def covering(self, slot: Reference) -> "Rules":
        return replace(self, policies=[policy for policy in self.policies if policy.covers(slot.stage, slot.alias)])

    @property
    def max_drop(self) -> float | None:
        return min((policy.max_drop for policy in self.policies if policy.max_drop is not None), default=None)

    @property
    def max_slowdown(self) -> float | None:
        return min((policy.max_slowdown for policy in self.policies if policy.max_slowdown is not None), default=None)

    def criteria(self, max_slowdown: float | None, max_drop: float | None) -> Criteria:
        """The caller's limits, where they are tighter than the policy's or it has none."""
        slowdown = _tighter("max_slowdown", max_slowdown, self.max_slowdown)
        return Criteria(slowdown or MAX_SLOWDOWN, _tighter("max_drop", max_drop, self.max_drop))

    def loosened(self, criteria: Criteria) -> list[str]:
        """The limits that the caller widened. Those that a policy sets are not the caller's doing."""
        if self.max_drop is not None:
            criteria = replace(criteria, max_drop=None)
        if self.max_slowdown is not None:
            criteria = replace(criteria, max_slowdown=MAX_SLOWDOWN)
        return criteria.loosened

    def binding(self, checks: Sequence[Check]) -> list[str]:
        """The failed checks that no force sets aside."""
        names = {POLICY}
        if self.max_drop is not None:
            names.add(_METRIC)
        if self.max_slowdown is not None:
            names |= {"speed", "load"}  # A version that does not load has not been timed.
        return list(dict.fromkeys(check.name for check in checks if check.outcome == "failed" and check.name in names))

    def check(self, bundle: Bundle) -> list[Check]:
        """Whether the version meets each policy. An approval counts only if every stored file is as it was signed."""
        checks, files = [], None
        for policy in self.policies:
            approvals = signed = bundle.approvals(policy)
            if signed:
                files = files or stored_hashes(bundle)
                approvals = trust.with_same_files(signed, files)
            approvers = trust.names(approvals)
            lacks = trust.shortfalls(policy, bundle.name, bundle.pin, bundle.manifest, approvers)
            if not lacks:
                met = f"approved by {', '.join(approvers)}" if approvers else "it needs no approval"
                checks.append(Check(POLICY, "passed", met))
                continue
            if outdated := [name for name in trust.names(signed) if name not in approvers]:
                lacks.append(f"its stored files have changed since {' and '.join(outdated)} approved it")
            advice = f". {bundle.how_to_approve}" if len(approvers) < policy.approvals else ""
            checks.append(Check(POLICY, "failed", "; ".join(lacks) + advice))
        return list(dict.fromkeys(checks))

    def refusal(self, bundle: Bundle, slot: Reference) -> PolicyError | None:
        """Why a load of this stage or alias would refuse the version."""
        try:
            for policy in self.policies:
                require_met(bundle, slot, policy, self.model_tags)
        except PolicyError as error:
            return error
        return None

    def baseline(self, ledger: Ledger, slot: Reference, candidate: Bundle) -> int | None:
        """The version to compare a candidate with. That is the holder, unless the policy kept it out of service.

        Retiring the holder first is no way round the policy's limits: the last one that served takes its place.
        """
        holder = ledger.holder(slot.stage, slot.alias)
        if holder is None and self.max_drop is None and self.max_slowdown is None:
            return None
        if not self.policies or (holder and self._is_served(holder, slot)):
            return None if holder == candidate.version else holder
        earlier = [number for number in ledger.earlier_holders(slot) if number in ledger.stages]
        others = [number for number in (holder, *earlier) if number and number != candidate.version]
        for number in others:
            if self._is_served(number, slot):
                return number
        moves = [move for move in ledger.moves if move.slot == (slot.stage, slot.alias)]
        if holder == candidate.version and moves and moves[-1].action in ("promote", "rollback"):
            return None  # It was promoted before there was a policy, and compared then.
        if others or holder is None:
            return next(iter(others), None)
        # The UI keeps no log, so the version that it replaced may be unknown. An approved one stands in for it.
        for version in reversed(ledger.versions):
            if version.number != holder and self._is_served(version.number, slot):
                return version.number
        return None

    def previous_holder(self, ledger: Ledger, slot: Reference) -> int | None:
        """The version that a rollback returns to. One that the policy kept out of service never served."""
        earlier = ledger.earlier_holders(slot)
        for number in earlier if self.policies else ():
            if self._is_served(number, slot):
                return number
        return next(iter(earlier), None)

    def compare(self, baseline: int, candidate: Bundle, criteria: Criteria) -> list[Check]:
        """The review's checks. The caller's own examples cannot hide a recorded drop that a policy forbids."""
        checks = review.check_against_version(self.store, baseline, candidate, criteria)
        if criteria.evaluation is None or self.max_drop is None:
            return checks
        with contextlib.suppress(*UNUSABLE):
            held = open_bundle(Reference(candidate.name, version=baseline), store=self.store)
            if on_same_data(held.manifest, candidate.manifest):
                recorded = review.check_against(held, candidate, replace(criteria, evaluation=None))
                metric = next(check for check in recorded if check.name == _METRIC)
                if metric.outcome == "failed":
                    checks.append(metric)
        return checks

    def _is_served(self, number: int, slot: Reference) -> bool:
        try:
            bundle = open_bundle(Reference(slot.name, version=number), store=self.store)
        except UNUSABLE:
            return False
        return (bundle.manifest.passed or bundle.foreign) and self.refusal(bundle, slot) is None


def known_slots(ledger: Ledger) -> list[Reference]:
    """The stages that serve, and every alias that the model has or had."""
    aliases = {*ledger.aliases, *(move.alias for move in ledger.moves if move.alias)}
    stages = [Reference(ledger.name, stage) for stage in SERVING_STAGES]
    return [*stages, *(Reference(ledger.name, alias=alias) for alias in sorted(aliases))]


def _tighter(limit: str, callers: float | None, policys: float | None) -> float | None:
    if callers is None or policys is None:
        return policys if callers is None else callers
    if callers > policys:
        log.warning("The policy sets %s=%g, which no option loosens.", limit, policys)
    return min(callers, policys)
