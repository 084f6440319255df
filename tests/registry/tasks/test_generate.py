"""The metric of the task generate, and the file that it is scored on."""

import pytest

from registry.errors import InputError
from registry.inputs.examples import DataFile
from registry.inputs.text.targets import read_targets
from registry.tasks.chrf import chrf

ROWS = [("Good morning, all.", "Guten Morgen allerseits."), ("Where is the station?", "Wo ist der Bahnhof?")]


@pytest.mark.parametrize(
    ("references", "hypotheses", "score"),
    [
        (["a b c"], ["abc"], 100),
        (["abc"], [""], 0),
        (["abc"], ["xyz"], 0),
        (["Guten Morgen allerseits.", "Ja", "猫が好き"], ["Guten Morgen, alle.", "Ja, gern doch", "猫"], 50.7468),
    ],
)
def test_chrf_gives_sacrebleus_scores(references, hypotheses, score):
    assert chrf(references, hypotheses) == pytest.approx(score, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "head", "line", "columns"),
    [
        ("a.jsonl", "", '{{"target": "{1}", "id": 1, "text": "{0}"}}', None),
        ("a.jsonl", "", '{{"translation": {{"de": "{1}", "en": "{0}"}}}}', "translation.en,translation.de"),
        ("a.csv", "summary,article\n", '"{1}","{0}"', None),
        ("a.tsv", "", "{0}\t{1}", None),
        ("a.tsv", "de\ten\n", "{1}\t{0}", "en,de"),
    ],
)
def test_examples_are_read_as_people_have_them(tmp_path, name, head, line, columns):
    (tmp_path / name).write_text(head + "\n".join(line.format(*row) for row in ROWS))
    assert read_targets(DataFile(tmp_path / name, columns=columns)).rows == ROWS


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        ("de\ten\nWo ist der Bahnhof?\tWhere is the station?\n", None, "TEXT,TARGET"),
        ("text\ttarget\n", None, "no examples"),
        ("text\ttarget\nWhere is the station?\t\n", None, "Line 2"),
        ("text\ttarget\nYes.\tJa.\n", "text,text", "each a column of its own"),
    ],
)
def test_an_unclear_file_is_refused(tmp_path, content, columns, message):
    (tmp_path / "a.tsv").write_text(content)
    with pytest.raises(InputError, match=message):
        read_targets(DataFile(tmp_path / "a.tsv", columns=columns))
