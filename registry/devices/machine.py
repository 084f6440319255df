"""Which providers this host offers, and the likely cause where one is missing."""

from __future__ import annotations

import functools
import importlib.util
import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnxruntime as ort

from registry.devices import nvidia
from registry.devices.hardware import cpu_name, system_name
from registry.devices.providers import COREML, CUDA, DML, NVIDIA_PROVIDERS, OPENVINO, TENSORRT, TENSORRT_RTX, WEBGPU
from registry.errors import DeviceError

# Providers that install beside onnxruntime, each as a package of this name.
_PLUGIN_PACKAGES = {
    WEBGPU: "onnxruntime_ep_webgpu",
    OPENVINO: "onnxruntime_ep_openvino",
    TENSORRT_RTX: "onnxruntime_ep_nv_tensorrt_rtx",
}
_INSTALL = {
    CUDA: 'replace onnxruntime with onnxruntime-gpu: pip install ".[gpu]"',
    TENSORRT: 'replace onnxruntime with onnxruntime-gpu: pip install ".[gpu,tensorrt]"',
    DML: "on Windows, replace onnxruntime with onnxruntime-directml",
    COREML: "it comes with onnxruntime on macOS only",
    **{provider: f"pip install {package.replace('_', '-')}" for provider, package in _PLUGIN_PACKAGES.items()},
}
_registering = threading.Lock()


@dataclass(frozen=True)
class Machine:
    """The facts that choosing a variant depends on. An installed provider may still fail to open."""

    providers: frozenset[str]
    cpu: str = ""
    system: str = ""
    gpus: tuple[nvidia.Gpu, ...] = ()
    runtimes: Mapping[str, str] = field(default_factory=dict)  # provider -> the TensorRT release behind it

    def obstacle(self, provider: str, device_id: int = 0) -> str | None:
        """Why a provider cannot open here, as far as can be told without trying."""
        if provider not in self.providers:
            return f"{provider} is not installed ({_INSTALL.get(provider, 'check its spelling')})"
        if provider in NVIDIA_PROVIDERS and not self.gpus:
            return "no NVIDIA GPU is visible (check nvidia-smi, CUDA_VISIBLE_DEVICES and the container's --gpus)"
        if provider in NVIDIA_PROVIDERS and device_id >= len(self.gpus):
            return f"there is no GPU {device_id}: {len(self.gpus)} visible, numbered from 0"
        if provider == TENSORRT and provider not in self.runtimes:
            return 'the TensorRT release that ONNX Runtime links does not load (pip install ".[gpu,tensorrt]")'
        return None


def this_machine(wanted: Collection[str] | None = None) -> Machine:
    """Look at this host. Only the `wanted` providers are looked into, so that a CPU service never starts CUDA."""
    providers = {*ort.get_available_providers(), *filter(_has_plugin, _PLUGIN_PACKAGES)}
    inspected = [name for name in NVIDIA_PROVIDERS if name in providers and (wanted is None or name in wanted)]
    gpus = nvidia.nvidia_gpus() if inspected else ()
    runtimes = {name: version for name in inspected if gpus and (version := runtime_version(name))}
    return Machine(frozenset(providers), cpu_name(), system_name(), gpus, runtimes)


def runtime_version(provider: str) -> str | None:
    """The release of TensorRT or TensorRT-RTX that a provider would run engines with."""
    if provider == TENSORRT and (library := linked_tensorrt()):
        return nvidia.load_tensorrt(library)
    if provider == TENSORRT_RTX and _has_plugin(provider):
        bundled = sorted(Path(_plugin_library(provider)).parent.glob("*tensorrt_rtx[._]*"))
        return next(filter(None, (nvidia.library_version(path) for path in bundled if "onnx" not in path.name)), None)
    return None


@functools.cache
def linked_tensorrt() -> str | None:
    return nvidia.linked_tensorrt(Path(ort.__file__).parent)


def plugin_devices(provider: str) -> list[Any] | None:
    """The devices of a plugin provider, registering it on first use. None for a provider that is built in."""
    if not _has_plugin(provider):
        return None
    with _registering:
        if not _devices_of(provider):
            try:
                ort.register_execution_provider_library(provider, _plugin_library(provider))
            except Exception as error:  # ONNX Runtime's errors share no narrower base
                if "already registered" not in str(error):
                    raise DeviceError(f"The library of {provider} did not load: {error}") from None
    return _devices_of(provider)


def _devices_of(provider: str) -> list[Any]:
    devices = [device for device in ort.get_ep_devices() if device.ep_name == provider]
    if provider == OPENVINO:
        return [device for device in devices if device.ep_metadata.get("ov_device") == "CPU"]
    return sorted(devices, key=lambda device: int(device.ep_options.get("device_id", 0)))


@functools.cache
def _has_plugin(provider: str) -> bool:
    """Found without importing it: a plugin's package may load hundreds of megabytes of libraries as it is imported."""
    return provider in _PLUGIN_PACKAGES and importlib.util.find_spec(_PLUGIN_PACKAGES[provider]) is not None


def _plugin_library(provider: str) -> str:
    return str(importlib.import_module(_PLUGIN_PACKAGES[provider]).get_library_path())
