"""Open MLflow's SQLite store safely. Left alone, processes that meet a fresh file at once all fail and break it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from filelock import FileLock, Timeout

from registry.errors import InputError, OutageError

_PREFIX = "sqlite:///"
_WAIT_SECONDS = 300


def database_path(uri: str) -> Path | None:
    path = uri.removeprefix(_PREFIX).partition("?")[0]
    if not uri.startswith(_PREFIX) or path in ("", ":memory:") or path.startswith("file:"):
        return None
    return Path(unquote(path)).absolute()


def anchored(uri: str) -> str:
    """The same store, wherever the working directory moves to."""
    path = uri.removeprefix(_PREFIX)
    if database_path(uri) is None or Path(path).is_absolute():
        return uri
    return _PREFIX + (Path.cwd() / path).as_posix()


@contextlib.contextmanager
def opening(uri: str) -> Iterator[None]:
    """Hold the right to open a store for the first time, and create its tables if it is a new SQLite file."""
    path = database_path(uri)
    with contextlib.ExitStack() as held:
        if path is not None:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                held.enter_context(FileLock(f"{path}.lock", timeout=_WAIT_SECONDS))
            except Timeout:
                raise OutageError(f"Another process has held {path}.lock for minutes. Stop it and retry.") from None
            except OSError as error:
                if not path.exists():  # one that exists in a read-only folder can still be read
                    raise InputError(f"Cannot create {path} ({error.strerror}). Set MLFLOW_TRACKING_URI.") from None
            if not path.exists():
                _create(path)
        yield


def _create(path: Path) -> None:
    """Build the tables under another name, so that a kill leaves no half-made store."""
    from mlflow.store.db.utils import _initialize_tables
    from sqlalchemy import URL, create_engine

    draft = Path(f"{path}.new")
    for leftover in (draft, Path(f"{draft}-journal")):
        leftover.unlink(missing_ok=True)
    engine = create_engine(URL.create("sqlite", database=os.fspath(draft)))
    try:
        _initialize_tables(engine)
    finally:
        engine.dispose()
    draft.replace(path)
