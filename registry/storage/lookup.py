"""Find versions with a client, and say what to do when there is none."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from registry.errors import NotFoundError
from registry.storage.reference import BUNDLE_TAG, MANIFEST_TAG, VARIANT_TAG, Reference, Version
from registry.storage.replies import BadReplyError

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion

_ABSENT = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")  # The second is how MLflow misses an alias.


def require(client: MlflowClient, reference: Reference, address: str) -> Version:
    found = _unless_absent(lambda: _look_up(client, reference))
    if found is None:
        model = require_model(client, reference.name, address)
        if not _lists(model, reference):
            raise NotFoundError(f"{reference}: {_explain_absence(reference, model)}")
        found = _unless_absent(lambda: _look_up(client, reference))  # it may have been promoted just now
    if found is None:
        raise BadReplyError("its replies contradict each other")
    return found


def _lists(model: Any, reference: Reference) -> bool:
    """Whether the model's own record shows that the reference has a holder."""
    if reference.alias is not None:
        return reference.alias in model.aliases
    latest = model.latest_versions or ()
    if reference.version is not None:
        return any(int(version.version) == reference.version for version in latest)
    return any(reference.stage in (None, version.current_stage) for version in latest)


def find_model(client: MlflowClient, name: str) -> Any:
    """The registered model, or None."""
    return _unless_absent(lambda: client.get_registered_model(name))


def require_model(client: MlflowClient, name: str, address: str) -> Any:
    model = find_model(client, name)
    if model is None:
        raise NotFoundError(
            f"The registry at {address} has no model named {name!r}. Check the name and MLFLOW_TRACKING_URI."
        )
    return model


def _unless_absent(find: Callable[[], Any]) -> Any:
    """What `find` returns, or None if MLflow answers that there is no such thing."""
    from mlflow.exceptions import MlflowException

    try:
        return find()
    except MlflowException as error:
        if error.error_code not in _ABSENT:
            raise
        return None


def _look_up(client: MlflowClient, reference: Reference) -> Version | None:
    if reference.version is not None:
        return _pinned(client, client.get_model_version(reference.name, str(reference.version)))
    if reference.alias is not None:
        return _pinned(client, client.get_model_version_by_alias(reference.name, reference.alias))
    latest = client.get_latest_versions(reference.name, [reference.stage] if reference.stage else None)
    return _pinned(client, max(latest, key=lambda found: int(found.version))) if latest else None


def _pinned(client: MlflowClient, found: ModelVersion) -> Version:
    """The UI's "Register model" makes a version with no tags. Its logged model has the pin, or names a variant."""
    from mlflow.exceptions import MlflowException

    version, source = _version(found), re.fullmatch("models:/(m-[0-9a-f]{32})", found.source or "")
    if source is None or MANIFEST_TAG in version.tags:
        return version
    try:
        logged = client.get_logged_model(source[1]).tags
    except MlflowException as error:
        if error.error_code not in (*_ABSENT, "PERMISSION_DENIED"):
            raise
        return version
    if VARIANT_TAG in logged:
        return replace(version, tags={**version.tags, VARIANT_TAG: logged[VARIANT_TAG]})
    pin = logged.get(MANIFEST_TAG)
    if pin is None and BUNDLE_TAG in logged:  # Earlier releases pinned only the version that they registered.
        pins = (other.tags.get(MANIFEST_TAG) for other in _versions_of_run(client, version.run_id))
        pin = next(filter(None, pins), None)
    return replace(version, tags={**version.tags, MANIFEST_TAG: pin}) if pin else version


def _versions_of_run(client: MlflowClient, run_id: str | None) -> list[ModelVersion]:
    if run_id is None or not run_id.isalnum():
        return []
    return list(every_page(client.search_model_versions, filter_string=f"run_id = '{run_id}'"))


def newest_with_files(client: MlflowClient, name: str) -> Version | None:
    """Pass over the versions that were registered from a variant's row, which holds only metrics."""
    for listed in reversed(all_versions(client, name)):
        version = _pinned(client, client.get_model_version(name, str(listed.number)))
        if VARIANT_TAG not in version.tags:
            return version
    return None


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
    found = [item for item in every_page(client.search_model_versions, filter_string=query) if item.name == name]
    found.sort(key=lambda item: int(item.version))
    is_ours = any(MANIFEST_TAG in item.tags for item in found)
    if found and not is_ours:
        is_ours = bool({MANIFEST_TAG, VARIANT_TAG} & _pinned(client, found[-1]).tags.keys())
    if is_ours:  # Other models are spared a call for each version.
        return [_pinned(client, item) for item in found]
    return [_version(item) for item in found]


def versions_with_pin(client: MlflowClient, pin: str) -> list[Version]:
    """The versions of any model whose manifest has this sha256. "Register model" keeps only the run, not the tag."""
    tagged = every_page(client.search_model_versions, filter_string=f"tags.`{MANIFEST_TAG}` = '{pin}'")
    versions = [_version(item) for item in tagged]
    for run_id in {version.run_id for version in versions}:
        versions += [
            _pinned(client, item) for item in _versions_of_run(client, run_id) if MANIFEST_TAG not in item.tags
        ]
    return [version for version in versions if version.tags.get(MANIFEST_TAG) == pin]


def all_versions(client: MlflowClient, name: str) -> list[Version]:
    """Like `search_versions`, but an empty answer must agree with the model's own record."""
    found = search_versions(client, name)
    if not found and getattr(find_model(client, name), "latest_versions", None):
        found = search_versions(client, name)  # the first may have been registered just now
        if not found:
            raise BadReplyError("its replies contradict each other")
    return found


def model_names(client: MlflowClient) -> list[str]:
    return sorted(model.name for model in every_page(client.search_registered_models))


def every_page(search: Callable[..., Any], **query: Any) -> Iterator[Any]:
    page = search(**query)
    yield from page
    while page.token:
        page = search(**query, page_token=page.token)
        yield from page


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
        updated_at=found.last_updated_timestamp or 0,
    )
