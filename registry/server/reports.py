"""Attach a server's evidence to a version: a tag, and a line on its page."""

import logging
import time
import uuid
from collections.abc import Callable

from registry.errors import AccessError, RegistryError
from registry.evidence.from_servers import ServerEvidence
from registry.operations.description import refresh
from registry.storage.opening import is_offline
from registry.storage.reference import Version, is_reference
from registry.storage.registered import open_version
from registry.storage.store import Store

log = logging.getLogger("ortship")

_MOST_TAGS = 32  # of one kind on one version; each restart of a shadow adds one
_RETRY_SECONDS = 30


class Report:
    """One tag, which is written again as its evidence grows."""

    def __init__(self, version: Version, evidence: Callable[[], ServerEvidence], quiet_seconds: float) -> None:
        self._version, self._evidence, self._quiet_seconds = version, evidence, quiet_seconds
        self._id = uuid.uuid4().hex[:12]
        self.unreported = False
        self._due_at = 0.0

    @property
    def is_due(self) -> bool:
        return self.unreported and time.monotonic() >= self._due_at

    def changed(self, *, urgent: bool = False) -> None:
        self.unreported = True
        if urgent:
            self._due_at = 0.0

    def attach(self, store: Store) -> None:
        self.unreported, self._due_at = False, time.monotonic() + self._quiet_seconds
        try:
            self._write(store, self._evidence())
        except Exception:
            self.unreported, self._due_at = True, time.monotonic() + _RETRY_SECONDS
            raise

    def _write(self, store: Store, evidence: ServerEvidence) -> None:
        """Of too many tags, the oldest that tell of no failure go."""
        name, number, reference = self._version.name, str(self._version.number), self._version.reference
        with store.calls(f"attaching evidence to {reference}", timeout=store.timeout, retries=0):
            own_key = evidence.tag_key(self._id)
            stored = evidence.read_tags(store.resolve(reference).tags).get(own_key)
            if stored is None or evidence.replaces(stored):
                store.client.set_model_version_tag(name, number, own_key, evidence.model_dump_json())
            version = store.resolve(reference)
            runs = evidence.read_tags(version.tags)
            for key in sorted(runs, key=lambda key: runs[key].is_adverse)[:-_MOST_TAGS]:
                store.client.delete_model_version_tag(name, number, key)
        bundle = open_version(store, reference, version)
        if not bundle.foreign:
            refresh(store, bundle)


class Reporter:
    """Sends the reports about the versions that a URI names. A folder has no registry to send them to."""

    def __init__(self, uri: str, kind: str) -> None:
        self.store = Store() if is_reference(uri) and not is_offline(None) else None
        self.reports: list[Report] = []
        self._kind = kind
        self._warned = False

    def send(self, *, everything: bool = False) -> None:
        for report in self.reports:
            if self.store is None or not (report.unreported if everything else report.is_due):
                continue
            try:
                report.attach(self.store)
            except AccessError as error:
                self.store = None
                log.warning("This server may not attach %s evidence, and goes on without: %s", self._kind, error)
            except (RegistryError, OSError) as error:
                if not self._warned:
                    log.warning("The %s evidence was not attached, and will be tried again: %s", self._kind, error)
                self._warned = True
