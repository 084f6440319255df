"""Check a request against the signature and the checked sizes, so that a mistake gets a message in its own terms."""

from collections.abc import Mapping, Sequence

import numpy as np

from registry.bundle.coverage import Coverage, Span
from registry.bundle.manifest import Manifest
from registry.bundle.signature import ANY_RANK, Signature, TensorSpec
from registry.errors import InputError
from registry.loading.rows import can_split, run_in_parts
from registry.tensors import Feeds, Outputs, Run

_REMEMBERED = 1024


def served_coverage(manifest: Manifest, variant: str, graph: str) -> Coverage:
    """What the export checked, as far as it holds for this variant. With no record, that is the measured ranges."""
    signature, onnx = manifest.graphs[graph].signature, manifest.variants["onnx"]
    evidence = (*onnx.evidence, *manifest.variants[variant].evidence)
    dependent = {item.of_graph(graph).batch_dependent for item in evidence}  # None where it was not measured
    coverage = onnx.parts[graph].coverage
    if coverage is None:
        leading = next((str(spec.shape[0]) for spec in signature.inputs if spec.shape), None)
        coverage = Coverage(
            sizes={name: (Span(min=axis.min, max=axis.max),) for name, axis in signature.axes.items()},
            independent_axis=leading if False in dependent else None,
        )
    return coverage.replace(independent_axis=None) if True in dependent else coverage


class InputChecker:
    """Remembers the combinations of names, types and shapes that passed, since a service sees the same few."""

    def __init__(
        self,
        signature: Signature,
        coverage: Coverage,
        label: str,
        *,
        only_values: Mapping[str, Sequence[float]] | None = None,
        shared_axes: bool = True,
    ) -> None:
        self._specs = {spec.name: spec for spec in signature.inputs}
        self._signature, self._label = signature, label
        self._checked_sizes = coverage.sizes
        self._split_axis = coverage.independent_axis if can_split(signature, coverage.independent_axis) else None
        self._shared_axes = shared_axes
        self._passed: set[object] = set()
        self._only_values = only_values or {}

    def run_in_parts(self, run: Run, feeds: Feeds) -> Outputs:
        """Run a request that `check` found to hold more rows than were checked."""
        axis = str(self._split_axis)
        return run_in_parts(run, self._signature, feeds, axis, self._most_rows(axis))

    def check(self, feeds: Feeds) -> bool:
        """Raise an InputError for a bad request. Returns whether a good one can run whole."""
        whole = self._check_form(feeds)
        for name, values in self._only_values.items():
            if not np.isin(feeds[name], np.array(values, feeds[name].dtype)).all():
                listed = ", ".join(f"{value:g}" for value in values[:8]) + (" and so on" if values[8:] else "")
                raise InputError(
                    f"Input {name!r} is {feeds[name].ravel()[:4]}, but this variant holds only {listed}, as a table. "
                    "Load another variant for any other value."
                )
        return whole

    def _check_form(self, feeds: Feeds) -> bool:
        try:
            form = tuple([(name, type(array), array.dtype, array.shape) for name, array in feeds.items()])
            if form in self._passed:
                return True
        except (AttributeError, TypeError):
            form = None
        whole = self.check_some(feeds)
        if missing := [name for name in self._specs if name not in feeds]:
            raise InputError(f"Input {missing[0]!r} is missing. {self._expected()}")
        if len(self._passed) >= _REMEMBERED:
            self._passed.clear()
        if whole:
            self._passed.add(form)
        return whole

    def check_some(self, feeds: Feeds) -> bool:
        """Like `check`, but inputs may be missing."""
        if not isinstance(feeds, Mapping):
            raise InputError(f"Inputs go in a dict by name, not in a {type(feeds).__name__}. {self._expected()}")
        sizes: dict[str, tuple[int, str]] = {}
        for name, array in feeds.items():
            spec = self._specs.get(name)
            if spec is None:
                raise InputError(f"The model has no input {name!r}. {self._expected()}")
            if spec.dtype == "object":  # strings, sequences and maps, which ONNX Runtime checks
                continue
            if not isinstance(array, np.ndarray):
                raise InputError(
                    f"Input {name!r} is a {type(array).__name__}, not a NumPy array. "
                    f"Pass np.asarray(value, dtype=np.{spec.dtype})."
                )
            if array.dtype != spec.dtype:
                raise InputError(f"Input {name!r} is {array.dtype}, not {spec.dtype}. Use .astype(np.{spec.dtype}).")
            if spec.shape != ANY_RANK:
                self._check_shape(spec, array.shape, sizes)
        whole = True
        for axis, (size, name) in sizes.items():
            spans = self._checked_sizes.get(axis)
            if spans is None or any(size in span for span in spans):
                continue
            if axis != self._split_axis or size <= self._most_rows(axis):
                raise InputError(self._unchecked(name, axis, size))
            whole = False
        return whole

    def _most_rows(self, axis: str) -> int:
        return max(self._signature.axes[axis].max, 1)

    def _unchecked(self, name: str, axis: str, size: int) -> str:
        spans = self._checked_sizes[axis]
        found = f"Input {name!r} has {axis!r} of {size}, and {self._label} was checked only at"
        found += f" {', '.join(map(str, spans[:8]))}{' and more' if spans[8:] else ''}."
        measured = self._signature.axes.get(axis)
        if measured is None or size == 0 or measured.min <= size <= measured.max:
            return f"{found} Send one of those sizes."
        wider = {axis: (min(size, measured.min), max(size, measured.max))}
        return f"{found} Send one of those sizes, or export again for wider ones (in Python, ranges={wider})."

    def _check_shape(self, spec: TensorSpec, shape: tuple[int, ...], sizes: dict[str, tuple[int, str]]) -> None:
        found = f"Input {spec.name!r} has shape {list(shape)}"
        pairs = list(zip(spec.shape, shape, strict=False))
        if len(shape) != len(spec.shape) or any(isinstance(axis, int) and axis != size for axis, size in pairs):
            raise InputError(f"{found}, but the model takes {spec.type_name}.")
        for axis, size in pairs:
            if not isinstance(axis, str):
                continue
            first_size, first_name = sizes.setdefault(axis, (size, spec.name))
            if self._shared_axes and size != first_size:
                raise InputError(f"{found}: its axis {axis!r} is {size}, but {first_size} in {first_name!r}.")

    def _expected(self) -> str:
        return "It takes " + ", ".join(f"{name}: {spec.type_name}" for name, spec in self._specs.items()) + "."
