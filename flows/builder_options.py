"""What the user can say about the builds. Light to import: `--help` reads it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from registry.errors import InputError

EXPORTERS = ("torchscript", "dynamo")  # the quicker one first
OLDEST_OPSET = 13  # the first with per-channel quantization
SEARCH = "auto"
EVERY_OPERATOR = "qdq-all-operators"
RECIPES = (SEARCH, "dynamic", "static", "smoothquant", "per-token", "blockwise", EVERY_OPERATOR)
CALIBRATION_METHODS = (SEARCH, "minmax", "percentile", "entropy")
RUNTIMES = ("auto", "tensorrt", "tensorrt-rtx")
_MAX_AXIS = 2**31 - 1


@dataclass(frozen=True)
class QuantizeOptions:
    """recipe: a named scheme, which skips the search. budget: its estimated seconds. method: how ranges are set."""

    recipe: str = SEARCH
    budget: float = 300.0
    method: str = SEARCH

    def __post_init__(self) -> None:
        if self.recipe not in RECIPES:
            raise InputError(f"There is no int8 recipe {self.recipe!r}. Choose one of: {', '.join(RECIPES)}.")
        if self.method not in CALIBRATION_METHODS:
            raise InputError(
                f"There is no calibration method {self.method!r}. Choose one of: {', '.join(CALIBRATION_METHODS)}."
            )
        if not 0 < self.budget < float("inf"):
            raise InputError(f"The int8 search's budget must be a positive number of seconds, not {self.budget!r}.")

    @property
    def range_method(self) -> str:
        """The method to start from. The others clip rare large values, which transformers often depend on."""
        return "minmax" if self.method == SEARCH else self.method


@dataclass(frozen=True)
class EngineOptions:
    """profile: `(min, opt, max)` by axis name, over the recipe's. gpus: compute capabilities, as in `(86, 89)`."""

    runtime: str = "auto"
    profile: Mapping[str, tuple[int, int, int]] = field(default_factory=dict)
    gpus: Sequence[int] = ()
    workspace_gb: float = 3.0
    optimization_level: int = 3
    plugins: Sequence[str | Path] = ()
    timing_cache: str | Path | None = None
    version_compatible: bool = False
    hardware_compatible: bool = False
    verbose: bool = False
    timeout: float = 3600.0  # seconds

    def __post_init__(self) -> None:
        if self.runtime not in RUNTIMES:
            raise InputError(f"There is no engine runtime {self.runtime!r}. Choose one of: {', '.join(RUNTIMES)}.")
        if self.optimization_level not in range(6):
            raise InputError(f"The optimization level must be from 0 to 5, not {self.optimization_level!r}.")
        for label, value in (("workspace", self.workspace_gb), ("time-out", self.timeout)):
            if not (math.isfinite(value) and 0 < value <= 1e6):
                raise InputError(f"The engine's {label} must be a number above 0 and at most a million, not {value!r}.")
        for axis, sizes in self.profile.items():
            if len(sizes) != 3 or not 0 <= sizes[0] <= sizes[1] <= sizes[2] <= _MAX_AXIS:
                raise InputError(f"The profile of {axis!r} must be three sizes with min <= opt <= max, not {sizes}.")
        if isinstance(self.plugins, str | Path):
            raise InputError(f"plugins takes a list of library paths, as in [{str(self.plugins)!r}].")
        if missing := [str(path) for path in self.plugins if not Path(path).is_file()]:
            raise InputError(f"There is no plugin library at {missing[0]}.")
        if self.timing_cache and Path(self.timing_cache).is_dir():
            raise InputError(f"The timing cache must be a file, and {self.timing_cache} is a folder.")


@dataclass(frozen=True)
class BuildOptions:
    exporter: str | None = None
    opset: int | None = None
    quantize: QuantizeOptions = field(default_factory=QuantizeOptions)
    engine: EngineOptions = field(default_factory=EngineOptions)
