"""The files of a bundle: their size and sha256, and checks that bytes match them and paths stay inside."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from registry.bundle.manifest import File
from registry.errors import BundleError

_CHUNK_BYTES = 2**20


def sha256_of(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def describe_file(root: Path, path: Path) -> File:
    return File(path=path.relative_to(root).as_posix(), size=path.stat().st_size, sha256=sha256_of(path))


def describe_folder(root: Path, folder: Path) -> tuple[File, ...]:
    return tuple(describe_file(root, path) for path in sorted(folder.rglob("*")) if path.is_file())


def inside(root: Path, path: str) -> Path:
    file = root / path
    try:
        if file.resolve().is_relative_to(root.resolve()):
            return file
    except (OSError, RuntimeError):  # a loop of links
        pass
    raise BundleError(f"{path} is a link that leaves the bundle. Replace it by the file itself.")


def is_intact(root: Path, file: File) -> bool:
    path = inside(root, file.path)
    try:
        return path.is_file() and path.stat().st_size == file.size and sha256_of(path) == file.sha256
    except OSError:
        return False


def read_chunks(path: Path, size: int = _CHUNK_BYTES) -> Iterator[bytes]:
    with path.open("rb") as stream:
        while chunk := stream.read(size):
            yield chunk


def checked(chunks: Iterable[bytes], file: File) -> Iterator[bytes]:
    """Pass the chunks on, and raise instead of ending if they are not the file. Stops as soon as they are too many."""
    digest, size = hashlib.sha256(), 0
    for chunk in chunks:
        size += len(chunk)
        if size > file.size:
            break
        digest.update(chunk)
        yield chunk
    if (size, digest.hexdigest()) != (file.size, file.sha256):
        short = f" (it has {size} of {file.size} bytes)" if size < file.size else ""
        raise BundleError(
            f"{file.path} does not match its recorded sha256{short}. "
            "The stored file changed after registration; promote another version or export again."
        )


def read_at_most(chunks: Iterable[bytes], limit: int, name: str) -> bytes:
    data = bytearray()
    for chunk in chunks:
        data += chunk
        if len(data) > limit:
            raise BundleError(f"{name} is over the limit of {limit // 2**20} MiB. Export again.")
    return bytes(data)
