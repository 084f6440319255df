"""The options that concern a builder: int8's and an engine's."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import click

from flows.builder_options import CALIBRATION_METHODS, RECIPES, RUNTIMES, EngineOptions, QuantizeOptions
from registry.errors import InputError

POSITIVE = click.FloatRange(0, min_open=True)
one_of = functools.partial(click.Choice, case_sensitive=False)


class _Option(click.Option):
    """Takes an empty value for the default, since that is how `mlflow run` and shell scripts leave one unset."""

    def type_cast_value(self, ctx: click.Context, value: Any) -> Any:
        return super().type_cast_value(ctx, self.default if value == "" else value)


def option_with_default(flag: str, default: object, kind: Any, text: str, metavar: str | None = None) -> Any:
    return click.option(flag, cls=_Option, default=default, show_default=True, type=kind, help=text, metavar=metavar)


_ENGINE = EngineOptions()
_ENGINE_OPTIONS = [
    option_with_default("--engine-runtime", _ENGINE.runtime, one_of(RUNTIMES), "What builds and runs the engine."),
    click.option("--profile", multiple=True, metavar="AXIS=MIN:OPT:MAX", help="An engine's sizes for a dynamic axis."),
    click.option("--gpus", metavar="SM,...", help="Compute capabilities to build for, as in 86,89."),
    option_with_default("--workspace", _ENGINE.workspace_gb, POSITIVE, "TensorRT's workspace.", "GB"),
    option_with_default("--optimization-level", _ENGINE.optimization_level, click.IntRange(0, 5), "Its effort.", "N"),
    click.option("--plugin", multiple=True, metavar="FILE", help="A TensorRT plugin library, .so or .dll."),
    click.option("--timing-cache", metavar="FILE", help="Read and extend this cache, to speed up later builds."),
    click.option(
        "--version-compatible", is_flag=True, help="Let your own lean runtime run the engine on later releases."
    ),
    click.option("--hardware-compatible", is_flag=True, help="Let every GPU from Ampere on run the engine."),
    click.option("--engine-verbose", is_flag=True, help="Keep TensorRT's verbose log."),
    option_with_default("--engine-timeout", _ENGINE.timeout, POSITIVE, "For one build.", "SECONDS"),
]
_INT8 = QuantizeOptions()


def engine_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the flags, and pass them on as `engine=EngineOptions(...)`. An empty value means unset."""

    @functools.wraps(command)
    def with_options(**given: Any) -> Any:
        try:
            options = EngineOptions(
                runtime=given.pop("engine_runtime"),
                profile=_profile(given.pop("profile")),
                gpus=_gpus(given.pop("gpus") or ""),
                workspace_gb=given.pop("workspace"),
                optimization_level=given.pop("optimization_level"),
                plugins=tuple(filter(None, given.pop("plugin"))),
                timing_cache=given.pop("timing_cache") or None,
                version_compatible=given.pop("version_compatible"),
                hardware_compatible=given.pop("hardware_compatible"),
                verbose=given.pop("engine_verbose"),
                timeout=given.pop("engine_timeout"),
            )
        except InputError as error:
            raise click.UsageError(str(error)) from None
        return command(engine=options, **given)

    for add_option in reversed(_ENGINE_OPTIONS):
        add_option(with_options)
    return with_options


def _profile(values: Sequence[str]) -> dict[str, tuple[int, int, int]]:
    profile = {}
    for item in filter(None, map(str.strip, ",".join(values).split(","))):
        match = re.fullmatch(r"(.+)=([0-9]{1,10}):([0-9]{1,10}):([0-9]{1,10})", item)
        if not match:
            raise InputError(f"--profile takes AXIS=MIN:OPT:MAX, as in length=1:32:256, not {item!r}.")
        profile[match[1]] = (int(match[2]), int(match[3]), int(match[4]))
    return profile


def _gpus(text: str) -> tuple[int, ...]:
    gpus = set()
    for item in text.lower().replace(",", " ").split():
        match = re.fullmatch(r"(?:sm_?)?([0-9]{1,2})\.?([0-9])", item)
        if not match:
            raise InputError(f"--gpus takes compute capabilities, as in 86,89 or 8.6, not {text!r}.")
        gpus.add(int(match[1] + match[2]))
    return tuple(sorted(gpus))


def quantize_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the flags, and pass them on as `quantize=QuantizeOptions(...)`. An empty value means unset."""

    @option_with_default("--int8-recipe", _INT8.recipe, one_of(RECIPES), "A named one skips the search.")
    @option_with_default(
        "--int8-budget", _INT8.budget, POSITIVE, "Work for the int8 search, as estimated for one core.", "SECONDS"
    )
    @option_with_default("--int8-method", _INT8.method, one_of(CALIBRATION_METHODS), "How calibration sets ranges.")
    @functools.wraps(command)
    def with_options(int8_recipe: str, int8_budget: float, int8_method: str, **others: Any) -> Any:
        try:
            options = QuantizeOptions(recipe=int8_recipe, budget=int8_budget, method=int8_method)
        except InputError as error:
            raise click.UsageError(str(error)) from None
        return command(quantize=options, **others)

    return with_options
