"""Copy a version to another registry or name. Its files stay the same to the byte, so its approvals still hold."""

import contextlib
import functools
import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from flows.progress import log
from flows.publish import register
from flows.publish.tracking import export_run, log_evidence
from registry.bundle import approval, attached, upgrade
from registry.bundle.files import checked, describe_folder, inside
from registry.bundle.manifest import MANIFEST_NAME, File, parse_manifest
from registry.errors import BundleError, InputError, NotFoundError, RegistryError
from registry.evidence.shadow import ShadowEvidence
from registry.operations.claims import sole_mover
from registry.operations.description import refresh
from registry.storage.bundle import Bundle, naming
from registry.storage.cache import write_atomically
from registry.storage.inventory import unlisted_files
from registry.storage.opening import open_bundle
from registry.storage.reference import EXTENDS_TAG, MANIFEST_TAG, Reference, Version, parse_reference
from registry.storage.registered import open_version
from registry.storage.store import Store
from registry.storage.tags import write_version_tags
from registry.storage.transfer import StoredFiles

ORIGIN_TAG = "ortship.copied_from"


@dataclass(frozen=True)
class Copied:
    source: Reference
    copy: Reference
    reused: bool  # the copy was there already


def copy_version(source: Store, uri: str, target: Store, name: str | None = None) -> Copied:
    """Copy the version that `uri` names now. The copy has no stage and no alias."""
    reference = parse_reference(uri)
    name = reference.name if name is None else name
    register.check_name(name)
    version = source.resolve(reference)
    if MANIFEST_TAG not in version.tags:
        raise InputError(f"{version.reference} was not exported by ortship, so its files have no hashes to check.")
    bundle = open_version(source, version.reference, version)
    tags = _carried_tags(version, name) | {ORIGIN_TAG: f"{version.reference} at {source.address}"}
    with tempfile.TemporaryDirectory(prefix="ortship-", ignore_cleanup_errors=True) as folder:
        root = Path(folder)
        log.info("Downloading %s ...", version.reference)
        files = _download(source, bundle, root)
        earlier = _twins(target, name, version)
        copy = next((twin for twin in earlier if _holds(target, twin, files)), None)
        if copy is None:
            log.info("Storing it at %s ...", target.address)
            number, reused = _store(target, root, bundle, name, tags, {twin.number for twin in earlier})
        else:
            number, reused = copy.number, True
            _bring_up_to_date(target, copy, tags)
    if not reused:
        _refresh_page(target, Reference(name, version=number))
    return Copied(version.reference, Reference(name, version=number), reused)


def _carried_tags(version: Version, name: str) -> dict[str, str]:
    """Leave behind the tags that name other versions by their numbers, which mean something else there."""
    tags, left_behind = upgrade.version_tags(version.tags), [ShadowEvidence.TAG_PREFIX, EXTENDS_TAG]
    if name != version.name and any(key.startswith(approval.TAG_PREFIX) for key in tags):
        log.warning("An approval binds the model's name, so the copy needs approvals of its own.")
        left_behind.append(approval.TAG_PREFIX)
    return {key: value for key, value in tags.items() if not key.startswith(tuple(left_behind))}


def _download(store: Store, bundle: Bundle, root: Path) -> Sequence[File]:
    """Take the store's own copy of every file, and not the cache's, which lacks most of them."""
    assert bundle.cached is not None
    stored = StoredFiles(store, bundle.registered)
    with naming(bundle.label):
        write_atomically(root, MANIFEST_NAME, [bundle.cached.download_manifest()])
        for file in bundle.manifest.files:
            stored.read(file.path, functools.partial(_write_checked, root, file), file.size)
        for file in unlisted_files(bundle):
            inside(root, file.path)
            stored.read(file.path, functools.partial(_write_checked, root, file), file.size)
    return describe_folder(root, root)


def _write_checked(root: Path, file: File, chunks: Iterator[bytes]) -> None:
    write_atomically(root, file.path, checked(chunks, file))


def _twins(store: Store, name: str, version: Version) -> list[Version]:
    """The versions that pin the same manifest, newest first."""
    pin = version.tags[MANIFEST_TAG]
    return [other for other in reversed(store.versions(name)) if other.tags.get(MANIFEST_TAG) == pin]


def _holds(store: Store, version: Version, files: Sequence[File]) -> bool:
    stored = StoredFiles(store, version)
    try:
        for file in files:
            stored.check(file)
    except (BundleError, NotFoundError):
        log.warning("%s at %s has the same manifest, but other or damaged files.", version.reference, store.address)
        return False
    return True


def _store(
    store: Store, root: Path, bundle: Bundle, name: str, tags: Mapping[str, str], damaged: set[int]
) -> tuple[int, bool]:
    """Upload and register the files. Returns the version's number, and whether another process got there first."""
    manifest = parse_manifest((root / MANIFEST_NAME).read_bytes())
    with export_run(store, name, {"copied_from": tags[ORIGIN_TAG]}) as run_id:
        run = register.read_run(store, run_id)
        with register.storing_bundle(store, run, root, manifest, name) as model:
            log_evidence(store, run, manifest, model.model_id)
            register.upload_report(store, run, root)
        page = register.Page(store, run_id, bundle.manifest, bundle.registered.description)
        register.create_model(store, name)
        with sole_mover(store, name):
            twins = [twin for twin in _twins(store, name, bundle.registered) if twin.number not in damaged]
            number = twins[0].number if twins else register.create_version(store, name, model, tags, page.text(None))
        if twins:
            register.discard(store, model)
        else:
            register.announce(store, run, model, manifest, Reference(name, version=number), page)
    return number, bool(twins)


def _bring_up_to_date(store: Store, copy: Version, tags: Mapping[str, str]) -> None:
    """Add the approvals and the evidence that the source has gained since it was copied."""
    own = upgrade.version_tags(copy.tags)
    news = {key: value for key, value in tags.items() if key.startswith(approval.TAG_PREFIX) and key not in own}
    for key, value in attached.evidence_tags(tags).items():
        if _measured_at(value) > _measured_at(own.get(key, "")):
            news[key] = value
    if not news:
        return
    write_version_tags(store, f"adding to {copy.reference}", copy.name, copy.number, news)
    _refresh_page(store, copy.reference)


def _refresh_page(store: Store, copy: Reference) -> None:
    """The page says who approved, and what the policy of its new home still asks for."""
    try:
        refresh(store, open_bundle(copy, store=store))
    except RegistryError as error:
        log.warning("The copy has its evidence and approvals, but its page does not show them. %s", error)


def _measured_at(tag: str) -> str:
    with contextlib.suppress(LookupError, TypeError, ValueError, RecursionError):
        return str(json.loads(tag)["evidence"]["measured_at"])
    return ""
