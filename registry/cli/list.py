"""`ortship list`: every registered model, with who holds its stages and aliases, and their verdicts."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

import click

from registry.cli.command import Result, reports, table
from registry.errors import NotFoundError
from registry.storage.outside import SERVING_STAGES
from registry.storage.reference import VARIANT_TAG

if TYPE_CHECKING:
    from registry.operations.moves import Ledger
    from registry.storage.reference import Version


@click.command("list")
@reports
def list_models() -> Result:
    """List each model with its stages, aliases and verdicts.

    The verdict is read from the version's tags; `ortship show` reads the evidence itself.
    """
    from registry.operations.moves import observe
    from registry.storage.store import Store

    store, models = Store(), []
    for name in store.names():
        with contextlib.suppress(NotFoundError):  # deleted just now
            models.append(_model(observe(store, name)))
    if not models:
        return Result({"models": []}, [f"The registry at {store.address} has no models."])
    rows = [row for model in models for row in _rows(model)]
    return Result({"models": models}, [table(["model", "version", "stage", "aliases", "verdict"], rows)])


def _model(ledger: Ledger) -> dict[str, Any]:
    """The versions that matter, newest first: the latest, holders, and those whose hash has changed."""
    latest = max((version.number for version in ledger.versions if VARIANT_TAG not in version.tags), default=None)
    shown = {latest, *ledger.aliases.values(), *(n for n, stage in ledger.stages.items() if stage in SERVING_STAGES)}
    shown |= {move.version for move in ledger.moves if move.version and ledger.is_altered(move)}
    return {
        "name": ledger.name,
        "latest": latest,
        "stages": {stage: ledger.holder(stage) for stage in SERVING_STAGES if ledger.holder(stage)},
        "aliases": dict(sorted(ledger.aliases.items())),
        "versions": [_version(ledger, version) for version in reversed(ledger.versions) if version.number in shown],
    }


def _version(ledger: Ledger, version: Version) -> dict[str, Any]:
    status, cpu = version.tags.get("ortship.status"), version.tags.get("ortship.cpu")
    failed = [name for name in version.tags.get("ortship.failed", "").split(",") if name]
    verdict = status or "no evidence"
    if status and cpu:
        verdict += f": {cpu}"
    if failed:
        verdict += f"; failed: {', '.join(failed)}"
    is_altered = ledger.alteration(version.number) is not None
    return {
        "version": version.number,
        "stage": version.stage,
        "aliases": sorted(alias for alias, number in ledger.aliases.items() if number == version.number),
        "status": status,
        "failed": failed,
        "hash_changed": is_altered,
        "verdict": f"ITS HASH HAS CHANGED (see `ortship history`); {verdict}" if is_altered else verdict,
    }


def _rows(model: dict[str, Any]) -> list[list[object]]:
    rows: list[list[object]] = []
    for version in model["versions"]:
        stage, holder = version["stage"], model["stages"].get(version["stage"], version["version"])
        if holder != version["version"]:
            stage += f" (but {holder} loads)"
        aliases = ", ".join(f"@{alias}" for alias in version["aliases"])
        name = "" if rows else model["name"]
        rows.append([name, version["version"], "" if stage == "None" else stage, aliases, version["verdict"]])
    return rows or [[model["name"], "-", "", "", "no versions"]]
