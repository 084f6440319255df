"""Choose what the report shows, and fill its template."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from flows.publish.report import chart as frame
from flows.publish.report.chart import Chart, Series, chart
from registry.bundle.evidence import Candidate, Host, Latency
from registry.bundle.manifest import Manifest
from registry.escape import printable
from registry.evidence import summary
from registry.evidence.summary import Row
from registry.measuring import units
from registry.operations.description import REPORT_NAME
from registry.tasks.limits import PARITY_FIGURES
from registry.tasks.table import task_or_tensors
from registry.tasks.task import Curve

_GREY, _BLUE, _GREEN, _RED = "#5a6572", "#1f66ad", "#1a7f4b", "#c0362c"
# By a variant's place in the table. Green and red are kept for verdicts.
_COLOURS = (_GREY, _BLUE, "#7a4bb3", "#b2600a", "#0d7f8c", "#a8327d")
_ERROR = "Mean relative L2 error"


def write_report(folder: Path, manifest: Manifest, name: str) -> list[Path]:
    """Write the report, and the trade-off of each search as a plot and as a table; return the files."""
    files = {REPORT_NAME: render(manifest, name)}
    for search, candidates in summary.searches(manifest).items():
        files[f"{search}-search.json"] = json.dumps([candidate.model_dump() for candidate in candidates], indent=1)
        if plot := _search_chart(candidates):
            files[f"{search}-search.svg"] = _svg(plot)
    for file_name, text in files.items():
        (folder / file_name).write_text(text, encoding="utf-8")
    return [folder / file_name for file_name in files]


def render(manifest: Manifest, name: str) -> str:
    rows, curve = summary.rows_with_graphs(manifest), task_or_tensors(manifest).own_evidence.curve
    labelled: dict[str, Row] = {}
    for row in rows:
        label = f"{row.name} on {row.provider}" if row.name in labelled else row.name
        labelled[label] = row
    colours = {}
    for index, (label, row) in enumerate(labelled.items()):
        colours[label] = _RED if row.status == "failed" else _COLOURS[index % len(_COLOURS)]
    template = _templates().get_template("report.html.j2")
    return template.render(
        name=name,
        manifest=manifest,
        summary=summary,
        rows=labelled,
        colours=colours,
        served=summary.served_on_cpu(manifest),
        fidelity=_svg(_fidelity_chart(labelled, colours)),
        units=units,
        described={**PARITY_FIGURES, **task_or_tensors(manifest).figures},
        prose=_prose,
        curve=curve,
        curve_plot=_svg(_own_chart(curve, labelled, colours) if curve else None),
        searches={key: (found, _svg(_search_chart(found))) for key, found in summary.searches(manifest).items()},
        by_shape=_latency_by_shape(labelled),
        hosts=_hosts(rows),
    )


@functools.cache
def _templates() -> Environment:
    return Environment(
        loader=PackageLoader("flows.publish.report", "."),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(value),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def _prose(text: str) -> Markup:
    """A message as HTML. It is written for a terminal, with its commands between backticks."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(printable(text)))))


def _svg(plot: Chart | None) -> Markup:
    return Markup(_templates().get_template("chart.svg.j2").render(chart=plot, frame=frame) if plot else "")


def _fidelity_chart(rows: Mapping[str, Row], colours: Mapping[str, str]) -> Chart | None:
    series = []
    for label, row in rows.items():
        is_reference = row.variant.kind == "checkpoint" and row.status == "passed"
        figures = row.figures | ({"rel_l2_mean": 0.0} if is_reference else {})
        if {"p50_ms", "rel_l2_mean"} <= set(figures) and not row.graph:
            failed = row.status == "failed"
            point = (figures["p50_ms"], figures["rel_l2_mean"])
            series.append(Series(f"{label} (failed)" if failed else label, [point], colours[label], hollow=failed))
    return chart(series, "Median latency, ms", _ERROR)


def _own_chart(curve: Curve, rows: Mapping[str, Row], colours: Mapping[str, str]) -> Chart | None:
    series = []
    for label, row in rows.items():
        if row.evidence and row.variant.kind != "checkpoint":
            series.append(Series(label, curve.points(row.evidence), colours[label], hollow=row.status == "failed"))
    return chart(series, curve.x_label, curve.y_label, whole_x=True)


def _search_chart(candidates: Sequence[Candidate]) -> Chart | None:
    series = []
    for number, candidate in enumerate(candidates, start=1):
        if candidate.parity is None or candidate.latency_ms is None:
            continue
        label, colour = str(number), _BLUE if candidate.meets_bar else _RED
        if candidate.chosen:
            label, colour = f"{number} (chosen)", _GREEN
        point = (candidate.latency_ms, candidate.parity.rel_l2_mean)
        series.append(Series(label, [point], colour, hollow=not candidate.meets_bar, hint=candidate.name))
    return chart(series, "Latency, ms", _ERROR)


def _latency_by_shape(rows: Mapping[str, Row]) -> Mapping[str, Sequence[tuple[str, Latency]]]:
    """Graph by graph, and the quickest shape first."""
    shapes: dict[tuple[str, str], dict[str, Latency]] = {}
    for label, row in rows.items():
        for latency in (*row.evidence.latency_by_shape, row.evidence.latency) if row.evidence else ():
            if latency:
                shapes.setdefault((row.graph or "", latency.shape), {})[label] = latency
    in_order = sorted(shapes, key=lambda key: (key[0], next(iter(shapes[key].values())).p50_ms))
    return {" ".join(key).strip(): list(shapes[key].items()) for key in in_order}


def _hosts(rows: Sequence[Row]) -> list[Host]:
    """Each machine once, with every library that measured on it."""
    hosts: dict[tuple[object, ...], Host] = {}
    for host in (row.evidence.host for row in rows if row.evidence):
        machine = (host.cpu, host.threads, host.gpu, host.system)
        known = hosts.get(machine, host)
        hosts[machine] = host.replace(libraries=known.libraries | host.libraries)
    return list(hosts.values())
