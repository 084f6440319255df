"""A bundle opened for reading, from the registry through the cache or from a folder. Gates are the loader's job."""

from __future__ import annotations

import contextlib
import functools
import os
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from registry.bundle import trust
from registry.bundle.files import is_intact
from registry.bundle.manifest import File, Manifest
from registry.bundle.onnx_scan import side_files
from registry.bundle.policy import Policy, PolicyError, pinned_policy
from registry.errors import BundleError, GateError, NotFoundError
from registry.storage.held import HeldFiles
from registry.storage.private_copy import PrivateCopy
from registry.storage.reference import Reference, Version
from registry.storage.store import Store

Uri = str | os.PathLike[str] | Reference


class Cached(Protocol):
    """The files of a registered version: a folder in the cache, and the store that fills it."""

    store: Store

    def manifest(self) -> bytes: ...
    def download_manifest(self) -> bytes: ...
    def add(self, files: Sequence[File]) -> None: ...
    def check_stored(self, file: File) -> None: ...
    def reopener(self) -> Callable[[], Bundle]: ...


@dataclass(frozen=True, eq=False)
class Bundle:
    label: str  # for messages: "models:/student@champion (version 7)"
    registered: Version
    manifest: Manifest  # with the attached evidence
    root: Path
    cached: Cached | None = None  # None for a folder
    foreign: bool = False  # not exported by ortship, so the manifest is one that we made up and holds no evidence
    stale: bool = False  # the last good version from the cache, which the registry has not confirmed
    pulled: tuple[str, ...] = ()  # the variants that `ortship pull` took into a folder
    held: HeldFiles | None = None  # for a folder
    pin: str | None = None  # the sha256 that the manifest's bytes were found to have; None if it is foreign
    exported: Manifest | None = None  # the manifest without the attached evidence
    policy: Policy | None = None  # the pinned one that it was found to meet
    private: PrivateCopy | None = None  # where its files are opened under that policy

    @property
    def name(self) -> str:
        return self.registered.name

    @property
    def version(self) -> int:
        return self.registered.number

    @property
    def tags(self) -> Mapping[str, str]:
        return self.registered.tags

    @property
    def served_root(self) -> Path:
        """Where a load finds the files that it has fetched."""
        return self.private.root if self.private else self.root

    def fetch(self, files: Iterable[File]) -> Path:
        """A folder in which these files lie, each checked now. It stays whole for as long as the bundle is held."""
        files = list(files)
        with naming(self.label):
            root = self._whole_root() if self.held and all(map(self.held.has, files)) else self.root
            is_at_hand = self.private.take if self.private else is_intact
            lacking = [file for file in files if not is_at_hand(root, file)]
            if lacking and self.cached is None:
                raise _folder_fault(root, lacking[0])
            if lacking and self.cached is not None:
                self.cached.add(lacking)
            for file in lacking:
                if self.private and not self.private.take(root, file):
                    raise BundleError(f"{file.path} changed in the cache during the load. Check who can write to it.")
            opened = self.private.root if self.private else root
            self._check_side_files(opened, {file.path for file in files})
            if self.held and root == self.root:
                self.held.hold(files)
        return opened

    def check_stored(self, files: Iterable[File] | None = None) -> None:
        """Hash the store's own copy of the files, by default all of them; the cache may hold a better one."""
        files = self.manifest.files if files is None else files
        if self.cached is None:
            self.fetch(files)
            return
        with naming(self.label):
            if not self.foreign:
                self.cached.download_manifest()
            for file in files:
                self.cached.check_stored(file)

    def require_passed(self) -> None:
        """Raise unless the version may be served. MLflow cannot veto a promotion made in its UI, so loaders ask."""
        onnx = self.manifest.variants["onnx"]
        if not self.manifest.passed and not self.foreign:
            state = f"{onnx.status} ({onnx.reason})" if onnx.reason else onnx.status
            raise GateError(
                f"{self.label}: its onnx variant is {state}, so it is not served. "
                "Promote another version or export again."
            )

    def approvals(self, policy: Policy | None) -> list[trust.Verified]:
        return trust.verified(policy, self.name, self.pin, self.tags)

    def require_meets(self, policy: Policy, which: str, approvals: Sequence[trust.Verified] | None = None) -> None:
        """Raise unless the version has the approvals and the variants that a policy asks for."""
        approvers = trust.names(self.approvals(policy) if approvals is None else approvals)
        if lacks := trust.shortfalls(policy, self.name, self.pin, self.manifest, approvers):
            advice = self.how_to_approve if len(approvers) < policy.approvals else "Promote a version that does."
            raise PolicyError(f"{self.label} does not meet {which}: {'; '.join(lacks)}. {advice}")

    @property
    def how_to_approve(self) -> str:
        if self.foreign:
            return "ortship did not export it, so it cannot be approved. Export it first."
        if not self.version:
            return "Approvals lie in the registry, and come into a folder with `ortship pull`."
        command = f"ortship approve {shlex.quote(self.name)} {self.version} --key KEY.pem"
        return f"Run `{command}`, then `ortship pull` again." if self.pulled else f"To approve it: {command}"

    def under(self, policy: Policy, asked: Reference | None = None) -> Bundle:
        """The bundle as a pinned policy lets it be served: approved, and with no evidence that nobody signed.

        Only `asked` is the caller's own word. The name, the tags and the mark `foreign` are anybody's.
        """
        if asked and (self.name != asked.name or asked.version not in (None, self.version)):
            raise PolicyError(
                f"{asked} led to version {self.version} of {self.name}, which the pinned policy does not accept in "
                "its place. Check who can write to the registry and the cache."
            )
        if self.pin is None or self.exported is None:
            raise PolicyError(
                f"{self.label} was not exported by ortship, so it has no evidence and cannot meet the pinned policy. "
                "Load a version that ortship exported."
            )
        approvals = self.approvals(policy)
        manifest = trust.with_signed_evidence(self.exported, policy, approvals, self.tags)
        trusted = replace(self, manifest=manifest, policy=policy, private=PrivateCopy())
        trusted.require_meets(policy, "the pinned policy", approvals)
        return trusted

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process finds the version in its own cache, or fetches it."""
        if self.cached is not None:
            return _unpickle, (self.cached.reopener(), self.policy)
        known = {field: getattr(self, field) for field in ("label", "registered", "manifest", "foreign", "exported")}
        return _unpickle, (functools.partial(Bundle, root=self._whole_root(), pin=self.pin, **known), self.policy)

    def _whole_root(self) -> Path:
        """The folder, or a copy of what we used from it if a pull has replaced that since."""
        return self.held.restore() if self.held and self.held.replaced() else self.root

    def _check_side_files(self, root: Path, fetched: set[str]) -> None:
        for variant in self.manifest.variants.values():
            if variant.kind not in ("onnx", "engine"):
                continue
            listed = {file.path for file in variant.files}
            for part in variant.parts.values():
                if part.model in fetched and (unlisted := side_files(root, str(part.model)) - listed):
                    raise BundleError(f"{part.model} refers to {min(unlisted)}, which is not among its files.")


class AbsentFileError(NotFoundError):
    """A file that is not at hand and cannot be fetched. Another variant may be."""


@contextlib.contextmanager
def naming(label: str) -> Iterator[None]:
    """Say which bundle a fault is in."""
    try:
        yield
    except (BundleError, GateError, AbsentFileError) as error:
        if not str(error).startswith(label):
            error.args = (f"{label}: {error}",)
        raise


def _unpickle(reopen: Callable[[], Bundle], policy: Policy | None) -> Bundle:
    """The sender's pinned policy holds here too. If it had none, this process's does."""
    policy = policy or pinned_policy()
    return reopen().under(policy) if policy else reopen()


def _folder_fault(root: Path, file: File) -> Exception:
    if not os.path.lexists(root / file.path):
        return AbsentFileError(f"{file.path} is not in the folder. Run `ortship pull` again.")
    if not os.access(root / file.path, os.R_OK):
        return BundleError(f"{file.path} cannot be read. Check its permissions.")
    return BundleError(f"{file.path} does not match its recorded sha256. It changed on disk; run `ortship pull` again.")
