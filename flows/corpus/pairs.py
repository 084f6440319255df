"""Scored sentence pairs from a file."""

from typing import Any

Pairs = Any


def read_pairs(path: Any) -> Any:
    raise NotImplementedError
