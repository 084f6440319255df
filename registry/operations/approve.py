"""Check a version as a promotion would, and sign it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from registry.bundle import attached, keys, trust
from registry.bundle.approval import Approval, Claim, sign
from registry.errors import GateError, InputError, RegistryError
from registry.inputs.examples import DataFile
from registry.operations import moves
from registry.operations.description import refresh
from registry.operations.promote import check_reason, numbered
from registry.operations.review import check_itself
from registry.operations.rules import POLICY, Rules, known_slots
from registry.storage.bundle import Bundle
from registry.storage.inventory import stored_hashes
from registry.storage.move_tags import Check, timestamp
from registry.storage.opening import open_bundle
from registry.storage.store import Store
from registry.storage.tags import write_version_tags

log = logging.getLogger("ortship")


@dataclass(frozen=True)
class Decision:
    bundle: Bundle  # with the new approval among its tags
    rules: Rules
    by: str
    checks: Sequence[Check]
    binding: Sequence[str]  # the failed checks that no force sets aside
    refused: bool
    approval: Approval | None = None  # None for a refusal or a dry run
    repeated: bool = False  # this key had approved the same files and evidence already

    @property
    def objections(self) -> list[str]:
        return [f"{check.name}: {check.detail}" for check in self.checks if check.outcome == "failed"]


def approve(
    name: str,
    version: int | str,
    key: keys.PrivateKey,
    *,
    reason: str = "",
    force: bool = False,
    dry_run: bool = False,
    evaluation: DataFile | None = None,
) -> Decision:
    """Sign a version's name, files and attached evidence, unless a check objects. Repeating it signs nothing twice."""
    check_reason(reason)
    store = Store()
    bundle = open_bundle(numbered(name, version), store=store)
    rules = Rules.read(store, name)
    by = _approver(rules, key, name)
    if bundle.foreign:
        raise GateError(f"{bundle.label}: {bundle.how_to_approve}")
    log.info("Checking the stored files of version %d ...", bundle.version)
    checks = check_itself(bundle)
    files = stored_hashes(bundle)
    ledger = moves.read_ledger(store, name) if dry_run else moves.observe(store, name)
    checks += _check_requirements(rules, bundle)
    binding = rules.binding(checks)
    for baseline, covering in _baselines(rules, ledger, bundle):
        log.info("Comparing it with version %d ...", baseline)
        compared = covering.compare(baseline, bundle, replace(covering.criteria(None, None), evaluation=evaluation))
        checks += compared
        binding += covering.binding(compared)
    decision = Decision(bundle, rules, by, checks, list(dict.fromkeys(binding)), refused=False)
    if binding or (decision.objections and not force):
        return replace(decision, refused=True)
    if dry_run:
        return decision
    evidence = attached.evidence_tags(bundle.tags)
    claim = Claim(
        model=name, files=files, evidence=evidence, at=timestamp(), reason=reason, overrode=tuple(decision.objections)
    )
    return _record(store, decision, claim, key)


def _approver(rules: Rules, key: keys.PrivateKey, name: str) -> str:
    """The key's name. An approval that no policy would count is surely a mistake."""
    owners: dict[str, str] = {}
    for policy in reversed(rules.policies):
        owners |= {public: owner for owner, public in policy.approvers.items()}
    short = f"key {keys.fingerprint(key.public)[:8]}"
    if owners and key.public not in owners:
        raise InputError(
            f"The policy of {name} does not list this {short}. Its approvers are {', '.join(owners.values())}. "
            "Use one of their keys, or add this one's public key to the policy."
        )
    return owners.get(key.public, short)


def _check_requirements(rules: Rules, bundle: Bundle) -> list[Check]:
    """What the policies ask for besides approvals. A manifest may be listed after it is approved."""
    lacks = []
    for policy in rules.policies:
        others = policy.replace(approvals=0, manifests=None)
        lacks += trust.shortfalls(others, bundle.name, bundle.pin, bundle.manifest, ())
    return [Check(POLICY, "failed", "; ".join(dict.fromkeys(lacks)))] if lacks else []


def _baselines(rules: Rules, ledger: moves.Ledger, bundle: Bundle) -> list[tuple[int, Rules]]:
    """The version in service for each stage and alias that the approval would open, with the rules that hold there."""
    found = []
    for slot in known_slots(ledger):
        covering = rules.covering(slot)
        if covering.policies or not rules.policies:
            baseline = covering.baseline(ledger, slot, bundle)
            if baseline is not None and (baseline, covering) not in found:
                found.append((baseline, covering))
    return found


def _record(store: Store, decision: Decision, claim: Claim, key: keys.PrivateKey) -> Decision:
    bundle = decision.bundle
    earlier = _same_approval(bundle, claim, key)
    approval = earlier or sign(claim, key)
    tags = {} if earlier else approval.tags()
    write_version_tags(store, f"approving {bundle.label}", bundle.name, bundle.version, tags)
    bundle = replace(bundle, registered=replace(bundle.registered, tags={**bundle.tags, **tags}))
    try:
        refresh(store, bundle)
    except RegistryError as error:
        log.warning("The version is approved, but its page does not show it. %s", error)
    return replace(decision, bundle=bundle, approval=approval, repeated=earlier is not None)


def _same_approval(bundle: Bundle, claim: Claim, key: keys.PrivateKey) -> Approval | None:
    for item in trust.with_same_files(bundle.approvals(None), claim.files):
        if item.approval.key == key.public and item.claim.evidence == claim.evidence:
            return item.approval
    return None
