"""What every command shares: `--json`, logs on stderr, errors without a traceback, and the exit status."""

import atexit
import contextlib
import errno
import functools
import gc
import io
import json
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from registry.devices.target import parse_device
from registry.errors import HostError, InputError, MissingExtraError, RegistryError
from registry.escape import one_line, printable
from registry.home import cache_home
from registry.operations.termination import unwinding_on_sigterm

_EXTRAS = {
    "onnxruntime": "cpu",
    "boto3": "s3",
    "botocore": "s3",
    **dict.fromkeys(["starlette", "uvicorn", "orjson", "prometheus_client"], "cpu,serve"),
    **dict.fromkeys(
        ["torch", "transformers", "onnx", "onnx_ir", "onnxscript", "scipy", "chardet", "jinja2"], "export,cpu"
    ),
}
plugin_option = click.option(
    "--plugin",
    "plugins",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False),
    help="A TensorRT plugin library that an engine needs.",
)


@dataclass(frozen=True)
class Result:
    data: Mapping[str, Any]  # the `--json` document
    shown: Iterable[str | Table]  # for people; strings are printed as plain text
    ok: bool = True
    kind: str = "gate"  # of the failure, where it is not `ok`; see `RegistryError.kind`
    document: Iterable[str] | None = None  # the `--json` document in pieces, where it is too long to hold as `data`


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    columns = (Column(Text(one_line(header)), overflow="fold") for header in headers)
    grid = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in rows:
        grid.add_row(*(Text(one_line(cell)) for cell in row))
    return grid


def reports(work: Callable[..., Result]) -> Callable[..., None]:
    """Turn a function that returns a Result into a command's body. Apply it below the click options."""

    @click.option("--json", "as_json", is_flag=True, help="Print one JSON document on stdout.")
    @functools.wraps(work)
    def body(as_json: bool, **arguments: Any) -> None:
        try:
            with unwinding_on_sigterm(), _logs_and_prints_on_stderr():
                result = work(**arguments)
        except (RegistryError, OSError, ModuleNotFoundError) as error:
            if os.environ.get("ORTSHIP_DEBUG"):
                raise
            failure = _as_ours(error)
            click.echo(f"Error: {printable(failure)}", err=True)
            for note in getattr(failure, "__notes__", ()):
                click.echo(f"\n{printable(note)}", err=True)
            result = Result({"error": str(failure)}, [], ok=False, kind=failure.kind)
        except (Exception, KeyboardInterrupt) as error:
            if as_json and not isinstance(error, click.UsageError):
                kind = "interrupted" if isinstance(error, KeyboardInterrupt) else "internal"
                _print_error(f"{type(error).__name__}: {error}".removesuffix(": "), kind)
            raise
        try:
            if as_json and result.document is not None:
                sys.stdout.writelines(result.document)
                sys.stdout.flush()
            elif as_json:
                click.echo(json.dumps(result.data if result.ok else {"kind": result.kind, **result.data}, indent=2))
            else:
                _show(result.shown)
        except OSError as error:
            if error.errno == errno.EPIPE:  # click ends quietly on that
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python tries the write again at exit
            sys.exit(f"Error: The command ran, but its output could not be written: {error.strerror}.")
        if not result.ok:
            sys.exit(1)

    return body


class Commands(click.Group):
    """The `ortship` command. With `--json` a usage error is a JSON document too, and no output fails to encode."""

    def main(self, *arguments: Any, **options: Any) -> Any:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
        atexit.register(gc.freeze)  # or Python's last collections walk every library's objects, for seconds
        return super().main(*arguments, **options)

    def parse_args(self, context: click.Context, words: list[str]) -> list[str]:
        context.meta["ortship.json"] = "--json" in words
        with _usage_errors_as_json(context):
            return super().parse_args(context, words)

    def invoke(self, context: click.Context) -> Any:
        with _usage_errors_as_json(context):
            return super().invoke(context)


@contextlib.contextmanager
def _usage_errors_as_json(context: click.Context) -> Iterator[None]:
    try:
        yield
    except click.UsageError as error:
        if context.meta["ortship.json"]:
            _print_error(error.format_message(), "usage")
        raise


def _print_error(message: str, kind: str) -> None:
    click.echo(json.dumps({"kind": kind, "error": message}, indent=2))


def _as_ours(error: Exception) -> RegistryError:
    if isinstance(error, RegistryError):
        return error
    if isinstance(error, ModuleNotFoundError):
        package = (error.name or "").split(".")[0]
        return MissingExtraError(package, _EXTRAS[package]) if package in _EXTRAS else HostError(str(error))
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return HostError(f"No room is left in {_full_folder(error)} ({error.strerror}). Free some space there.")
    if isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError):
        return InputError(str(error))
    return HostError(str(error))


def _full_folder(error: OSError) -> Path:
    """A failed write names no file, so then it is the fullest of the folders that commands write to."""
    if isinstance(error.filename, str):
        return Path(error.filename).absolute().parent
    folders = [Path(tempfile.gettempdir()), cache_home(), Path.cwd()]
    return min((folder for folder in folders if folder.exists()), key=lambda folder: shutil.disk_usage(folder).free)


def _show(items: Iterable[str | Table]) -> None:
    console = Console(width=None if sys.stdout.isatty() else 160, highlight=False)
    for item in items:
        if isinstance(item, str):
            click.echo(printable(item))
        else:
            console.print(item)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        click.echo(prefix + printable(record.getMessage()), err=True)


@contextlib.contextmanager
def _logs_and_prints_on_stderr() -> Iterator[None]:
    """Send our log and all prints to stderr, even those of native code, so that none lands in the JSON."""
    log, handler = logging.getLogger("ortship"), _StderrHandler()
    level, propagate = log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate


def device_option(help: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return click.option("--device", metavar="DEVICE", default="auto", show_default=True, callback=_checked, help=help)


def _checked(_context: click.Context, _option: click.Parameter, device: str) -> str:
    try:
        parse_device(device)
    except InputError as error:
        raise click.BadParameter(str(error)) from None
    return device
