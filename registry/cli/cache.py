"""`ortship cache` and `ortship pull`: the copies of versions that lie on this host."""

from datetime import datetime
from pathlib import Path
from typing import Any

import click
from rich.table import Table

from registry.cli.command import Result, reports, table
from registry.measuring.units import size
from registry.storage.cache import cache_home, explaining_write_errors
from registry.storage.pruning import CacheEntry, list_cached, prune


@click.command("cache")
@click.argument("action", type=click.Choice(["list", "prune"]), default="list")
@click.option(
    "--keep-days",
    type=click.FloatRange(min=0),
    default=30,
    show_default=True,
    help="Prune keeps the last good version of each reference loaded within this time. 0 keeps only what is in use.",
)
@click.option("--dry-run", is_flag=True, help="Show what prune would remove.")
@reports
def cache(action: str, keep_days: float, dry_run: bool) -> Result:
    """List the cached versions, or prune those that nobody needs."""
    home = cache_home()
    if action == "list":
        entries = list_cached()
        data = {"cache": str(home), "size": _bytes(entries), "bundles": [_json(entry) for entry in entries]}
        return Result(data, [f"{home} holds {_count(entries)}.", *_table(entries)])
    with explaining_write_errors(f"the cache at {home}", "as the user who owns it"):
        removed, kept = prune(keep_days, dry_run=dry_run)
    data = {"cache": str(home), "dry_run": dry_run, "freed": _bytes(removed)}
    data |= {"removed": [_json(entry) for entry in removed], "kept": [_json(entry) for entry in kept]}
    verb = "Would remove" if dry_run else "Removed"
    return Result(data, [f"{verb} {_count(removed)}.", *_table(removed), f"Kept {_count(kept)}.", *_table(kept)])


def _bytes(entries: list[CacheEntry]) -> int:
    return sum(entry.size for entry in entries)


def _count(entries: list[CacheEntry]) -> str:
    count = "1 entry" if len(entries) == 1 else f"{len(entries)} entries"
    return f"{count}, {size(_bytes(entries))}" if entries else count


def _json(entry: CacheEntry) -> dict[str, Any]:
    return {
        "version": entry.label,
        "path": str(entry.path),
        "size": entry.size,
        "in_use": entry.in_use,
        "last_used": datetime.fromtimestamp(entry.last_used).astimezone().isoformat(timespec="seconds"),
        "last_good_of": [{"reference": ref.reference, "registry": ref.registry} for ref in entry.fallback_for.values()],
    }


def _table(entries: list[CacheEntry]) -> list[Table]:
    rows = []
    for entry in entries:
        last_used = f"{datetime.fromtimestamp(entry.last_used):%Y-%m-%d %H:%M}"
        references = sorted(f"{ref.reference} at {ref.registry}" for ref in entry.fallback_for.values())
        rows.append((entry.label, size(entry.size), "yes" if entry.in_use else "", last_used, ", ".join(references)))
    return [table(["version", "size", "in use", "last used", "last good version of"], rows)] if rows else []


@click.command("pull")
@click.argument("uri")
@click.option("--to", "folder", required=True, type=Path, metavar="DIR", help="A new, empty or earlier pulled folder.")
@click.option("--variants", default="", help="Take only these, as in int8,onnx. By default, all that can be served.")
@reports
def pull(uri: str, folder: Path, variants: str) -> Result:
    """Write a version into a folder that loads with no registry."""
    from registry.operations import pull as pulling
    from registry.operations.moves import notice
    from registry.storage.opening import open_bundle

    bundle = open_bundle(uri)
    pulled, files = pulling.pull(bundle, folder, uri, [name.strip() for name in variants.split(",") if name.strip()])
    notice(bundle)
    taken = {name: bundle.manifest.variants[name] for name in pulled.variants}
    total = sum(file.size for file in files)
    fields, documents = {"status", "parent", "files", "model", "parts", "oldest_runtime"}, bundle.manifest.to_json()
    data: dict[str, Any] = {
        "name": bundle.name,
        "version": bundle.version,
        "folder": str(folder.absolute()),
        "size": total,
        "variants": {},
    }
    rows = []
    for name, variant in taken.items():
        runtime = f"{variant.oldest_runtime} or later" if variant.oldest_runtime else ""
        models = ", ".join(str(part.model) for part in variant.parts.values())
        rows.append((name, variant.status, size(variant.size), runtime, models))
        data["variants"][name] = {key: value for key, value in documents["variants"][name].items() if key in fields}
    done = f"Pulled {bundle.label} into {folder}: {len(files)} files, {size(total)}."
    hint = f"Load it with: registry.load({str(folder)!r})"
    return Result(data, [done, table(["variant", "status", "size", "ONNX Runtime", "file"], rows), hint])
