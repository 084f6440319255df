"""Delete versions and free their files, which MLflow's own deletion does not.

A version goes before its files. So whenever this is cut off, every version still loads, and a repeat frees the rest.
"""

import contextlib
import functools
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from registry.errors import AccessError, GateError, InputError, NotFoundError
from registry.operations import leftovers, moves
from registry.operations.claims import sole_mover
from registry.operations.moves import Ledger
from registry.operations.rules import Rules
from registry.operations.usage import Usage, logged_model_id, names_of
from registry.storage.lookup import all_versions, find_model
from registry.storage.move_tags import Move, timestamp
from registry.storage.outside import SERVING_STAGES
from registry.storage.reference import VARIANT_TAG, Reference, Version
from registry.storage.store import Store
from registry.storage.transfer import StoredFolder, location_of

log = logging.getLogger("ortship")


@dataclass(frozen=True)
class Folder:
    """Stored files that are to be freed."""

    location: str
    size: int
    model: Any  # the logged model that they belong to, or None


@dataclass
class Plan:
    name: str
    versions: dict[int, Folder | str] = field(default_factory=dict)  # its files, or why they stay
    kept: dict[int, str] = field(default_factory=dict)  # why each version stays that `keep` would have taken
    bundles: list[Folder] = field(default_factory=list)  # that no version holds
    runs: list[Any] = field(default_factory=list)  # of exports that were killed

    @property
    def is_empty(self) -> bool:
        return not (self.versions or self.bundles or self.runs)

    @property
    def folders(self) -> list[Folder]:
        of_versions = {files.location: files for files in self.versions.values() if isinstance(files, Folder)}
        return [*of_versions.values(), *self.bundles]


def plan_deletion(store: Store, name: str, numbers: Collection[int], keep: int | None) -> Plan:
    """What would go: the versions named, or all but the newest `keep`, and whatever exports left. Changes nothing."""
    store.require_supported()
    exists = store.ask(f"reading {name}", lambda client: find_model(client, name)) is not None
    ledger = moves.read_ledger(store, name) if exists or numbers else Ledger(name, (), (), {}, {}, 0)
    runs, models = leftovers.find_leftovers(store, name)
    usage, plan = Usage(store), Plan(name, runs=runs)
    _plan_versions(store, plan, ledger, usage, _chosen(ledger, numbers, keep))
    if numbers and plan.kept:
        reasons = " ".join(f"Version {number} {why}." for number, why in plan.kept.items())
        raise GateError(f"Nothing of {name} was deleted. {reasons}")
    for model in models:
        if not _users(usage, model.artifact_location, model):
            plan.bundles.append(_folder(store, model.artifact_location, model))
    if not exists and plan.is_empty:
        raise NotFoundError(f"The registry at {store.address} has no model named {name!r}. Check the name.")
    return plan


def carry_out(store: Store, plan: Plan) -> int:
    """Delete what the plan names, and return the bytes freed. All is checked again, since its reader took time."""
    if plan.versions:
        _require_unprotected(store, moves.read_ledger(store, plan.name), plan.versions)
    for number in plan.versions:
        _delete_version(store, plan.name, number)
    runs, models = leftovers.find_leftovers(store, plan.name)
    at_rest = {model.artifact_location for model in models}
    usage, freed = Usage(store), 0
    for folder in plan.folders:
        if users := _users(usage, folder.location, folder.model):
            log.warning("The files at %s stay, since %s now uses them.", store.redact(folder.location), names_of(users))
        elif folder.location in at_rest or folder not in plan.bundles:
            _free(store, folder)
            freed += folder.size
    planned = {run.info.run_id for run in plan.runs}
    for run in runs:
        if run.info.run_id in planned:
            leftovers.clear_run(store, run, remove=leftovers.is_expendable(run, usage.runs))
    return freed


def _chosen(ledger: Ledger, numbers: Collection[int], keep: int | None) -> Sequence[Version]:
    if absent := sorted(set(numbers) - set(ledger.stages)):
        raise NotFoundError(f"{ledger.name} has no version {absent[0]}, so nothing was deleted.")
    if keep is not None:
        with_files = [version for version in ledger.versions if VARIANT_TAG not in version.tags]
        newest = with_files[max(0, len(with_files) - keep) :]
        return [version for version in ledger.versions if version not in newest]
    return [version for version in ledger.versions if version.number in numbers]


def _plan_versions(store: Store, plan: Plan, ledger: Ledger, usage: Usage, chosen: Sequence[Version]) -> None:
    """Of versions that share files, the first is refused while a later one stays. A later one leaves the files."""
    protected = _protected(store, ledger)
    going = {version.reference for version in chosen if version.number not in protected}
    for version in chosen:
        if version.number in protected:
            plan.kept[version.number] = protected[version.number]
            continue
        if VARIANT_TAG in version.tags:
            plan.versions[version.number] = "it has none, and the variant's row that it was registered from stays"
            continue
        try:
            location = location_of(store, version)
        except NotFoundError:
            plan.versions[version.number] = "the run or the logged model that held them is gone"
            continue
        model = _logged_model(store, location)
        users = _users(usage, location, model)
        staying = [user for user in users if user.reference not in going]
        if staying and users[0].reference == version.reference:
            plan.kept[version.number] = f"has files that {names_of(staying)} uses too. Delete that first"
            going.remove(version.reference)
        elif staying:
            plan.versions[version.number] = f"{names_of(staying)} uses them"
        elif logged_model_id(location) or _is_folder_of_run(store, version, location):
            plan.versions[version.number] = _folder(store, location, model)
        else:
            plan.versions[version.number] = f"{store.redact(location)} is not a folder that MLflow made for them"


def _protected(store: Store, ledger: Ledger) -> dict[int, str]:
    """Why each version that is in use must stay."""
    reasons = {}
    slots = {move.slot for move in ledger.moves if move.alias or move.stage in SERVING_STAGES}
    for stage, alias in sorted(slots, key=str):
        slot = Reference(ledger.name, stage, alias)
        if number := Rules.read(store, ledger.name).covering(slot).previous_holder(ledger, slot):
            reasons[number] = f"is the one that a rollback of {slot} would return to"
    for alias, number in ledger.aliases.items():
        reasons[number] = f"holds the alias {alias}"
    for number, stage in ledger.stages.items():
        if stage in SERVING_STAGES:
            reasons[number] = f"is in {stage}"
    return reasons


def _require_unprotected(store: Store, ledger: Ledger, numbers: Collection[int]) -> None:
    for number, why in _protected(store, ledger).items():
        if number in numbers:
            raise GateError(f"{ledger.name} has changed meanwhile: version {number} {why}. Run the command again.")


def _users(usage: Usage, location: str, model: Any) -> list[Version]:
    return usage.users(location) + (usage.hidden_users(model) if model else [])


def _logged_model(store: Store, location: str) -> Any:
    if model_id := logged_model_id(location):
        with contextlib.suppress(NotFoundError), store.calls(f"reading the logged model {model_id}"):
            return store.client.get_logged_model(model_id)
    return None


def _is_folder_of_run(store: Store, version: Version, location: str) -> bool:
    """A version may point anywhere, even at a training run's whole output or at a user's own folder."""
    if version.run_id:
        with contextlib.suppress(AccessError, InputError, NotFoundError), store.calls("reading a version's run"):
            root = store.client.get_run(version.run_id).info.artifact_uri.rstrip("/")
            return location.rstrip("/").startswith(f"{root}/") and not {".", ".."} & set(location.split("/"))
    return False


def _folder(store: Store, location: str, model: Any) -> Folder:
    return Folder(location, sum(_stored(store, location).sizes().values()), model)


def _stored(store: Store, location: str) -> StoredFolder:
    return StoredFolder(store, "a bundle", lambda: location)


def _delete_version(store: Store, name: str, number: int) -> None:
    """Take turns with promotions, so that none hands a stage to the version between the check and its end."""
    with sole_mover(store, name) as confirm_turn:
        ledger = moves.read_ledger(store, name)
        _require_unprotected(store, ledger, [number])
        if number not in ledger.stages:
            return
        row = Move(action="delete", version=number, previous=None, at=timestamp(), by=moves.current_user())
        confirm_turn()
        with moves.recording(store, ledger, [row]):
            store.write(
                f"deleting version {number} of {name}",
                lambda client: client.delete_model_version(name, str(number)),
                lambda client: all(version.number != number for version in all_versions(client, name)) or None,
                if_unconfirmed="Whether it was deleted is unknown. Repeat this when the registry answers.",
            )


def _free(store: Store, folder: Folder) -> None:
    """The logged model goes last, since it is how a repeat finds the files."""
    try:
        _stored(store, folder.location).erase()
        if folder.model is not None:
            store.write(
                f"deleting the logged model {folder.model.name!r}",
                lambda client: client.delete_logged_model(folder.model.model_id),
                functools.partial(_is_gone, store, folder),
            )
    except AccessError as error:
        raise AccessError(
            f"{error} Freeing files needs the permission MANAGE on their experiment. "
            "Whoever has it can run `ortship delete` with the model's name alone."
        ) from None


def _is_gone(store: Store, folder: Folder, _client: object) -> bool | None:
    try:
        return _logged_model(store, folder.location) is None or None
    except AccessError:  # We could read it before. With sign-in, MLflow forbids one that is gone.
        return True
