"""Scored sentence pairs from a file."""

import hashlib
import itertools
import json
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from registry.errors import InputError
from registry.inputs.examples import DataFile
from registry.inputs.text.cells import NumberedRow, Table, mostly, number, number_or_flag, one_text
from registry.inputs.text.scored import OPTION, Examples, open_eval

MAX_PAIRS = 3000
_STEMS = ("sentence", "sent", "text", "question", "文")
FIRST_NAMES = {stem + mark for stem in _STEMS for mark in "1a"}
SECOND_NAMES = {stem + mark for stem in _STEMS for mark in "2b"}
_SCORE_NAMES = {"score", "similarity", "similarityscore", "relatednessscore", "スコア", "類似度"}
_LABEL_NAMES = {"label", "gold", "goldlabel", "isduplicate", "relevance", "relevant", "isrelevant", "grade", "rel"}
_SCORE_WORDS = re.compile(
    r"score|(?<![a-z])(sim(ilarity)?|rating|match|related(ness)?|relevan(t|ce)|grade|label|gold)(?![a-z])"
    r"|スコア|類似|評価",
    re.IGNORECASE,
)
_COUNT_WORDS = re.compile(
    r"(?<![a-z])(n|num|count|votes|std|var|variance|year|date|time)(?![a-z])|数|者", re.IGNORECASE
)
_QUERY_NAMES, _DOCUMENT_NAMES = {"query", "question"}, {"document", "passage", "answer"}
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
    names = FIRST_NAMES | SECOND_NAMES | _QUERY_NAMES | _DOCUMENT_NAMES | _SCORE_NAMES | _LABEL_NAMES
    file = open_eval(DataFile(path, encoding, columns), names)
    chosen = file.asked or _pair_columns(file.table, file.path)
    if len(set(chosen)) != 3:
        raise InputError(f"{OPTION} takes three columns, FIRST,SECOND,SCORE, not {columns!r}.")
    _check_one_notation(file.table, chosen[2], file.path)
    found = file.sampled((_pair(row, chosen, file.path) for row in file.table.rows), chosen, MAX_PAIRS, "pairs")
    if len(found.rows) < 3 or len({pair.score for pair in found.rows}) < 2:
        raise InputError(f"{file.path} has nothing to rank: it needs at least three pairs, and scores that differ.")
    return Pairs(tuple(found.rows), found.summary)


def _pair_columns(table: Table, path: Path) -> list[int]:
    texts = table.named(FIRST_NAMES) + table.named(SECOND_NAMES)
    if len(texts) != 2:
        texts = table.named(_QUERY_NAMES) + table.named(_DOCUMENT_NAMES)
    if len(texts) != 2 or not all(map(table.has_words, texts)):
        texts = table.text_columns(2)
    labels = [column for column in table.named(_LABEL_NAMES) if not _counts_rows(table.values(column))]
    scores = table.named(_SCORE_NAMES)
    if labels and (not scores or table.named(_QUERY_NAMES)):  # beside a query's label, a score is some retriever's
        scores = labels
    elif scores:
        scores += [c for c in labels if mostly(table.values(c), lambda cell: number_or_flag(cell) is not None)]
    else:
        scores = _score_columns(table, texts)
    if len(texts) != 2 or len(scores) != 1 or scores[0] in texts:
        raise InputError(
            f"{path} needs two columns of text and one of scores, and it is not clear which they are among "
            f"{table.preview(table.columns)}. Name them sentence1, sentence2 and score in a header, "
            f"or pass {OPTION} FIRST,SECOND,SCORE."
        )
    return texts + scores


def _score_columns(table: Table, texts: Sequence[int]) -> list[int]:
    """The columns that may be the score: by a word in their name, or else all that are neither text nor ids."""
    others = [column for column in table.columns if column not in texts and table.values(column)]
    if table.names:
        numeric = [column for column in others if table.holds_numbers(column) and not table.is_id(column)]
        return [c for c in numeric if _names_a_score(table.names[c]) and not _counts_rows(table.values(c))]
    numeric = [column for column in others if table.holds_numbers(column) and not _are_ids(table.values(column))]
    # A column such as "4/5" may be the real score.
    unclear = [c for c in others if not (table.holds_numbers(c) or table.has_words(c) or table.is_id(c))]
    return numeric + unclear if numeric else []


def _names_a_score(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return bool(_SCORE_WORDS.search(words)) and not _COUNT_WORDS.search(words)


def _counts_rows(cells: Sequence[str]) -> bool:
    """Whether the cells count up by one, further than a scale goes."""
    if len(cells) <= _MOST_GRADES or not all(cell.isdecimal() and len(cell) < 40 for cell in cells):
        return False
    return all(int(second) - int(first) == 1 for first, second in itertools.pairwise(cells))


def _are_ids(cells: Sequence[str]) -> bool:
    """Whole numbers that never repeat, that rise as the numbers of groups do, or that lie beyond any scale."""
    if not all(cell.isdecimal() and len(cell) < 40 for cell in cells):
        return False
    values = list(map(int, cells))
    rising, distinct = values == sorted(values), len(set(values))
    return (rising and distinct > 2) or _MOST_GRADES < distinct == len(values) or min(values) > 100


def _check_one_notation(table: Table, column: int, path: Path) -> None:
    """Scores rank rightly only if they are all written in one way."""
    cells = [cell for cell in table.values(column) if number(cell) is not None]
    percent = [cell for cell in cells if unicodedata.normalize("NFKC", cell).endswith("%")]
    grouped = [cell for cell in cells if re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell)]
    large = [cell for cell in cells if "," not in cell and (number(cell) or 0) > 10]
    plain = [cell for cell in cells if cell not in percent and number(cell)]
    for some, others in ((percent, plain), (grouped, large)):
        if some and others:
            raise InputError(f"{path} has scores like {some[0]!r} and like {others[0]!r}. Write them all in one way.")


def _pair(row: NumberedRow, columns: Sequence[int], path: Path) -> Pair:
    at = row[0]
    first, second, written = (one_text(row, column, path) for column in columns)
    if not (first and second):
        raise InputError(f"Line {at} of {path} lacks one of its two sentences. Complete or remove it.")
    score = number_or_flag(written)
    if score is None:
        raise InputError(f"Line {at} of {path} has the score {written[:40]!r}, not a number. Correct or remove it.")
    return Pair(first, second, score)
