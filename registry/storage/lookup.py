"""Find versions with a client, and say what to do when there is none."""

from __future__ import annotations

import re
import shlex
from typing import TYPE_CHECKING, Any

from registry.errors import NotFoundError
from registry.storage.reference import Reference, Version

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion


def require(client: MlflowClient, reference: Reference, address: str) -> Version:
    from mlflow.exceptions import MlflowException

    absent = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")  # the second is how MLflow misses an alias
    try:
        if (found := look_up(client, reference)) is not None:
            return found
    except MlflowException as error:
        if error.error_code not in absent:
            raise
    try:
        model = client.get_registered_model(reference.name)
    except MlflowException as error:
        if error.error_code not in absent:
            raise
        raise NotFoundError(
            f"{reference}: the registry at {address} has no model named {reference.name!r}. "
            "Check the name and MLFLOW_TRACKING_URI."
        ) from None
    raise NotFoundError(f"{reference}: {_explain_absence(reference, model)}")


def look_up(client: MlflowClient, reference: Reference) -> Version | None:
    if reference.version is not None:
        return _version(client.get_model_version(reference.name, str(reference.version)))
    if reference.alias is not None:
        return _version(client.get_model_version_by_alias(reference.name, reference.alias))
    latest = client.get_latest_versions(reference.name, [reference.stage] if reference.stage else None)
    return max(map(_version, latest), key=lambda version: version.number, default=None)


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


def search_versions(client: MlflowClient, name: str) -> list[Version]:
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
