"""Hold a recipe to the library that its users know, from raw inputs to answers.

The recipe's module runs inside the code that will serve. Each variant is then held to that module.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from flows.tasks.pretrained.loading import reading
from registry.errors import ExportError
from registry.tensors import Feeds, Outputs, Run

OUTPUT = "logits"
_SAME_SCORE = 1e-4


def running(module: torch.nn.Module, output: str = OUTPUT) -> Run:
    def run(feeds: Feeds) -> Outputs:
        with torch.no_grad():
            return {output: module(**{name: torch.tensor(array) for name, array in feeds.items()}).numpy()}

    return run


def pipeline_answers(
    folder: Path, name: str, parts: Mapping[str, Any], items: Sequence[Any], **options: Any
) -> list[Any]:
    with reading(f"{name} pipeline", folder):
        pipeline = transformers.pipeline(name, device="cpu", **parts)
        return [pipeline([item], **options)[0] for item in items]


def check_same_answers(items: Sequence[Any], expected: Sequence[Any], actual: Sequence[Any]) -> None:
    """An answer is a list of dicts that each hold a score."""
    for item, want, got in zip(items, expected, actual, strict=True):
        if len(want) != len(got) or not all(map(_same, sorted(want, key=_identity), sorted(got, key=_identity))):
            raise ExportError(
                f"For {item!r:.80}, transformers answers {want[:3]} and ortship would answer {got[:3]}. "
                "Use `ortship export-module`, and prepare the inputs and read the outputs yourself."
            )


def _identity(part: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return sorted((key, value) for key, value in part.items() if key != "score")


def _same(want: Mapping[str, Any], got: Mapping[str, Any]) -> bool:
    near = abs(want["score"] - got["score"]) <= _SAME_SCORE * max(abs(want["score"]), 1)
    return near and _identity(want) == _identity(got)
