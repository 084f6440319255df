"""The MLflow registry: a client whose calls end in bounded time, and references resolved to versions."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import logging
import os
import re
import shlex
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from registry import databases
from registry.credentials import redact, without_user
from registry.deadline import http_limits, timeout_or_default, within
from registry.errors import InputError, NotFoundError, RegistryError
from registry.reference import Reference, Version, parse_reference
from registry.store_errors import is_store_error, translate

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion

T = TypeVar("T")
log = logging.getLogger("ortship")


class Store:
    """A tracking and a registry URI, by default MLflow's own. Nothing is contacted until it is needed."""

    def __init__(
        self, tracking_uri: str | None = None, registry_uri: str | None = None, *, timeout: float | None = None
    ) -> None:
        import mlflow

        if not registry_uri:
            registry_uri = os.environ.get("MLFLOW_REGISTRY_URI") if tracking_uri else mlflow.get_registry_uri()
        self.tracking_uri = databases.anchored(tracking_uri or mlflow.get_tracking_uri())
        self.registry_uri = databases.anchored(registry_uri or self.tracking_uri)
        self.timeout = timeout_or_default(timeout)

    @property
    def address(self) -> str:
        """The registry's URI, fit to show."""
        return self.redact(self.registry_uri).rstrip("/")

    @property
    def identity(self) -> str:
        """Differs between registries, and survives a change of password."""
        from mlflow.utils.workspace_context import get_request_workspace

        place = f"{without_user(self.registry_uri).rstrip('/')}\n{get_request_workspace() or ''}"
        return hashlib.sha256(place.encode(errors="replace")).hexdigest()

    def redact(self, text: str) -> str:
        return redact(text, self.tracking_uri, self.registry_uri)

    @functools.cached_property
    def client(self) -> MlflowClient:
        """Call it inside `calls`."""
        return self._connect(self.tracking_uri)

    @contextlib.contextmanager
    def calls(self, doing: str, *, timeout: float = 20, retries: int = 2) -> Iterator[None]:
        """Bound each HTTP call of the block and raise our errors for MLflow's. `doing` reads as "registering x"."""
        with self.translating(doing), http_limits(timeout, retries, yielding=True):
            yield

    @contextlib.contextmanager
    def translating(self, doing: str, where: str | None = None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not is_store_error(error):
                raise
            detail = self.redact(str(getattr(error, "orig", None) or error))  # SQLAlchemy wraps the driver's words
            raise translate(error, doing, detail, where or self.address) from None

    def ask(self, doing: str, question: Callable[[MlflowClient], T]) -> T:
        """Read from the registry within the deadline. Never write this way: a late call is left to run."""
        if (database := databases.sqlite_path(self.registry_uri)) is not None:
            if not database.exists():
                raise NotFoundError(
                    f"There is no registry at {database}. Set MLFLOW_TRACKING_URI to your MLflow server or store."
                )
            _ = self._registry_client  # opening a local file is work, not waiting
        with self.translating(doing), http_limits(self.timeout, retries=1):
            return within(self.timeout, lambda: question(self._registry_client))

    def resolve(self, reference: str | Reference, *, warn: bool = True) -> Version:
        """The version that MLflow itself would load. `warn` reports other versions in the same stage."""
        reference = parse_reference(reference)
        version = self.ask(f"resolving {reference}", functools.partial(self._resolve, reference))
        if warn:
            self.warn_of_shared_stage(reference, version)
        return version

    def versions(self, name: str) -> list[Version]:
        """Every version of a model, oldest first. MLflow's search leaves out their aliases."""
        with self.calls(f"listing the versions of {name!r}"):
            return _search_versions(self._registry_client, name)

    def warn_of_shared_stage(self, reference: Reference, version: Version) -> None:
        if reference.stage not in ("Staging", "Production") or version.number == 1:
            return
        with contextlib.suppress(RegistryError):
            versions = self.ask("listing versions", lambda client: _search_versions(client, version.name))
            if len(holders := [str(other.number) for other in versions if other.stage == reference.stage]) > 1:
                log.warning(
                    f"{reference} is held by versions {', '.join(holders)}. Like MLflow, ortship takes the highest, "
                    f"{version.number}. `ortship promote` leaves a single holder."
                )

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.identity, self.redact(self.tracking_uri), self.redact(self.registry_uri), self.timeout)

    @functools.cached_property
    def _registry_client(self) -> MlflowClient:
        """A client opens its tracking store at once; reading the registry must not create a local one."""
        if self.tracking_uri == self.registry_uri or self.tracking_uri.startswith(("http", "databricks")):
            return self.client
        return self._connect(self.registry_uri)

    def _connect(self, tracking_uri: str) -> MlflowClient:
        from mlflow import MlflowClient
        from mlflow.tracking.registry import UnsupportedModelRegistryStoreURIException

        with self.translating("opening the store"):
            try:
                with databases.opening(tracking_uri, self.timeout):
                    client = MlflowClient(tracking_uri, self.registry_uri)
                with databases.opening(self.registry_uri, self.timeout):
                    client._get_registry_client()
            except Exception as error:
                if any(isinstance(e, UnsupportedModelRegistryStoreURIException) for e in (error, error.__context__)):
                    raise self._unsupported() from None
                raise
        # Stages are deprecated upstream and supported here. A warning filter would also hide the user's own calls.
        for method in ("get_latest_versions", "transition_model_version_stage"):
            setattr(client, method, types.MethodType(inspect.unwrap(getattr(MlflowClient, method)), client))
        return client

    def _unsupported(self) -> RegistryError:
        return InputError(
            f"MLflow cannot open {self.redact(self.tracking_uri)} with the registry {self.address}. "
            "Set MLFLOW_TRACKING_URI to a server (http://HOST:PORT) or a database (sqlite:///FILE)."
        )

    def _resolve(self, reference: Reference, client: MlflowClient) -> Version:
        from mlflow.exceptions import MlflowException

        absent = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")  # the second is how MLflow misses an alias
        try:
            if (found := _look_up(client, reference)) is not None:
                return _version(found)
        except MlflowException as error:
            if error.error_code not in absent:
                raise
        try:
            model = client.get_registered_model(reference.name)
        except MlflowException as error:
            if error.error_code not in absent:
                raise
            raise NotFoundError(
                f"{reference}: the registry at {self.address} has no model named {reference.name!r}. "
                "Check the name and MLFLOW_TRACKING_URI."
            ) from None
        raise NotFoundError(f"{reference}: {_explain_absence(reference, model)}")


def _look_up(client: MlflowClient, reference: Reference) -> ModelVersion | None:
    if reference.version is not None:
        return client.get_model_version(reference.name, str(reference.version))
    if reference.alias is not None:
        return client.get_model_version_by_alias(reference.name, reference.alias)
    latest = client.get_latest_versions(reference.name, [reference.stage] if reference.stage else None)
    return max(latest, key=lambda version: int(version.version), default=None)


def _explain_absence(reference: Reference, model: Any) -> str:
    newest = max((int(version.version) for version in model.latest_versions or ()), default=None)
    if newest is None:
        return "the model has no versions. Export one first."
    promote = f"ortship promote {shlex.quote(reference.name)} {newest}"
    if reference.stage is not None:
        return f"no version is in {reference.stage}. To put the newest there: {promote} --stage {reference.stage}"
    if reference.alias is not None:
        known = f" (its aliases: {', '.join(sorted(model.aliases))})" if model.aliases else ""
        return f"the model has no such alias{known}. To set it: {promote} --alias {reference.alias}"
    return f"the model has no such version. The newest is {newest}."


def _search_versions(client: MlflowClient, name: str) -> list[Version]:
    # MLflow's filters have no escapes, so an unusual character becomes a wildcard and the names are compared here.
    pattern = re.sub(r"[^A-Za-z0-9_.-]", "_", name)
    query = f"name = '{name}'" if pattern == name else f"name LIKE '{pattern}'"
    found, token = [], None
    while True:
        page = client.search_model_versions(query, page_token=token)
        found += [_version(version) for version in page if version.name == name]
        if not (token := page.token):
            return sorted(found, key=lambda version: version.number)


def _version(found: ModelVersion) -> Version:
    return Version(
        name=found.name,
        number=int(found.version),
        tags=dict(found.tags),
        created_at=found.creation_timestamp,
        stage=found.current_stage or "None",
        aliases=tuple(found.aliases),
        description=found.description or "",
        run_id=found.run_id or None,
    )


def _restore(identity: str, tracking_uri: str, registry_uri: str, timeout: float) -> Store:
    """A pickle holds no credentials: a worker that is set up for the same registry uses its own."""
    own = Store(timeout=timeout)
    return own if own.identity == identity else Store(tracking_uri, registry_uri, timeout=timeout)
