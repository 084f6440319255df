"""Sentences from a file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Sentences:
    name: str
    texts: tuple[str, ...]
    summary: dict[str, Any]


def read_sentences(path: str | Path) -> Sentences:
    texts = tuple(filter(None, map(str.strip, Path(path).read_text(encoding="utf-8-sig").splitlines())))
    return Sentences(Path(path).name, texts, {"encoding": "utf-8", "sentences": len(texts), "first": texts[0]})


def built_in_sentences() -> Sentences:
    return read_sentences(Path(__file__).with_name("built_in.txt"))
