"""The one place where a pin or an approval is checked. No I/O.

An approval names the manifest's sha256, and the manifest that of every file that a load opens. So a load checks a
signature and the files of one variant, and needs no others.
"""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from registry.bundle import attached, keys
from registry.bundle.approval import Approval, Claim, read_approvals
from registry.bundle.manifest import MANIFEST_NAME, Manifest
from registry.bundle.policy import Policy


@dataclass(frozen=True)
class Verified:
    """An approval whose signature holds, for this model and this manifest."""

    by: str
    claim: Claim
    approval: Approval


def matches_pin(manifest: bytes, pin: str | None) -> bool:
    return hashlib.sha256(manifest).hexdigest() == pin


def verified(policy: Policy | None, name: str, pin: str | None, tags: Mapping[str, str]) -> list[Verified]:
    """The approvals that count, oldest first. With no policy any key does, and is named by its fingerprint."""
    owners = {key: owner for owner, key in policy.approvers.items()} if policy else {}
    found = []
    for approval in read_approvals(tags):
        if policy and approval.key not in owners:
            continue
        if not keys.is_signed(approval.key, approval.message, approval.signature):
            continue
        claim = approval.claim()
        if claim and pin and claim.model == name and claim.files.get(MANIFEST_NAME) == pin:
            by = owners.get(approval.key) or f"key {keys.fingerprint(approval.key)[:8]}"
            found.append(Verified(by, claim, approval))
    return sorted(found, key=lambda item: item.claim.at)


def names(approvals: Sequence[Verified]) -> list[str]:
    """One for each key, however often it signed."""
    return list(dict.fromkeys(item.by for item in approvals))


def with_same_files(approvals: Sequence[Verified], files: Mapping[str, str]) -> list[Verified]:
    """Those that signed just these files: none changed, none added and none removed."""
    return [item for item in approvals if item.claim.files == files]


def shortfalls(policy: Policy, name: str, pin: str | None, manifest: Manifest, approvers: Collection[str]) -> list[str]:
    """What a version lacks, each as a clause."""
    lacks = []
    if policy.models is not None and name not in policy.models:
        lacks.append(f"the policy admits only {', '.join(policy.models) or 'no model'}, and this is {name}")
    if policy.manifests is not None and pin not in policy.manifests:
        lacks.append(f"the policy does not list its manifest ({pin or 'it has none'})")
    if missing := max(0, policy.approvals - len(approvers)):
        others = [owner for owner in policy.approvers if owner not in approvers]
        count = f"{missing}{' more' * bool(approvers)} approval{'s' * (missing > 1)}"
        whom = (" and " if missing == len(others) else " or ").join(others)
        lacks.append(f"it needs {count}, from {whom}")
    for required in policy.require:
        variant = manifest.variants.get(required)
        if variant is None:
            lacks.append(f"it has no {required} variant, which must have passed")
        elif variant.status != "passed":
            lacks.append(f"its {required} variant must have passed, and is {variant.status}")
    return lacks


def with_signed_evidence(
    manifest: Manifest, policy: Policy, approvals: Sequence[Verified], tags: Mapping[str, str]
) -> Manifest:
    """The manifest with the evidence that enough approvers signed, and with every failure, which can only forbid.

    Signed evidence is read from the approvals, so deleting a tag does not take a failure away.
    """
    signers: dict[str, set[str]] = {value: set() for value in attached.evidence_tags(tags).values()}
    for item in approvals:
        for value in item.claim.evidence.values():
            signers.setdefault(value, set()).add(item.by)
    kept = {}
    for number, (value, by) in enumerate(signers.items()):
        if len(by) >= max(1, policy.approvals) or _is_failure(value):
            kept[f"{attached.TAG_PREFIX}{number}"] = value
    return attached.with_attached(manifest, kept)


def _is_failure(tag: str) -> bool:
    try:
        return json.loads(tag)["evidence"]["status"] == "failed"
    except (LookupError, TypeError, ValueError, RecursionError):
        return False
