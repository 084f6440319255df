"""A release policy: what a version needs before it may hold a stage or an alias, or be loaded by a service."""

import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, ConfigDict, Field, ValidationError, model_validator

from registry.bundle import keys
from registry.bundle.manifest import Sha256
from registry.bundle.record import Record
from registry.errors import GateError, InputError

PolicyPath = str | os.PathLike[str]
_STAGES = ("Staging", "Production")
_MAX_FILE_BYTES = 2**16


class PolicyError(GateError):
    """A version does not meet a policy. An approval or another policy may lift this refusal."""


def _checked_target(target: str) -> str:
    if target.capitalize() in _STAGES:
        return target.capitalize()
    if not re.fullmatch(r"@[\w-]{1,255}", target) or re.fullmatch(r"(?i)@(latest|v\d+)", target):
        raise ValueError(f'{target[:100]!r} is not "Staging", "Production" or an alias such as "@champion"')
    return target


Name = Annotated[str, Field(min_length=1, max_length=256)]


class Policy(Record):
    """A rule that is not understood cannot be obeyed, so an unknown field is an error here."""

    model_config = ConfigDict(extra="forbid")

    applies_to: tuple[Annotated[str, AfterValidator(_checked_target)], ...] | None = None  # None is all of them
    approvals: int = Field(default=0, ge=0, strict=True)
    require: tuple[Name, ...] = ()  # the variants that must have passed
    max_drop: float | None = Field(default=None, ge=0, strict=True)
    max_slowdown: float | None = Field(default=None, ge=1, strict=True)
    models: tuple[Name, ...] | None = None  # the names that it admits; None is any
    manifests: tuple[Sha256, ...] | None = None  # the versions that it admits, by their pins; None is any
    approvers: dict[Name, str] = {}  # each one's public key

    @property
    def needs_promotion(self) -> bool:
        """Whether it has limits that no approval stands for."""
        return not self.approvals and (self.max_drop is not None or self.max_slowdown is not None)

    def covers(self, stage: str | None, alias: str | None) -> bool:
        if alias is None and stage not in _STAGES:
            return False
        return self.applies_to is None or (stage or f"@{alias}") in self.applies_to

    def describe(self) -> str:
        """One line of plain text."""
        rules = []
        if self.approvals:
            names = [f"{name} (key {keys.fingerprint(key)[:8]})" for name, key in self.approvers.items()]
            rules.append(f"{self.approvals} approval{'s' * (self.approvals > 1)} from {', '.join(names)}")
        if self.require:
            rules.append(f"{', '.join(self.require)} must have passed")
        if self.max_drop is not None:
            rules.append(f"max_drop={self.max_drop:g}")
        if self.max_slowdown is not None:
            rules.append(f"max_slowdown={self.max_slowdown:g}")
        if self.models is not None:
            rules.append(f"only the models {', '.join(self.models)}")
        if self.manifests is not None:
            rules.append(f"only the manifests {', '.join(pin[:8] for pin in self.manifests)}")
        targets = "every stage and alias" if self.applies_to is None else ", ".join(self.applies_to)
        return f"for {targets or 'nothing'}: {'; '.join(rules) or 'no rules'}"

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        owners: dict[str, str] = {}
        for name, key in self.approvers.items():
            if owners.setdefault(key, name) != name:
                raise ValueError(f"{owners[key]} and {name} have the same key, and one key counts once")
        if self.approvals > len(owners):
            raise ValueError(f"approvals is {self.approvals}, but [approvers] lists {len(owners)}")
        return self


def pinned_policy(path: PolicyPath | None = None) -> Policy | None:
    """The policy in the caller's file or, if there is none, in that of ORTSHIP_POLICY."""
    if path is None:
        path = os.environ.get("ORTSHIP_POLICY")
        if path is not None and not path.strip():
            raise InputError("ORTSHIP_POLICY is empty. Give it the path of a policy, or unset it.")
    return None if path is None else read_policy(path)


def read_policy(path: PolicyPath) -> Policy:
    """Read a TOML file, and the public keys that it names. Their paths start from its folder."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"A policy is the path of a TOML file, not a {type(path).__name__}.")
    document = _read_toml(Path(path))
    approvers = document.get("approvers", {})
    if not isinstance(approvers, dict):
        raise InputError(f'{path}: approvers is a table. Write [approvers], and below it lines like lead = "lead.pub".')
    for name, file in approvers.items():
        if not isinstance(file, str):
            raise InputError(f"{path}: the approver {name} needs the path of a public key. Rules go above [approvers].")
        approvers[name] = keys.read_public_key(Path(path).parent / file)
    document.setdefault("approvals", min(1, len(approvers)))
    try:
        return Policy.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].removeprefix("Value error, ").replace("valid tuple", "list, in square brackets")
        if first["type"] == "extra_forbidden":
            problem = f"there is no such rule. A policy has {', '.join(Policy.model_fields)}"
        if first["type"] == "string_pattern_mismatch":
            problem = "give each whole sha256, as in a version's tag ortship.manifest_sha256"
        place = f" at {first['loc'][0]}" if first["loc"] else ""
        raise InputError(f"The policy {path} is wrong{place}: {problem}.") from None


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as stream:
            data = stream.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise ValueError(f"it is over {_MAX_FILE_BYTES // 1024} KiB")
        return tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the policy {path}: {error.strerror}. Check its path.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"The policy {path} is not valid TOML: {error}.") from None
