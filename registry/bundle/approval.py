"""An approval: a signature in OpenSSF's model-signing format, and the version tags that hold it.

Reading one proves nothing. `trust` checks it.
"""

import base64
import contextlib
import hashlib
import json
import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from registry.bundle import keys, upgrade
from registry.bundle.record import Record

TAG_PREFIX = "mlflow.ortship.approval."
MLFLOW_NOTE = "registered_model_meta"  # older releases of MLflow write this file into each folder that they load
_TAG_KEY = re.compile(re.escape(TAG_PREFIX) + r"([0-9a-f]{8})\.([0-9]{1,4})")
_MAX_TAG_CHARACTERS = 5000  # the least that any MLflow store accepts
_MAX_BYTES = 8 * 2**20
_PAYLOAD_TYPE = "application/vnd.in-toto+json"
_PREDICATE_TYPE = "https://model_signing/signature/v1.0"


class Claim(Record):
    """What an approver signs."""

    model: str
    files: dict[str, str]  # the sha256 of every stored file, by path
    evidence: dict[str, str] = {}  # the tags of attached evidence that the approver was shown
    at: str
    reason: str = ""
    overrode: tuple[str, ...] = ()  # the objections that the approver set aside


@dataclass(frozen=True)
class Approval:
    key: str  # the public key that it says it was signed with
    payload: bytes  # an in-toto statement
    signature: bytes

    @property
    def message(self) -> bytes:
        return _message(self.payload)

    def claim(self) -> Claim | None:
        """None for a statement that is not an approval of ours."""
        try:
            statement = json.loads(self.payload)
            [subject], predicate = statement["subject"], statement["predicate"]
            if statement["predicateType"] != _PREDICATE_TYPE:
                return None
            files = {resource["name"]: resource["digest"] for resource in predicate["resources"]}
            return Claim(model=subject["name"], files=files, **predicate["ortship"])
        except (LookupError, TypeError, ValueError, RecursionError):
            return None

    def sigstore_bundle(self) -> dict[str, Any]:
        """The document that `model_signing verify` takes."""
        return {
            "mediaType": "application/vnd.dev.sigstore.bundle.v0.3+json",
            "verificationMaterial": {"publicKey": {"hint": keys.fingerprint(self.key)}, "tlogEntries": []},
            "dsseEnvelope": {
                "payload": _base64(self.payload),
                "payloadType": _PAYLOAD_TYPE,
                "signatures": [{"sig": _base64(self.signature), "keyid": ""}],
            },
        }

    def tags(self) -> dict[str, str]:
        """Mostly one tag. They are named after their content, so a write that is cut off spoils no earlier approval."""
        text = _base64(zlib.compress(b" ".join([self.key.encode(), base64.b64encode(self.signature), self.payload]), 9))
        name, tags = hashlib.sha256(text.encode()).hexdigest()[:8], {}
        for number, start in enumerate(range(0, len(text), _MAX_TAG_CHARACTERS), start=1):
            tags[f"{TAG_PREFIX}{name}.{number}"] = text[start : start + _MAX_TAG_CHARACTERS]
        return tags


def sign(claim: Claim, key: keys.PrivateKey) -> Approval:
    files = sorted(claim.files.items())
    root = hashlib.sha256(b"".join(bytes.fromhex(digest) for _, digest in files)).hexdigest()
    serialization = {"method": "files", "hash_type": "sha256", "allow_symlinks": False, "ignore_paths": [MLFLOW_NOTE]}
    statement = {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [{"name": claim.model, "digest": {"sha256": root}}],
        "predicateType": _PREDICATE_TYPE,
        "predicate": {
            "serialization": serialization,
            "resources": [{"name": path, "algorithm": "sha256", "digest": digest} for path, digest in files],
            "ortship": claim.model_dump(mode="json", exclude={"model", "files"}),
        },
    }
    payload = json.dumps(statement, separators=(",", ":")).encode()
    return Approval(key.public, payload, key.sign(_message(payload)))


def read_approvals(tags: Mapping[str, str]) -> Iterator[Approval]:
    """The approvals among a version's tags, less those that are damaged or unfinished."""
    pieces: dict[str, dict[int, str]] = {}
    for tag, value in upgrade.version_tags(tags).items():
        if match := _TAG_KEY.fullmatch(tag):
            pieces.setdefault(match[1], {})[int(match[2])] = value
    for _, numbered in sorted(pieces.items()):
        with contextlib.suppress(ValueError, zlib.error):
            yield _unpack("".join(numbered[number] for number in sorted(numbered)))


def _unpack(text: str) -> Approval:
    stream = zlib.decompressobj()
    data = stream.decompress(base64.b64decode(text, validate=True), _MAX_BYTES)
    if not stream.eof:
        raise ValueError("it is cut off, or too large")
    key, signature, payload = data.split(b" ", 2)
    return Approval(key.decode("ascii"), payload, base64.b64decode(signature))


def _message(payload: bytes) -> bytes:
    """What DSSE signs."""
    return f"DSSEv1 {len(_PAYLOAD_TYPE)} {_PAYLOAD_TYPE} {len(payload)} ".encode() + payload


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
