"""Whether a stored engine fits this host, and the TensorRT target for a stored engine or for one built at load."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePath

from registry.bundle.attached import files_digest
from registry.bundle.golden import REPLAYED
from registry.bundle.manifest import EngineNeeds, GoldenFile, Graph, Manifest, Part, Variant
from registry.bundle.signature import Axis, Signature
from registry.devices.machine import Machine
from registry.devices.providers import EngineRuntime, engine_provider, provider_entry
from registry.devices.target import Placement, Shape, target_for
from registry.errors import InputError
from registry.home import cache_home

AMPERE = 80
_HEAVY_BYTES = 16 * 2**20
NO_LEAN_RUNTIME = (
    "a version-compatible engine needs its own release's lean runtime on any other, and ONNX Runtime cannot load one"
)


def profile_shapes(signature: Signature, profile: Mapping[str, Axis]) -> dict[str, tuple[Shape, Shape, Shape]]:
    """The least, typical and greatest shape of every input that has a dynamic axis."""
    axes = {**signature.axes, **profile}

    def at(shape: Sequence[int | str], bound: str) -> Shape:
        return tuple(getattr(axes[size], bound) if isinstance(size, str) else size for size in shape)

    dynamic, named = [], set()
    for spec in signature.inputs:
        if names := {size for size in spec.shape if isinstance(size, str)}:
            dynamic.append(spec)
            named |= names
    if missing := sorted(named - set(axes)):
        flags = " ".join(f"--profile {axis}=MIN:OPT:MAX" for axis in missing)
        raise InputError(f"An engine needs the range of every dynamic axis. Add: {flags}")
    return {spec.name: (at(spec.shape, "min"), at(spec.shape, "opt"), at(spec.shape, "max")) for spec in dynamic}


def plugin_paths(plugins: Sequence[str | os.PathLike[str]] | None) -> tuple[str, ...]:
    plugins = plugins or ()
    if isinstance(plugins, str | os.PathLike):
        raise InputError(f"plugins= takes a list of library paths, as in [{str(plugins)!r}].")
    if missing := [str(path) for path in plugins if not Path(path).is_file()]:
        raise InputError(f"There is no plugin library at {missing[0]}.")
    return tuple(str(Path(path).absolute()) for path in plugins)


def misfit(needs: EngineNeeds, machine: Machine, device_id: int, plugins: Sequence[str]) -> str | None:
    """Why an engine cannot run on this host, if it cannot."""
    provider = str(engine_provider(needs.runtime))
    if obstacle := machine.obstacle(provider, device_id):
        return obstacle
    if needs.system and needs.system != machine.system:
        return f"it was built for {needs.system} and this is {machine.system}"
    here = machine.runtimes.get(provider, "unknown")
    if not _release(here) or _release(here) != _release(needs.version):
        reason = f"it was built with {needs.runtime} {needs.version} and this host has {here}"
        return f"{reason}; {NO_LEAN_RUNTIME}" if needs.version_compatible else reason
    gpu = machine.gpus[device_id]
    if gpu.architecture not in needs.architectures and not (needs.hardware_compatible and gpu.architecture >= AMPERE):
        return f"it was built for SM {', '.join(map(str, needs.architectures))} and {gpu.name} is SM {gpu.architecture}"
    if unnamed := sorted(set(needs.plugins) - {PurePath(path).name for path in plugins}):
        return f"it needs the plugin libraries {unnamed}, which load only when named in plugins= or --plugin"
    return None


def place(
    manifest: Manifest, variant: Variant, provider: str, machine: Machine, device_id: int, plugins: Sequence[str]
) -> Placement:
    """The target of each graph: its stored engine's, that of one which TensorRT builds at load, or a plain one."""
    runtime = provider_entry(provider).engines
    if runtime is None:
        return Placement(dict.fromkeys(manifest.graphs, target_for(provider, device_id)))
    targets = {}
    for name, graph in manifest.graphs.items():
        needs, options = variant.parts[name].needs, {}
        shapes = profile_shapes(graph.signature, needs.profile if needs else {})
        if needs is None:
            # TensorRT's cache does not tell weights apart, so each graph gets a folder of its own.
            folder = f"{manifest.prefix(name, '-')}{files_digest(variant)}-{runtime.name}"
            cache = cache_home() / "tensorrt" / f"{folder}-{machine.runtimes.get(provider)}"
            options = _options_to_build(runtime, shapes, cache)
        if plugins and runtime.plugin_option:
            options[runtime.plugin_option] = ";".join(plugins)
        limits = {input_name: (least, most) for input_name, (least, _, most) in shapes.items()}
        targets[name] = replace(target_for(provider, device_id, options), limits=limits, plugins=tuple(plugins))
    return Placement(targets)


def _options_to_build(runtime: EngineRuntime, shapes: Mapping[str, Sequence[Shape]], cache: Path) -> dict[str, str]:
    options = {key: value.format(cache) for key, value in runtime.cache_options.items()}
    for index, bound in enumerate(("min", "opt", "max")):
        if listed := [f"{name}:{'x'.join(map(str, bounds[index]))}" for name, bounds in shapes.items()]:
            options[runtime.profile_option.format(bound)] = ",".join(listed)
    return options


def golden_to_replay(graph: Graph, part: Part) -> tuple[GoldenFile, ...]:
    """The usual few samples; for an engine with a narrower profile, the smallest that lie within it."""
    profile = part.needs.profile if part.needs else {}
    within = [entry for entry in graph.golden if within_profile(entry, profile)]
    usual = [entry for entry in within if entry.replay] or sorted(within, key=lambda entry: entry.file.size)[:REPLAYED]
    # Comparing a heavy sample takes several times its size, which would be the peak of a service's memory.
    heaviest = max(_HEAVY_BYTES, 4 * min((entry.file.size for entry in usual), default=0))
    return tuple(entry for entry in usual if entry.file.size <= heaviest)


def within_profile(entry: GoldenFile, profile: Mapping[str, Axis]) -> bool:
    return all(profile[axis].min <= size <= profile[axis].max for axis, size in entry.sizes.items() if axis in profile)


def _release(text: str) -> list[int]:
    return [int(part) for part in text.split(".") if part.isdecimal()]
