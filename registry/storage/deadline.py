"""Bound the time that a call to a server may take. Left alone, MLflow retries one call for four minutes."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
import os
import queue
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from registry.errors import InputError

T = TypeVar("T")
DEFAULT_TIMEOUT = 5.0

_limits: contextvars.ContextVar[Mapping[str, float] | None] = contextvars.ContextVar("http_limits", default=None)


def timeout_or_default(seconds: float | None) -> float:
    if seconds is not None:
        return positive_seconds("timeout", seconds)
    return positive_seconds("ORTSHIP_TIMEOUT", os.environ.get("ORTSHIP_TIMEOUT") or DEFAULT_TIMEOUT)


def positive_seconds(name: str, value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if 0 < float(value) < math.inf:
            return min(float(value), 1e6)
    raise InputError(f"{name} must be a positive number of seconds, not {value!r}.")


def within(seconds: float, work: Callable[[], T]) -> T:
    """The result of `work`, or TimeoutError. Late work is left on a daemon thread, which never delays an exit."""
    outcome: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

    def attempt() -> None:
        try:
            outcome.put((work(), None))
        except BaseException as error:
            outcome.put((None, error))

    threading.Thread(target=contextvars.copy_context().run, args=(attempt,), name="ortship-call", daemon=True).start()
    try:
        result, error = outcome.get(timeout=seconds)
    except queue.Empty:
        raise TimeoutError(f"no answer in {seconds:g} s") from None
    if error is not None:
        raise error
    return result


@contextlib.contextmanager
def http_limits(timeout: float, retries: int, *, yielding: bool = False) -> Iterator[None]:
    """Limit MLflow's HTTP calls inside the block, on this thread only. `yielding` lets the user's own settings win."""
    _read_limits_from_context()
    limits = {
        "MLFLOW_HTTP_REQUEST_TIMEOUT": timeout,
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": retries,
        "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": 0.5,
    }
    token = _limits.set({name: value for name, value in limits.items() if not (yielding and name in os.environ)})
    try:
        yield
    finally:
        _limits.reset(token)


@functools.cache
def _read_limits_from_context() -> None:
    """MLflow's client takes these settings from the environment alone, which every thread of the process shares.

    So the three readers look at our context first. Outside `http_limits` they answer exactly as before.
    """
    from mlflow import environment_variables as mlflow_settings

    def read(name: str, otherwise: Callable[[], Any]) -> Any:
        limits = _limits.get() or {}
        return limits[name] if name in limits else otherwise()

    for suffix in ("TIMEOUT", "MAX_RETRIES", "BACKOFF_FACTOR"):
        setting = getattr(mlflow_settings, f"MLFLOW_HTTP_REQUEST_{suffix}")
        setting.get = functools.partial(read, setting.name, setting.get)
