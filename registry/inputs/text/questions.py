"""Questions with their contexts and right answers, from SQuAD's JSON or from any table."""

import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from registry.errors import InputError
from registry.inputs.examples import DataFile
from registry.inputs.text.cells import one_text, texts_of
from registry.inputs.text.scored import OPTION, EvalTable, Examples, open_eval

log = logging.getLogger("ortship")

MAX_QUESTIONS = 1000
QUESTION_NAMES, CONTEXT_NAMES = {"question", "query"}, {"context", "passage", "paragraph"}
_ANSWER_NAMES = {"answer", "answers", "answertext", "answers.text", "answer.text"}


class Question(NamedTuple):
    question: str
    context: str
    answers: Sequence[str]  # any of them is right


def read_questions(given: DataFile) -> Examples[Question]:
    file = open_eval(given, QUESTION_NAMES | CONTEXT_NAMES | _ANSWER_NAMES)
    table = file.table
    found = [[column] for column in file.asked] or [table.named(QUESTION_NAMES), table.named(CONTEXT_NAMES)]
    if not file.asked:  # Where no record has an answer, the list's own name is a column too.
        found.append([column for column in table.named(_ANSWER_NAMES) if table.values(column)])
    if list(map(len, found)) != [1, 1, 1]:
        raise InputError(
            f"{file.path} needs a column each of questions, contexts and answers, and it is not clear which they are "
            f"among {table.preview(table.columns)}. Name them question, context and answer, or pass {OPTION} "
            "QUESTION,CONTEXT,ANSWER."
        )
    columns = [column for [column] in found]
    return file.sampled(_questions(file, *columns), columns, MAX_QUESTIONS)


def _questions(file: EvalTable, question: int, context: int, answer: int) -> Iterator[Question]:
    """The task always gives an answer, so a question that has none is left out."""
    count = unanswered = 0
    for at, cells in file.table.rows:
        count += 1
        pair = [one_text((at, cells), column, file.path) for column in (question, context)]
        if not all(pair):
            raise InputError(f"Row {at} of {file.path} lacks its question or its context. Complete or remove it.")
        if answer < len(cells) and cells[answer]:
            yield Question(pair[0], pair[1], sorted(set(texts_of(cells[answer]))))
        else:
            unanswered += 1
    if unanswered == count:
        raise InputError(f"No question in {file.path} has an answer. Give a file with answers.")
    if unanswered:
        log.warning("Left out %d questions of %s that have no answer.", unanswered, file.path.name)
