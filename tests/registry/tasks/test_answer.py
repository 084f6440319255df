"""The task `answer` over a graph that marks where "cat" starts an answer and "home" ends one, and its files."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import registry
from registry.errors import InputError
from registry.inputs.examples import DataFile
from registry.inputs.stream import from_file
from registry.inputs.text.questions import read_questions
from registry.tasks import answer
from registry.tasks.runner import Runner
from registry.tasks.texts import PREPROCESSING
from tests.support.task_bundles import WORDS, write_task_bundle

ROWS = [("Who sat?", "The cat sat on the mat.", ["The cat", "cat"]), ("Who ran?", "A dog ran far home.", ["A dog"])]


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    folder = tmp_path_factory.mktemp("answer") / "bundle"
    write_task_bundle(folder, "tag")
    loaded = registry.load(folder).runner
    logits = np.zeros((len(WORDS), 2), np.float32)
    logits[WORDS.index("cat"), 0] = logits[WORDS.index("home"), 1] = 9
    options = {"added_ids": [2, 3, 3], "cls_id": 2}
    return Runner.of_graph(
        lambda feeds: {"logits": logits[feeds["input_ids"]]}, loaded.signature, loaded.tokenizer, options=options
    )


@settings(max_examples=40)
@given(st.integers(0, 60), st.integers(0, 60), st.sampled_from(["", "cat home", "the cat sat on a mat"]))
def test_the_answer_is_found_anywhere_in_the_context_and_never_in_the_question(runner, before, after, question):
    context = "far " * before + "cat  home" + " the" * after
    found = answer.predict(runner, (question, context))
    assert found == {"answer": "cat  home", "start": 4 * before, "end": 4 * before + 9, "score": pytest.approx(1, 0.01)}


def test_a_context_of_any_length_is_read_whole(runner):
    context = "the" + " " * 600_000 + "cat home"
    assert answer.predict(runner, {"question": "a", "context": context})["start"] == 600_003
    assert answer.predict(runner, [("a", ""), ("a", " ")]) == [{"answer": "", "start": 0, "end": 0, "score": 0}] * 2
    assert answer.predict(runner, []) == []


@pytest.mark.parametrize(("options", "lengths"), [({}, [384, 384, 100 + 128 + 4]), ({"window": 900}, [736])])
def test_windows_are_those_that_squads_models_are_trained_on(runner, options, lengths):
    seen, tokenizer = [], replace(runner.tokenizer, text=runner.tokenizer.text.replace(max_length=1000))

    def run(feeds):
        seen.extend(feeds["attention_mask"].sum(axis=1))
        return runner.run(feeds)

    wide = Runner.of_graph(run, runner.signature, tokenizer, options=runner.options | options)
    answer.predict(wide, ("a", "far " * (380 + 252 + 100)))
    assert seen == lengths


def test_a_question_that_leaves_no_room_is_refused_unless_it_may_be_cut(runner):
    pair = ("the " * 40, "a dog ran far cat home")
    with pytest.raises(InputError, match=r"has 40 tokens.*truncate"):
        answer.predict(runner, [pair])
    assert answer.predict(runner, pair, truncate=True)["answer"] == "cat home"
    with pytest.raises(InputError, match=r"Item 1 .*\(question, context\)"):
        answer.predict(runner, [pair, {"question": "a"}])


@pytest.mark.parametrize("question", ["", "cat home"])
def test_the_gates_see_the_answer_that_callers_get(runner, question):
    pair = (question, "a cat ran home far")
    feeds = PREPROCESSING.feeds(runner, pair)
    [gated], [served] = answer.answers_in(runner.options, feeds, runner.run(feeds)), answer.answer(runner, [pair])
    assert (gated.end - gated.start, gated.score) == (3, served.score)
    moved = served._replace(end=5, score=served.score - 0.25)
    figures = {"agreement": 0.5, "score_error_mean": 0.125, "score_error_worst": 0.25}
    assert answer.compare([served, served], [served, moved]) == pytest.approx(figures)


def test_f1_counts_words_as_squad_does(runner):
    assert answer.word_f1("The Cat!", "a cat") == 1 and answer.word_f1("", "cat") == 0
    examples = [answer.Question("a", "the cat ran home", right) for right in (["dog", "cat ran home"], ["home"])]
    assert answer.metric(runner, examples) == {"f1": pytest.approx(75)}


def as_squad(rows):
    paragraphs = []
    for question, context, answers in rows:
        asked = {"id": "1", "question": question, "answers": [{"text": text, "answer_start": 0} for text in answers]}
        paragraphs.append({"context": context, "qas": [asked]})
    return {"version": "2.0", "data": [{"title": "Pets", "paragraphs": paragraphs}]}


@pytest.mark.parametrize("name", ["squad.json", "indented.json", "hub.jsonl", "table.csv"])
def test_questions_are_read_from_squad_and_from_tables(tmp_path, name):
    rows = [*ROWS, ("Who flew?", "Nobody here can fly.", [])]
    if name == "hub.jsonl":
        records = [{"context": row[1], "question": row[0], "answers": {"text": row[2]}} for row in rows]
        content = "\n".join(map(json.dumps, records))
    elif name == "table.csv":
        rows = [(question, context, answers[:1]) for question, context, answers in rows]
        content = "Question,Answer,Context\n" + "".join(f"{row[0]},{''.join(row[2])},{row[1]}\n" for row in rows)
    else:
        content = json.dumps(as_squad(rows), indent=2 if name == "indented.json" else None)
    (tmp_path / name).write_text(content)
    assert read_questions(DataFile(tmp_path / name)).rows == rows[:2]
    assert [one.item for one in from_file(DataFile(tmp_path / name), "pairs")] == [row[:2] for row in rows]


def test_a_file_with_no_answers_is_refused(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(as_squad([(question, context, []) for question, context, _ in ROWS])))
    with pytest.raises(InputError, match="needs the columns question, context, answer"):
        read_questions(DataFile(tmp_path / "a.json"))
