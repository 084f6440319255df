"""`ortship doctor`."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import click
from rich.table import Table

from registry.cli.command import Result, device_option, plugin_option, reports, table
from registry.errors import InputError
from registry.escape import one_line

if TYPE_CHECKING:
    from registry.operations.doctor import Checkup, Diagnosis


@click.command()
@click.argument("uri", required=False)
@device_option("The device to load URI on.")
@plugin_option
@reports
def doctor(uri: str | None, device: str, plugins: tuple[str, ...]) -> Result:
    """Show which providers really open here, and what is wrong with the installation.

    With a URI, load that version as a service would, and say why each other variant is passed over. The model's
    policy holds, or that of ORTSHIP_POLICY. The exit status is 1 where there is a problem or the version does
    not load.
    """
    from registry.bundle.policy import pinned_policy
    from registry.devices.hardware import cpu_name, cpu_quota
    from registry.operations.doctor import check_host, diagnose

    checkup = check_host()
    try:
        pinned = pinned_policy()
    except InputError as error:  # No version loads, but the rest of the checkup still helps.
        checkup, pinned, uri = replace(checkup, problems=(*checkup.problems, str(error))), None, None
    gpus = checkup.machine.gpus if checkup.machine else ()
    data: dict[str, Any] = {
        "cpu": cpu_name(),
        "threads": cpu_quota(),
        "gpus": [asdict(gpu) for gpu in gpus],
        "packages": checkup.packages,
        "providers": [asdict(probe) for probe in checkup.probes],
        "pinned_policy": pinned.describe() if pinned else None,
        "problems": list(checkup.problems),
    }
    shown: list[str | Table] = [
        f"CPU:      {data['cpu']}, threads: {data['threads']}",
        *(f"GPU {number}:    {gpu.name}, SM {gpu.architecture}" for number, gpu in enumerate(gpus)),
        *_host_lines(checkup),
    ]
    if pinned:
        shown.append(one_line(f"ORTSHIP_POLICY pins a policy, {pinned.replace(applies_to=None).describe()}."))
    ok = not checkup.problems
    if uri and checkup.machine:
        from registry.loading.selection import LoadOptions
        from registry.storage.opening import open_bundle
        from registry.storage.reference import is_reference, parse_reference

        bundle, reference = open_bundle(uri), parse_reference(uri) if is_reference(uri) else None
        options = LoadOptions(device=device, plugins=plugins, policy=pinned)
        diagnosis = diagnose(bundle, reference, options, checkup.machine)
        data |= {"name": bundle.name, "version": bundle.version, **asdict(diagnosis)}
        shown += _version_lines(bundle.label, diagnosis)
        ok = ok and not diagnosis.error
    return Result(data, shown, ok)


def _host_lines(checkup: Checkup) -> list[str | Table]:
    packages = ", ".join(f"{name} {version}" for name, version in checkup.packages.items())
    rows = [(probe.device, "yes" if probe.opens else "no", probe.reason) for probe in checkup.probes]
    return [
        one_line(f"Packages: {packages or 'none'}"),
        *([table(["device", "opens", "why not"], rows)] if rows else []),
        *([one_line(f"Problem: {problem}") for problem in checkup.problems] or ["No conflicting packages."]),
    ]


def _version_lines(label: str, diagnosis: Diagnosis) -> list[str | Table]:
    if diagnosis.error:
        return [one_line(f"Does not load: {diagnosis.error}")]
    heading = one_line(f"{label} loads {diagnosis.variant} on {diagnosis.provider}.")
    return [heading, table(["variant", "why not"], diagnosis.others.items())] if diagnosis.others else [heading]
