"""Write a version into a self-contained folder, which `registry.load` serves with no registry and no MLflow."""

import contextlib
import hashlib
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from registry.bundle.files import checked, inside, read_chunks
from registry.bundle.manifest import MANIFEST_NAME, File, Manifest, parse_manifest
from registry.bundle.policy import pinned_policy
from registry.errors import BundleError, InputError
from registry.loading.selection import check_servable
from registry.storage.bundle import Bundle, naming
from registry.storage.cache import PARTIAL, explaining_write_errors, write_atomically
from registry.storage.folder import INCOMING, PULLED_FORMAT, PULLED_NAME, Pulled, locked, read_document
from registry.storage.policies import admit
from registry.storage.reference import is_reference, parse_reference
from registry.storage.registered import essentials


def pull(bundle: Bundle, folder: Path, reference: str, variants: Sequence[str] = ()) -> tuple[Pulled, list[File]]:
    """Write the bundle into `folder`. By default it takes every variant that some host could serve."""
    bundle.require_passed()
    bundle = admit(bundle, parse_reference(reference) if is_reference(reference) else None, pinned_policy())
    with naming(bundle.label):
        names = _choose(bundle.manifest, variants)
    chosen = {name: bundle.manifest.variants[name] for name in names}
    files = list(bundle.manifest.model_copy(update={"variants": chosen}).files)
    with explaining_write_errors(str(folder), "another folder"):
        _require_ours(folder)
    source = replace(bundle, private=None).fetch(files)  # Each file is checked again as it is written.
    manifest = bundle.cached.manifest() if bundle.cached else read_document(source, MANIFEST_NAME)
    pulled = Pulled(
        format=PULLED_FORMAT,
        registry=bundle.cached.store.address if bundle.cached else "",
        reference=reference,
        version=essentials(bundle.registered),
        manifest_sha256=hashlib.sha256(manifest).hexdigest(),
        variants=tuple(names),
        foreign=bundle.foreign,
    )
    documents = {MANIFEST_NAME: manifest, PULLED_NAME: pulled.model_dump_json(indent=1).encode()}
    # Staged inside the folder, which may be a mount point. One rename decides between the earlier pull and this one.
    with explaining_write_errors(str(folder), "another folder"), naming(bundle.label):
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder, writing=True):
            _install(folder)  # what a killed pull left half moved
            try:
                _stage(folder, source, files, documents)
                _install(folder)
            except BaseException:
                with contextlib.suppress(OSError, BundleError):
                    _install(folder)
                raise
    return pulled, files


def _stage(folder: Path, source: Path, files: Sequence[File], documents: Mapping[str, bytes]) -> None:
    stage = Path(tempfile.mkdtemp(prefix=PARTIAL, dir=folder))
    stage.chmod(folder.stat().st_mode & 0o777)
    for file in files:
        inside(folder, str(Path(file.path).parent))
        write_atomically(stage, file.path, checked(read_chunks(source / file.path), file))
    for name, data in documents.items():
        write_atomically(stage, name, [data])
    stage.rename(folder / INCOMING)


def _install(folder: Path) -> None:
    """Put an incoming pull in place, and clear away what is half made. It may be cut off anywhere, and run again."""
    incoming = folder / INCOMING
    if incoming.is_dir():
        paths = [path.relative_to(incoming).as_posix() for path in incoming.rglob("*") if path.is_file()]
        _remove(folder, _earlier_files(folder) - set(paths))
        spare = Path(tempfile.mkdtemp(prefix=PARTIAL, dir=folder))
        for number, path in enumerate(paths):
            inside(folder, str(Path(path).parent)).mkdir(parents=True, exist_ok=True)
            _duplicate(incoming / path, spare / str(number))
            (spare / str(number)).replace(folder / path)
        incoming.rename(spare / INCOMING)
    for leftover in folder.glob(f"{PARTIAL}*"):
        shutil.rmtree(leftover)


def _duplicate(file: Path, copy: Path) -> None:
    try:
        copy.hardlink_to(file)
    except OSError:  # this file system has no links
        shutil.copy(file, copy)


def _choose(manifest: Manifest, asked: Sequence[str]) -> list[str]:
    for name in asked:
        check_servable(manifest, name)
    servable = [name for name, variant in manifest.variants.items() if variant.is_built and variant.status != "failed"]
    return list(dict.fromkeys(asked or servable))


def _require_ours(folder: Path) -> None:
    """Refuse a folder that holds something other than an earlier pull."""
    if not folder.exists():
        return
    with locked(folder):
        names = [path.name for path in folder.iterdir()] if folder.is_dir() else [folder.name]
    if PULLED_NAME in names or INCOMING in names:
        return
    if any(not name.startswith((PARTIAL, "lost+found")) for name in names):
        raise InputError(f"{folder} exists and is not from `ortship pull`. Give a new or an empty folder.")


def _earlier_files(folder: Path) -> set[str]:
    with contextlib.suppress(BundleError):  # pulling again is how a damaged folder is mended
        return {file.path for file in parse_manifest(read_document(folder, MANIFEST_NAME)).files}
    return set()


def _remove(folder: Path, paths: set[str]) -> None:
    for path in paths:
        with contextlib.suppress(OSError, BundleError):
            parent = inside(folder, str(Path(path).parent))
            (folder / path).unlink()
            parent.rmdir()  # only if that was its last file
