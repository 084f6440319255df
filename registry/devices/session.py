"""Open an ONNX Runtime session on the provider that was asked for, or raise. Evidence and serving both come here."""

import contextlib
import ctypes
import functools
import re
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort

from registry.bundle.coverage import guarded_place
from registry.bundle.evidence import CPU, Host
from registry.bundle.manifest import Variant
from registry.devices import nvidia
from registry.devices.arena import Traffic, request_size
from registry.devices.capture import GATE, CudaSession
from registry.devices.hardware import cpu_quota, describe_host
from registry.devices.machine import plugin_devices, runtime_version, this_machine
from registry.devices.providers import UNIFIED_STREAM, device_name, provider_entry
from registry.devices.target import Placement, Target, device_id_in
from registry.errors import BundleError, DeviceError, InputError, RegistryError
from registry.faults import RunOutOfMemoryError, is_out_of_memory
from registry.tensors import Feeds, Outputs, Run

SHRINKAGE = "memory.enable_memory_arena_shrinkage"
SIDE_FOLDER = "session.model_external_initializers_file_folder_path"
_CPU_FUSIONS = "optimization.disable_specified_optimizers"  # fusions that were slower on the CPU; a GPU keeps them
_STOP_SPINNING = "session.force_spinning_stop"
_LOG_ERRORS, _LOG_FATAL = 3, 4

# A manifest is untrusted, and other session settings name files to read or write. These only steer the arithmetic.
ALLOWED_CONFIG = frozenset(
    {
        _CPU_FUSIONS,
        "optimization.enable_gelu_approximation",
        "session.disable_prepacking",
        "session.disable_quant_qdq",
        "session.dynamic_block_base",
        "session.enable_quant_qdq_cleanup",
        _STOP_SPINNING,
        "session.intra_op.allow_spinning",
        "session.qdq_matmulnbits_accuracy_level",
        "session.qdqisint8allowed",
        "session.set_denormal_as_zero",
        "session.x64quantprecision",
    }
)


class OutsideProfileError(InputError):
    """A size that the engine was not built for."""


class Binding(NamedTuple):
    """Where a session's tensors live, and the options to run it with."""

    device_type: str
    device_id: int
    run_options: ort.RunOptions


@dataclass(frozen=True, eq=False)
class Session:
    ort: Any  # the InferenceSession
    target: Target
    threads: int
    device_type: str
    device_id: int
    run_options: Any  # they shrink the arena; `run` passes them only where the traffic calls for that
    outputs: list[str]
    traffic: Traffic = field(default_factory=Traffic)
    _one_at_a_time: threading.Lock = field(default_factory=threading.Lock)

    @property
    def provider(self) -> str:
        return self.target.provider

    @property
    def host(self) -> Host:
        host = describe_host(self.threads, self.device_id if self.device_type == "cuda" else None)
        version = runtime_version(self.provider)
        return host.replace(libraries=host.libraries | {device_name(self.provider): version}) if version else host

    def run(self, feeds: Feeds) -> Outputs:
        if self.target.limits:
            self._check_profile(feeds)
        options = self.options_for(request_size(feeds))
        try:
            with self.turn():
                return dict(zip(self.outputs, self.ort.run(self.outputs, feeds, options), strict=True))
        except Exception as error:
            raise _translated(error, feeds) from None

    def turn(self) -> contextlib.AbstractContextManager[object]:
        """Hold it around any work on the device."""
        entry = provider_entry(self.provider)
        if entry.sequential:
            return self._one_at_a_time
        if not entry.nvidia:
            return contextlib.nullcontext()
        if self.target.providers[0][1].get(UNIFIED_STREAM) == "1":
            return GATE.running()
        return self._on_one_stream()

    @contextlib.contextmanager
    def _on_one_stream(self) -> Iterator[None]:
        """Calls that overlap get a stream each, and a run would not wait for an upload that is queued on another."""
        with self._one_at_a_time, GATE.running():
            yield

    def bind(self, constants: Feeds) -> Run:
        """Copy `constants` to the device once. The result takes the other inputs, from one thread at a time."""
        self._check_profile(constants)
        binding = self.ort.io_binding()
        with self.turn():
            for name, array in constants.items():
                # ONNX Runtime moves it now to the device whose nodes read it; on the CPU it keeps our copy.
                binding.bind_cpu_input(name, np.array(array, order="C"))

        def run(feeds: Feeds) -> Outputs:
            self._check_profile(feeds)
            options = self.options_for(request_size(constants) + request_size(feeds))
            try:
                with self.turn():
                    for name, array in feeds.items():
                        binding.bind_cpu_input(name, np.asarray(array, order="C"))
                    for name in self.outputs:
                        binding.bind_output(name, self.device_type, self.device_id)
                    self.ort.run_with_iobinding(binding, options)
                    return dict(zip(self.outputs, binding.copy_outputs_to_cpu(), strict=True))
            except Exception as error:
                raise _translated(error, feeds) from None

        return run

    def options_for(self, size: int) -> Any:
        return self.run_options if self.traffic.calls_for_shrinking(size) else None

    def _check_profile(self, feeds: Feeds) -> None:
        if outside := self.target.outside_profile(feeds):
            raise OutsideProfileError(f"{outside}. Split the request, or build an engine with a wider --profile.")


def open_session(
    model: Path | bytes,
    target: Target | None = None,
    threads: int | None = None,
    config: Mapping[str, str] | None = None,
    *,
    arena: bool = True,
    shrink_arena: bool = True,
    sizes: Mapping[str, int] | None = None,
    side_folder: Path | None = None,
) -> Session:
    """Raises DeviceError where the provider does not open, and BundleError where the CPU rejects the model.

    `sizes` fixes dynamic axes by name. `side_folder` holds the side file of a model that is given as bytes.
    """
    target = target or Target()
    if threads is not None and (type(threads) is not int or not 1 <= threads <= 1024):
        raise InputError(f"threads must be a whole number from 1 to 1024, not {threads!r}.")
    threads = threads or cpu_quota()
    options = session_options(target, threads, config or {}, arena)
    for axis, size in (sizes or {}).items():
        options.add_free_dimension_override_by_name(axis, size)
    if side_folder:
        options.add_session_config_entry(SIDE_FOLDER, str(side_folder))
    if target.provider == CPU:
        try:
            session = _create(model, target, options, list(target.providers))
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise BundleError(f"ONNX Runtime {ort.__version__} cannot open the model: {error}") from None
    else:
        session = _open_on_device(model, target, options)
    binding = binding_for(session, device_id=target.device_id, shrink_arena=shrink_arena)
    return Session(session, target, threads, *binding, [output.name for output in session.get_outputs()])


def open_parts(root: Path, variant: Variant, placement: Placement, **options: Any) -> dict[str, Session]:
    """A session for each graph. `options` are those of `open_session`."""
    sessions, last = {}, list(placement.targets)[-1]
    for graph, target in placement.targets.items():
        part = variant.parts[graph]
        # After a call, a session's threads spin for a while, and would take the cores from the graph that runs next.
        config = {**part.session_config} if graph == last else {**part.session_config, _STOP_SPINNING: "1"}
        sessions[graph] = open_session(root / str(part.model), target, config=config, **options)
    return sessions


def binding_for(session: ort.InferenceSession, *, device_id: int | None = None, shrink_arena: bool = True) -> Binding:
    """The device for I/O binding and the run options that suit a session, by the provider that really opened.

    `device_id` counts only where the provider does not report its own. DirectML's memory is always device 0.
    """
    provider = session.get_providers()[0]
    reported = session.get_provider_options().get(provider, {})
    number = device_id_in(reported) if "device_id" in reported else device_id or 0
    run_options = ort.RunOptions()
    entry = provider_entry(provider)
    arenas = []
    if "cpu" in entry.arenas and session.get_session_options().enable_cpu_mem_arena:
        arenas.append("cpu:0")
    if "gpu" in entry.arenas:
        arenas.append(f"gpu:{number}")
    if shrink_arena and arenas:
        run_options.add_run_config_entry(SHRINKAGE, ";".join(arenas))
    return Binding(entry.binding, 0 if entry.binding == "cpu" or entry.one_allocator else number, run_options)


def session_options(target: Target, threads: int, config: Mapping[str, str], arena: bool) -> ort.SessionOptions:
    if unknown := sorted(set(config) - ALLOWED_CONFIG):
        raise BundleError(f"The variant asks for session settings that are not allowed: {unknown}. Upgrade ortship.")
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads  # left at 0, ONNX Runtime pins workers outside the affinity mask
    options.enable_cpu_mem_arena = arena
    # The CPU raises every error that it logs. A device's library may give its reason in the log alone.
    options.log_severity_level = _LOG_FATAL if target.provider == CPU else _LOG_ERRORS
    if target.provider != CPU:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    is_sequential = any(provider_entry(name).sequential for name, _ in target.providers)
    # On a CPU, the plan for each shape is never freed, and its one block keeps less in the cache than the arena does.
    options.enable_mem_pattern = target.provider != CPU and not is_sequential
    if is_sequential:
        options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    for key, value in config.items():
        if key != _CPU_FUSIONS or target.provider == CPU:
            options.add_session_config_entry(key, value)
    return options


def _open_on_device(model: Path | bytes, target: Target, options: ort.SessionOptions) -> ort.InferenceSession:
    provider = target.provider
    if obstacle := this_machine([provider]).obstacle(provider, target.device_id):
        raise DeviceError(f"{target.label} did not open: {obstacle}.")
    try:
        session = _create(model, target, options, _prepare(target, options))
    except DeviceError as error:
        raise DeviceError(f"{target.label} did not open: {error}") from None
    except Exception as error:
        raise DeviceError(f"{target.label} did not open: {_cause(error)}. {_hint(target)}") from None
    if (opened := session.get_providers()[0]) != provider:
        raise DeviceError(f"{target.label} did not open, and ONNX Runtime fell back to {opened}. {_hint(target)}")
    if not any(part.ep_name == provider for part in session.get_provider_graph_assignment_info()):
        raise DeviceError(f"{target.label} opened but supports none of the model's operators, so it would sit idle.")
    return session


def _prepare(target: Target, options: ort.SessionOptions) -> list[Any] | None:
    """Load what the provider needs. Returns the list for InferenceSession, or None where `options` now hold it."""
    entry = provider_entry(target.provider)
    if entry.nvidia and not entry.plugin:
        _preload_cuda()
    for library in target.plugins:
        ctypes.CDLL(library, mode=ctypes.RTLD_GLOBAL)
    settings = entry.with_threads(target.providers[0][1], options.intra_op_num_threads)
    for key, folder in settings.items():
        if key.endswith("_cache_path"):
            Path(folder).mkdir(parents=True, exist_ok=True)
    devices = plugin_devices(target.provider)
    if devices is None:
        return [(target.provider, settings), *target.providers[1:]]
    if target.device_id >= len(devices):
        raise DeviceError(f"{target.provider} finds {len(devices) or 'no'} device here. Check the driver.")
    settings = {key: value for key, value in settings.items() if key != "device_id"}
    options.add_provider_for_devices([devices[target.device_id]], settings)
    return None


@functools.cache
def _preload_cuda() -> None:
    ort.preload_dlls()  # pip's CUDA and cuDNN lie where the system's loader does not look


def _create(
    model: Path | bytes, target: Target, options: ort.SessionOptions, providers: list[Any] | None
) -> ort.InferenceSession:
    source = model if isinstance(model, bytes) else str(model)
    kind = CudaSession if provider_entry(target.provider).nvidia else ort.InferenceSession
    return kind(source, options, providers=providers, enable_fallback=0, read_config_from_model=0)


def _translated(error: Exception, feeds: Feeds) -> RegistryError:
    """ONNX Runtime's errors share no base, so they are told apart here and nowhere else."""
    if place := guarded_place(error):
        return InputError(
            f"These inputs take another path at {place} than the one that the model was traced on. "
            "If they are valid, write that line with tensor operations, such as torch.where, and export again."
        )
    if is_out_of_memory(error):
        shapes = ", ".join(f"{name} {list(getattr(array, 'shape', ()))}" for name, array in feeds.items())
        return RunOutOfMemoryError(f"The model ran out of memory on {shapes}. Send a shorter input or a smaller batch.")
    if type(error).__name__ == "InvalidArgument":
        return InputError(f"The model rejected these inputs: {error}")
    return RegistryError(f"The model failed on these inputs: {error}")


def _cause(error: Exception) -> str:
    """ONNX Runtime's message without the source files and C++ signatures that it starts with."""
    text = " ".join(str(error).split())
    return re.split(r"\[ONNXRuntimeError\] : \d+ : \w+ : | was false\. ", text)[-1][-600:].rstrip(". ")


def _hint(target: Target) -> str:
    if library := next(filter(nvidia.exports_creators, target.plugins), None):
        return (
            f"{Path(library).name} exports getCreators, which ONNX Runtime never calls. "
            "It must register its plugins as it loads, with REGISTER_TENSORRT_PLUGIN."
        )
    if provider_entry(target.provider).nvidia:
        return "The usual cause is a missing or mismatched CUDA, cuDNN or TensorRT library."
    return "The usual cause is a missing driver, or a container that was not given the device."
