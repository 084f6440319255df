"""Copies of a bundle's files that only this account can reach, for a load under a pinned policy.

Whoever can write to a cache or a folder could change a file between its check and its use, and at any time after:
ONNX Runtime maps large weights into memory. A copy holds the very bytes that were hashed.
"""

import contextlib
import functools
import os
import shutil
import sys
import tempfile
import uuid
import weakref
from pathlib import Path

from registry.bundle.files import checked, inside, is_intact, read_chunks
from registry.bundle.manifest import File
from registry.errors import BundleError
from registry.storage.cache import explaining_write_errors, write_atomically

if sys.platform != "win32":
    import fcntl

_PREFIX = "ortship-checked-"


class PrivateCopy:
    """A temporary folder, made at its first use. It lasts while this object lives, here or in a forked worker."""

    @functools.cached_property
    def root(self) -> Path:
        with _explaining_errors():
            new = Path(tempfile.mkdtemp(prefix="ortship-"))
            if sys.platform == "win32":
                weakref.finalize(self, shutil.rmtree, new, ignore_errors=True)
                return new
            descriptor = os.open(new, os.O_RDONLY)
            weakref.finalize(self, _release, descriptor, new.parent)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            # It gets its name only once it is locked, so no other process takes it for unused.
            root = new.rename(new.with_name(_PREFIX + uuid.uuid4().hex))
        _remove_unused(root.parent)
        return root

    def take(self, source: Path, file: File) -> bool:
        """Copy the file from the folder `source`, unless it is here. Returns False if that folder lacks it."""
        if is_intact(self.root, file):
            return True
        path = inside(source, file.path)
        if not (os.access(path, os.R_OK) and path.is_file()):
            return False
        try:
            with _explaining_errors():
                write_atomically(self.root, file.path, checked(read_chunks(path), file))
        except BundleError:
            return False
        return True


def _explaining_errors() -> contextlib.AbstractContextManager[None]:
    return explaining_write_errors("the temporary folder, where a pinned policy copies the model", "setting TMPDIR")


def _release(descriptor: int, parent: Path) -> None:
    os.close(descriptor)
    _remove_unused(parent)


def _remove_unused(parent: Path) -> None:
    """Remove this account's copies that no process holds, such as those of one that was killed."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            held.callback(os.close, descriptor)
            if os.fstat(descriptor).st_uid == os.geteuid():
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
