"""Read what earlier releases stored as if this one had. No other module knows formats 1 and 2.

Those held one graph, which becomes the graph `main`, and kept the task `flow` in fields of its own.
"""

from collections.abc import Mapping
from typing import Any

from registry.faults import is_host_fault
from registry.tensors import Array

Document = dict[str, Any]

_GRAPH = "main"
_FIELDS_OF_A_PART = ("model", "settings", "session_config", "candidates", "needs", "coverage")
_ONCE_VISIBLE = ("ortship.evidence.", "ortship.approval.", "ortship.shadow.", "ortship.audit.")


def manifest(old: Document) -> Document:
    """From format 1 or 2 to format 3."""
    new = {key: value for key, value in old.items() if key not in ("signature", "golden", "rollout")}
    golden, rollout = old.get("golden", []), old.get("rollout")
    new["format"] = 3
    new["task"] = old.get("task") or _task_of_format_1(old)
    new["graphs"] = {_GRAPH: {"signature": old["signature"], "golden": golden}}
    new["variants"] = {name: _variant(variant, rollout) for name, variant in old["variants"].items()}
    if rollout:
        new["task_options"] = rollout
        new["cases"] = _cases(golden)
    if new["task"] == "tag":
        new["task_options"] = {**old.get("task_options", {}), "by_token": True}
    return new


def attached(tag: Document) -> Document:
    """A tag of evidence, from format 1 to format 2. Any other comes back as it is."""
    return tag | {"format": 2, "evidence": _evidence(tag["evidence"])} if tag["format"] == 1 else tag


def current_tag_key(stored: str) -> str:
    """The key that a version's tag has today. Those that hold documents are now hidden from the version's page."""
    return f"mlflow.{stored}" if stored.startswith(_ONCE_VISIBLE) else stored


def version_tags(stored: Mapping[str, str]) -> dict[str, str]:
    """The tags under today's keys. Where both keys are stored, today's was written later."""
    earlier = {current_tag_key(key): value for key, value in stored.items()}
    return earlier | {key: value for key, value in stored.items() if key in earlier}


def case_in(tensors: Mapping[str, Array]) -> Document | None:
    """The case in a golden sample that starts a rollout, which held the state after each step."""
    steps = sum(key.startswith("state.") for key in tensors)
    if not steps:
        return None
    item = {key.removeprefix("input."): array for key, array in tensors.items() if key.startswith("input.")}
    answer: Document = {"states": [tensors[f"state.{step}"] for step in range(steps)]}
    if "unchunked" in tensors:
        answer["unchunked"] = tensors["unchunked"]
    return {"item": item, "answer": answer}


def _task_of_format_1(old: Document) -> str:
    if old.get("text"):
        return "embed"
    return "flow" if old.get("rollout") else "tensors"


def _variant(old: Document, rollout: Document | None) -> Document:
    new = dict(old)
    new["evidence"] = [_evidence(item) for item in old.get("evidence", ())]
    part = {field: new.pop(field) for field in _FIELDS_OF_A_PART if field in old}
    part["tolerance"] = old.get("tolerance", {})
    steps = new.pop("steps", None)
    if steps and rollout:
        part["only_values"] = {rollout.get("time", "t"): [step / steps for step in range(min(steps, 2**16))]}
    if old["kind"] != "checkpoint":
        new["parts"] = {_GRAPH: part}
    return new


def _evidence(old: Document) -> Document:
    new = dict(old)
    new["answer_ms"] = new.pop("rollout_ms", None)
    if old.get("rollout"):
        new["agreement"] = {"rollout_rel_l2": old["rollout"][-1]["rel_l2_worst"]}
    for field in ("rollout", "streaming", "shortcuts"):
        if not old.get(field):
            new.pop(field, None)
    # The first release recorded a broken host as a failure of the variant.
    if old["status"] == "failed" and is_host_fault(RuntimeError(*old.get("reasons", ()))):
        new["status"] = "unverified"
    return new


def _cases(golden: list[Document]) -> list[Document]:
    """Only the files say which samples start a rollout, so all are listed. The smallest that was replayed does."""
    replayed = [entry for entry in golden if entry.get("replay")]
    smallest = min(replayed, key=lambda entry: entry["file"]["size"], default=None)
    return [{"file": entry["file"], "replay": entry is smallest} for entry in golden]
