"""The MLflow run of an export: its parameters, its metrics, and a row for each variant."""

import contextlib
import json
import os
import re
import time
from collections.abc import Iterator, Mapping

import mlflow
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from flows.publish import preflight, writes
from registry.bundle.manifest import Manifest
from registry.errors import AccessError, RegistryError
from registry.escape import one_line
from registry.evidence import summary
from registry.operations.description import REPORT_NAME, source_tags
from registry.operations.export_runs import MODEL_TAG, beating, signs_of_life
from registry.operations.termination import Terminated, unwinding_on_sigterm
from registry.storage import mlflow_adapter
from registry.storage.mlflow_adapter import (
    DESCRIPTION_TAG,
    EXTERNAL_MODEL_TAG,
    MAX_PARAMETER_LENGTH,
    PARENT_RUN_TAG,
    RUN_NAME_TAG,
)
from registry.storage.reference import BUNDLE_TAG, VARIANT_TAG, Reference
from registry.storage.store import PATIENT_RETRIES, Store
from registry.storage.transfer import StoredFolder

_RANDOM_NAME = re.compile(r"[a-z]+-[a-z]+-\d+")  # what MLflow calls a run that nobody named
_ONLY_METRICS = "One variant's metrics, with no files. **Do not register this row**: the export registers the bundle."
_NO_REPORT = "<!doctype html><title>No report</title><p>This export has not finished, so it has no report.</p>"


@contextlib.contextmanager
def export_run(store: Store, name: str, parameters: Mapping[str, object]) -> Iterator[str]:
    """Check the store, and yield the id of the run that `mlflow run` made, of a child of the caller's, or of a new one.

    MLflow's active run and experiment are read, and never changed.
    """
    store.require_supported()
    with store.calls("starting the export's run"):
        outer, launched = _outer_run(store)
    experiment = outer.info.experiment_id if outer else preflight.chosen_experiment(store)
    preflight.check_store(store, experiment, name)
    # The second export under one `mlflow run`, as in a sweep, would overwrite the first one's metrics.
    adopted = outer if outer and launched and MODEL_TAG not in outer.data.tags else None
    with unwinding_on_sigterm():
        run = adopted or _create_run(store, experiment, name, outer)
        run_id, status = run.info.run_id, "FAILED"
        try:
            with beating(store, run_id, borrowed=adopted is not None):
                tags = _run_tags({MODEL_TAG: name, **signs_of_life()})
                writes.log_to_run(store, run_id, parameters=_new_parameters(run, parameters), tags=tags)
                files = StoredFolder(store, "the export's run", lambda: run.info.artifact_uri)
                with files.changing("checking that files can be stored", timeout=20):
                    store.client.log_text(run_id, _NO_REPORT, REPORT_NAME)
                yield run_id
            status = "FINISHED"
        except (KeyboardInterrupt, Terminated):
            status = "KILLED"
            raise
        finally:
            if not adopted or status == "KILLED":  # `mlflow run` ends its own, unless it was stopped too
                with contextlib.suppress(RegistryError), store.calls("ending the export's run"):
                    mlflow_adapter.end_run(store.client, run_id, status)


def log_evidence(store: Store, run: Run, manifest: Manifest, bundle_id: str | None = None) -> None:
    """Log every figure as `<variant>.<figure>`, at the checkpoint's training step."""
    step = _step(manifest)
    figures = {} if step is None else {"training_step": float(step)}
    seen = set()
    for row in summary.rows_with_graphs(manifest):
        prefix = f"{row.name}.{row.provider.split()[0].lower()}" if row.name in seen else row.name
        figures |= {f"{prefix}.{key}": value for key, value in row.figures.items()}
        seen.add(row.name)
    tags = {"ortship.verdict": summary.verdict(manifest), "ortship.source": summary.origin(manifest.source)}
    tags |= {f"ortship.parent.{name}": item.parent for name, item in manifest.variants.items() if item.parent}
    tags |= source_tags(manifest.source)
    metrics = [*_metrics(figures, step, bundle_id), *_candidate_metrics(manifest)]
    writes.log_to_run(store, run.info.run_id, metrics, tags=_run_tags(tags))


def log_variants(store: Store, run: Run, manifest: Manifest, name: str, version: int | None) -> None:
    """Name the export's run after its version, if it got one, and give each variant a row."""
    step, title = _step(manifest), name if version is None else f"{name} v{version}"
    tags = {MODEL_TAG: name}
    if version is not None:
        tags[BUNDLE_TAG] = str(Reference(name, version=version))
    renamed = {}
    if run.info.run_name == _run_name(name) or _RANDOM_NAME.fullmatch(run.info.run_name or ""):
        renamed[RUN_NAME_TAG] = _run_name(title) + ("" if step is None else f", step {step}")
    writes.log_to_run(store, run.info.run_id, tags=_run_tags(tags | renamed))
    runs: dict[str | None, str] = {}
    for row in summary.rows(manifest):
        if row.name not in runs:
            parent_id = runs.get(row.variant.parent, run.info.run_id)
            runs[row.name] = _log_variant(store, run, parent_id, row, f"{title} {row.name}".strip(), tags, manifest)


def logged_model_name(name: str) -> str:
    """Logged models forbid more characters than registered ones."""
    return re.sub(r"""[/:.%"']""", "_", name)


def _outer_run(store: Store) -> tuple[Run | None, bool]:
    """The run that this export happens in, and whether `mlflow run` made it for this process."""
    active = mlflow.active_run()
    run_id = active.info.run_id if active else os.environ.get("MLFLOW_RUN_ID")
    try:
        return (store.client.get_run(run_id) if run_id else None), active is None
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None, False  # it belongs to another store


def _create_run(store: Store, experiment: str, name: str, parent: Run | None) -> Run:
    tags = mlflow_adapter.with_context_tags({PARENT_RUN_TAG: parent.info.run_id} if parent else {})
    try:
        return writes.create_run(store, experiment, _run_name(name), {**tags, MODEL_TAG: name, **signs_of_life()})
    except AccessError as error:
        raise preflight.explain_refusal(store, experiment, error) from None


def _run_name(name: str) -> str:
    return f"export {name}"


def _step(manifest: Manifest) -> int | None:
    return manifest.source.step if 0 <= (manifest.source.step or 0) < 2**63 else None


def _new_parameters(run: Run, parameters: Mapping[str, object]) -> list[Param]:
    """The parameters that the run lacks. `mlflow run` has logged its own, shell-quoted and before any default.

    A parameter cannot change, so one that differs is logged as `used.<key>`.
    """
    logged = run.data.params
    wanted = {_key(key): _value(value) for key, value in parameters.items() if value is not None}
    changed = {key: value for key, value in wanted.items() if logged.get(key) not in (value, f"'{value}'")}
    return [Param(f"used.{key}" if key in logged else key, value) for key, value in changed.items()]


def _log_variant(
    store: Store, export: Run, parent_id: str, row: summary.Row, title: str, tags: Mapping[str, str], manifest: Manifest
) -> str:
    """A run nested under its parent variant's, and a logged model. Their metrics share names, and so columns."""
    facts = {"variant": row.name, "parent": row.variant.parent, "status": row.status, "reason": row.reason}
    facts |= {"precision": row.variant.precision, "provider": row.provider}
    if row.evidence:
        facts |= {"cpu": row.evidence.host.cpu, "threads": str(row.evidence.host.threads)}
    step = _step(manifest)
    settings: dict[str, object] = {}
    for graph, part in row.variant.parts.items():
        settings |= {f"settings.{manifest.prefix(graph, '.')}{key}": value for key, value in part.settings.items()}
    parameters = {_key(key): _value(value) for key, value in (facts | settings).items() if value not in (None, "")}
    tags = {**tags, VARIANT_TAG: row.name}
    # Dated just before the export's run, which so stays the first result of `mlflow.search_runs()`.
    started = export.info.start_time - 1
    run = writes.create_run(store, export.info.experiment_id, title, tags | {PARENT_RUN_TAG: parent_id}, started)
    run_id, status = run.info.run_id, "FAILED"
    try:
        tags |= {EXTERNAL_MODEL_TAG: "true", DESCRIPTION_TAG: _ONLY_METRICS}
        model_id = writes.create_logged_model(store, run, logged_model_name(title), tags, parameters).model_id
        params = [Param(key, value) for key, value in parameters.items()]
        writes.log_to_run(store, run_id, _metrics(row.figures, step, model_id), params)
        with store.calls(f"logging {title}", retries=PATIENT_RETRIES):
            store.client.finalize_logged_model(model_id, "FAILED" if row.status == "failed" else "READY")
        status = "FAILED" if row.status == "failed" else "FINISHED"
    finally:
        with store.calls(f"logging {title}"):
            mlflow_adapter.end_run(store.client, run_id, status)
    return str(run_id)


def _candidate_metrics(manifest: Manifest) -> Iterator[Metric]:
    """One series for each figure of a search; a metric's step is the candidate's number in the report.

    MLflow shows a series' last point as its value, so the chosen candidate comes once more at the end.
    """
    for name, candidates in summary.searches(manifest).items():
        chosen = [candidate for candidate in candidates if candidate.chosen]
        for number, candidate in enumerate([*candidates, *chosen], start=1):
            figures = {"latency_ms": candidate.latency_ms, "size_bytes": candidate.size}
            figures |= {"meets_bar": candidate.meets_bar, "chosen": candidate.chosen}
            figures |= candidate.parity.model_dump() if candidate.parity else {}
            known = {f"search.{name}.{key}": value for key, value in figures.items() if value is not None}
            yield from _metrics(known, number, None)


def _run_tags(tags: Mapping[str, object]) -> list[RunTag]:
    return [RunTag(_key(key), _value(value)) for key, value in tags.items()]


def _metrics(figures: Mapping[str, float], step: int | None, model_id: str | None) -> list[Metric]:
    now = int(time.time() * 1000)
    return [
        Metric(_key(key), _rounded(float(value)), now, step or 0, model_id=model_id) for key, value in figures.items()
    ]


def _rounded(value: float) -> float:
    """MLflow's pages cut a long number short, and 3.565672052094559e-07 then loses its exponent."""
    if value.is_integer():
        return value
    return float(f"{value:.4g}" if abs(value) < 1e-3 else f"{value:.8g}")


def _key(key: str) -> str:
    return re.sub(r"[^\w.\- ]|^\.", "_", key)[:240]


def _value(value: object) -> str:
    text = json.dumps(value, default=str) if isinstance(value, dict | list | tuple) else value
    return one_line(text)[:MAX_PARAMETER_LENGTH]
