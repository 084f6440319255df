"""`ortship verify`."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource
from rich.table import Table

from registry.bundle.manifest import Manifest
from registry.cli.command import Result, device_option, plugin_option, reports
from registry.cli.show import evidence_json, fidelity_columns, filled_table, own_lines
from registry.devices.providers import device_name
from registry.escape import one_line
from registry.evidence import summary
from registry.storage.reference import is_reference

if TYPE_CHECKING:
    from registry.evidence.here import Measurements

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


@click.command()
@click.argument("uri")
@device_option("Measure on this device only; auto measures on every provider that opens.")
@click.option(
    "--variants", metavar="NAME,...", default="", help="Measure only onnx and these; in a browser, only these."
)
@click.option("--threads", type=click.IntRange(1, 1024), show_default="the CPUs that this process may use")
@plugin_option
@click.option("--no-attach", is_flag=True, help="Only show the evidence; needs no right to write.")
@click.option("--browser", is_flag=True, help="Serve a page, and measure on the device that opens it.")
@click.option("--host", default="127.0.0.1", show_default=True, help="Where the page listens; 0.0.0.0 for everywhere.")
@click.option("--port", default=0, type=click.IntRange(0, 65535), show_default="any free one", help="The page's port.")
@click.option("--certificate", type=_FILE, help="Serve HTTPS, with the certificate and key in this PEM file.")
@click.option("--runtime", type=_FOLDER, help="A folder with onnxruntime-web, in place of the cache and npm.")
@click.option(
    "--wait", default=600, type=click.IntRange(10, 86400), show_default=True, help="Seconds for a stuck page."
)
@reports
def verify(
    uri: str,
    device: str,
    variants: str,
    threads: int | None,
    plugins: tuple[str, ...],
    no_attach: bool,
    browser: bool,
    **page: Any,
) -> Result:
    """Measure a version on this host, and attach the evidence to it.

    Run it where the GPU is: an engine or fp16 is chosen for a GPU only after it has passed on that provider.
    The bundle does not change. The exit status is 1 where onnx fails here.
    With --browser it prints an address to open on a tablet, a phone or a laptop, and measures there.
    """
    if browser:
        _refuse(("device", "threads", "plugins"), "does not go with --browser")
    else:
        _refuse(page, "needs --browser")
    from registry.operations import verify as verifying
    from registry.storage.opening import open_bundle
    from registry.storage.store import Store

    store = Store() if is_reference(uri) else None
    bundle = open_bundle(uri, store=store)
    names = {name.strip().lower() for name in variants.split(",")} - {""}
    if browser:
        from registry.operations.browser.visit import PageOptions, verify_in_browser

        found = verify_in_browser(bundle, names, PageOptions(**page))
    else:
        found = verifying.verify(bundle, device=device, variants=names, threads=threads, plugins=plugins)
    outcome = "Nothing was attached" + (": a folder has no version to attach it to." if store is None else ".")
    if store is not None and not no_attach:
        bundle, outcome = verifying.attach(store, bundle, found), f"Attached to {bundle.label}."
    by_variant = {}
    for name, measured in found.items():
        by_variant[name] = [evidence.model_dump(mode="json") for evidence in measured.evidence]
    data = evidence_json(bundle.name, bundle.version, bundle.manifest) | {
        "passed": verifying.passed(found),
        "attached": store is not None and not no_attach,
        "measured": by_variant,
        "skipped": {name: list(measured.skipped) for name, measured in found.items() if measured.skipped},
    }
    return Result(data, [*_lines(bundle.manifest, found), one_line(outcome)], ok=verifying.passed(found))


def _refuse(names: Collection[str], why: str) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        if option.name in names and context.get_parameter_source(str(option.name)) is not ParameterSource.DEFAULT:
            raise click.UsageError(f"{option.opts[0]} {why}.")


def _lines(manifest: Manifest, found: dict[str, Measurements]) -> list[str | Table]:
    any_row = summary.rows(manifest)[0]
    titles = {key: key for key in ("variant", "on", "status")} | fidelity_columns(any_row)
    titles |= {"p50_ms": "p50", "answer_ms": "answer", "host": "host"}
    lines, remarks, rows = [], [], []
    for name, measured in found.items():
        for evidence in measured.evidence:
            device, hardware = device_name(evidence.provider), evidence.host.gpu or evidence.host.cpu
            of_graphs = {f"{name}.{graph}": own for graph, own in evidence.graphs.items()}
            for label, own in {name: evidence, **of_graphs}.items():
                rows.append(summary.Row(label, any_row.task, manifest.variants[name], own))
                lead = {"variant": label, "on": device, "status": own.status, "host": hardware}
                lines.append(lead | summary.cells(rows[-1]))
            remarks += [f"{name} on {device}: {reason}" for reason in evidence.reasons]
            remarks += [f"Note: {note}" for note in evidence.notes]
            if evidence.latency and evidence.latency.unreliable:
                remarks.append(f"{name} on {device}: speed is unreliable, since {evidence.latency.unreliable}")
        remarks += [f"{name}, not measured: {reason}" for reason in measured.skipped]
    grids = [filled_table(titles, lines), *own_lines(rows)] if rows else []
    return [*grids, *map(one_line, dict.fromkeys(remarks))]
