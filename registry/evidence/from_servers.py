"""Evidence that servers attach to a version, in tags."""

import json
import logging
from collections.abc import Mapping
from typing import ClassVar, Self

from registry.bundle import upgrade
from registry.bundle.record import Record
from registry.storage.reference import MANIFEST_TAG

log = logging.getLogger("ortship")

FORMAT = 1


class ServerEvidence(Record):
    """It holds counts and figures, never an input."""

    TAG_PREFIX: ClassVar[str]

    format: int
    manifest_sha256: str | None  # of the version that it is about, since tags can be copied between versions
    cpu: str
    measured_at: str

    @property
    def is_adverse(self) -> bool:
        """Whether it speaks against what was tried."""
        raise NotImplementedError

    def tag_key(self, report_id: str) -> str:
        """Each report has a tag of its own, so replicas overwrite nothing."""
        return self.TAG_PREFIX + report_id

    def replaces(self, stored: Self) -> bool:
        """Whether it is written over what its tag holds."""
        return True

    @classmethod
    def read_tags(cls, tags: Mapping[str, str]) -> dict[str, Self]:
        """The evidence about this version by its tag's stored key, oldest first."""
        found = {}
        for key, value in tags.items():
            evidence = cls._parse(key, value) if upgrade.current_tag_key(key).startswith(cls.TAG_PREFIX) else None
            if evidence is not None and evidence.manifest_sha256 == tags.get(MANIFEST_TAG):
                found[key] = evidence
        return dict(sorted(found.items(), key=lambda entry: entry[1].measured_at))

    @classmethod
    def _parse(cls, key: str, value: str) -> Self | None:
        try:
            if json.loads(value)["format"] == FORMAT:
                return cls.model_validate_json(value)
            log.warning("Ignoring the evidence in the tag %s, which has a newer format. Upgrade ortship.", key)
        except (ValueError, TypeError, KeyError, RecursionError):
            log.warning("Ignoring the tag %s, which does not hold a server's evidence. Delete it.", key)
        return None


def count_requests(count: int) -> str:
    return "1 request" if count == 1 else f"{count:,} requests"
