"""The variant table, and what follows from it. Light to import: the command line reads it."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from registry.bundle.attached import no_faster_reason
from registry.bundle.evidence import CPU, Tolerance
from registry.bundle.manifest import Manifest, Variant
from registry.tasks.limits import DECISION_LIMITS, FULL, HALF, REDUCED

if TYPE_CHECKING:
    from flows.job import Build, Built


@dataclass(frozen=True)
class VariantSpec:
    parent: str
    precision: str
    build: Callable[[Build], Built]
    ranks: Mapping[str, int] = field(default_factory=dict)  # by class of device; the lowest is tried first
    precision_class: str | None = None  # whose limits it keeps: full, half or reduced; by default its precision's
    kind: str = "onnx"
    by_default: bool = False  # built when the user names no variants
    only_if_faster: bool = False  # preferred on a CPU only where it was measured faster than onnx
    calibrated: bool = False  # it needs calibration samples, so build-engine cannot add it


_CLASSES = {"fp32": FULL, "fp16": HALF, "int8": REDUCED}


def _builder(place: str) -> Callable[[Build], Built]:
    """A builder that is imported only when it runs, since it needs torch or onnx."""
    return lambda build: pkgutil.resolve_name(f"flows.variants.{place}")(build)


_ONNX = _builder("exporter.onnx:build_onnx")
_INT8 = _builder("quantize.int8:build_int8")
_ENGINE = _builder("engine.build:build_engine")
_FP16_ENGINE = _builder("engine.from_fp16:build_fp16_engine")

# A parent stands before its children.
VARIANTS: dict[str, VariantSpec] = {
    "onnx": VariantSpec("checkpoint", "fp32", _ONNX, {"cpu": 90, "gpu": 90, "tensorrt": 90}, by_default=True),
    "int8": VariantSpec("onnx", "int8", _INT8, {"cpu": 50}, by_default=True, only_if_faster=True, calibrated=True),
    # It has no rank, so it is served only by name: it may take only the input values that it was exported for.
    "mobile": VariantSpec("onnx", "int8", _builder("mobile.build:build_mobile"), calibrated=True),
    "fp16": VariantSpec("onnx", "fp16", _builder("fp16:build_fp16"), {"gpu": 50, "tensorrt": 50}),
    "qdq": VariantSpec("onnx", "int8", _builder("quantize.qdq:build_qdq"), calibrated=True),
    "engine-fp32": VariantSpec("onnx", "fp32", _ENGINE, {"tensorrt": 30}, kind="engine"),
    "engine-fp16": VariantSpec("fp16", "fp16", _FP16_ENGINE, {"tensorrt": 20}, kind="engine", by_default=True),
    "engine-int8": VariantSpec("qdq", "int8", _ENGINE, {"tensorrt": 10}, kind="engine"),
}


def default_variants() -> tuple[str, ...]:
    return tuple(name for name, spec in VARIANTS.items() if spec.by_default)


def engines_by_precision() -> dict[str, str]:
    return {spec.precision: name for name, spec in VARIANTS.items() if spec.kind == "engine"}


def spec_of(name: str) -> VariantSpec | None:
    """A second engine of one kind is stored under a numbered name, such as engine-fp16-2."""
    base, _, number = name.rpartition("-")
    return VARIANTS.get(name) or (VARIANTS.get(base) if number.isdecimal() else None)


def with_parents(names: Iterable[str]) -> list[str]:
    """The variants and all their ancestors, parents first."""
    wanted = {"onnx", *names}
    for name in reversed(VARIANTS):
        if name in wanted:
            wanted.add(VARIANTS[name].parent)
    return [name for name in VARIANTS if name in wanted]


def tolerances_for(
    name: str, manifest: Manifest, scores: Mapping[str, float], stated: Mapping[str, Sequence[Mapping[str, Tolerance]]]
) -> dict[str, Tolerance]:
    """Each graph's limits: the task's, under what is `stated` for the graph, by precision and then by name.

    `scores` are the checkpoint's task metrics. The result is empty where the task has no limits for this variant.
    """
    from registry.tasks.table import task_of  # It imports NumPy, which `ortship --help` does without.

    spec = VARIANTS[name]
    precision_class = spec.precision_class or _CLASSES.get(spec.precision, "")
    by_task = task_of(manifest).limits(manifest.task_options).get(precision_class)
    if by_task is None:
        return {}
    tolerances = {}
    for graph in manifest.graphs:
        changes = []
        for by_key in stated.get(graph, ()):
            changes += [by_key[key] for key in (spec.precision, name) if key in by_key]
        tolerance = by_task
        if by_task.agreement is None and any(change.agreement is not None for change in changes):
            tolerance = DECISION_LIMITS[precision_class]
        own = [abs(score) for key, score in scores.items() if key.startswith(manifest.prefix(graph, "."))]
        if own and precision_class != FULL and tolerance.metric_drop is None:
            # A lower precision may lose a hundredth of the checkpoint's smallest score.
            tolerance = tolerance.replace(metric_drop=min(filter(None, own), default=0) / 100)
        for change in changes:
            tolerance = tolerance.updated(change)
        tolerances[graph] = tolerance
    return tolerances


def preference_of(built: Mapping[str, Variant]) -> tuple[dict[str, Variant], dict[str, tuple[str, ...]]]:
    """Order by rank, and the newer of two equals first. A variant that is too slow comes back with that reason."""
    variants = dict(built)
    ranks: dict[str, dict[str, int]] = {}
    fp32 = _cpu_latency(built["onnx"])
    for name, variant in reversed(variants.items()):
        spec, own = spec_of(name), _cpu_latency(variant)
        if spec is None:
            continue
        for device_class, rank in spec.ranks.items():
            must_be_faster = device_class == "cpu" and spec.only_if_faster
            if must_be_faster and own and fp32 and own >= fp32:
                variants[name] = variant.replace(reason=no_faster_reason(variant, own, fp32))
            elif must_be_faster and (cpu := _slower_on(variant)):
                slow = f"slower than fp32 on {cpu}, by its estimated cost, so fp32 is served"
                variants[name] = variant.replace(reason="; ".join(filter(None, (slow, variant.reason))))
            else:
                ranks.setdefault(device_class, {})[name] = rank
    return variants, {key: tuple(sorted(ranks[key], key=ranks[key].__getitem__)) for key in sorted(ranks)}


def _slower_on(variant: Variant) -> str:
    return max(part.slower_on for part in variant.parts.values()) if variant.status == "passed" else ""


def _cpu_latency(variant: Variant) -> float | None:
    """None where the time is unreliable, so that the ranks alone decide."""
    evidence = variant.evidence_on(CPU) if variant.status == "passed" else None
    return evidence.reliable_ms if evidence else None
