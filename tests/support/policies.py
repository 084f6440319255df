"""Keys, policies and approvals, made as a team would make them."""

import json

from click.testing import CliRunner
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from registry.cli.policy import approve, policy

PEM = serialization.Encoding.PEM


def write_key(folder, owner, key=None, password=None):
    """Write OWNER.pem and OWNER.pub, and return the first."""
    key = key or ec.generate_private_key(ec.SECP256R1())
    lock = serialization.BestAvailableEncryption(password.encode()) if password else serialization.NoEncryption()
    public = key.public_key().public_bytes(PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    (folder / f"{owner}.pub").write_bytes(public)
    (folder / f"{owner}.pem").write_bytes(key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, lock))
    return folder / f"{owner}.pem"


def write_policy(folder, *approvers, file="policy.toml", **rules):
    """Makes the keys that are not in the folder yet."""
    lines = [f"{rule} = {json.dumps(value)}" for rule, value in rules.items()]
    lines.append("[approvers]")
    for owner in approvers:
        if not (folder / f"{owner}.pub").exists():
            write_key(folder, owner)
        lines.append(f'{owner} = "{owner}.pub"')
    (folder / file).write_text("\n".join(lines))
    return folder / file


def said(command, *arguments, ok=True):
    result = CliRunner().invoke(command, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == (0 if ok else 1), result.output
    return json.loads(result.stdout)


def set_policy(name, folder, *approvers, **rules):
    """No test may follow the host's load, so speed is not judged unless a test asks."""
    if approvers:
        rules.setdefault("max_slowdown", 1e6)
    return said(policy, name, write_policy(folder, *approvers, **rules))


def sign(name, number, key, *options, ok=True):
    return said(approve, name, number, "--key", key, *options, ok=ok)


def approval_tags(client, name, number):
    tags = client.get_model_version(name, str(number)).tags
    return {key: value for key, value in tags.items() if key.startswith("mlflow.ortship.approval.")}


def set_tags(client, name, number, tags):
    for key, value in tags.items():
        client.set_model_version_tag(name, str(number), key, value)
