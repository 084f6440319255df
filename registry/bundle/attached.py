"""Evidence measured after registration. A bundle never changes, so it lies beside it, in the version's tags.

One tag holds one variant on one provider of one kind of hardware; measuring that again replaces it.
"""

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping

from registry.bundle import upgrade
from registry.bundle.evidence import CPU, Evidence
from registry.bundle.manifest import Manifest, Variant
from registry.bundle.record import Record

log = logging.getLogger("ortship")

TAG_PREFIX = "mlflow.ortship.evidence."  # The prefix hides these from the version's page.
FORMAT = 2
_MAX_TAG_CHARACTERS = 5000  # the least that any MLflow store accepts


class Attached(Record):
    format: int
    variant: str
    files: str  # identifies the files that were measured, since tags can be copied between versions
    evidence: Evidence


def evidence_tag(manifest: Manifest, name: str, evidence: Evidence) -> tuple[str, str]:
    """The key and value that attach evidence to a version."""
    place = f"{name}\n{evidence.provider}\n{evidence.host.gpu or evidence.host.cpu}"
    key = TAG_PREFIX + hashlib.sha256(place.encode()).hexdigest()[:12]
    attached = Attached(format=FORMAT, variant=name, files=files_digest(manifest.variants[name]), evidence=evidence)
    for shorter in _ever_shorter(evidence):
        value = attached.replace(evidence=shorter).model_dump_json(exclude_defaults=True)
        if len(value) <= _MAX_TAG_CHARACTERS:
            break
    return key, value


def _ever_shorter(evidence: Evidence) -> Iterator[Evidence]:
    """What decides a load is kept to the last: the status, the figures and the latency."""

    def brief(item: Evidence) -> Evidence:
        return item.replace(worst=(), reasons=tuple(reason[:300] for reason in item.reasons[:4]))

    graphs = {name: brief(item).replace(latency_by_shape=()) for name, item in evidence.graphs.items()}
    evidence = brief(evidence).replace(graphs=graphs)
    yield evidence
    document = evidence.replace(latency_by_shape=(), metrics={}, graphs={}).model_dump()
    yield Evidence.model_validate(document)
    for own in sorted(evidence.model_extra or (), key=lambda field: -len(str(document[field]))):
        del document[own]
        yield Evidence.model_validate(document)


def evidence_tags(tags: Mapping[str, str]) -> dict[str, str]:
    """The tags that hold evidence, under today's keys. Measuring again also replaces what earlier releases attached."""
    return {key: value for key, value in upgrade.version_tags(tags).items() if key.startswith(TAG_PREFIX)}


def with_attached(manifest: Manifest, tags: Mapping[str, str]) -> Manifest:
    """The manifest with the attached evidence after its own, oldest first."""
    found = [_parse(key, value) for key, value in sorted(evidence_tags(tags).items())]
    attached = sorted(filter(None, found), key=lambda item: item.evidence.measured_at)
    if not attached:
        return manifest
    variants = {}
    for name, variant in manifest.variants.items():
        files = files_digest(variant)
        later = tuple(item.evidence for item in attached if (item.variant, item.files) == (name, files))
        variants[name] = _with_evidence(variant, later) if later else variant
    return _without_slow_variants(manifest.replace(variants=variants))


def files_digest(variant: Variant) -> str:
    return hashlib.sha256("".join(sorted(file.sha256 for file in variant.files)).encode()).hexdigest()[:16]


def _with_evidence(variant: Variant, later: tuple[Evidence, ...]) -> Variant:
    """Later evidence settles an engine that the export could not run. It never overturns the export's verdict."""
    merged = variant.replace(evidence=variant.evidence + later)
    if variant.status != "unverified" or variant.kind != "engine":
        return merged
    if any(evidence.status == "passed" for evidence in later):
        return merged.replace(status="passed", reason="")
    if failed := [evidence for evidence in later if evidence.status == "failed"]:
        return merged.replace(status="failed", reason="; ".join(failed[-1].reasons))
    return merged


def _without_slow_variants(manifest: Manifest) -> Manifest:
    """Stop preferring a variant that the export could not time reliably, if it has since been no faster than onnx."""
    order, onnx = manifest.preference.get("cpu", ()), manifest.variants["onnx"]
    variants, slow, fp32 = dict(manifest.variants), set(), onnx.evidence_on(CPU)
    for name in set(order) - {"onnx"}:
        variant = variants[name]
        own = variant.evidence_on(CPU)
        if not (own and fp32 and own.reliable_ms and fp32.reliable_ms) or variant.evidence[0].reliable_ms:
            continue
        if own.host == fp32.host and own.reliable_ms >= fp32.reliable_ms:
            slow.add(name)
            variants[name] = variant.replace(reason=no_faster_reason(variant, own.reliable_ms, fp32.reliable_ms))
    preferred = {"cpu": tuple(name for name in order if name not in slow)} if slow else {}
    return manifest.replace(variants=variants, preference=manifest.preference | preferred)


def no_faster_reason(variant: Variant, own_ms: float, fp32_ms: float) -> str:
    slow = f"no faster than fp32 on this CPU ({own_ms:.3g} ms against {fp32_ms:.3g} ms), so fp32 is served"
    return f"{slow}; {variant.reason}" if variant.reason else slow


def _parse(key: str, value: str) -> Attached | None:
    try:
        document = upgrade.attached(json.loads(value))
        if document["format"] == FORMAT:
            return Attached.model_validate(document)
        log.warning("Ignoring the evidence in the tag %s, which has a newer format. Upgrade ortship.", key)
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
        log.warning("Ignoring the tag %s, which does not hold evidence. Run `ortship verify` again.", key)
    return None
