"""Arguments that hold tensors in dicts, lists or dataclasses. A graph takes each of those tensors as an input."""

import dataclasses
import types
from collections.abc import Callable, Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Nest:
    """A container. Each part is another, or the name of the value that goes there."""

    kind: type
    parts: Mapping[Any, "Nest | str"]

    def filled(self, values: dict[str, Any]) -> Any:
        """A new container of this kind, whose contents are taken out of `values`."""
        parts = {}
        for key, part in self.parts.items():
            parts[key] = values.pop(part) if isinstance(part, str) else part.filled(values)
        if issubclass(self.kind, Mapping):
            return parts if hasattr(self.kind, "default_factory") else self.kind(parts)  # type: ignore[call-arg]
        if issubclass(self.kind, list | tuple) and not hasattr(self.kind, "_fields"):
            return self.kind(parts.values())
        return self.kind(**parts)


def flatten(sample: Mapping[str, Any], is_leaf: Callable[[Any], bool]) -> tuple[dict[str, Any], dict[str, Nest]]:
    """The values by flat names, such as batch_ids for batch["ids"], and the arguments that held them."""
    values: dict[str, Any] = {}

    def take(name: str, value: Any, top: bool = False) -> Nest | str:
        parts = None if is_leaf(value) else _parts(value)
        if parts is not None:
            return Nest(type(value), {key: take(f"{name}_{key}", part) for key, part in parts.items()})
        while not top and (name in sample or name in values):
            name += "_in"
        values[name] = value
        return name

    taken = {name: take(name, value, top=True) for name, value in sample.items()}
    return values, {name: nest for name, nest in taken.items() if isinstance(nest, Nest)}


def nested(values: Mapping[str, Any], nests: Mapping[str, Nest]) -> dict[str, Any]:
    """The reverse of `flatten`."""
    rest = dict(values)
    containers = {name: nest.filled(rest) for name, nest in nests.items()}
    return rest | containers


def _parts(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
    return vars(value) if isinstance(value, types.SimpleNamespace) else None
