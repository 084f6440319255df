"""The MLflow registry: a client whose calls end in bounded time, and references resolved to versions."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import os
import shlex
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from registry.errors import InputError, NotFoundError, OutageError, RegistryError, UnconfirmedError
from registry.storage import databases, mlflow_adapter
from registry.storage.credentials import redact, without_user
from registry.storage.deadline import pause, timeout_or_default, within
from registry.storage.lookup import all_versions, model_names, newest_with_files, require, search_versions
from registry.storage.reference import VARIANT_TAG, Reference, Version, parse_reference
from registry.storage.store_errors import is_store_error, translate

if TYPE_CHECKING:
    from mlflow import MlflowClient

T = TypeVar("T")
log = logging.getLogger("ortship")

RETRIES = 2
PATIENT_RETRIES = 7  # half a minute of pauses, for when a finished export is at stake


class Store:
    """A tracking URI, a registry URI and a workspace, by default MLflow's own at this moment. They never change.

    Nothing is contacted until it is needed.
    """

    def __init__(
        self, tracking_uri: str | None = None, registry_uri: str | None = None, *, timeout: float | None = None
    ) -> None:
        if not tracking_uri:
            import mlflow

            tracking_uri, registry_uri = mlflow.get_tracking_uri(), registry_uri or mlflow.get_registry_uri()
        registry_uri = registry_uri or os.environ.get("MLFLOW_REGISTRY_URI")
        self.tracking_uri = databases.anchored(tracking_uri)
        self.registry_uri = databases.anchored(registry_uri or self.tracking_uri)
        self.workspace = mlflow_adapter.active_workspace()
        self.timeout = timeout_or_default(timeout)

    @property
    def address(self) -> str:
        """The registry's URI, fit to show."""
        return self.redact(self.registry_uri).rstrip("/")

    @property
    def identity(self) -> str:
        """A hash that differs between registries, and survives a change of password."""
        place = f"{without_user(self.registry_uri).rstrip('/')}\n{self.workspace}"
        return hashlib.sha256(place.encode(errors="replace")).hexdigest()

    def redact(self, text: str) -> str:
        return redact(text, self.tracking_uri, self.registry_uri)

    @functools.cached_property
    def client(self) -> MlflowClient:
        """MLflow's own client. Use it inside a `calls` block."""
        return self._connect(self.tracking_uri)

    @contextlib.contextmanager
    def calls(self, doing: str, *, timeout: float = 20, retries: int = RETRIES) -> Iterator[None]:
        """Bound each HTTP call of the block and raise our errors for MLflow's. `doing` reads as "registering x"."""
        with self.translating(doing), mlflow_adapter.http_limits(timeout, retries, user_wins=True):
            yield

    @contextlib.contextmanager
    def translating(self, doing: str, where: str | None = None) -> Iterator[None]:
        """Keep the block's calls in our workspace, and raise our errors for MLflow's."""
        try:
            with mlflow_adapter.in_workspace(self.workspace):
                yield
        except Exception as error:
            if not is_store_error(error):
                raise
            detail = self.redact(str(getattr(error, "orig", None) or error))  # SQLAlchemy wraps the driver's words
            raise translate(error, doing, detail, where or self.address) from None

    def ask(self, doing: str, question: Callable[[MlflowClient], T]) -> T:
        """Read from the registry within the deadline. Never write this way: a late call is left to run."""
        self._require_database()
        if databases.sqlite_path(self.registry_uri) is not None:
            _ = self._registry_client  # opening a local file is work, not waiting
        with self.translating(doing), mlflow_adapter.http_limits(self.timeout, RETRIES, total=self.timeout):
            return within(self.timeout, lambda: question(self._registry_client))

    def write(
        self,
        doing: str,
        send: Callable[[MlflowClient], T | None],
        find: Callable[[MlflowClient], T | None],
        *,
        retries: int = RETRIES,
        if_unconfirmed: str = "",
    ) -> T:
        """Make a change exactly once, whatever happens to the replies, and return its result.

        `send` returns the result if the reply proves the change, and else None. `find` then looks for the result in
        the store, as it does after any failure, and the change is sent again only if it is not there.
        If `find` fails too, `if_unconfirmed` is the advice of the UnconfirmedError.
        """
        failure: RegistryError | None = None
        for attempt in range(retries + 1):
            try:
                with self.calls(doing):
                    result, failure = send(self.client), None
            except RegistryError as error:
                result, failure = None, error
            if result is not None:
                return result
            refusal = failure
            if isinstance(failure, OutageError):
                refusal = None
                pause(attempt)  # the server may still be at work on it
            try:
                with self.calls(doing, retries=retries):
                    result = find(self.client)
            except RegistryError as error:
                if refusal is None and if_unconfirmed:
                    raise UnconfirmedError(f"{error} {if_unconfirmed}") from None
                raise refusal or error from None
            if result is not None:
                return result
            if refusal is not None:
                raise refusal
        raise failure or OutageError(
            f"The store at {self.address} answered well while {doing}, but kept nothing. Check any gateway before it."
        )

    def resolve(self, reference: str | Reference, *, warn: bool = True) -> Version:
        """The version that MLflow itself would load. `warn` reports other versions in the same stage.

        Only `latest` may differ: it passes over a version that holds nothing but a variant's metrics.
        """
        reference = parse_reference(reference)
        if reference.alias is None and reference.version is None:
            self.require_supported()
        version = self.ask(f"resolving {reference}", lambda client: require(client, reference, self.address))
        if reference == Reference(reference.name) and VARIANT_TAG in version.tags:
            return self._pass_over(version, warn)
        if warn:
            self.warn_of_shared_stage(reference, version)
        return version

    def versions(self, name: str) -> list[Version]:
        """Every version of a model, oldest first. MLflow's search leaves out their aliases."""
        self.require_supported()
        with self.calls(f"listing the versions of {name!r}"):
            return all_versions(self._registry_client, name)

    def names(self) -> list[str]:
        """The name of every registered model."""
        self.require_supported()
        self._require_database()
        with self.calls("listing the models"):
            return model_names(self._registry_client)

    def require_supported(self) -> None:
        if self.registry_uri.partition(":")[0] in ("databricks-uc", "uc"):
            raise InputError(
                f"The registry {self.address} is Unity Catalog, which has no stages and forbids the tags that ortship "
                "needs. Set MLFLOW_REGISTRY_URI to an MLflow server, 3.1 or later, or to its database."
            )

    def warn_of_shared_stage(self, reference: Reference, version: Version) -> None:
        if reference.stage not in ("Staging", "Production") or version.number == 1:
            return
        with contextlib.suppress(RegistryError):
            versions = self.ask("listing versions", lambda client: search_versions(client, version.name))
            holders = [str(other.number) for other in versions if other.stage == reference.stage]
            if len(holders) > 1:
                log.warning(
                    f"{reference} is held by versions {', '.join(holders)}. Like MLflow, ortship takes the highest, "
                    f"{version.number}. `ortship promote` leaves a single holder."
                )

    def __reduce__(self) -> tuple[Any, ...]:
        uris = self.redact(self.tracking_uri), self.redact(self.registry_uri)
        return _restore, (self.identity, *uris, self.timeout, self.workspace)

    def _pass_over(self, empty: Version, warn: bool) -> Version:
        name = empty.name
        version = self.ask(f"listing the versions of {name}", lambda client: newest_with_files(client, name))
        if version is not None and warn:
            log.warning(
                f"Taking version {version.number} of {name} as the latest. Version {empty.number} was registered from "
                f"a variant's row, which holds only metrics. Run: ortship delete {shlex.quote(name)} {empty.number}"
            )
        return version or empty

    def _require_database(self) -> None:
        """Reading must not create a store."""
        database = databases.sqlite_path(self.registry_uri)
        if database is not None and not database.exists():
            raise NotFoundError(
                f"There is no registry at {database}. Set MLFLOW_TRACKING_URI to your MLflow server or store."
            )

    @functools.cached_property
    def _registry_client(self) -> MlflowClient:
        """A client for reading the registry. `client` opens its tracking store, which may create a local one."""
        if self.tracking_uri == self.registry_uri or self.tracking_uri.startswith(("http", "databricks")):
            return self.client
        return self._connect(self.registry_uri)

    def _connect(self, tracking_uri: str) -> MlflowClient:
        from mlflow import MlflowClient

        with self.translating("opening the store"):
            try:
                with databases.opening(tracking_uri, self.timeout):
                    client = MlflowClient(tracking_uri, self.registry_uri)
                with databases.opening(self.registry_uri, self.timeout):
                    mlflow_adapter.open_registry(client)
            except Exception as error:
                if not mlflow_adapter.is_unsupported_uri(error):
                    raise
                raise InputError(
                    f"MLflow cannot open {self.redact(self.tracking_uri)} with the registry {self.address}. "
                    "Set MLFLOW_TRACKING_URI to a server (http://HOST:PORT) or a database (sqlite:///FILE)."
                ) from None
        return client


def _restore(identity: str, tracking_uri: str, registry_uri: str, timeout: float, workspace: str) -> Store:
    """A pickle holds no credentials: a worker that is set up for the same registry uses its own."""
    own, recorded = Store(timeout=timeout), Store(tracking_uri, registry_uri, timeout=timeout)
    own.workspace = recorded.workspace = workspace
    return own if own.identity == identity else recorded
