"""What `promote` asks of a version before it takes the holder's place."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from registry.bundle.manifest import Manifest
from registry.errors import BundleError, DeviceError, GateError, NotFoundError, RegistryError
from registry.evidence import shadow, summary
from registry.inputs.examples import DataFile
from registry.loading.compatibility import index_conflicts, manifest_conflicts
from registry.loading.load import open_model
from registry.loading.model import Model
from registry.loading.selection import LoadOptions
from registry.measuring import units
from registry.operations.comparison import Timing, shared_work, time_side_by_side
from registry.operations.scoring import FileScorer, Scores, on_same_data, recorded_as_served
from registry.storage.bundle import Bundle
from registry.storage.foreign import NoBundleError
from registry.storage.move_tags import Check
from registry.storage.opening import open_bundle
from registry.storage.reference import Reference
from registry.storage.store import Store
from registry.tasks.table import task_of, task_or_tensors

log = logging.getLogger("ortship")

MAX_SLOWDOWN = 1.25
SIDE_BY_SIDE = "side by side"
_NOISE_MS = 0.05  # a smaller difference says more about Python than about a model
# Shares of the holder's score. One checkpoint scores the same in fp32, while two int8 builds of it differ a little.
_FP32_DROP, _SERVED_DROP = 1e-4, 5e-3
# A lower mean is disagreement on most requests. Two answers disagree at a score of 0, or at a cosine of 0.5.
_LEAST_AGREEMENT, _LEAST_COSINE = 0.5, 0.75

# What is wrong with one version, as against the registry or the network.
UNUSABLE = (BundleError, DeviceError, GateError, NotFoundError)


@dataclass(frozen=True)
class Criteria:
    """What the caller of `promote` holds a candidate to."""

    max_slowdown: float = MAX_SLOWDOWN
    max_drop: float | None = None
    evaluation: DataFile | None = None

    @property
    def loosened(self) -> list[str]:
        limits = []
        if self.max_slowdown > MAX_SLOWDOWN:
            limits.append(f"max_slowdown={self.max_slowdown:g}")
        if self.max_drop:
            limits.append(f"max_drop={self.max_drop:g}")
        return limits


def check_itself(bundle: Bundle) -> list[Check]:
    """Raise where no host would serve the version: nothing can be forced past that."""
    bundle.require_passed()
    if bundle.foreign:
        return [Check("gates", "failed", "ortship did not export it, so it has no evidence and no recorded hashes")]
    bundle.check_stored()
    files = bundle.manifest.files
    total = units.size(sum(file.size for file in files))
    return [
        Check("gates", "passed", summary.verdict(bundle.manifest)),
        Check("files", "passed", f"{len(files)} stored files, {total}, match their sha256"),
    ]


def check_against_version(store: Store, holder: int, candidate: Bundle, criteria: Criteria) -> list[Check]:
    """Compare with the holder. A comparison that cannot run is an objection, unless nobody can be serving it."""
    try:
        held = open_bundle(Reference(candidate.name, version=holder), store=store)
    except NoBundleError as error:
        return [Check(SIDE_BY_SIDE, "skipped", str(error))]
    except UNUSABLE as error:
        return [Check("signature", "failed", f"the holder cannot be read, so nothing was compared. {error}")]
    return list(check_against(held, candidate, criteria))


def held_by_watches(store: Store, name: str, serving: int | None, successor: Bundle) -> list[str] | None:
    """Why a watch that started on `serving` would not take `successor`. Returns None if that cannot be told."""
    if serving is None:
        return []
    try:
        old = open_bundle(Reference(name, version=serving), store=store)
        if not old.manifest.passed and not old.foreign:
            return []  # no watch has started on it
        conflicts = manifest_conflicts(old.manifest, successor.manifest)
        if conflicts or not _shares_index(old.manifest, successor.manifest):
            return conflicts
        return index_conflicts(_open_whole(old), _open_whole(successor))
    except NoBundleError:
        return []
    except RegistryError as error:
        log.warning("Whether running watches will follow could not be checked. %s", error)
        return None


def check_against(holder: Bundle, candidate: Bundle, criteria: Criteria) -> Iterator[Check]:
    """New weights change the answers, so the task metric judges those. Only indexed vectors must stay alike."""
    conflicts = manifest_conflicts(holder.manifest, candidate.manifest)
    yield _check("signature", conflicts, f"takes every call that version {holder.version} takes")
    metric, vouched = _check_metrics(holder, candidate, criteria)
    yield metric
    yield from _check_shadow(holder, candidate, vouched=vouched)
    try:
        new = _open_whole(candidate)
    except UNUSABLE as error:
        yield Check("load", "failed", str(error))
        return
    try:
        old = _open_whole(holder)
    except UNUSABLE as error:  # A broken holder must not block its own repair, but an index may have been built on it.
        yield Check(SIDE_BY_SIDE, "skipped", str(error))
        if holder.manifest.passed and _shares_index(holder.manifest, candidate.manifest):
            yield Check("index", "failed", "the holder does not load here, so the vectors were not compared")
        return
    if _shares_index(old.manifest, new.manifest):
        yield _check("index", index_conflicts(old, new), f"its vectors can share an index with version {old.version}'s")
    yield _check_speed((holder, candidate), old, new, criteria.max_slowdown)


def is_slower(timing: Timing, margin: float) -> bool:
    """Past the margin in three rounds of four."""
    return timing.ratio_low > margin and timing.second_ms - timing.first_ms > _NOISE_MS


def _shares_index(old: Manifest, new: Manifest) -> bool:
    return old.task == new.task and task_of(old).index is not None


def _open_whole(bundle: Bundle) -> Model:
    model = open_model(bundle, LoadOptions())
    _ = model.runner  # a tokenizer loads on first use, and the model is no use without it
    return model


def _check(name: str, objections: Sequence[str], otherwise: str) -> Check:
    return Check(name, "failed", "; ".join(objections)) if objections else Check(name, "passed", otherwise)


def _check_metrics(holder: Bundle, candidate: Bundle, criteria: Criteria) -> tuple[Check, bool]:
    """The check, and whether right answers show the candidate to be as good as the holder with no limit loosened."""
    old, new = holder.manifest, candidate.manifest
    if criteria.evaluation:
        try:
            scorer = FileScorer(criteria.evaluation, _open_whole(holder), _open_whole(candidate))
            before, after = scorer.score_as_served(0, holder), scorer.score_as_served(1, candidate)
        except UNUSABLE as error:
            return Check("task metric", "failed", f"the two could not both be scored here. {error}"), False
        source, has_right_answers = f"on {scorer.data}, ", scorer.has_right_answers
        if not has_right_answers:
            source += "with the holder's answers taken as right, "
    else:
        before, after, source = recorded_as_served(old), recorded_as_served(new), ""
        has_right_answers = task_or_tensors(new).has_right_answers(())
        if not before[0].metrics:
            return Check("task metric", "skipped", "the holder has no task metric"), False
        if obstacle := _why_not_comparable(old, new, before, after):
            remedy = "Export it with the holder's metric"
            if task_or_tensors(new).read_examples:
                remedy = "Score both now with --eval FILE"
            return Check("task metric", "failed", f"{obstacle}, so the two cannot be compared. {remedy}."), False
    scores, drops = _compare_scores(before, after, criteria.max_drop)
    _, beyond_noise = _compare_scores(before, after, None)
    check = Check("task metric", "failed" if drops else "passed", source + "; ".join(drops or scores))
    return check, has_right_answers and not drops and not beyond_noise


def _why_not_comparable(old: Manifest, new: Manifest, before: Sequence[Scores], after: Sequence[Scores]) -> str | None:
    for was, now in zip(before, after, strict=True):
        if lacking := was.metrics.keys() - now.metrics.keys():
            return f"the holder has a score for {', '.join(sorted(lacking))} and this version has none"
    if not on_same_data(old, new):
        return "their scores come from different data or labels"
    return None


def _compare_scores(
    before: Sequence[Scores], after: Sequence[Scores], allowed: float | None
) -> tuple[list[str], list[str]]:
    """Each metric of each pair of variants in words, and those that fell by more than is allowed."""
    scores, drops = [], []
    for was, now in zip(before, after, strict=True):
        share = _FP32_DROP if was.variant == now.variant == "onnx" else _SERVED_DROP
        for name, old in was.metrics.items():
            if name not in now.metrics:
                drops.append(f"this version has no {name}")
                continue
            new = now.metrics[name]
            limit = share * abs(old) if allowed is None else allowed
            scores.append(f"{name} {old:.5g} ({was.variant}) to {new:.5g} ({now.variant})")
            if not old - new <= limit:  # NaN fails too.
                drops.append(f"{scores[-1]} is a drop of more than {limit:.2g}")
    return list(dict.fromkeys(scores)), list(dict.fromkeys(drops))


def _check_shadow(holder: Bundle, candidate: Bundle, *, vouched: bool) -> list[Check]:
    """It fails if it failed a real request or was withdrawn, or mostly disagreed and no metric `vouched` for it."""
    found = shadow.by_holder(candidate.tags)
    if not found:
        return []
    detail = ". ".join(map(shadow.describe, found))
    if any(evidence.is_adverse for evidence in found):
        return [Check("shadow", "failed", detail)]
    # Traffic beside another version counts until there is some beside this holder.
    beside_holder = [each for each in found if (each.holder.name, each.holder.version) == (holder.name, holder.version)]
    if not vouched and any(map(_mostly_disagreed, beside_holder or found)):
        problem = "it disagreed on most requests, and no task metric shows that it is as good as the holder"
        return [Check("shadow", "failed", f"{problem}; {detail}")]
    return [Check("shadow", "passed", detail)]


def _mostly_disagreed(evidence: shadow.ShadowEvidence) -> bool:
    agreed = evidence.agreement
    return agreed is not None and agreed.mean < (_LEAST_COSINE if agreed.name == "cosine" else _LEAST_AGREEMENT)


def _check_speed(bundles: Sequence[Bundle], old: Model, new: Model, margin: float) -> Check:
    """Recorded latencies come from other hosts and other days, so only a run side by side counts."""
    work = shared_work(bundles, (old, new))
    if work is None:
        return Check("speed", "skipped", "no golden sample suits both")
    timing = time_side_by_side(old, new, work)
    if is_slower(timing, margin):
        timing = time_side_by_side(old, new, work)
    detail = (
        f"{timing.ratio:.2f} times version {old.version}'s time, side by side, with a margin of {margin:g} "
        f"({new.variant} {units.milliseconds(timing.second_ms)}, {old.variant} "
        f"{units.milliseconds(timing.first_ms)}; {timing.inputs})"
    )
    return Check("speed", "failed" if is_slower(timing, margin) else "passed", detail)
