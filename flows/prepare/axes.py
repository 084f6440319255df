"""Which dimensions of the inputs are dynamic, and which of them move together."""

from collections.abc import Mapping, Sequence

from registry.bundle.signature import Signature, TensorSpec
from registry.errors import InputError
from registry.tensors import Feeds

BATCH = "batch"

Axes = Mapping[str, Mapping[int, str]]  # input -> dimension -> the axis's name
AxisSizes = Mapping[str, int]  # by axis name


def infer_axes(samples: Sequence[Feeds]) -> Axes:
    """A dimension whose size varies is dynamic, and those that agree in every sample are one axis."""
    groups: dict[tuple[int, ...], list[tuple[str, int]]] = {}
    for name, array in samples[0].items():
        for dim in range(array.ndim):
            sizes = tuple(sample[name].shape[dim] for sample in samples)
            if len(set(sizes)) > 1:
                groups.setdefault(sizes, []).append((name, dim))
    axes: dict[str, dict[int, str]] = {}
    taken: set[str] = set()
    for places in groups.values():
        first, dim = places[0]
        name = _usual_name(places, samples[0][first].ndim)
        name = f"{first}_{dim}" if name in taken else name
        taken.add(name)
        for input_name, dim in places:
            axes.setdefault(input_name, {})[dim] = name
    return axes


def with_batch(axes: Axes, sample: Feeds) -> list[Axes]:
    """Ways to add a batch axis where all samples share its size, the likeliest first."""
    leading = {name: len(array) for name, array in sample.items() if array.ndim and 0 not in axes.get(name, {})}
    if BATCH in names_of(axes) or not leading:
        return []
    by_rank = sorted(leading, key=lambda name: -sample[name].ndim)
    choices: dict[int, dict[str, Mapping[int, str]]] = {}  # by the size of the batch
    for name in by_rank:
        choices.setdefault(leading[name], dict(axes))[name] = {0: BATCH, **axes.get(name, {})}
    return list(choices.values())


def stated_axes(axes: Axes, samples: Sequence[Feeds]) -> Axes:
    form = 'axes={"x": {0: "batch", 2: "frames"}}'
    if not isinstance(axes, Mapping):
        raise InputError(f"The recipe's axes must have the form {form}.")
    checked = {}
    for name, dims in axes.items():
        if name not in samples[0]:
            raise InputError(f"axes names {name!r}, which is not an input. The inputs are {', '.join(samples[0])}.")
        rank = samples[0][name].ndim
        if not isinstance(dims, Mapping) or not all(isinstance(axis, str) and axis for axis in dims.values()):
            raise InputError(f"The recipe's axes must have the form {form}.")
        outside = [dim for dim in dims if not isinstance(dim, int) or not -rank <= dim < rank]
        if outside:
            raise InputError(f"axes names dimension {outside[0]!r} of {name!r}, which has {rank} dimensions.")
        checked[name] = {dim % rank: axis for dim, axis in dims.items()}
    for sample in samples:
        _check_fit(checked, sample, samples[0])
    return checked


def names_of(axes: Axes) -> list[str]:
    return list(dict.fromkeys(axis for dims in axes.values() for axis in dims.values()))


def sizes_of(axes: Axes, feeds: Feeds) -> dict[str, int]:
    sizes = {}
    for name, array in feeds.items():
        for dim, axis in sorted(axes.get(name, {}).items()):
            sizes[axis] = array.shape[dim]
    return sizes


def axes_of(signature: Signature) -> Axes:
    return {spec.name: named_dims(spec) for spec in signature.inputs}


def named_dims(spec: TensorSpec) -> dict[int, str]:
    return {dim: size for dim, size in enumerate(spec.shape) if isinstance(size, str)}


def input_specs(axes: Axes, sample: Feeds) -> tuple[TensorSpec, ...]:
    specs = []
    for name, array in sample.items():
        shape = tuple(axes.get(name, {}).get(dim, size) for dim, size in enumerate(array.shape))
        specs.append(TensorSpec(name=name, dtype=array.dtype.name, shape=shape))
    return tuple(specs)


def output_specs(seen: Sequence[tuple[AxisSizes, Feeds]]) -> tuple[TensorSpec, ...]:
    """From the outputs at several sizes: a dimension is fixed, follows an axis, or gets a name of its own."""
    first_sizes, first = seen[0]
    for sizes, outputs in seen:
        if _structure(outputs) != _structure(first):
            raise InputError(
                f"The module returns {_structure(first)} at {label(first_sizes)}, but {_structure(outputs)} at "
                f"{label(sizes)}. A graph has one set of outputs: always return the same ones. Give any squeeze() its "
                "dim, since without one it also drops a batch or a length of 1."
            )

    def dimension(name: str, dim: int) -> int | str:
        found = [outputs[name].shape[dim] for _, outputs in seen]
        if len(set(found)) == 1:
            return found[0]
        for axis in first_sizes:
            if [sizes[axis] for sizes, _ in seen] == found:
                return axis
        return f"{name}_{dim}"

    specs = []
    for name, array in first.items():
        shape = tuple(dimension(name, dim) for dim in range(array.ndim))
        specs.append(TensorSpec(name=name, dtype=array.dtype.name, shape=shape))
    return tuple(specs)


def label(sizes: AxisSizes) -> str:
    return " ".join(f"{axis}={size}" for axis, size in sizes.items()) or "the samples' shape"


def _structure(outputs: Feeds) -> str:
    return ", ".join(f"{name} ({array.dtype}, rank {array.ndim})" for name, array in outputs.items())


def _usual_name(places: Sequence[tuple[str, int]], rank: int) -> str:
    first, dim = places[0]
    if dim == 0:
        return BATCH
    if rank == 4 and dim > 1:
        return "side" if {(first, 2), (first, 3)} <= set(places) else ("height", "width")[dim - 2]
    return "length"


def _check_fit(axes: Axes, sample: Feeds, first: Feeds) -> None:
    sizes = sizes_of(axes, sample)
    for name, array in sample.items():
        for dim, size in enumerate(array.shape):
            axis = axes.get(name, {}).get(dim)
            if axis is None and size != first[name].shape[dim]:
                raise InputError(
                    f"Dimension {dim} of {name!r} is {first[name].shape[dim]} in one sample and {size} in another, "
                    "but it is not a dynamic axis. Give it one size, or make it dynamic (in Python, axes=)."
                )
            if axis is not None and size != sizes[axis]:
                raise InputError(
                    f"The axis {axis!r} is both {size} and {sizes[axis]} within one sample. "
                    "Give dimensions that differ different names in the recipe's axes."
                )
