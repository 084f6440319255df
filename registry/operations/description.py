"""The evidence on MLflow's version page: a Markdown description, and a few tags that survive a copy."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import quote, urlencode, urlsplit

from registry.bundle import trust
from registry.bundle.evidence import CPU
from registry.bundle.manifest import Manifest, Source
from registry.bundle.policy import PolicyError
from registry.errors import AccessError, InputError, NotFoundError
from registry.escape import one_line
from registry.evidence import audit, shadow, summary
from registry.operations.moves import notice
from registry.storage.bundle import Bundle
from registry.storage.opening import open_bundle
from registry.storage.policies import POLICY_TAG, read_model_tags, stored_policy
from registry.storage.reference import MANIFEST_TAG, Reference
from registry.storage.store import PATIENT_RETRIES, Store
from registry.storage.tags import write_version_tags

REPORT_NAME = "report.html"
FAILED_TAG = "ortship.failed"
MAX_LENGTH = 5000  # MLflow's limit
_OUR_LENGTH = 3800  # the rest is left for people

# The last line that we write lists a digest of each line before it. Every other line is somebody's, and is kept.
_MARKER = re.compile(r"<!-- ortship 1((?: [0-9a-f]{6})*) -->")
# Everything that Markdown, HTML, autolinks, mentions or emoji could act on.
_OUR_COMMAND = re.compile("(`ortship [a-z][a-z -]*[a-z]`)(?!`)")  # it stays code
_ACTIVE = re.compile(r"[\\`*\[\]<>&|~#@!$¨]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", re.IGNORECASE)
_MARKS = {"passed": "✅", "failed": "❌", "unverified": "❔"}


@dataclass(frozen=True)
class Links:
    report: str | None = None  # the file itself, which a browser opens on its own
    framed_report: str | None = None  # in MLflow's viewer, which is too narrow on a phone
    training_run: str | None = None


def verdict_tags(manifest: Manifest) -> dict[str, str]:
    passed = [name for name, variant in manifest.variants.items() if variant.status == "passed" and variant.parent]
    tags = {"ortship.status": manifest.variants["onnx"].status, "ortship.passed": ",".join(passed)}
    served = summary.served_on_cpu(manifest)
    if served:
        tags["ortship.cpu"] = served.name + (f" at {served.speedup:.1f}x" if served.speedup else "")
    if manifest.source.step is not None:
        tags["ortship.step"] = str(manifest.source.step)
    failed = summary.failed_variants(manifest)
    failed += [f"{row.name} on {_device(row).replace(',', '')}" for row in _failed_on_devices(manifest)]
    if failed:
        tags[FAILED_TAG] = ",".join(dict.fromkeys(failed))[:MAX_LENGTH]
    return tags | source_tags(manifest.source)


def source_tags(source: Source) -> dict[str, str]:
    """Where the weights came from, to search by."""
    tags = {"ortship.training_run": source.run_id} if source.run_id else {}
    if source.revision:
        tags |= {"ortship.hub_id": source.name, "ortship.hub_revision": source.revision}
    return tags


def render_description(
    manifest: Manifest,
    uri: str | None,
    links: Links | None,
    existing: str = "",
    tags: Mapping[str, str] | None = None,
    release: Sequence[str] = (),
) -> str:
    """A version's description: our lines, then what people wrote in `existing`. If room is short, ours are cut."""
    theirs = _written_by_people(existing)
    verdict, remarks = [_text(_headline(manifest), 300)], _remarks(manifest)
    if release:
        verdict += ["", *release]
    rest = [_live_traffic(tags or {}), *_links(manifest, uri, links or Links())]
    with_graphs, table = _table(manifest, summary.rows_with_graphs(manifest)), _table(manifest, summary.rows(manifest))
    layouts = [[verdict, with_graphs, remarks, *rest], [verdict, table, remarks, *rest], [verdict, table, *rest]]
    for blocks in (*layouts, [verdict], []):
        ours = "\n\n".join("\n".join(block) for block in blocks if block)
        digests = "".join(f" {_digest(line)}" for line in ours.splitlines() if line)
        whole = f"{ours}\n\n<!-- ortship 1{digests} -->\n\n{theirs}".strip()
        if len(ours) <= _OUR_LENGTH and len(whole) <= MAX_LENGTH:
            return whole
    return theirs


def page_links(store: Store, run_id: str | None, source: Source) -> Links:
    """Links are relative where one server has both stores, to hold under any host name."""
    server, base = urlsplit(store.tracking_uri), ""
    if server.scheme in ("http", "https") and store.registry_uri != store.tracking_uri:
        base = f"{server.scheme}://{server.netloc.rpartition('@')[2]}{quote(server.path.rstrip('/'))}/"
    workspace = {"workspace": store.workspace} if store.workspace else {}
    query = f"?{urlencode(workspace)}" if workspace else ""
    export, training = _run_route(store, run_id), _run_route(store, source.run_id)
    file = urlencode({"path": REPORT_NAME, "run_uuid": run_id, **workspace})
    return Links(
        report=export and f"{base}get-artifact?{file}",
        framed_report=export and f"{base}{export}/artifacts/{REPORT_NAME}{query}",
        training_run=training and f"{base}{training}{query}",
    )


def _run_route(store: Store, run_id: str | None) -> str | None:
    """Returns None for a run that is in another tracking store, was deleted or may not be read."""
    if run_id is None:
        return None
    try:
        with store.calls(f"reading the run {run_id}", retries=PATIENT_RETRIES):
            experiment = store.client.get_run(run_id).info.experiment_id
    except (AccessError, InputError, NotFoundError):
        return None
    return f"#/experiments/{quote(experiment)}/runs/{quote(run_id)}"


def refresh(store: Store, bundle: Bundle) -> None:
    """Rewrite our part of a version's description, and its verdict tags."""
    notice(bundle)  # MLflow has one time for a version's stage and its description, and the history needs the first.
    rewrite_page(store, bundle, read_model_tags(store, bundle.name))


def show_policy(store: Store, version: Reference) -> None:
    """Add to a new version's page what its model's policy asks for, if there is one."""
    model_tags = read_model_tags(store, version.name)
    if POLICY_TAG in model_tags:
        rewrite_page(store, open_bundle(version, store=store), model_tags)


def rewrite_page(store: Store, bundle: Bundle, model_tags: Mapping[str, str]) -> None:
    """`refresh`, for a caller that has just recorded the history."""
    name, number, doing = bundle.name, bundle.version, f"updating the description of {bundle.label}"
    with store.calls(doing):
        version = store.client.get_model_version(name, str(number))
    links = page_links(store, version.run_id or None, bundle.manifest.source)
    # The UI's "Register model" leaves out the pin, which was then taken from the logged model.
    pin = {MANIFEST_TAG: bundle.pin} if bundle.pin and MANIFEST_TAG not in version.tags else {}
    known = version.tags | pin
    release = release_lines(name, bundle.manifest, known, model_tags)
    existing = version.description or ""
    text = render_description(bundle.manifest, f"models:/{name}/{number}", links, existing, known, release)
    if text != existing:
        with store.calls(doing):
            store.client.update_model_version(name, str(number), text)
    tags = pin | verdict_tags(bundle.manifest)
    if FAILED_TAG in version.tags:  # It cannot be deleted without the right to manage the model.
        tags.setdefault(FAILED_TAG, "")
    changed = {key: value for key, value in tags.items() if version.tags.get(key) != value}
    write_version_tags(store, doing, name, number, changed)


def release_lines(name: str, manifest: Manifest, tags: Mapping[str, str], model_tags: Mapping[str, str]) -> list[str]:
    """Who approved the version, and what its model's policy still asks for."""
    try:
        policy = stored_policy(name, model_tags)
    except PolicyError as error:
        return [f"{_MARKS['failed']} {_text(error, 300)}"]
    approvals = trust.verified(policy, name, tags.get(MANIFEST_TAG), tags)
    lines = []
    if dates := {item.by: item.claim.at[:10] for item in approvals}:
        lines.append("**Approved by** " + _text(", ".join(f"{by} on {date}" for by, date in dates.items()), 400))
    if policy is not None:
        lacks = trust.shortfalls(policy, name, tags.get(MANIFEST_TAG), manifest, trust.names(approvals))
        if lacks:
            lines.append(f"{_MARKS['failed']} **Does not meet the policy**: {_text('; '.join(lacks), 400)}")
        elif policy.needs_promotion:
            lines.append(f"{_MARKS['unverified']} **The policy** lets it be served only after `ortship promote`")
        else:
            lines.append(f"{_MARKS['passed']} **Meets the policy**")
    return [f"{line}  " for line in lines]


def reason_lines(manifest: Manifest) -> list[tuple[str, str]]:
    """Each reason in the evidence, after the variant that it is about and, if it is one device's, that device."""
    lines = []
    for row in summary.rows(manifest):
        if row.reason:
            is_one_devices = row.evidence and (row.elsewhere or row.status != row.variant.status)
            lines.append((f"{row.name} on {_device(row)}" if is_one_devices else row.name, row.reason))
    return list(dict.fromkeys(lines))


def _headline(manifest: Manifest) -> str:
    """The verdict. MLflow's version list shows only its first words, so whatever failed goes before it."""
    if not manifest.passed:
        return summary.verdict(manifest)
    sentences = []
    if failed := summary.failed_variants(manifest):
        sentences.append(f"{_one_or_count(failed, 'variants')} FAILED")
    if rows := _failed_on_devices(manifest):
        variants, devices = [row.name for row in rows], [_device(row)[:60] for row in rows]
        sentences.append(f"{_one_or_count(variants, 'variants')} FAILED on {_one_or_count(devices, 'devices')}")
    return ". ".join([*sentences, summary.verdict(manifest)])


def _one_or_count(names: Sequence[str], plural: str) -> str:
    return names[0] if len(set(names)) == 1 else f"{len(set(names))} {plural}"


def _failed_on_devices(manifest: Manifest) -> list[summary.Row]:
    """Where a variant failed that is served elsewhere."""
    failed = [row for row in summary.rows(manifest) if row.status == "failed" and row.variant.status != "failed"]
    return [row for row in failed if row.variant.kind != "checkpoint"]


def _device(row: summary.Row) -> str:
    assert row.evidence is not None
    host = row.evidence.host
    return host.cpu if row.evidence.provider == CPU else host.gpu or host.cpu


def _text(text: object, limit: int = 200) -> str:
    """Anybody's text as Markdown that shows just that text."""
    line = one_line(text)
    parts = _OUR_COMMAND.split(line if len(line) <= limit else line[:limit] + "…")
    parts[::2] = [_ACTIVE.sub(lambda match: f"&#{ord(match[0])};", part) for part in parts[::2]]
    return "".join(parts)


def _table(manifest: Manifest, rows: Sequence[summary.Row]) -> list[str]:
    columns = summary.columns(manifest)
    grid = [["Variant", "Parent", "Status", "Ran on", *map(_text, columns.values())]]
    for row in rows:
        cells = summary.cells(row)
        lead = [_text(row.name), _text(row.variant.parent or "–"), f"{_MARKS[row.status]} {row.status}"]
        grid.append([*lead, _text(row.provider or "–"), *(cells.get(key, "–") for key in columns)])
    # MLflow styles the table with no padding and no margin, so the cells and the last line bring their own.
    head, *body = (f"| {'&emsp; | '.join(line)} |" for line in grid)
    return [head, "|" + " --- |" * len(grid[0]), *body, "", "<br>"]


def _remarks(manifest: Manifest) -> list[str]:
    reasons = [f"- **{_text(subject)}**: {_text(reason)}" for subject, reason in reason_lines(manifest)]
    notes = [*summary.speed_warnings(manifest), *summary.evidence_notes(manifest), *manifest.notes[:4]]
    return [*reasons, *(f"- **Note**: {_text(note)}" for note in notes)]


def _live_traffic(tags: Mapping[str, str]) -> list[str]:
    lines = []
    for audited in audit.by_variant(tags)[-3:]:
        mark = _MARKS[{"holding": "passed", "failing": "failed"}.get(audited.state, "unverified")]
        lines.append(f"{mark} **Audit** {_text(audit.describe(audited), 300)}  ")
    for evidence in shadow.by_holder(tags)[-3:]:
        mark = _MARKS["failed" if evidence.is_adverse else "passed"]
        lines.append(f"{mark} **{evidence.title}** {_text(shadow.describe(evidence), 300)}  ")
    return lines


def _links(manifest: Manifest, uri: str | None, links: Links) -> list[list[str]]:
    lines = [f"**Source**: {_text(summary.origin(manifest.source), 300)}"]
    for evidence in manifest.variants["onnx"].evidence[:1]:
        shape = f", {summary.timed_at(evidence)}" if evidence.latency else ""
        lines.append("**Measured on**: " + _text(f"{evidence.host.cpu}, threads={evidence.host.threads}{shape}"))
    if links.training_run:
        lines.append(f"**Trained in**: [run {_text(manifest.source.run_id)}]({links.training_run})")
    if links.report:
        alone = f"[charts, worst samples and hardware]({links.report})"
        lines.append(f"**Report**: {alone}, or [inside MLflow]({links.framed_report})")
    # Inside the Python string, escapes stand in for what could end the code block or be read as HTML.
    literal = re.sub("[`<>]", lambda match: f"\\x{ord(match[0]):02x}", one_line(json.dumps(uri, ensure_ascii=False)))
    return [[f"{line}  " for line in lines], ["```python", f"model = registry.load({literal})", "```"] if uri else []]


def _digest(line: str) -> str:
    return hashlib.sha256(line.strip().encode(errors="replace")).hexdigest()[:6]


def _written_by_people(description: str) -> str:
    marker = _MARKER.search(description)
    if marker is None:
        return description.strip()
    digests, kept = marker[1].split(), []
    for line in description[: marker.start()].splitlines():
        if _digest(line) in digests:
            digests.remove(_digest(line))
        else:
            kept.append(line)
    before = re.sub(r"\n{3,}", "\n\n", "\n".join(kept)).strip("\n")
    return f"{before}\n\n{description[marker.end() :].strip()}".strip()
