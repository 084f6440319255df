"""Scored sentence pairs from a file."""

import hashlib
import json
import re
from pathlib import Path
from typing import NamedTuple

from registry.errors import InputError
from registry.inputs.examples import DataFile, Examples
from registry.inputs.text.cells import is_number, mostly, number, number_or_flag
from registry.inputs.text.formats import read_table
from registry.inputs.text.source import EVAL
from registry.inputs.text.table import Column, Row, Table

MAX_PAIRS = 3000
_STEMS = ("sentence", "sent", "text", "question", "文")
FIRST_NAMES = {stem + mark for stem in _STEMS for mark in "1a"}
SECOND_NAMES = {stem + mark for stem in _STEMS for mark in "2b"}
_QUERY_NAMES, _DOCUMENT_NAMES = {"query", "question"}, {"document", "passage", "answer"}
_SCORE_NAMES = {"score", "similarity", "similarityscore", "relatednessscore", "スコア", "類似度"}
_LABEL_NAMES = {"label", "gold", "goldlabel", "isduplicate", "relevance", "relevant", "isrelevant", "grade", "rel"}
_KNOWN = FIRST_NAMES | SECOND_NAMES | _QUERY_NAMES | _DOCUMENT_NAMES | _SCORE_NAMES | _LABEL_NAMES
_SCORE_WORDS = r"score|\b(sim(ilarity)?|rating|match|related(ness)?|relevan(t|ce)|grade|label|gold)\b|スコア|類似|評価"
_COUNT_WORDS = r"\b(n|num|count|votes|std|var|variance|year|date|time)\b|数|者"
_MOST_GRADES = 6


class Pair(NamedTuple):
    first: str
    second: str
    score: float


class Pairs(Examples[Pair]):
    @property
    def texts(self) -> list[str]:
        return list(dict.fromkeys(text for pair in self.rows for text in pair[:2]))

    @property
    def identity(self) -> str:
        """The same for the same pairs, however the file spelled or ordered them."""
        rows = sorted((*sorted([pair.first, pair.second]), pair.score) for pair in self.rows)
        return "sha256:" + hashlib.sha256(json.dumps(rows).encode()).hexdigest()


def read_pairs(path: str | Path, *, encoding: str | None = None, columns: str | None = None) -> Pairs:
    table = read_table(DataFile(path, encoding, columns), _KNOWN, EVAL)
    texts = table.named(FIRST_NAMES) + table.named(SECOND_NAMES)
    if len(texts) != 2:
        texts = table.named(_QUERY_NAMES) + table.named(_DOCUMENT_NAMES)
    if len(texts) != 2 or not all(column.has_words for column in texts):
        texts = table.texts(2)
    first, second, scores = table.choose(sentence1=texts[:1], sentence2=texts[1:], score=_score_columns(table, texts))
    _check_one_notation(table, scores)

    def pair(row: Row) -> Pair:
        written = table.text(row, scores)
        score = number_or_flag(written)
        if score is None:
            raise InputError(f"{table.place(row)} has the score {written[:40]!r}, not a number. Correct or remove it.")
        return Pair(table.text(row, first), table.text(row, second), score)

    found = table.sampled(map(pair, table.rows), [first, second, scores], MAX_PAIRS, "pairs")
    if len(found.rows) < 3 or len({pair.score for pair in found.rows}) < 2:
        raise InputError(f"{table.path} has nothing to rank: it needs at least three pairs, and scores that differ.")
    return Pairs(tuple(found.rows), found.summary)


def _score_columns(table: Table, texts: list[Column]) -> list[Column]:
    others = [column for column in table.columns if column not in texts and not _counts_rows(column)]
    labels, scores = [column for column in table.named(_LABEL_NAMES) if column in others], table.named(_SCORE_NAMES)
    if labels and (not scores or table.named(_QUERY_NAMES)):  # Beside a query's label, a score is some retriever's.
        return labels
    if scores:
        return scores + [one for one in labels if mostly(one.values, lambda cell: number_or_flag(cell) is not None)]
    others = [column for column in others if column.values and not (column.has_words or column.is_id)]
    if table.has_header:
        return [column for column in others if _names_a_score(column.name)]
    return [column for column in others if not _are_ids(column.values)]


def _names_a_score(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[_\d]", " ", name).lower()
    return bool(re.search(_SCORE_WORDS, words, re.ASCII)) and not re.search(_COUNT_WORDS, words, re.ASCII)


def _counts_rows(column: Column) -> bool:
    """Whether the cells count up by one, further than a scale goes."""
    steps = {(number(cell) or 0) - at for at, cell in enumerate(column.values)}
    return len(column.values) > _MOST_GRADES and len(steps) == 1


def _are_ids(cells: list[str]) -> bool:
    """Whole numbers that never repeat, that rise as the numbers of groups do, or that lie beyond any scale."""
    if not all(cell.isdecimal() and len(cell) < 40 for cell in cells):
        return False
    values = list(map(int, cells))
    rising, distinct = values == sorted(values), len(set(values))
    return (rising and distinct > 2) or _MOST_GRADES < distinct == len(values) or min(values) > 100


def _check_one_notation(table: Table, scores: Column) -> None:
    """Scores rank rightly only if they are all written in one way."""
    cells = list(filter(is_number, scores.values))
    percent = [cell for cell in cells if cell.endswith(("%", "％"))]
    plain = [cell for cell in cells if cell not in percent and number(cell)]
    grouped = [cell for cell in cells if re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell)]
    large = [cell for cell in cells if "," not in cell and (number(cell) or 0) > 10]
    for some, others in ((percent, plain), (grouped, large)):
        if some and others:
            raise InputError(f"{table.path} has scores like {some[0]!r} and {others[0]!r}. Write them all in one way.")
