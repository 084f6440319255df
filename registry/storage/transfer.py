"""Stream stored files, with progress and retries. No read waits for long, whatever the storage.

Wrong bytes may be the network's doing. The store is blamed only when two attempts agree, and its listing does too.
"""

import contextlib
import functools
import hashlib
import logging
import posixpath
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from registry.bundle.files import checked, inside, read_chunks
from registry.bundle.manifest import File
from registry.errors import BundleError, InputError, NotFoundError, OutageError
from registry.storage import mlflow_adapter
from registry.storage.deadline import pause, within
from registry.storage.reference import Version
from registry.storage.replies import BadReplyError, require_mlflows
from registry.storage.store import RETRIES, Store
from registry.storage.store_errors import StoreDiskError

T = TypeVar("T")
log = logging.getLogger("ortship")

_CHUNK_BYTES = 2**18
_DISK_CHUNK_BYTES = 2**22  # each chunk starts a thread, for its deadline
_PROGRESS_SECONDS = 5
_WRITE_SECONDS = 300  # a proxying server answers only once it has passed a whole file on
_STAGING_BYTES_PER_SECOND = 20e6  # a proxy may copy the whole file from its own storage before the first byte
_OPAQUE_BYTES_PER_SECOND = 1e6  # for storage whose downloads show no progress


class MissingFileError(BundleError):
    """The store itself says that it lacks the file."""


class _Received:
    """What one attempt has brought so far."""

    def __init__(self, is_compared: bool = True) -> None:
        self.size, self.digest, self.ended = 0, hashlib.sha256(), False
        self._is_compared = is_compared  # with what another attempt brings

    def add(self, chunk: bytes) -> None:
        self.size += len(chunk)
        if self._is_compared:
            self.digest.update(chunk)


class StoredFolder:
    """The files under one location of the artifact store. `label` names them in messages."""

    def __init__(self, store: Store, label: str, locate: Callable[[], str], retries: int = RETRIES) -> None:
        self.store, self.label, self._locate, self._retries = store, label, locate, retries
        self.stall_seconds = 2 * store.timeout

    def patience(self, size: int) -> float:
        """The longest that one attempt at a file of this size stays silent."""
        return self.stall_seconds + size / _STAGING_BYTES_PER_SECOND

    def read(self, path: str, consume: Callable[[Iterator[bytes]], T], size: int = 0, *, hashed: bool = True) -> T:
        """Hand the file's chunks to `consume`, and start over after an outage or if it raises BundleError.

        `size` is the expected one, if known. Unless `consume` checks a hash, the store's listing must confirm the size.
        """
        if mlflow_adapter.storage_kind(self.repository) == "disk":
            return consume(self._chunks(path, size, _Received(is_compared=False)))
        rejected: set[tuple[type, bytes]] = set()
        for attempt in range(self._retries + 1):
            received = _Received()
            try:
                return consume(self._chunks(path, size, received, hashed))
            except OutageError as error:
                outage = error
            except BundleError as error:
                outcome = type(error), received.digest.digest()
                if outcome in rejected and (isinstance(error, MissingFileError) or self._is_listed(path, received)):
                    raise
                rejected.add(outcome)
                outage = self._garbled(path)
            if attempt < self._retries:
                log.debug(f"Retrying {path}: {outage}")
                pause(attempt)
        raise outage

    def check(self, file: File) -> None:
        """Raise BundleError unless the store holds this very file."""
        self.read(file.path, lambda chunks: sum(map(len, checked(chunks, file))), file.size)

    def sizes(self) -> dict[str, int]:
        """The size of every file at any depth, by its path."""
        sizes, folders = {}, [""]
        while folders:
            for entry in self._entries(folders.pop()):
                if entry.is_dir:
                    folders.append(entry.path)
                else:
                    sizes[entry.path] = entry.file_size or 0
        return sizes

    @contextlib.contextmanager
    def changing(self, doing: str, timeout: float = _WRITE_SECONDS) -> Iterator[None]:
        """Bound the block's writes to this folder, and blame the folder, not the registry, for their failure."""
        try:
            with self.store.calls(doing, timeout=timeout), self.store.translating(doing, self._where):
                yield
        except OSError as error:
            if mlflow_adapter.storage_kind(self.repository) != "disk":
                raise
            # shutil.copytree reports a list of failures, each of which ends in its cause.
            cause = error.strerror or (error.args[0][0][-1] if isinstance(error, shutil.Error) else error)
            raise StoreDiskError(
                f"The artifact folder {self._where} failed while {doing}: {cause}. "
                "Check its free space and permissions."
            ) from None

    def erase(self) -> None:
        """Delete every file, and return only once the store lists none."""

        def send(_client: object) -> None:
            # A 404 may be a gateway's, so the listing decides whether the files are gone.
            with contextlib.suppress(NotFoundError), self.changing(doing):
                self.repository.delete_artifacts()

        doing = f"deleting the files of {self.label}"
        self.store.write(doing, send, lambda _: not self.sizes() or None, retries=self._retries)

    @functools.cached_property
    def repository(self) -> Any:
        store, location = self.store, self._locate()
        server = next((uri for uri in (store.tracking_uri, store.registry_uri) if uri.startswith("http")), None)
        if location.startswith("mlflow-artifacts:") and server is None:
            raise InputError(f"The files of {self.label} lie behind a server. Set MLFLOW_TRACKING_URI to it.")
        with store.translating(f"locating the files of {self.label}"):
            return mlflow_adapter.artifact_repository(location, server or store.tracking_uri, store.registry_uri)

    @property
    def _where(self) -> str:
        return self.store.redact(self.repository.artifact_uri)

    def _chunks(self, path: str, size: int, received: _Received, hashed: bool = True) -> Iterator[bytes]:
        doing, where = f"downloading {path} of {self.label}", self._where
        source, wait = self._open(self.repository, path, size)
        reported = time.monotonic()
        while True:
            try:
                with self.store.translating(doing, where), mlflow_adapter.http_limits(wait, retries=0):
                    chunk = within(wait, lambda: next(source, None))
            except NotFoundError:
                message = f"{path} is missing from {where}. Promote another version or export again."
                raise MissingFileError(message) from None
            if chunk is None:
                received.ended = True
                break
            received.add(chunk)
            yield chunk
            wait = self.stall_seconds
            if time.monotonic() - reported > _PROGRESS_SECONDS:
                reported = time.monotonic()
                share = f", {received.size / size:.0%}" if size else ""
                log.info(f"Reading {path} from the store: {received.size / 1e6:.0f} MB{share}")
        if not hashed and not self._is_listed(path, received):
            raise self._garbled(path)

    def _is_listed(self, path: str, received: _Received) -> bool:
        """Whether the store lists the file with the size that arrived. A sign-in page, too, is the same each time."""
        sizes = [entry.file_size or 0 for entry in self._entries(posixpath.dirname(path)) if entry.path == path]
        return any(size == received.size or (size > received.size and not received.ended) for size in sizes)

    def _entries(self, folder: str) -> list[Any]:
        wait = self.stall_seconds
        translating = self.store.translating(f"listing the files of {self.label}", self._where)
        with translating, mlflow_adapter.http_limits(wait, RETRIES, total=wait):
            return within(wait, lambda: self.repository.list_artifacts(folder or None))

    def _garbled(self, path: str) -> OutageError:
        return OutageError(
            f"{path} of {self.label} did not arrive from {self._where} as it is stored. "
            "Check the network, and any gateway or sign-in before the store."
        )

    def _open(self, repository: Any, path: str, size: int) -> tuple[Iterator[bytes], float]:
        """The chunks, and how long to wait for the first."""
        match mlflow_adapter.storage_kind(repository):
            case "disk":
                return _from_disk(Path(repository.artifact_dir), path), self.stall_seconds
            case "server":
                return _from_server(repository, path), self.patience(size)
            case "s3":
                return _from_s3(repository, path), self.stall_seconds
        return _through_mlflow(repository, path), self.stall_seconds + (size or 2**30) / _OPAQUE_BYTES_PER_SECOND


class StoredFiles(StoredFolder):
    """The files of one version."""

    def __init__(self, store: Store, version: Version) -> None:
        super().__init__(store, str(version.reference), functools.partial(location_of, store, version))
        self.version = version


def location_of(store: Store, version: Version) -> str:
    doing = f"locating the files of {version.reference}"
    location = store.ask(doing, lambda client: client.get_model_version_download_uri(version.name, str(version.number)))
    if location.startswith(("runs:", "models:")):
        return store.ask(doing, lambda _: _physical(store.client, location))
    return location


def _physical(client: Any, location: str) -> str:
    """Follow `runs:/` and `models:/` with our own client: MLflow's would use the process's default store."""
    if location.startswith("runs:"):
        run_id, _, path = urlsplit(location).path.removeprefix("/").partition("/")
        run = client.get_run(run_id)
        logged = (client.get_logged_model(output.model_id) for output in getattr(run.outputs, "model_outputs", ()))
        named = next((model.artifact_location for model in logged if model.name == path), None)
        return named or f"{run.info.artifact_uri}/{path}".rstrip("/")
    name, _, number = location.removeprefix("models:/").partition("/")
    if number:
        return client.get_model_version_download_uri(name, number)
    return client.get_logged_model(name).artifact_location


def _from_disk(folder: Path, path: str) -> Iterator[bytes]:
    file = inside(folder, path)
    if not file.is_file():
        raise NotFoundError(path)
    try:
        yield from read_chunks(file, _DISK_CHUNK_BYTES)
    except OSError as error:
        raise BundleError(f"Cannot read {file}: {error.strerror}. Check its permissions.") from None


def _from_server(repository: Any, path: str) -> Iterator[bytes]:
    with mlflow_adapter.server_response(repository, path) as response:
        if response.status_code == 500 and re.search(r"\(404\)|NoSuchKey", response.text):
            raise NotFoundError(path)  # MLflow's proxy reports a file that S3 lacks as a failure of its own
        if response.status_code == 404 and b"<Code>NoSuchKey<" in response.content:
            raise NotFoundError(path)  # from behind a signed URL
        if response.status_code != 200:
            require_mlflows(response)
        response.raise_for_status()
        yield from response.iter_content(_CHUNK_BYTES)


def _from_s3(repository: Any, path: str) -> Iterator[bytes]:
    from botocore.exceptions import ClientError

    try:
        body = mlflow_adapter.s3_body(repository, path)
    except ClientError as error:
        if error.response.get("Error", {}).get("Code") == "404":  # S3's own code is NoSuchKey
            raise BadReplyError("HTTP 404, not from S3", 404) from None
        raise
    with contextlib.closing(body):
        yield from body.iter_chunks(_CHUNK_BYTES)


def _through_mlflow(repository: Any, path: str) -> Iterator[bytes]:
    with tempfile.TemporaryDirectory() as folder:
        yield from read_chunks(Path(repository.download_artifacts(path, folder)))
