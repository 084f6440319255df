"""What this host can really run, found by trying. It must work where onnxruntime itself is broken."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from typing import TYPE_CHECKING

from registry.devices.providers import PROVIDERS, TENSORRT, TENSORRT_RTX, device_name, unknown_trait
from registry.devices.target import target_for
from registry.errors import RegistryError
from registry.faults import describe_fault, is_host_fault

if TYPE_CHECKING:
    from registry.devices.machine import Machine
    from registry.loading.selection import LoadOptions
    from registry.storage.bundle import Bundle
    from registry.storage.reference import Reference

# Each of these writes the same `onnxruntime` folder, so the last one installed damages the others.
_ORT_BUILDS = re.compile(r"onnxruntime(-(gpu|directml|openvino|qnn|rocm|migraphx|cann|webgpu|training|trt-rtx))?")
_RELATED = re.compile(r"onnxruntime.*|tensorrt(-rtx)?|tensorrt-cu\d+-libs")
# An ONNX model of y = conv(x, 2) @ x over a 2-by-2 matrix. cuDNN and cuBLAS load only when such operators run.
_PROBE = bytes.fromhex(
    "08083a7a0a110a01780a01771201632204436f6e763a000a130a01630a017812017922064d61744d756c3a001201672a13080108010801"
    "080110012204000000404201775a1b0a017812160a14080112100a0208010a0208010a0208020a020802621b0a017912160a1408011210"
    "0a0208010a0208010a0208020a02080242040a001011"
)


@dataclass(frozen=True)
class ProviderTrial:
    device: str
    provider: str
    installed: bool
    opens: bool
    reason: str = ""


@dataclass(frozen=True)
class Checkup:
    packages: Mapping[str, str]
    problems: tuple[str, ...]
    probes: tuple[ProviderTrial, ...] = ()
    machine: Machine | None = None  # None where onnxruntime does not import


@dataclass(frozen=True)
class Diagnosis:
    """What `registry.load` does with one version on this host."""

    variant: str | None
    provider: str | None
    others: Mapping[str, str]  # why each other variant is not the one
    error: str = ""


def check_host() -> Checkup:
    packages = _installed()
    problems = conflicts(packages)
    try:
        from registry.devices.machine import linked_tensorrt, runtime_version, this_machine

        machine = this_machine()
    except (ImportError, AttributeError, OSError) as error:
        fix = 'In a clone of ortship, run: pip install --force-reinstall ".[cpu]" (or ".[gpu]")'
        return Checkup(packages, (*problems, f"onnxruntime does not import ({error}). {fix}"))
    problems += mismatches(packages, linked_tensorrt(), runtime_version(TENSORRT_RTX))
    return Checkup(packages, tuple(problems), tuple(probe(provider, machine) for provider in PROVIDERS), machine)


def probe(provider: str, machine: Machine) -> ProviderTrial:
    """Open the provider and compute on it; being listed by ONNX Runtime proves nothing."""
    import numpy as np

    from registry.devices.session import open_session

    reason = machine.obstacle(provider)
    if not reason:
        try:
            matrix = np.array([[[[1, 2], [3, 4]]]], np.float32)
            answer = open_session(_PROBE, target_for(provider), threads=1).run({"x": matrix})
            reason = "" if np.array_equal(answer["y"], 2 * matrix @ matrix) else "it opens, but multiplies wrongly"
        except RegistryError as error:
            text = describe_fault(error) if is_host_fault(error) else str(error)
            reason = text.removeprefix(f"{device_name(provider)} did not open: ")
    return ProviderTrial(device_name(provider), provider, provider in machine.providers, not reason, reason)


def conflicts(packages: Mapping[str, str]) -> list[str]:
    builds = sorted(name for name in packages if _ORT_BUILDS.fullmatch(name))
    if len(builds) < 2:
        return []
    return [
        f"{' and '.join(builds)} are both installed, and overwrite each other's files. "
        f"Run `pip uninstall {' '.join(builds)}`, then install just one."
    ]


def mismatches(packages: Mapping[str, str], linked: str | None, provider_rtx: str | None) -> list[str]:
    """`linked` is the TensorRT library that ONNX Runtime needs; `provider_rtx`, the release inside the RTX provider."""
    problems = []
    classic = next((packages[name] for name in packages if re.fullmatch(r"tensorrt(-cu\d+-libs)?", name)), None)
    major = re.sub(r"\D", "", linked or "")
    if linked and classic and classic.split(".")[0] != major:
        problems.append(
            f"TensorRT {classic} is installed, but {TENSORRT} links TensorRT {major} and cannot run its engines. "
            f'Run: pip install "tensorrt=={major}.*"'
        )
    rtx = packages.get("tensorrt-rtx")
    if provider_rtx and rtx and rtx.split(".")[:4] != provider_rtx.split("."):
        problems.append(
            f"tensorrt-rtx {rtx} builds engines that {TENSORRT_RTX}, which holds {provider_rtx}, cannot run. "
            f"Run: pip install tensorrt-rtx=={provider_rtx}"
        )
    return problems


def diagnose(bundle: Bundle, reference: Reference | None, options: LoadOptions, machine: Machine) -> Diagnosis:
    """Load the version as a service would, with its policy and the golden replay. A folder has no reference."""
    from registry.devices import engines
    from registry.loading.load import open_model
    from registry.storage.policies import admit

    try:
        bundle = admit(bundle, reference, options.policy)
        model = open_model(bundle, options)
    except RegistryError as error:
        return Diagnosis(None, None, {}, str(error))
    others = {}
    for name, variant in bundle.manifest.variants.items():
        if name == model.variant or variant.kind == "checkpoint":
            continue
        reasons = [text.removeprefix(f"{name} ") for text in model.passed_over if text.startswith(f"{name} on ")]
        if unknown := unknown_trait(variant):
            reasons = [unknown]
        elif variant.status == "failed":
            reasons = [f"it failed: {variant.reason}"]
        elif variant.engine and not reasons:
            misfit = engines.misfit(variant.engine, machine, model.device_id, engines.plugin_paths(options.plugins))
            reasons = [misfit] if misfit else []
        if not reasons and variant.status == "passed" and variant.reason:
            reasons = [variant.reason]
        others[name] = "; ".join(reasons) or f"{model.variant} is preferred on {device_name(model.provider)}"
    return Diagnosis(model.variant, model.provider, others)


def _installed() -> dict[str, str]:
    versions: dict[str, str] = {}
    for found in metadata.distributions():
        name = re.sub(r"[-_.]+", "-", found.name or "").lower()
        if _RELATED.fullmatch(name):
            versions.setdefault(name, found.version)  # The first on the path is the one that is imported.
    return dict(sorted(versions.items()))
