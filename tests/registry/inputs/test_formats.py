"""The formats that data sets come in. The sample sentences are model-written."""

import json
import subprocess
import sys
import tracemalloc

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from registry.errors import InputError
from registry.inputs.images import find_images, read_class_folders
from registry.inputs.text.labelled import read_items, read_labelled
from registry.inputs.text.pairs import read_pairs
from registry.inputs.text.sentences import read_sentences

TEXTS = [f"The parcel came {days} days late, or so." for days in range(12)]
FRAME = pd.DataFrame({"text": TEXTS, "label": [0, 1] * 6})
BINARY = {"labels": ["NEGATIVE", "POSITIVE"], "activation": "softmax"}
NLI = {"labels": ["contradiction", "neutral", "entailment"], "activation": "softmax"}
TWO = {"labels": ["toxic", "insult"], "activation": "sigmoid"}


def labelled(path, options=BINARY, columns=None):
    return read_labelled(path, options, encoding=None, columns=columns)


def json_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def save_to_disk(folder, table):
    folder.mkdir()
    (folder / "state.json").write_text("{}")
    for shard in range(2):
        with pa.ipc.new_stream(folder / f"data-0000{shard}-of-00002.arrow", table.schema) as stream:
            stream.write_table(table.slice(6 * shard, 6))


WRITERS = {
    "a.parquet": FRAME.to_parquet,
    "a.feather": FRAME.to_feather,
    "a.xlsx": FRAME.to_excel,
    **dict.fromkeys(["a.csv.gz", "a.csv.zip", "a.csv.bz2", "a.csv.xz"], FRAME.to_csv),
    "a.jsonl.gz": lambda path: FRAME.to_json(path, orient="records", lines=True),
    **{
        f"{orient}.json": lambda path: FRAME.to_json(path, orient=path.stem)
        for orient in ("columns", "records", "split", "table", "index", "values")
    },
    "lists.json": lambda path: path.write_text(json.dumps(FRAME.to_dict("list"), indent=1)),
    "saved": lambda path: save_to_disk(path, pa.Table.from_pandas(FRAME)),
    "fasttext.txt": lambda path: path.write_text("".join(f"__label__{n} {text}\n" for text, n in FRAME.values)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_any_format_gives_the_same_examples(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert list(read_sentences(tmp_path / name).texts) == TEXTS
    read = labelled(tmp_path / name)
    assert (read.items, read.truths) == (TEXTS, [(0,), (1,)] * 6)


@pytest.mark.parametrize("name", ["a.parquet", "a.feather", "a.xlsx", "a.csv.gz", "a.csv.zip", "a.csv.xz"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="again"):
        read_sentences(path)


def test_a_sheet_of_notes_is_passed_over_but_two_of_data_are_refused(tmp_path):
    for name, other in (("a.xlsx", pd.DataFrame({"Notes": ["Checked in May."]})), ("b.xlsx", FRAME)):
        with pd.ExcelWriter(tmp_path / name) as workbook:
            other.to_excel(workbook, sheet_name="first"), FRAME.to_excel(workbook, sheet_name="second")
    assert labelled(tmp_path / "a.xlsx").items == TEXTS
    with pytest.raises(InputError, match="2 sheets"):
        labelled(tmp_path / "b.xlsx")


def test_parquet_streams_and_one_line_of_json_may_be_long(tmp_path):
    frame = pd.DataFrame({"text": [f"Row {index} " + "long " * 400 for index in range(10_000)]})
    frame.to_parquet(tmp_path / "a.parquet"), frame[:600].to_json(tmp_path / "a.json")
    assert read_sentences(tmp_path / "a.json").summary["sentences"] == 600
    tracemalloc.start()
    assert read_sentences(tmp_path / "a.parquet").summary["sentences"] == 10_000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000 * 2000 / 3


def test_text_formats_need_no_table_library(tmp_path):
    WRITERS["a.csv.gz"](tmp_path / "a.csv.gz")
    for name in ("a.jsonl.gz", "records.json", "split.json", "a.parquet", "a.xlsx"):
        WRITERS[name](tmp_path / name)
    code = """import sys; sys.modules.update(pandas=None, pyarrow=None, openpyxl=None)
from registry.inputs.text.sentences import read_sentences
for path in sys.argv[1:]:
    try: print(len(read_sentences(path).texts))
    except Exception as error: print(error)"""
    ran = subprocess.run([sys.executable, "-c", code, *sorted(tmp_path.iterdir())], capture_output=True, text=True)
    missing = '{} is not installed. In a clone of ortship, run: pip install ".[tables]"'.format
    assert ran.stdout.splitlines() == ["12", "12", missing("pyarrow"), missing("openpyxl"), "12", missing("pandas")]


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx", "a.parquet", "columns.json", "index.json", "split.json"])
def test_text_that_looks_like_a_gap_or_a_number_stays_as_it_is(tmp_path, name):
    texts = [*TEXTS, "NA", "None", "null", "nan", "007", "1e5", "Run this:\n```sh\nls\n```\n|---|\nand see."]
    frame, path = pd.DataFrame({"text": texts, "label": 1}), tmp_path / name
    writers = {".csv": frame.to_csv, ".xlsx": frame.to_excel, ".parquet": frame.to_parquet}
    writers.get(path.suffix, lambda path: frame.to_json(path, orient=path.stem))(path)
    assert labelled(path).items == texts


def test_json_by_columns_may_have_gaps_but_no_row_is_cut(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"id": {"0": "a", "1": "b", "2": "c"}, "text": {"2": 12, "0": 7}}))
    assert read_sentences(tmp_path / "a.json").texts == ("7", "12")
    for columns in (["text"], ["text", "text"]):
        (tmp_path / "a.json").write_text(json.dumps({"columns": columns, "data": [TEXTS[:2]]}))
        with pytest.raises(InputError, match="is no table"):
            read_sentences(tmp_path / "a.json")


@pytest.mark.parametrize(
    ("start", "form"),
    [
        ("-DOCSTART- -X- -X- O\n\n", "{word} NNP B-NP {tag}"),
        ("", "{word} {tag}"),
        ("", "{tag}\t{word}"),
        ("", "{word} NN"),
        ("# sent_id = 1\n", "{number}\t{word}\t{word}\tNOUN\t_\t_\t0\troot\t_\t_"),
    ],
)
def test_conll_gives_whole_sentences(tmp_path, start, form):
    for text in TEXTS:
        for number, word in enumerate(text.split(), 1):
            start += form.format(number=number, word=word, tag="B-DATE" if word == "days" else "O") + "\n"
        start += "\n"
    (tmp_path / "train.txt").write_text(start)
    assert list(read_sentences(tmp_path / "train.txt").texts) == TEXTS


def test_tokens_and_a_folder_of_documents(tmp_path):
    assert list(read_sentences(json_lines(tmp_path / "a", ({"tokens": t.split()} for t in TEXTS))).texts) == TEXTS
    (tmp_path / "mail").mkdir()
    (tmp_path / "mail/1.txt").write_text("Dear Ann,\nit came.\n")
    assert read_sentences(tmp_path / "mail").texts == ("Dear Ann,\nit came.",)


def test_a_key_may_change_its_case_but_not_its_name(tmp_path):
    for early in (3, 300):
        records = [{"text": TEXTS[0]}] * early + [{"Text": TEXTS[1]}]
        assert read_sentences(json_lines(tmp_path / "a.jsonl", records)).texts[early:] == (TEXTS[1],)
    with pytest.raises(InputError, match=r"Record 302 .* other keys"):
        read_sentences(json_lines(tmp_path / "a.jsonl", [*records, {"body": TEXTS[2]}]))


def test_a_labels_name_beats_its_index(tmp_path):
    names = NLI["labels"][::-1]
    rows = [{"premise": text, "hypothesis": TEXTS[0], "label": index % 3} for index, text in enumerate(TEXTS)]
    for column in ("label_text", "relation"):
        path = json_lines(tmp_path / "a.jsonl", (row | {column: names[row["label"]]} for row in rows))
        assert labelled(path, NLI).truths == [(2,), (1,), (0,)] * 4
    guessed = json_lines(tmp_path / "a.jsonl", (row | {"guess": names[row["label"] % 2]} for row in rows))
    assert labelled(guessed, NLI).truths == [(0,), (1,), (2,)] * 4

    rows[-1]["label"] = -1
    stored = {"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}}
    table = pa.Table.from_pylist(rows).replace_schema_metadata({"huggingface": json.dumps(stored)})
    parquet.write_table(table, tmp_path / "a.parquet")
    assert labelled(tmp_path / "a.parquet", NLI).truths == ([(2,), (1,), (0,)] * 4)[:-1]


@pytest.mark.parametrize(
    ("options", "fields", "truths"),
    [
        (BINARY, [{"sentiment": "neg"}, {"sentiment": "pos"}], [(0,), (1,)]),
        (BINARY, [{"label": False}, {"label": True}], [(0,), (1,)]),
        (BINARY, [{"label": [1, 0]}, {"label": [0, 1]}], [(0,), (1,)]),
        (BINARY, [{"category": "toys", "tone": "positive"}], [(1,)]),
        (TWO, [{"labels": [1, 0]}, {"labels": [0, 1]}, {"labels": [0.0, 0.0]}], [(0,), (1,), ()]),
        (TWO, [{"labels": [1, 0]}, {"labels": [1]}], [(0, 1), (1,)]),
        (TWO, [{"insult": 0, "toxic": 1}, {"insult": 1, "toxic": 1}], [(0,), (0, 1)]),
    ],
)
def test_labels_as_people_write_them(tmp_path, options, fields, truths):
    path = json_lines(tmp_path / "a.jsonl", ({"text": TEXTS[0]} | own for own in fields))
    assert labelled(path, options).truths == truths


@pytest.mark.parametrize(
    ("options", "labels"), [(BINARY, [-1, 1] * 6), (NLI, [-1, 0, *[1] * 10]), (BINARY, ["", 0, 1] + [1] * 9)]
)
def test_a_row_is_not_left_out_unless_it_surely_has_no_label(tmp_path, options, labels):
    (tmp_path / "a.tsv").write_text("".join(f"{text}\t{label}\n" for text, label in zip(TEXTS, labels, strict=True)))
    with pytest.raises(InputError, match=r"Line 1 .* has the label"):
        labelled(tmp_path / "a.tsv", options)


def test_a_retrievers_score_is_not_the_label(tmp_path):
    frame = pd.DataFrame({"query": TEXTS, "passage": TEXTS[::-1], "score": range(30, 18, -1), "label": [0, 1] * 6})
    frame.to_csv(tmp_path / "a.csv")
    assert [pair.score for pair in read_pairs(tmp_path / "a.csv").rows] == [0, 1] * 6
    frame.set_axis(["text1", "text2", "score", "label"], axis=1).to_csv(tmp_path / "a.csv")
    with pytest.raises(InputError, match="--eval-columns"):
        read_pairs(tmp_path / "a.csv")


def test_a_question_and_its_answer_are_a_pair_only_for_a_reranker(tmp_path):
    path = json_lines(tmp_path / "a.jsonl", [{"question": TEXTS[0], "answer": TEXTS[1]}])
    assert read_items(path, encoding=None, column=None, any_two=True)[0] == [(TEXTS[0], TEXTS[1])]
    with pytest.raises(InputError, match="--column"):
        read_items(path, encoding=None, column=None, any_two=False)


def pictures(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def test_links_are_followed_and_thumbnails_are_no_pictures(tmp_path):
    pictures(tmp_path, "set/cat/a.png", "set/cat/@eaDir/a.png/THUMB.jpg", "set/#recycle/c.png", "other/b.png")
    (tmp_path / "set/dog").symlink_to("../other")
    (tmp_path / "set/cat/up").symlink_to("../..")
    found = [tmp_path / "set/cat/a.png", tmp_path / "set/dog/b.png"]
    assert find_images(tmp_path / "set") == found
    assert read_class_folders(tmp_path / "set", ["dog", "cat"]).examples == [(found[0], (1,)), (found[1], (0,))]


@pytest.mark.parametrize(
    ("folders", "labels", "message"),
    [
        ("012", "123", "names none of the model's labels"),
        ("12", "abc", "may count from 1 or from 0"),
        ("0a", "abc", "both stand for 'a'"),
    ],
)
def test_numbered_folders_neither_merge_nor_shift(tmp_path, folders, labels, message):
    pictures(tmp_path, *(f"{name}/a.png" for name in folders))
    with pytest.raises(InputError, match=message):
        read_class_folders(tmp_path, list(labels))
