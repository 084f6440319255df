"""An export's writes to the tracking store. Each is made once and known to be kept, whatever happens to its reply."""

import contextlib
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mlflow.entities import LoggedModel, LoggedModelOutput, Metric, Param, Run, RunTag

from registry.bundle.files import is_intact
from registry.bundle.manifest import File
from registry.errors import BundleError, OutageError
from registry.operations.export_runs import REQUEST_TAG
from registry.storage.store import PATIENT_RETRIES, RETRIES, Store
from registry.storage.transfer import StoredFolder


def create_run(store: Store, experiment: str, name: str, tags: Mapping[str, str], started: int | None = None) -> Run:
    request = uuid.uuid4().hex
    started = started or int(time.time() * 1000)  # MLflow would take a new time at each attempt.
    return store.write(
        f"starting the run {name!r}",
        lambda client: client.create_run(experiment, started, {**tags, REQUEST_TAG: request}, name),
        lambda client: next(iter(client.search_runs([experiment], f"tags.`{REQUEST_TAG}` = '{request}'")), None),
        retries=PATIENT_RETRIES,
    )


def create_logged_model(
    store: Store, run: Run, name: str, tags: Mapping[str, str], parameters: Mapping[str, str] | None = None
) -> LoggedModel:
    """A logged model that is an output of the run. One run has one of each name."""
    experiment, run_id = run.info.experiment_id, run.info.run_id

    def find_model(client: Any) -> LoggedModel | None:
        models = client.search_logged_models([experiment], f"source_run_id = '{run_id}'")
        return next((model for model in models if model.name == name), None)

    def find_output(client: Any) -> bool | None:
        outputs = getattr(client.get_run(run_id).outputs, "model_outputs", ())
        return any(output.model_id == model.model_id for output in outputs) or None

    doing = f"logging the model {name!r}"
    model = store.write(
        doing,
        lambda client: client.create_logged_model(experiment, name, run_id, dict(tags), dict(parameters or {})),
        find_model,
        retries=PATIENT_RETRIES,
    )
    output = LoggedModelOutput(model.model_id, 0)
    store.write(doing, lambda client: client.log_outputs(run_id, [output]), find_output, retries=PATIENT_RETRIES)
    return model


def log_to_run(
    store: Store,
    run_id: str,
    metrics: Sequence[Metric] = (),
    parameters: Sequence[Param] = (),
    tags: Sequence[RunTag] = (),
) -> None:
    def send(client: Any) -> None:
        client.log_batch(run_id, metrics, parameters, tags, synchronous=True)

    def find(client: Any) -> bool | None:
        data = client.get_run(run_id).data
        kept = [metric.key in data.metrics for metric in metrics] + [tag.key in data.tags for tag in tags]
        return all(kept + [parameter.key in data.params for parameter in parameters]) or None

    store.write(f"logging to the run {run_id}", send, find, retries=PATIENT_RETRIES)


def upload(
    store: Store, label: str, location: str, root: Path, files: Sequence[File], send: Callable[[], object]
) -> None:
    """Store files of `root` with `send`, read each back, and send again those that are not there as described."""
    stored, failure = StoredFolder(store, label, lambda: location, PATIENT_RETRIES), None
    try:
        with stored.changing(f"storing {label}"):
            send()
    except OutageError as error:
        failure = error  # The files may have arrived all the same.
    for file in files:
        attempts = RETRIES + 1
        while not _is_stored(stored, file, failure):
            if not is_intact(root, file):
                raise BundleError(f"{file.path} changed after it was measured. Export again.")
            if not attempts:
                raise OutageError(
                    f"{file.path} of {label} was sent several times, and the store has not kept it as it was sent. "
                    "Nothing was registered. Check the store's free space, and any gateway or sign-in before it."
                )
            attempts -= 1
            with contextlib.suppress(OutageError), stored.changing(f"storing {file.path}"):
                stored.repository.log_artifact(str(root / file.path), file.path.rpartition("/")[0] or None)


def _is_stored(stored: StoredFolder, file: File, failure: OutageError | None) -> bool:
    try:
        stored.check(file)
    except BundleError:
        return False
    except OutageError as error:
        raise failure or error from None  # A failed upload says more than the download that checks it.
    return True
