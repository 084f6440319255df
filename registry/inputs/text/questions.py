"""Questions with their contexts and right answers, from SQuAD's JSON or from any table."""

import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from registry.errors import InputError
from registry.inputs.examples import DataFile, Examples
from registry.inputs.text.cells import texts_of
from registry.inputs.text.formats import read_table
from registry.inputs.text.source import EVAL

log = logging.getLogger("ortship")

MAX_QUESTIONS = 1000
QUESTION_NAMES, CONTEXT_NAMES = {"question", "query"}, {"context", "passage", "paragraph"}
_ANSWER_NAMES = {"answer", "answers", "answertext", "answers.text", "answer.text"}


class Question(NamedTuple):
    question: str
    context: str
    answers: Sequence[str]  # any of them is right


def read_questions(given: DataFile) -> Examples[Question]:
    """The task always gives an answer, so a question that has none is left out."""
    table = read_table(given, QUESTION_NAMES | CONTEXT_NAMES | _ANSWER_NAMES, EVAL)
    # Where a record has no answer, the list's own name is a column too.
    answers = [column for column in table.named(_ANSWER_NAMES) if column.values]
    columns = table.choose(question=table.named(QUESTION_NAMES), context=table.named(CONTEXT_NAMES), answer=answers)

    def questions() -> Iterator[Question]:
        unanswered = 0
        for row in table.rows:
            question, context = (table.text(row, column) for column in columns[:2])
            if answer := columns[2].cell(row):
                yield Question(question, context, sorted(set(texts_of(answer))))
            else:
                unanswered += 1
        if unanswered:
            log.warning("Left out %d questions of %s that have no answer.", unanswered, table.path.name)

    found = table.sampled(questions(), columns, MAX_QUESTIONS)
    if not found.rows:
        raise InputError(f"No question in {table.path} has an answer. Give a file with answers.")
    return found
