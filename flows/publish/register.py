"""Store a finished bundle and register it. The version comes last, so an interrupted export leaves none."""

import contextlib
import functools
import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mlflow.entities import LoggedModel, Run
from mlflow.exceptions import MlflowException

from flows.progress import log
from flows.publish import writes
from flows.publish.flavors import write_flavors
from flows.publish.tracking import log_evidence, log_variants, logged_model_name
from registry.bundle.files import describe_file, sha256_of
from registry.bundle.manifest import MANIFEST_NAME, File, Manifest, parse_manifest
from registry.errors import BundleError, InputError, RegistryError
from registry.escape import one_line
from registry.operations.description import REPORT_NAME, page_links, render_description, show_policy, verdict_tags
from registry.operations.export_runs import MODEL_TAG, REGISTRY_TAG, registry_mark
from registry.operations.moves import observe
from registry.storage.lookup import all_versions, find_model
from registry.storage.mlflow_adapter import MODEL_VERSIONS_TAG
from registry.storage.reference import BUNDLE_TAG, MANIFEST_TAG, Reference, Version
from registry.storage.store import PATIENT_RETRIES, Store
from registry.storage.transfer import StoredFolder

MAX_NAME_LENGTH = 200
_URI_CHARACTERS = set("/:@?#")


class Page:
    """The description of a new version, which is written before its number is known and again after."""

    def __init__(self, store: Store, run_id: str, manifest: Manifest, existing: str = "") -> None:
        self._manifest, self._existing = manifest, existing
        self._links = page_links(store, run_id, manifest.source)

    def text(self, uri: str | None) -> str:
        return render_description(self._manifest, uri, self._links, self._existing)


def check_name(name: str) -> None:
    """Refuse a name that MLflow would not register, or that no `models:/` URI could reach."""
    if not isinstance(name, str) or not name.strip():
        problem = "is empty"
    elif len(name) > MAX_NAME_LENGTH:
        problem = f"is longer than {MAX_NAME_LENGTH} characters"
    elif one_line(name) != name:
        problem = "holds a control character"
    elif name != name.strip() or name.startswith("..") or name == ".":
        problem = "starts or ends with a space, or looks like a relative path"
    elif set(name) & _URI_CHARACTERS:
        problem = f"holds {' and '.join(sorted(set(name) & _URI_CHARACTERS))}, which would break its models:/ URI"
    else:
        return
    raise InputError(f"The model name {str(name)[:MAX_NAME_LENGTH]!r} {problem}. Choose another name.")


def publish(store: Store, run_id: str, root: Path, name: str, *, tags: Mapping[str, str] | None = None) -> int:
    """Add the report and MLflow's flavors to the bundle in `root`, upload it, and return its version's number."""
    check_name(name)
    manifest = parse_manifest((root / MANIFEST_NAME).read_bytes())
    for file in manifest.files:
        path = root / file.path
        if not path.is_file() or path.stat().st_size != file.size:
            raise BundleError(f"{file.path} is missing or changed after it was measured. Export again.")
    run, page = read_run(store, run_id), Page(store, run_id, manifest)
    with storing_bundle(store, run, root, manifest, name) as model:
        write_flavors(root, manifest, run_id, model.model_id)
        _log_with_report(store, run, manifest, name, root, model.model_id)
    version_tags = {**(tags or {}), **verdict_tags(manifest), MANIFEST_TAG: sha256_of(root / MANIFEST_NAME)}
    create_model(store, name)
    number = create_version(store, name, model, version_tags, page.text(None))
    announce(store, run, model, manifest, Reference(name, version=number), page)
    return number


def read_run(store: Store, run_id: str) -> Run:
    with store.calls("reading the export's run", retries=PATIENT_RETRIES):
        return store.client.get_run(run_id)


def announce(store: Store, run: Run, model: LoggedModel, manifest: Manifest, version: Reference, page: Page) -> None:
    """Show a new version on MLflow's pages. It is whole already, so no failure here fails the export."""
    name, number = version.name, version.version
    assert number is not None
    tags = {BUNDLE_TAG: str(version)}
    if store.registry_uri == store.tracking_uri and not _is_linked(store):  # A server sets this tag itself.
        tags[MODEL_VERSIONS_TAG] = json.dumps([{"name": name, "version": number}])
    with _only_warning(), store.calls("adding the version's number to its description", retries=PATIENT_RETRIES):
        store.client.update_model_version(name, str(number), page.text(str(version)))
        store.client.set_logged_model_tags(model.model_id, tags)
    with _only_warning():
        show_policy(store, version)
    with _only_warning():
        log_variants(store, run, manifest, name, number)
    with contextlib.suppress(RegistryError):
        _remove_twins(store, observe(store, name).versions, number, run.info.run_id)


def keep_evidence(store: Store, run_id: str, manifest: Manifest) -> None:
    """Log the metrics, the manifest and the report of an export that gets no version. Its verdict outranks a fault."""
    with _only_warning(), tempfile.TemporaryDirectory() as folder:
        run = read_run(store, run_id)
        name = run.data.tags.get(MODEL_TAG, "")
        (Path(folder) / MANIFEST_NAME).write_bytes(manifest.to_bytes())
        _log_with_report(store, run, manifest, name, Path(folder), None)
        log_variants(store, run, manifest, name, None)


@contextlib.contextmanager
def _only_warning() -> Iterator[None]:
    try:
        yield
    except RegistryError as error:
        log.warning("Some of the evidence is missing from MLflow's pages. %s", error)


def _remove_twins(store: Store, versions: Sequence[Version], number: int, run_id: str) -> None:
    """A request that was given up for lost, and sent again, may have registered the same bundle after all."""
    ours = {version.number: version for version in versions if version.run_id == run_id}
    for version in ours.values():
        if version.number != number and number in ours and version.tags == ours[number].tags:
            _delete(store, version)


def _delete(store: Store, version: Version) -> None:
    store.write(
        f"removing {version.reference}, which was registered twice",
        lambda client: client.delete_model_version(version.name, str(version.number)),
        lambda client: all(other.number != version.number for other in all_versions(client, version.name)) or None,
    )


@contextlib.contextmanager
def storing_bundle(store: Store, run: Run, root: Path, manifest: Manifest, name: str) -> Iterator[LoggedModel]:
    """Yield a new logged model, and upload `root` into it once the block has added its files.

    Its name has no version, because the number is not known yet and MLflow cannot rename a logged model.
    """
    step = "" if manifest.source.step is None else f", step {manifest.source.step}"
    tags = {MODEL_TAG: name, REGISTRY_TAG: registry_mark(store), MANIFEST_TAG: sha256_of(root / MANIFEST_NAME)}
    model = writes.create_logged_model(store, run, logged_model_name(f"{name} bundle{step}"), tags)
    try:
        yield model
        files = _every_file(root, manifest)
        send = functools.partial(store.client.log_model_artifacts, model.model_id, str(root))
        writes.upload(store, "the bundle", model.artifact_location, root, files, send)
        with store.calls("storing the bundle", retries=PATIENT_RETRIES):
            store.client.finalize_logged_model(model.model_id, "READY")
    except BaseException:
        discard(store, model)
        raise


def _every_file(root: Path, manifest: Manifest) -> list[File]:
    """The manifest's files keep the hashes with which they were measured."""
    measured, files = {root / file.path: file for file in manifest.files}, []
    for path in sorted(root.rglob("*")):
        if path.is_file():
            files.append(measured.get(path) or describe_file(root, path))
    return files


def discard(store: Store, model: LoggedModel) -> None:
    """Free the files of a bundle that gets no version, if the store lets us. `ortship delete` frees any that stay."""
    with contextlib.suppress(RegistryError):
        with store.calls("marking the upload as failed"):
            store.client.finalize_logged_model(model.model_id, "FAILED")
        StoredFolder(store, "the bundle", lambda: model.artifact_location, retries=0).erase()


def _log_with_report(store: Store, run: Run, manifest: Manifest, name: str, folder: Path, model_id: str | None) -> None:
    from flows.publish.report.page import write_report  # It needs the extra `export`, and a copy does not.

    log_evidence(store, run, manifest, model_id)
    _upload_to_run(store, run, folder, [*write_report(folder, manifest, name), folder / MANIFEST_NAME])


def upload_report(store: Store, run: Run, root: Path) -> None:
    """Give the run the report that a finished bundle holds."""
    paths = [root / REPORT_NAME, *root.glob("*-search.json"), *root.glob("*-search.svg"), root / MANIFEST_NAME]
    _upload_to_run(store, run, root, [path for path in paths if path.is_file()])


def _upload_to_run(store: Store, run: Run, folder: Path, paths: Sequence[Path]) -> None:
    def send() -> None:
        for path in paths:
            store.client.log_artifact(run.info.run_id, str(path))

    files = [describe_file(folder, path) for path in paths]
    writes.upload(store, "the report", run.info.artifact_uri, folder, files, send)


def _is_linked(store: Store) -> bool:
    """Only a server that holds both stores can follow a model's id; any registry can hold the files' address."""
    return store.registry_uri == store.tracking_uri and store.tracking_uri.startswith(("http:", "https:"))


def create_model(store: Store, name: str) -> None:
    store.write(
        f"registering {name}",
        lambda client: find_model(client, name) or client.create_registered_model(name),
        lambda client: find_model(client, name),
        retries=PATIENT_RETRIES,
    )


def create_version(store: Store, name: str, model: LoggedModel, tags: Mapping[str, str], description: str) -> int:
    linked = _is_linked(store)
    source, model_id = (model.model_uri, model.model_id) if linked else (model.artifact_location, None)
    run_id = model.source_run_id

    def send(client: Any) -> int:
        try:
            version = client.create_model_version(
                name, source, run_id, dict(tags), description=description, await_creation_for=0, model_id=model_id
            )
        except MlflowException as error:
            if "Invalid model version source" in error.message and not linked:
                raise InputError(
                    "The registry's server accepts no files that lie behind another server or on a local disk. Use "
                    "an experiment whose artifacts go straight to S3, or set MLFLOW_REGISTRY_URI to the database."
                ) from None
            raise
        return int(version.version)

    def find(client: Any) -> int | None:
        ours = [version for version in all_versions(client, name) if version.run_id == run_id]
        return next((version.number for version in ours if version.tags.get(MANIFEST_TAG) == tags[MANIFEST_TAG]), None)

    advice = (
        "Whether the version was registered is unknown. Repeat this when the registry answers: "
        "unless reuse is off, that finds the version and does not register it twice."
    )
    return store.write(f"registering {name}", send, find, retries=PATIENT_RETRIES, if_unconfirmed=advice)
