import pytest

from registry.errors import InputError
from registry.inputs.examples import DataFile
from registry.inputs.text.labelled import read_items, read_labelled, read_named_classes

ONE_OF = {"labels": ["NEGATIVE", "POSITIVE"], "activation": "softmax"}
SEVERAL = {"labels": ["rude", "spam", "off topic"], "activation": "sigmoid"}
TEXTS = ["It drags on and on.", "A joy from start to end.", "I would watch it again."]


def read(tmp_path, content, head=ONE_OF, columns=None):
    (tmp_path / "rows.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_labelled(tmp_path / "rows.csv", head, encoding=None, columns=columns)


@pytest.mark.parametrize(
    "form",
    [
        "{}\t0\n{}\t1\n{}\t1\n",
        "negative,{}\npositive,{}\npositive,{}\n",
        "\ufeffid;Label;Sentence\r\n0;0,0;{}\r\n1;1,0;{}\r\n2;1,0;{}\r\n",
        '{{"text": "{}", "label": 0}}\n{{"text": "{}", "label": "POSITIVE"}}\n{{"text": "{}", "label": 1}}\n',
    ],
)
def test_labels_come_by_name_or_by_index(tmp_path, form):
    labelled = read(tmp_path, form.format(*TEXTS))
    assert (labelled.items, labelled.truths) == (TEXTS, [(0,), (1,), (1,)])


def test_several_labels_pairs_and_labels_that_are_numbers(tmp_path):
    rows = f"text,labels\n{TEXTS[0]},spam; rude\n{TEXTS[1]},\n{TEXTS[2]},\"['off topic']\"\n"
    assert read(tmp_path, rows, SEVERAL).truths == [(0, 1), (), (2,)]
    assert read(tmp_path, f"hypothesis,premise,label\n{TEXTS[0]},{TEXTS[1]},1\n").items == [(TEXTS[1], TEXTS[0])]
    stars = {"labels": ["1", "2", "3"], "activation": "softmax"}
    assert read(tmp_path, f"text,label\n{TEXTS[0]},1\n{TEXTS[1]},3.0\n", stars).truths == [(0,), (2,)]


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ("text,label\n{},0\n{},-1\n{},1\n", "Line 3 .* has the label '-1'. Give one of the model's labels"),
        ("{},0,1\n{},1,1\n{},1,0\n", "not clear which"),
        ("{0},{1},0\n{1},{2},1\n{2},{0},1\n", "not clear which"),
        ("text,label\n{},0\n,1\n", "Line 3 .* nothing in column text"),
        ("text,label\n", "no rows"),
    ],
)
def test_what_is_unclear_is_refused(tmp_path, form, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, form.format(*TEXTS))


def test_two_columns_are_pairs_where_they_are_named_so(tmp_path):
    (tmp_path / "own.csv").write_text(f"passage,query\n{TEXTS[0]},{TEXTS[1]}\n")
    assert read_items(tmp_path / "own.csv", encoding=None, column=None, any_two=False)[0] == [(TEXTS[1], TEXTS[0])]
    (tmp_path / "own.txt").write_text("\n".join(TEXTS))
    assert list(read_items(tmp_path / "own.txt", encoding=None, column=None, any_two=True)[0]) == TEXTS


def test_classes_in_words_are_told_from_a_models_own_labels(tmp_path):
    def classes(*names):
        rows = "".join(
            f"{text},{name}\n" for text, name in zip(["It rained.", "We ate.", "He ran."], names, strict=True)
        )
        (tmp_path / "rows.csv").write_text(f"text,label\n{rows}")
        found = read_named_classes(DataFile(tmp_path / "rows.csv"), ["entailment", "neutral"])
        return found and [name for _, name in found.rows]

    assert classes("food", "sport", "Food") == ["food", "sport", "food"]
    assert classes(0, 1, 0) is classes("neutral", "Entailment", "neutral") is None
