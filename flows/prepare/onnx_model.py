"""An ONNX file that stands in for the module, with samples from .npz files."""

import contextlib
import re
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from flows.graph import onnx_files
from flows.prepare.axes import BATCH, Axes, names_of, sizes_of
from flows.prepare.derive import study
from flows.prepare.noise_in_onnx import lift_noise
from flows.prepare.prober import Prober
from flows.prepare.samples import Schema
from registry.devices.session import Session, open_session
from registry.errors import InputError, RegistryError
from registry.faults import raise_if_host_fault
from registry.inputs.files import read_npz
from registry.tensors import Array, Feeds, Outputs, Run

_ROWS_A_SAMPLE = 8
_QUANTIZING = {"QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul"}

DeclaredShape = Sequence[int | str | None]  # None is a dynamic dimension with no name


@dataclass(frozen=True)
class Interface:
    schema: Schema
    shapes: Mapping[str, DeclaredShape]
    is_quantized: bool
    seed: str | None  # the input that is added where the file draws noise
    seeded: ir.Model | None  # the graph with that input


def read_interface(path: Path) -> Interface:
    if not path.is_file():
        raise InputError(f"There is no ONNX file at {path}. Check the path.")
    model = onnx_files.load(path)
    for tensor in onnx_files.tensors(model):
        if isinstance(tensor, ir.ExternalTensor) and not Path(tensor.path).is_file():
            raise InputError(
                f"{path} keeps its weights in {tensor.location}, which is missing. Put it beside the file."
            )
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    for value in (*inputs, *model.graph.outputs):
        if not isinstance(value.type, ir.TensorType) or value.type.dtype.numpy().kind not in "biuf":
            raise InputError(f"{value.name!r} in {path} is a {value.type}. Only tensors of numbers can be measured.")
    shapeless = [value.name for value in inputs if value.shape is None]
    if shapeless:
        raise InputError(f"The input {shapeless[0]!r} of {path} has no declared shape. Export the file with one.")
    shapes = {str(value.name): [_dimension(size) for size in value.shape or ()] for value in inputs}
    dtypes = {str(value.name): value.dtype.numpy() for value in inputs if value.dtype}
    schema = Schema(dtypes, {name: len(shape) for name, shape in shapes.items()}, {})
    is_quantized = any(node.op_type in _QUANTIZING for node in model.graph.all_nodes())
    seed = lift_noise(model)
    return Interface(schema, shapes, is_quantized, seed, model if seed else None)


def run_file(path: Path, interface: Interface) -> Run:
    try:
        session = _open_copy(interface.seeded) if interface.seeded else open_session(path)
    except RegistryError as error:
        raise InputError(f"{path}: {error}") from None

    def run(feeds: Feeds) -> Outputs:
        try:
            return session.run(feeds)
        except RegistryError as error:
            raise_if_host_fault(error)
            shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in feeds.items())
            raise InputError(f"{path.name} does not run on {shapes}: {' '.join(str(error).split())[:400]}") from None

    return run


def _open_copy(model: ir.Model) -> Session:
    """The copy lasts as long as the session, which may map its weights."""
    with contextlib.ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ortship-", ignore_cleanup_errors=True))
        onnx_files.save(model, Path(folder, "model.onnx"))
        session = open_session(Path(folder, "model.onnx"))
        weakref.finalize(session, cleanup.pop_all().close)
    return session


def declared_axes(interface: Interface, samples: Sequence[Feeds], reference: Run) -> Axes:
    """The file's dynamic dimensions. Files often give each its own name though they must agree, which a run shows."""
    apart, joined = (_grouped(interface, samples, by_name) for by_name in (True, False))
    if apart == joined:
        return apart
    prober, sizes = Prober(reference, study(samples, apart)), sizes_of(apart, samples[0])
    independent = all(
        prober.make(samples, {**sizes, axis: size + max(size, 2)}, new=False) for axis, size in sizes.items()
    )
    broadcast = any(sizes[axis] == 1 for axis in set(sizes) - set(names_of(joined)))  # a size of 1 fits any other
    return apart if independent and not broadcast else joined


def _grouped(interface: Interface, samples: Sequence[Feeds], by_name: bool) -> Axes:
    """Dimensions of equal sizes are one axis where they have the same name or, failing that, the same place."""
    groups: dict[tuple[object, ...], str] = {}
    axes: dict[str, dict[int, str]] = {}
    for name, shape in interface.shapes.items():
        for dim, declared in enumerate(shape):
            if isinstance(declared, int):
                continue
            group = (*(sample[name].shape[dim] for sample in samples), (by_name and declared) or dim)
            if group not in groups:
                usual = BATCH if dim == 0 and re.search("batch|^[bn]?$|^unk", declared or "", re.I) else None
                choices = (usual, declared if (declared or "").isidentifier() else None, f"{name}_{dim}")
                groups[group] = next(axis for axis in choices if axis and axis not in groups.values())
            axes.setdefault(name, {})[dim] = groups[group]
    return axes


def read_samples(samples: Any, interface: Interface) -> Any:
    """Read the samples that are given as .npz files, and pass the others on."""
    listed = [samples] if isinstance(samples, str | Path) else samples
    if not isinstance(listed, Sequence):
        return samples
    read: list[Any] = []
    for item in listed:
        read += _read_npz(Path(item).expanduser(), interface) if isinstance(item, str | Path) else [item]
    return read


def _dimension(size: int | ir.SymbolicDim) -> int | str | None:
    if isinstance(size, int):
        return size if size > 0 else None
    return size.value


def _read_npz(path: Path, interface: Interface) -> list[Feeds]:
    """One batch, which is cut into smaller ones, or a stack of samples along one more leading dimension."""
    arrays, shapes = read_npz(path), interface.shapes
    if len(arrays) == len(shapes) == 1:
        arrays = dict(zip(shapes, arrays.values(), strict=True))
    missing = [name for name in shapes if name not in arrays]
    if missing:
        raise InputError(
            f"{path} has no array named {missing[0]!r}: it holds {', '.join(arrays) or 'none'}. "
            f"Save one for each input: numpy.savez(file, {', '.join(f'{name}=...' for name in shapes)})."
        )
    arrays = {name: arrays[name] for name in shapes}
    counts = {len(array) if array.ndim else 0 for array in arrays.values()}
    count = max(counts)
    if len(counts) > 1 or count == 0:
        return [arrays]

    def sample(part: int | slice) -> dict[str, Array]:
        return {name: array[part] for name, array in arrays.items()}

    if all(arrays[name].ndim == len(shape) + 1 for name, shape in shapes.items()):
        return [sample(index) for index in range(count)]
    leading = next(iter(shapes.values()))[:1]
    rows = leading[0] if leading and isinstance(leading[0], int) else min(count, _ROWS_A_SAMPLE)
    starts = range(0, max(count - rows, 0) + 1, rows)
    return [sample(slice(start, start + rows)) for start in starts]
