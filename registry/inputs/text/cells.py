"""What a cell holds. Whatever the format, a cell is text, so "007" and "NA" stay as they were written."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

_SURROGATE = re.compile("[\ud800-\udfff]")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)


class Several(str):
    """A cell with several texts, such as the messages of one chat."""

    texts: Sequence[str]

    def __new__(cls, texts: Sequence[str]) -> "Several":
        cell = super().__new__(cls, "; ".join(texts))
        cell.texts = texts
        return cell


def cell_of(values: Iterable[Any]) -> str:
    """None and NaN mark a gap, and bytes are no text."""
    present = (value for value in values if value is not None and value == value and not isinstance(value, bytes))
    texts = [text for value in present if (text := clean(str(value)))]
    return Several(texts) if len(texts) > 1 else "".join(texts)


def texts_of(cell: str) -> Sequence[str]:
    return cell.texts if isinstance(cell, Several) else [cell]


def clean(cell: str) -> str:
    if not cell.isascii():
        cell = unicodedata.normalize("NFC", _SURROGATE.sub("\ufffd", cell).replace("\xa0", " "))
    return cell.strip()


def key(name: str) -> str:
    """One spelling for "Sentence 1", "sentence_1" and "SENTENCE1"."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())


def number(cell: str) -> float | None:
    text = unicodedata.normalize("NFKC", cell[:64]).strip().replace("\u2212", "-").removesuffix("%").rstrip()
    value = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else math.nan
    return value if math.isfinite(value) else None


def is_number(cell: str) -> bool:
    return number(cell) is not None


def number_or_flag(cell: str) -> float | None:
    return {"true": 1.0, "false": 0.0}.get(cell.lower(), number(cell))


def is_label(cell: str) -> bool:
    """Whether a cell could be a name or a category, and is no sentence."""
    wide = sum(unicodedata.east_asian_width(character) == "W" for character in cell[:41])
    return len(cell) + 4 * wide <= 40 and len(cell.split()) <= 3 and not cell.endswith(tuple(".!?。！？"))


def mostly(cells: Sequence[str], test: Callable[[str], Any], share: float = 0.5) -> bool:
    return sum(bool(test(cell)) for cell in cells) > share * len(cells)
