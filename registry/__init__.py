"""Load what was measured: the serving side of ortship. It never imports torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from registry.errors import MissingExtraError, RegistryError

if TYPE_CHECKING:
    from registry.comparison import compare
    from registry.deploy import load
    from registry.encoder import Encoder
    from registry.live import watch
    from registry.moves import history
    from registry.promotion import promote, rollback
    from registry.sampler import Sampler
    from registry.selection import providers_for
    from registry.session import binding_for

# Imported on first use, so that `ortship --help` is instant and a pulled folder loads without MLflow.
_HOMES = {
    "load": "registry.deploy",
    "watch": "registry.live",
    "providers_for": "registry.selection",
    "binding_for": "registry.session",
    "Encoder": "registry.encoder",
    "Sampler": "registry.sampler",
    "promote": "registry.promotion",
    "rollback": "registry.promotion",
    "compare": "registry.comparison",
    "history": "registry.moves",
}

__all__ = [
    "Encoder",
    "RegistryError",
    "Sampler",
    "binding_for",
    "compare",
    "history",
    "load",
    "promote",
    "providers_for",
    "rollback",
    "watch",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'registry' has no attribute {name!r}")
    try:
        return getattr(import_module(_HOMES[name]), name)
    except ModuleNotFoundError as error:
        if error.name == "onnxruntime":
            raise MissingExtraError("onnxruntime", "cpu") from None
        raise
