"""The options and the ending that every export command shares."""

from __future__ import annotations

import functools
import shlex
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click

from flows.builder_options import EXPORTERS
from flows.cli.build_options import engine_options, quantize_options
from flows.garbage import seldom_collected
from flows.settings import Settings
from flows.variants.table import VARIANTS, default_variants
from registry.bundle.evidence import Tolerance
from registry.cli.command import Result
from registry.cli.show import evidence_json, evidence_lines
from registry.errors import InputError
from registry.escape import one_line

if TYPE_CHECKING:
    from flows.pipeline import Exported

_INPUTS_TO_TRY = {
    "texts": '"A text of your own."',
    "texts or pairs": '"A text of your own."',
    "pairs": '"A question?" "A passage that answers it."',
    "pictures": "PICTURE.jpg",
    "audio": "RECORDING.wav",
}


def export_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the flags, and pass them on as `settings=Settings(...)`. Apply it above `reports`."""

    @click.option(
        "--variants",
        metavar="LIST",
        default=",".join(default_variants()),
        show_default=True,
        help=f"What to build, with its parents: {', '.join(VARIANTS)}, or all.",
    )
    @click.option("--require", metavar="LIST", default="", help="Register nothing unless these variants pass too.")
    @click.option(
        "--tolerance",
        "tolerances",
        metavar="VARIANT.LIMIT=VALUE",
        multiple=True,
        help="Change a gate, as in int8.cosine_mean=0.995. Repeat it, or separate with commas.",
    )
    @click.option("--threads", type=click.IntRange(1, 1024), help="Threads to measure with.  [default: the CPU quota]")
    @click.option(
        "--exporter",
        type=click.Choice(EXPORTERS, case_sensitive=False),
        help="Pin the ONNX exporter.  [default: the first that passes parity]",
    )
    @click.option("--opset", type=click.INT, help="Pin the ONNX opset.  [default: 18, or what an operator needs]")
    @click.option("--no-reuse", is_flag=True, help="Register a new version even if the same work is registered.")
    @click.option("--user-text", is_flag=True, help="Store your own evaluation samples, for all who can pull.")
    @click.option("--no-user-text", is_flag=True, help="Store stand-ins, and none of your data.  [default]")
    @quantize_options
    @engine_options
    @functools.wraps(command)
    def with_settings(variants: str | None, tolerances: Sequence[str], no_reuse: bool, **others: Any) -> Any:
        chosen = {key: others.pop(key) for key in ("threads", "exporter", "opset", "quantize", "engine", "require")}
        chosen["user_text"] = others.pop("user_text")
        if others.pop("no_user_text") and chosen["user_text"]:
            raise click.UsageError("Give --user-text or --no-user-text, not both.")
        try:
            limits = parse_tolerances(tolerances)
            settings = Settings(variants or default_variants(), limits, reuse=not no_reuse, **chosen)
        except InputError as error:
            raise click.UsageError(one_line(error)) from None
        with seldom_collected():
            return command(settings=settings, **others)

    return with_settings


def parse_tolerances(options: Sequence[str]) -> dict[str, Tolerance]:
    limits: dict[str, dict[str, float | None]] = {}
    for item in filter(None, map(str.strip, ",".join(options).lower().split(","))):
        target, _, value = (part.strip() for part in item.partition("="))
        variant, _, limit = target.partition(".")
        try:
            number = None if value == "none" else float(value)
            Tolerance.model_validate({limit: number})
        except ValueError:
            raise InputError(f"--tolerance takes VARIANT.LIMIT=VALUE, a finite number or none, not {item!r}.") from None
        limits.setdefault(variant, {})[limit] = number
    return {variant: Tolerance.model_validate(values) for variant, values in limits.items()}


def export_result(exported: Exported) -> Result:
    from registry.tasks.table import task_or_tensors

    name, version = exported.name, exported.version
    if exported.reused:
        outcome = f"The same export is already registered as {name} version {version}; --no-reuse registers it again."
    else:
        outcome = f"Registered {name} version {version}."
    lines = [outcome]
    if inputs := _INPUTS_TO_TRY.get(task_or_tensors(exported.manifest).takes):
        lines.append(f"Try it: ortship predict {shlex.quote(f'models:/{name}/{version}')} {inputs}")
    lines.append(f"Next: ortship promote {shlex.quote(name)} {version} --stage Production")
    data = evidence_json(name, version, exported.manifest) | {"reused": exported.reused, **exported.report}
    return Result(data, [*evidence_lines(exported.manifest), "", *map(one_line, lines)])
