"""Everything that ortship needs from MLflow and that its public interface lacks. Each assumption has a test.

No other module may touch MLflow's internals. They can change in any release, so pyproject.toml allows only the minor
releases that were tested. A pulled folder loads without MLflow, so each function imports what it needs.
"""

import contextlib
import contextvars
import functools
import inspect
import math
import os
import threading
import time
import traceback
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from registry.storage import replies

PARENT_RUN_TAG = "mlflow.parentRunId"
RUN_NAME_TAG = "mlflow.runName"
DESCRIPTION_TAG = "mlflow.note.content"
EXTERNAL_MODEL_TAG = "mlflow.model.isExternal"
MODEL_VERSIONS_TAG = "mlflow.modelVersions"  # on a logged model; the UI says "Not registered" without it
MAX_PARAMETER_LENGTH = 6000

# The values that MLflow's settings have inside our blocks, by the name of their variable.
_settings: contextvars.ContextVar[Mapping[str, Any]] = contextvars.ContextVar("mlflow_settings")
# Inside `http_limits`, the time after which no request is sent again.
_until: contextvars.ContextVar[float | None] = contextvars.ContextVar("retry_until", default=None)


def open_registry(client: Any) -> None:
    """Open a client's registry now instead of at its first use, and let it use stages without a warning.

    Stages are deprecated upstream and supported here. A warning filter would also hide the user's own calls.
    """
    client._get_registry_client()
    for name in ("get_latest_versions", "transition_model_version_stage"):
        setattr(client, name, types.MethodType(inspect.unwrap(getattr(type(client), name)), client))


def is_unsupported_uri(error: BaseException) -> bool:
    from mlflow.tracking.registry import UnsupportedModelRegistryStoreURIException

    return any(isinstance(cause, UnsupportedModelRegistryStoreURIException) for cause in (error, error.__context__))


def create_tables(engine: Any) -> None:
    """Make MLflow's tables in an empty database. A client would make them too, but never closes the file."""
    from mlflow.store.db.utils import _initialize_tables

    _initialize_tables(engine)


def active_workspace() -> str:
    """The workspace that this thread's calls go to, or ""."""
    from mlflow.utils.workspace_context import get_request_workspace

    return get_request_workspace() or ""


def with_context_tags(tags: Mapping[str, str]) -> dict[str, str]:
    """Add the tags that `mlflow.start_run` would: the user, the source file and its commit."""
    from mlflow.tracking.context.registry import resolve_tags

    return resolve_tags(dict(tags))


def end_run(client: Any, run_id: str, status: str) -> None:
    """Like `set_terminated`, which also prints two links and shuts down the caller's asynchronous logging."""
    from mlflow.entities import RunStatus

    client._tracking_client.store.update_run_info(run_id, RunStatus.from_string(status), int(time.time() * 1000), None)


def http_status(error: Any) -> int:
    """The status of the response behind an MlflowException.

    MLflow calls any JSON body that lacks its own error code an internal error, a gateway's 403 included. The
    exception does not keep the response, so it is read from the frame that raised.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name == "verify_rest_response" and "response" in frame.f_locals:
            return frame.f_locals["response"].status_code
    return error.get_http_status_code()


@contextlib.contextmanager
def in_workspace(workspace: str) -> Iterator[None]:
    """Send the block's calls to this workspace, or to none for "", whatever the process has chosen since."""
    from mlflow.utils.workspace_context import _WORKSPACE

    token = _WORKSPACE.set(workspace or None)
    try:
        with _overriding({"MLFLOW_WORKSPACE": workspace or None}):
            yield
    finally:
        _WORKSPACE.reset(token)


@contextlib.contextmanager
def http_limits(timeout: float, retries: int, *, user_wins: bool = False, total: float = math.inf) -> Iterator[None]:
    """Limit MLflow's HTTP calls inside the block and check their replies, on this thread only.

    Left alone, MLflow retries for four minutes. With `user_wins`, a limit that the environment sets stays in force.
    No retry starts after `total` seconds.
    """
    limits = {"MLFLOW_HTTP_REQUEST_TIMEOUT": timeout, "MLFLOW_HTTP_REQUEST_MAX_RETRIES": retries}
    token = _until.set(time.monotonic() + total)
    try:
        with _overriding({name: value for name, value in limits.items() if not (user_wins and name in os.environ)}):
            yield
    finally:
        _until.reset(token)


@contextlib.contextmanager
def _overriding(settings: Mapping[str, Any]) -> Iterator[None]:
    _install_hooks()
    token = _settings.set({**_settings.get({}), **settings})
    try:
        yield
    finally:
        _settings.reset(token)


@functools.cache
def _install_hooks() -> None:
    """Make MLflow's settings and requests look at our blocks first. Outside such a block they behave as before.

    No client or call takes these settings. Only the environment does, and every thread of the process shares that.
    """
    from mlflow import environment_variables
    from mlflow.tracking.request_header import registry as headers
    from mlflow.utils import request_utils, rest_utils

    def read(name: str, otherwise: Callable[[], Any]) -> Any:
        settings = _settings.get({})
        return settings[name] if name in settings else otherwise()

    for name in ("MLFLOW_HTTP_REQUEST_TIMEOUT", "MLFLOW_HTTP_REQUEST_MAX_RETRIES", "MLFLOW_WORKSPACE"):
        setting = getattr(environment_variables, name)
        setting.get = functools.partial(read, name, setting.get)
    rest_utils._get_http_response_with_retries = functools.partial(_send, request_utils._get_http_response_with_retries)
    # For each request's headers MLflow tries to import absent modules. A fork in that time copies their locks held,
    # and the child hangs at its first request, so a fork waits.
    resolve, resolving = headers.resolve_request_headers, threading.RLock()

    def resolve_between_forks(*arguments: Any, **options: Any) -> Any:
        with resolving if _until.get() is not None else contextlib.nullcontext():
            return resolve(*arguments, **options)

    headers.resolve_request_headers = resolve_between_forks
    if hasattr(os, "register_at_fork"):
        reset = resolving._at_fork_reinit  # type: ignore[attr-defined]
        os.register_at_fork(before=resolving.acquire, after_in_parent=resolving.release, after_in_child=reset)


def _send(send: Callable[..., Any], method: str, url: str, retries: int, *more: Any, **options: Any) -> Any:
    """Stands in for the function through which MLflow sends every request to its server."""
    until = _until.get()
    if until is None:
        return send(method, url, retries, *more, **options)
    options["respect_retry_after_header"] = False

    def request() -> Any:
        if hasattr(options.get("data"), "seek"):  # an upload starts over
            options["data"].seek(0)
        return send(method, url, 0, 0, 0, (), False, **options | {"stream": True})

    if options.get("stream"):  # a download, which its reader checks and repeats
        return request()
    if not options.get("retry_read_errors", True):  # MLflow's mark on a write that must not be made twice
        retries = 0
    return replies.exchange(request, method, url, timeout=options["timeout"], retries=retries, until=until)


def artifact_repository(uri: str, tracking_uri: str, registry_uri: str | None = None) -> Any:
    """MLflow's access to the files under a URI. `mlflow.artifacts` can neither stream a file nor bound its wait."""
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    return get_artifact_repository(uri, tracking_uri, registry_uri)


def storage_kind(repository: Any) -> Literal["disk", "server", "s3", "other"]:
    from mlflow.store.artifact.http_artifact_repo import HttpArtifactRepository
    from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository
    from mlflow.store.artifact.s3_artifact_repo import S3ArtifactRepository

    if isinstance(repository, LocalArtifactRepository):
        return "disk"
    if isinstance(repository, HttpArtifactRepository):
        return "server"
    return "s3" if isinstance(repository, S3ArtifactRepository) else "other"


def server_response(repository: Any, path: str) -> Any:
    """The streamed `requests` response for a file behind a server, or for its signed URL if it must be signed."""
    import requests
    from mlflow.environment_variables import MLFLOW_HTTP_REQUEST_TIMEOUT, MLFLOW_S3_IGNORE_TLS
    from mlflow.utils.credentials import get_default_host_creds
    from mlflow.utils.rest_utils import http_request

    credentials = get_default_host_creds(repository.artifact_uri)
    response = http_request(credentials, f"/{path}", "GET", stream=True, raise_on_status=False)
    if not (400 <= response.status_code < 500 and repository._is_artifacts_presigned_only()):
        return response
    response.close()
    signed = repository._get_presigned_download_url(path)
    timeout, verify = MLFLOW_HTTP_REQUEST_TIMEOUT.get(), not MLFLOW_S3_IGNORE_TLS.get()
    return requests.get(signed.url, headers=signed.headers, stream=True, timeout=timeout, verify=verify)


def s3_body(repository: Any, path: str) -> Any:
    """A file in S3 as botocore's stream, through the endpoint and the credentials that MLflow would use."""
    bucket, prefix = repository.parse_s3_compliant_uri(repository.artifact_uri)
    key = f"{prefix.rstrip('/')}/{path}".lstrip("/")
    return repository._get_s3_client().get_object(Bucket=bucket, Key=key, **repository._bucket_owner_params)["Body"]
