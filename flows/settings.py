"""How to export, as opposed to what. Light to import: the command line builds these before torch is loaded."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from flows.builder_options import EXPORTERS, OLDEST_OPSET, BuildOptions, EngineOptions, QuantizeOptions
from flows.variants.table import VARIANTS, default_variants
from registry.bundle.evidence import Tolerance
from registry.errors import InputError
from registry.tasks.limits import PARITY_FIGURES


@dataclass(frozen=True)
class Settings:
    variants: Sequence[str] = field(default_factory=default_variants)
    tolerances: Mapping[str, Tolerance] = field(default_factory=dict)
    threads: int | None = None
    exporter: str | None = None
    opset: int | None = None
    quantize: QuantizeOptions = field(default_factory=QuantizeOptions)
    engine: EngineOptions = field(default_factory=EngineOptions)
    reuse: bool = True
    require: Sequence[str] = ()  # variants that must pass for a version to be registered; they are built too
    user_text: bool = False  # whether the user's own evaluation samples are stored, and not stand-ins

    def __post_init__(self) -> None:
        object.__setattr__(self, "require", _variant_names(self.require))
        object.__setattr__(self, "variants", _variant_names([*_variant_names(self.variants), *self.require]))
        if not isinstance(self.user_text, bool):
            raise InputError(f"user_text must be True or False, not {self.user_text!r}.")
        check_tolerances(self.tolerances)
        if self.threads is not None and self.threads < 1:
            raise InputError(f"threads must be 1 or more, not {self.threads}.")
        if self.exporter not in (None, *EXPORTERS):
            raise InputError(f"There is no exporter {self.exporter!r}. Choose {' or '.join(EXPORTERS)}.")
        if self.opset is not None and self.opset < OLDEST_OPSET:
            raise InputError(f"The opset must be {OLDEST_OPSET} or later, not {self.opset}.")

    @property
    def build_options(self) -> BuildOptions:
        return BuildOptions(self.exporter, self.opset, self.quantize, self.engine)


def settings_from(options: Mapping[str, Any]) -> Settings:
    """From the flat keywords of `flows.export`, in which `int8_budget` stands for `quantize.budget`."""
    groups = {"": Settings, "int8_": QuantizeOptions, "engine_": EngineOptions}
    known = {}
    for prefix, group in groups.items():
        for item in fields(group):
            known[prefix + item.name] = prefix, item.name
    del known["quantize"], known["engine"]
    given: dict[str, dict[str, Any]] = {prefix: {} for prefix in groups}
    for keyword, value in options.items():
        if keyword not in known:
            raise InputError(f"flows.export has no option {keyword!r}. It takes: step, {', '.join(known)}.")
        prefix, name = known[keyword]
        if value is not None:
            given[prefix][name] = value
    try:
        quantize, engine = QuantizeOptions(**given["int8_"]), EngineOptions(**given["engine_"])
        return Settings(**given[""], quantize=quantize, engine=engine)
    except (TypeError, AttributeError) as error:
        raise InputError(f"One of the options {', '.join(options)} has the wrong type: {error}.") from None


def check_tolerances(tolerances: Mapping[str, Tolerance], task: str | None = None) -> None:
    """Refuse a limit on a figure that the task lacks, or that all tasks do, since nothing would be held to it."""
    from registry.tasks.table import TASKS  # It imports NumPy, which `ortship --help` does without.

    limits = dict.fromkeys([*PARITY_FIGURES, "metric_drop"])
    for name in [task] if task else TASKS:
        limits |= dict.fromkeys(TASKS[name].figures)
    if not isinstance(tolerances, Mapping):
        raise InputError('tolerances takes a dict by variant or precision, as in {"int8": flows.Tolerance(...)}.')
    known = dict.fromkeys([*(spec.precision for spec in VARIANTS.values()), *VARIANTS])
    for key, tolerance in tolerances.items():
        if key not in known:
            raise InputError(f"There is no variant {key!r} to set a tolerance for. Use {', '.join(known)}.")
        if not isinstance(tolerance, Tolerance):
            raise InputError(f"The tolerance for {key} must be a flows.Tolerance, not {type(tolerance).__name__}.")
        for name, limit in tolerance.model_dump(exclude_unset=True).items():
            if name not in limits and (limit is not None or name not in Tolerance.model_fields):
                raise InputError(f"There is no limit {name!r} here. The limits are {', '.join(limits)}.")
            if not isinstance(limit, int | float | None) or not math.isfinite(limit or 0):
                raise InputError(f"The limit {name} needs a finite number or none, not {limit!r}.")


def _variant_names(given: Sequence[str]) -> tuple[str, ...]:
    listed = given.split(",") if isinstance(given, str) else given
    names = {name.strip().lower() for name in listed} - {"", "checkpoint"}
    if unknown := names - {"all", *VARIANTS}:
        raise InputError(f"There is no variant {min(unknown)!r}. Choose from {', '.join(VARIANTS)}, or all.")
    return tuple(name for name in VARIANTS if name in names or "all" in names or name == "onnx")
