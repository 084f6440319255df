"""`ortship policy` and `approve`."""

from __future__ import annotations

import dataclasses
import os
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from registry.cli.command import Result, reports, table
from registry.cli.compare import eval_options
from registry.cli.show import evidence_lines, release_json
from registry.errors import InputError
from registry.escape import one_line

if TYPE_CHECKING:
    from registry.bundle.policy import Policy
    from registry.operations.approve import Decision


@click.command()
@click.argument("name")
@click.argument("file", required=False, type=Path)
@reports
def policy(name: str, file: Path | None) -> Result:
    """Show a model's release policy, or store FILE as its policy.

    FILE is TOML, with any of applies_to, approvals, require, max_drop, max_slowdown, models, manifests and
    [approvers].
    """
    from registry.bundle.policy import read_policy
    from registry.operations import policy as policies
    from registry.storage.policies import read_model_tags, stored_policy
    from registry.storage.store import Store

    store = Store()
    found = read_policy(file) if file else stored_policy(name, read_model_tags(store, name))
    if found is None:
        advice = f"{name} has no policy. To store one: ortship policy {shlex.quote(name)} FILE"
        return Result({"name": name, "policy": None, "changed": False, "holders": []}, [one_line(advice)])
    changed = file is not None and policies.store_policy(store, name, found)
    lines = [f"{'Stored the' if changed else 'The'} policy of {name}, {found.describe()}."]
    holders = []
    for slot, number, refusal in policies.holders(store, name, found):
        holders.append({"reference": str(slot), "version": number, "refusal": refusal})
        lines.append(f"Loads of {slot} are refused. {refusal}" if refusal else f"{slot}: version {number} meets it.")
    data = {"name": name, "policy": _policy_json(found), "changed": changed, "holders": holders}
    return Result(data, [one_line(line) for line in lines])


def _policy_json(found: Policy) -> dict[str, Any]:
    from registry.bundle.keys import fingerprint

    approvers = {name: {"public_key": key, "sha256": fingerprint(key)} for name, key in found.approvers.items()}
    return found.model_dump(mode="json") | {"approvers": approvers}


@click.command()
@click.argument("name")
@click.argument("version")
@click.option("--key", required=True, type=Path, metavar="KEY.pem", help="Your private key: EC, in PEM form.")
@click.option("--reason", default="", help="Why; it is signed too.")
@click.option("--force", is_flag=True, help="Set aside objections, but none of the policy's. Needs --reason.")
@click.option("--dry-run", is_flag=True, help="Check, and exit as usual, but sign nothing.")
@eval_options
@reports
def approve(
    name: str, version: str, key: Path, evaluation: str, eval_encoding: str, eval_columns: str, **options: Any
) -> Result:
    """Check a version against the holder, show its evidence, and sign it.

    VERSION is a number, or `latest`. An encrypted key's password is ORTSHIP_KEY_PASSWORD, or else it is asked for.
    """
    if options["force"] and not options["reason"].strip():
        raise click.UsageError('--force needs --reason "WHY", which is signed with the approval.')
    from registry.bundle.keys import PrivateKey
    from registry.inputs.examples import eval_file
    from registry.operations import approve as approving

    examples = eval_file(evaluation, eval_encoding, eval_columns)
    done = approving.approve(name, version, PrivateKey(key, _password), evaluation=examples, **options)
    bundle = done.bundle
    data = {
        "name": name,
        "version": bundle.version,
        "by": done.by,
        "manifest_sha256": bundle.pin,
        "checks": [dataclasses.asdict(check) for check in done.checks],
        "repeated": done.repeated,
        "signature": done.approval.sigstore_bundle() if done.approval else None,
        **release_json(bundle, next(iter(done.rules.policies), None)),
    }
    if done.refused:
        error = _refusal(done)
        click.echo("\n".join(map(one_line, f"Error: {error}".split("\n"))), err=True)
        return Result(data | {"error": error}, [], ok=False)
    rows = [(check.name, check.outcome.replace("failed", "overridden"), check.detail) for check in done.checks]
    evidence = [one_line(f"{name} version {bundle.version}, manifest {bundle.pin}"), *evidence_lines(bundle.manifest)]
    outcome = map(one_line, _outcome(done, data["missing"]))
    return Result(data, [*evidence, table(["check", "outcome", "detail"], rows), *outcome])


def _password() -> str:
    if "ORTSHIP_KEY_PASSWORD" in os.environ:
        return os.environ["ORTSHIP_KEY_PASSWORD"]
    if not sys.stdin.isatty():
        raise InputError("The key is encrypted. Set ORTSHIP_KEY_PASSWORD to its password.")
    return click.prompt("The key's password", hide_input=True, err=True)


def _refusal(done: Decision) -> str:
    objections = "".join(f"\n  {objection}" for objection in done.objections)
    advice = 'To approve it all the same, add --force --reason "WHY".'
    if done.binding:
        advice = "The model's policy forbids it, and no option loosens that."
    return f"Version {done.bundle.version} of {done.bundle.name} was not approved:{objections}\n{advice}"


def _outcome(done: Decision, missing: list[str]) -> list[str]:
    version = f"version {done.bundle.version} of {done.bundle.name}"
    if done.approval is None:
        return [f"Nothing was signed. {done.by} could approve {version}."]
    signed = f"Signed {version} as {done.by}." + (" That key had signed it already." if done.repeated else "")
    if not done.rules.policies:
        return [signed, "The model has no policy, so this counts only for services that pin one."]
    return [signed, f"It does not meet the policy yet: {'; '.join(missing)}." if missing else "It meets the policy."]
