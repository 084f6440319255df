"""`ortship show`: one version's evidence, for a terminal and as JSON. Exports end with it too."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click
from rich.table import Table

from registry.bundle import trust
from registry.bundle.manifest import Manifest
from registry.bundle.signature import TensorSpec
from registry.cli.command import Result, reports, table
from registry.escape import one_line
from registry.evidence import summary

if TYPE_CHECKING:
    from registry.bundle.policy import Policy
    from registry.storage.bundle import Bundle

_PARITY = {"rel_l2_worst": "rel L2", "cosine_mean": "cosine"}
_COST = {"p50_ms": "p50", "speedup": "speed", "size_bytes": "size"}


@click.command()
@click.argument("uri")
@reports
def show(uri: str) -> Result:
    """Show a version's variants and their evidence.

    URI is models:/NAME/STAGE, models:/NAME@ALIAS, models:/NAME/VERSION or a pulled folder.
    """
    from registry.evidence import audit, shadow
    from registry.operations.moves import notice
    from registry.storage.opening import open_bundle

    bundle = open_bundle(uri)
    notice(bundle)
    manifest = bundle.manifest
    heading = [
        f"{bundle.name} version {bundle.version}: {manifest.variants['onnx'].status}",
        f"Source:  {summary.origin(manifest.source)}",
    ]
    for name, graph in manifest.graphs.items():
        ranges = [f"{axis} from {span.min} to {span.max}" for axis, span in graph.signature.axes.items()]
        if len(manifest.graphs) > 1:
            heading.append(f"Graph:   {name}")
        heading.append(f"Inputs:  {', '.join([*map(_tensor, graph.signature.inputs), *ranges])}")
        heading.append(f"Outputs: {', '.join(map(_tensor, graph.signature.outputs))}")
    needs = [f"{item.oldest_runtime} for {name}" for name, item in manifest.variants.items() if item.oldest_runtime]
    if needs:
        heading.append(f"Runtime: at least ONNX Runtime {', '.join(needs)}")
    data: dict[str, Any] = evidence_json(bundle.name, bundle.version, manifest) | {"stale": bundle.stale}
    shadows = shadow.by_holder(bundle.tags)
    data["shadow"] = [evidence.model_dump(mode="json") | {"failed": evidence.failed} for evidence in shadows]
    audits = audit.by_variant(bundle.tags)
    data["audit"] = [evidence.model_dump(mode="json") for evidence in audits]
    traffic = [one_line(f"Audit {audit.describe(evidence)}.") for evidence in audits]
    traffic += [one_line(f"{evidence.title} {shadow.describe(evidence)}.") for evidence in shadows]
    policy = _policy_of(bundle)
    data |= release_json(bundle, policy)
    release = [f"Approved by {item['by']} at {item['at']}. {item['reason']}".strip() for item in data["approvals"]]
    if data["missing"]:
        release.append(f"It does not meet the policy: {'; '.join(data['missing'])}.")
    return Result(data, [*map(one_line, heading), *evidence_lines(manifest), *traffic, *map(one_line, release)])


def _policy_of(bundle: Bundle) -> Policy | None:
    """The one that a load would ask."""
    from registry.bundle.policy import pinned_policy
    from registry.storage.policies import read_model_tags, stored_policy

    pinned = pinned_policy()
    if pinned or bundle.cached is None or bundle.stale:
        return pinned
    return stored_policy(bundle.name, read_model_tags(bundle.cached.store, bundle.name))


def release_json(bundle: Bundle, policy: Policy | None) -> dict[str, Any]:
    """A version's valid approvals, each with its signature, and what the policy still asks for."""
    valid, approvals = bundle.approvals(policy), []
    for item in valid:
        said = item.claim.model_dump(mode="json", include={"at", "reason", "overrode"})
        approvals.append({"by": item.by, **said, "signature": item.approval.sigstore_bundle()})
    missing = trust.shortfalls(policy, bundle.name, bundle.pin, bundle.manifest, trust.names(valid)) if policy else []
    return {"approvals": approvals, "missing": missing}


def _tensor(spec: TensorSpec) -> str:
    return f"{spec.name} {spec.dtype}[{','.join(map(str, spec.shape))}]"


def evidence_json(name: str, version: int, manifest: Manifest) -> dict[str, Any]:
    return {"name": name, "version": version, "passed": manifest.passed, **manifest.to_json()}


def evidence_lines(manifest: Manifest) -> list[str | Table]:
    from registry.operations.description import reason_lines

    rows = summary.rows_with_graphs(manifest)
    beyond_cpu = any(row.provider not in ("", "torch", "CPU") for row in rows)
    columns = {key: key for key in ("variant", "parent", "status", "on")} | fidelity_columns(rows[0])
    cells = []
    for row in rows:
        lead = {"variant": row.name, "parent": row.variant.parent, "status": row.status}
        cells.append(lead | {"on": row.provider if beyond_cpu else ""} | summary.cells(row))
        columns |= {key: key.removeprefix("task.") for key in row.figures if key.startswith("task.")}
    remarks = [
        *_legend(manifest, rows),
        *(f"{subject}: {reason}" for subject, reason in reason_lines(manifest)),
        *summary.speed_warnings(manifest),
        *(f"Note: {note}" for note in (*summary.evidence_notes(manifest), *manifest.notes)),
    ]
    return [filled_table(columns | _COST, cells), *own_lines(rows), *map(one_line, remarks)]


def filled_table(titles: Mapping[str, str], rows: Sequence[Mapping[str, object]]) -> Table:
    """A table without the columns that no row fills."""
    columns = {}
    for key in titles:
        cells = [row.get(key) or "" for row in rows]
        if any(cells):
            columns[key] = cells
    return table([titles[key] for key in columns], zip(*columns.values(), strict=True))


def fidelity_columns(row: summary.Row) -> dict[str, str]:
    """A terminal has room for parity and the task's first figure, each under a short title."""
    for key, figure in row.task.figures.items():
        if figure.title:
            return _PARITY | {key: figure.title.split()[0].lower()}
    return _PARITY


def own_lines(rows: Sequence[summary.Row]) -> list[str | Table]:
    """What the task measures beyond its answers. One table with all the columns would not fit a terminal."""
    described, cells = rows[0].task.own_evidence.described, []
    for row in rows:
        if row.figures.keys() & described.keys():
            cells.append({"variant": row.name, "on": row.provider} | summary.cells(row))
    if not cells:
        return []
    titles = {key: figure.title.lower() for key, figure in described.items()}
    legend = "; ".join(f"{titles[key]} is the {figure.label}" for key, figure in described.items())
    return [filled_table({"variant": "variant", "on": "on"} | titles, cells), f"{legend}."]


def _legend(manifest: Manifest, rows: Sequence[summary.Row]) -> list[str]:
    evidence = next(iter(manifest.variants["onnx"].evidence), None)
    if evidence is None or evidence.latency is None:
        return []
    meanings = ["rel L2 is the worst sample's and cosine the mean"]
    for key, title in fidelity_columns(rows[0]).items():
        if key not in _PARITY and any(key in row.figures for row in rows):
            meanings.append(f"{title} is the {rows[0].task.figures[key].label}")
    if evidence.graphs:
        meanings.append("a variant has the worst figures of its graphs, and the sum of their times")
    host = evidence.host
    return [f"{'; '.join(meanings)}.", f"Timed at {summary.timed_at(evidence)} on {host.cpu}, threads: {host.threads}."]
