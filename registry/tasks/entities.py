"""Group tokens into words, and the labels of words into entities, in any of the usual schemes."""

import re
import string
import unicodedata
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

OUTSIDE = "O"
# A label's mark says where in its entity a word lies: begin, inside or middle, end or last, single, unit or whole.
_MARKED = (re.compile("(?P<mark>[BIMELSUW])[-_](?P<kind>.+)"), re.compile("(?P<kind>.+)-(?P<mark>[BIMELSU])"))
_OPENING, _CLOSING = frozenset("BSUW"), frozenset("ELSUW")
_UNSPACED_SCRIPTS = ("THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN", "HALFWIDTH")  # besides those with wide characters


class WordSpan(NamedTuple):
    kind: str
    first: int
    last: int


def joins_a_word(character: str) -> bool:
    """Spaces and punctuation part words, as in BERT. In a script with no spaces, each token is a word of its own."""
    if character.isascii():
        return not (character.isspace() or character in string.punctuation)
    if unicodedata.category(character)[0] in "PZ" or unicodedata.east_asian_width(character) == "W":
        return False
    return not unicodedata.name(character, "").startswith(_UNSPACED_SCRIPTS)


def is_plain_bio(labels: Sequence[str]) -> bool:
    """Whether the only marks are "B-" and "I-"."""
    return all(label.startswith(("B-", "I-")) or not _parse(label)[0] for label in labels)


def spans_of(labels: Sequence[str]) -> list[WordSpan]:
    """Group words by their labels: one joins its neighbour of the same kind, unless a mark parts them."""
    parsed = {label: _parse(label) for label in set(labels)}
    spans: list[WordSpan] = []
    open_kind = None
    for index, label in enumerate(labels):
        mark, kind = parsed[label]
        if kind == open_kind and mark not in _OPENING:
            spans[-1] = spans[-1]._replace(last=index)
        else:
            spans.append(WordSpan(kind_of(label), index, index))
        open_kind = None if mark in _CLOSING else kind
    return [span for span in spans if span.kind != OUTSIDE]


def entity_f1(first: Collection[Hashable], second: Collection[Hashable]) -> float:
    """The share of all entities that both sides found. It is 1 where neither found any."""
    first, second = set(first), set(second)
    total = len(first) + len(second)
    return 2 * len(first & second) / total if total else 1.0


def _parse(label: str) -> tuple[str, str]:
    """A label's mark, which may be empty, and the rest of it."""
    for pattern in _MARKED:
        if found := pattern.fullmatch(label):
            return found["mark"], found["kind"]
    return "", label


def kind_of(label: str) -> str:
    mark, kind = _parse(label)
    return kind if mark else label.split("-", 1)[-1]  # as in transformers
