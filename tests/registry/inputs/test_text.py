"""Text files as people have them. The sample sentences are model-written."""

import csv
import gzip
import io
import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flows.progress import log
from registry.errors import InputError
from registry.inputs.text.pairs import Pair, read_pairs
from registry.inputs.text.sentences import MAX_SENTENCES, built_in_sentences, read_sentences
from registry.inputs.text.source import MAX_LINE

ENGLISH = (
    "The café opens at nine.",
    "We walked home, slowly, in the rain.",
    '"Stop," she said.',
    "It’s cold; bring a coat.",
    "Nobody saw the train leave.",
    "The bill came to £12.",
)
JAPANESE = (
    "猫が窓辺で眠っている。",
    "明日の会議は午後三時からです。",
    "上の棚に表があります。",
    "ソフトを更新しました。",
)
RUSSIAN = ("Поезд отправляется с третьего пути.", "Зимой здесь темнеет очень рано.", "Я не могу войти в кабинет.")
POLISH = ("Proszę zamknąć okno, bo robi się zimno.", "Wczoraj poszliśmy do kina.", "Czy możesz mi pomóc?")
PAIRS = tuple(Pair(ENGLISH[index], ENGLISH[index - 1], score) for index, score in enumerate([4.5, 0.0, 2.25, 5.0, 1.0]))


@pytest.fixture
def save(tmp_path):
    def write(content, name="sample.txt", encoding="utf-8"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        return tmp_path / name

    return write


def delimited(rows, separator=",", **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator, **dialect).writerows(rows)
    return buffer.getvalue()


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("sentences", "encoding"),
    [
        *((ENGLISH, name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")),
        *((JAPANESE, name) for name in ("utf-16-le", "utf-16-be", "utf-32-le", "cp932", "euc_jp", "iso2022_jp")),
        (("wells’ other series include nbc’s er",), "cp1252"),
        (RUSSIAN, "cp1251"),
        (RUSSIAN, "utf-16-le"),
        (POLISH, "cp1250"),
    ],
)
def test_any_encoding_and_line_ending_gives_the_same_sentences(save, sentences, encoding, ending):
    path = save(ending + (" " + ending * 2).join(sentences), encoding=encoding)
    read = read_sentences(path)
    assert read.texts == sentences
    assert read.summary["sentences"] == len(sentences) and sentences[0] not in str(read.summary)
    assert sentences[0] in path.read_bytes().decode(read.summary["encoding"])


def test_a_legacy_encoding_is_found_among_much_ascii(save):
    read = read_sentences(save("plain line of text\n" * 2000 + "\n".join(JAPANESE), encoding="cp932"))
    assert read.summary["encoding"] == "cp932"


def test_a_legacy_encoding_far_below_the_ascii_is_refused_with_its_line(save):
    path = save("plain line of text\n" * 5000 + "\n".join(JAPANESE), encoding="cp932")
    with pytest.raises(InputError, match=r"line 5001.*--encoding"):
        read_sentences(path)
    assert read_sentences(path, encoding="cp932").summary["sentences"] == 5004


@pytest.mark.parametrize("line", ["BMW makes cars.", "ID3 tags name a song.", "Write ~{ab~} for a group."])
def test_plain_text_is_not_taken_for_another_format(save, line):
    assert read_sentences(save(line)).texts == (line,)


def test_windows_japanese_keeps_its_backslashes(save):
    sentences = (*JAPANESE, "保存先は C:\\data~1 です。")
    assert read_sentences(save("\n".join(sentences), encoding="cp932")).texts == sentences


def test_a_detected_encoding_is_logged_with_the_option_that_settles_it(save, caplog, monkeypatch):
    sentences = ("Der Zug nach Hamburg fällt heute aus.", "Könnten Sie mir die Größe nennen?", "Die Tulpen blühen.")
    path = save("\n".join(sentences), encoding="cp850")
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    with caplog.at_level("INFO", log.name):
        taken = read_sentences(path).summary["encoding"]
    assert f"as {taken}; --encoding" in caplog.text and "Zug" not in caplog.text
    assert read_sentences(path, encoding="CP850").texts == sentences


NUMBERED = [[index, text] for index, text in enumerate(ENGLISH)]
LAYOUTS = {
    "header.csv": delimited([["id", "text"], *NUMBERED]),
    "no-header.csv": delimited(NUMBERED),
    "unknown-header.csv": delimited([["Nr", "Kommentar"], *NUMBERED], ";"),
    "pandas.csv": delimited([["", "review"], *NUMBERED]),
    "pandas-long-name.csv": delimited([["", "What the customer wrote"], *NUMBERED]),
    "title.csv": "Sample export\r\n\r\n" + delimited([["ID", " Text "], *NUMBERED], ";"),
    "padded-title.csv": "Sample export;\n;\n" + delimited([["Nr", "Kommentar"], *NUMBERED], ";") + ";\n",
    "excel-hint.csv": "sep=|\n" + delimited([["id", "sentence"], *NUMBERED], "|", quoting=csv.QUOTE_ALL),
    "categories.csv": delimited([[text, "good news", "2024-05-01"] for text in ENGLISH]),
    "one-column.csv": delimited([["text"], *([text] for text in ENGLISH)]),
    "one-unquoted-column.csv": "\n".join(["Review", *ENGLISH]),
    "lines.csv": "\n".join(ENGLISH),
    "unquoted.tsv": "".join(f"{text}\t{index}\n" for index, text in NUMBERED),
    "excel-unicode.txt": delimited([["id", "text"], *NUMBERED], "\t"),
    "misnamed.txt": delimited([["id", "text"], *NUMBERED]),
    "nul-padded.txt": "".join(text + "\0\0\n" for text in ENGLISH),
    "records.jsonl": json_lines({"id": index, "text": text, "note": "Checked twice."} for index, text in NUMBERED),
    "unknown-key.jsonl": json_lines({"url": "https://example.org/a", "body": text} for text in ENGLISH),
    "gaps.jsonl": json_lines([{"text": None}, {"id": 1}, *({"text": text} for text in ENGLISH)]),
    "strings.jsonl": json_lines(ENGLISH),
    "misnamed-json.txt": json_lines({"text": text} for text in ENGLISH),
    "object.json": json.dumps({"version": "1.0", "data": [{"text": text} for text in ENGLISH]}, indent=1),
    "array.json": json.dumps([{"text": text} for text in ENGLISH], indent=1),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_any_layout_gives_the_same_sentences(save, name):
    assert read_sentences(save(LAYOUTS[name], name)).texts == ENGLISH


def test_lines_that_only_look_like_a_table_stay_whole(save):
    sentences = ("Text, please", "Yes, I think so.", "Fine by me.", "It rained all day.", "Nobody came.")
    assert read_sentences(save("\n".join(sentences))).texts == sentences
    commas = ("Well, it rained.", "Sadly, nobody came.", "Later, we left.")
    assert read_sentences(save("\n".join(commas))).texts == commas


def test_several_text_columns_name_the_option_that_settles_it(save):
    path = save(delimited([["question", "Long answer"], *(pair[:2] for pair in PAIRS)]), "faq.csv")
    with pytest.raises(InputError, match=r"several columns.*question.*Long answer.*--column"):
        read_sentences(path)
    answers = tuple(pair.second for pair in PAIRS)
    assert read_sentences(path, column="long_answer").texts == read_sentences(path, column="2").texts == answers
    assert read_sentences(path, column="question,2").summary["sentences"] == 2 * len(PAIRS)
    with pytest.raises(InputError, match=r"no column 'reply'.*question"):
        read_sentences(path, column="reply")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "is empty"),
        ("a.txt", b"\xef\xbb\xbf\r\n \n", "is empty"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        ("a.txt", gzip.compress(b"One sentence.\n", mtime=0)[:-9], "cut short"),
        ("a.csv", b"PK\x03\x04\x14\x00", "damaged"),
        ("a.txt", b"<!DOCTYPE html>\n<title>Not found</title>", "web page"),
        ("a.txt", bytes(range(256)) * 8, "binary data"),
        ("a.txt", "\n".join(JAPANESE).encode()[:-1], r"not valid utf-8 \(line 4\)"),
        ("a.txt", "\n".join(ENGLISH).encode() + b"\nThe caf\xe9.", r"not valid utf-8 \(line 7\).*--encoding"),
        ("a.txt", "\n".join(ENGLISH).encode("utf-16")[:-1], "not valid utf-16"),
        ("a.csv", b"id,text\n", "header and no rows"),
        ("a.csv", b"1,2\n3,4\n5,6\n", "no column of text"),
        ("a.csv", b"id,text\n1,Fine as it is.\n2,Cut here, and lost.\n", "Line 3 .* 3 fields"),
        ("a.csv", b"id,text,tag\n1,Fine as it is.,\n2,Cut here, and lost.,\n3,Also fine.,new\n", "Line 3 .* 4 fields"),
        ("a.csv", b"text,tag,by\nFine as it is.,,\nAlso fine.,new,\nCut here, and lost.,,\n", "Line 4 .* 4 fields"),
        ("a.csv", b'id,text\n1,"Never closed.\n2,Swallowed.\n', "line 2 .* malformed"),
        ("a.jsonl", b'{"text": "Whole."}\n{"text": "Cut', "Line 2 .* not valid JSON"),
        ("a.txt", b"x" * (MAX_LINE + 1), "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_for_what_it_is(save, name, content, message):
    with pytest.raises(InputError, match=message):
        read_sentences(save(content, name))


def test_a_wrong_path_or_encoding_is_refused(save, tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        read_sentences(tmp_path / "absent.txt")
    with pytest.raises(InputError, match="is a folder"):
        read_sentences(tmp_path)
    with pytest.raises(InputError, match="'hex' is not an encoding"):
        read_sentences(save("Text."), encoding="hex")


def test_a_large_corpus_is_sampled_evenly_without_being_held(save):
    path = save("".join(f"Sentence {index} " + "long " * 200 + "\n" for index in range(20_000)))
    tracemalloc.start()
    read = read_sentences(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 4
    assert (read.summary["sentences"], len(read.texts)) == (20_000, MAX_SENTENCES)
    assert 400 < sum(int(text.split()[1]) >= 10_000 for text in read.texts) < 620
    assert read_sentences(path).texts == read.texts


words = st.text(st.sampled_from('abcé猫,;|\t"\n'), min_size=1, max_size=6)
sentences = st.lists(words, min_size=4, max_size=6).map(lambda parts: "The " + " ".join(parts) + ".")


@given(st.lists(sentences, min_size=1, max_size=8), st.sampled_from(",;|\t"), st.sampled_from(["utf-8", "utf-16"]))
def test_whatever_a_csv_writer_wrote_is_read_back(tmp_path_factory, texts, separator, encoding):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(delimited([["id", "text"], *enumerate(texts)], separator).encode(encoding))
    assert read_sentences(path).texts == tuple(texts)


@given(
    st.binary(max_size=40) | st.text('a1 ,;\t"[]{}:\n\0é', max_size=40).map(str.encode),
    st.sampled_from(["txt", "csv", "jsonl"]),
    st.sampled_from([read_sentences, read_pairs]),
)
def test_any_bytes_are_read_or_refused_with_a_message(tmp_path_factory, content, suffix, read):
    path = tmp_path_factory.getbasetemp() / f"any.{suffix}"
    path.write_bytes(content)
    try:
        assert read(path).texts
    except InputError as error:
        assert path.name in str(error)


def test_the_built_in_set_fills_three_sets_of_a_hundred():
    assert len(set(built_in_sentences().texts)) >= 300


PAIR_LAYOUTS = {
    "no-header.csv": delimited(PAIRS),
    "header.csv": delimited([["id", "Sentence 1", "Sentence 2", "Score"], *([7, *pair] for pair in PAIRS)]),
    "row-numbers.csv": delimited([index, *pair] for index, pair in enumerate(PAIRS)),
    "unknown-header.csv": delimited([["left", "right", "rating"], *PAIRS]),
    "score-first.tsv": "".join(f"{pair.score}\t{pair.first}\t{pair.second}\n" for pair in PAIRS),
    "decimal-comma.csv": "Pairs\n\n" + delimited(([*p[:2], str(p.score).replace(".", ",")] for p in PAIRS), ";"),
    "records.jsonl": json_lines({"id": "3", "sentence1": a, "sentence2": b, "label": score} for a, b, score in PAIRS),
    "lists.jsonl": json_lines(PAIRS),
}


@pytest.mark.parametrize("name", PAIR_LAYOUTS)
def test_any_layout_gives_the_same_pairs(save, name):
    assert read_pairs(save(PAIR_LAYOUTS[name], name)).rows == PAIRS


def test_pairs_are_identified_by_content_alone(save):
    identity = read_pairs(save(delimited(PAIRS), "a.csv")).identity
    assert read_pairs(save(json_lines(PAIRS[::-1]), "b.jsonl", "utf-16")).identity == identity
    assert read_pairs(save(delimited(PAIRS[1:]), "c.csv")).identity != identity


def test_two_columns_of_scores_name_the_option_that_settles_it(save):
    path = save(delimited([["a", "b", "early", "late"], *([*pair[:2], 0.5, pair.score] for pair in PAIRS)]), "a.csv")
    with pytest.raises(InputError, match="--eval-columns"):
        read_pairs(path)
    assert read_pairs(path, columns="a,b,late").rows == read_pairs(path, columns="1,2,4").rows == PAIRS


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([*PAIRS, [*ENGLISH[:2], "n/a"]], "Line 6 .* 'n/a', not a number"),
        ([[*ENGLISH[:2], ""], [], *PAIRS], "Line 1 .* nothing in column 3"),
        ([[*ENGLISH[:2], "NaN"], *PAIRS], "Line 1 .* 'NaN', not a number"),
        ([*PAIRS, ["Total", "", 12.75]], "Line 6 .* nothing in column 2"),
        ([[*pair[:2], 1] for pair in PAIRS], "nothing to rank"),
        ([[text] for text in ENGLISH], "needs the columns sentence1, sentence2, score"),
    ],
)
def test_bad_pairs_are_refused(save, rows, message):
    with pytest.raises(InputError, match=message):
        read_pairs(save(delimited(rows), "pairs.csv"))


@pytest.mark.parametrize(
    "header", ["id,text,Date the review was written", "ID,お客様からのコメント,レビューが書かれた年の番号"]
)
def test_a_header_may_have_long_names(save, header):
    rows = [f"{index},{text},2020" for index, text in enumerate(JAPANESE)]
    assert read_sentences(save("\n".join([header, *rows]), "sample.csv")).texts == JAPANESE


def test_a_score_column_may_have_a_long_name(save):
    content = io.StringIO()
    csv.writer(content).writerows([("sentence1", "sentence2", "Mean human similarity score"), *PAIRS])
    assert read_pairs(save(content.getvalue(), "pairs.csv")).rows == PAIRS


def test_commas_inside_numbers_do_not_make_a_table(save):
    lines = ("The house cost $250,000", "The car cost about $18,500", "She was born on March 3, 1990")
    assert read_sentences(save("\n".join(lines))).texts == lines


def test_nested_messages_are_read_and_their_ids_are_not(save):
    def chat(index, *texts):
        return {"id": f"conv-abc{index}", "messages": [{"role": "user", "content": text} for text in texts]}

    path = save(json_lines([chat(0, *ENGLISH[:2]), chat(1, ENGLISH[2]), chat(2, *ENGLISH[3:])]), "chat.jsonl")
    assert read_sentences(path).texts == read_sentences(path, column="messages.content").texts == ENGLISH
    with pytest.raises(InputError, match="2 values where one is needed"):
        read_pairs(path, columns="messages.content,id,messages.role")
    in_parts = [chat(index, text, [{"type": "text", "text": "And this?"}]) for index, text in enumerate(ENGLISH)]
    with_parts = read_sentences(save(json_lines(in_parts), "parts.jsonl")).texts
    assert (with_parts[::2], set(with_parts[1::2])) == (ENGLISH, {"And this?"})


@pytest.mark.parametrize(
    "lines",
    [
        ("1,200 people came.", "3,500 homes lost power.", "10,000 fans waited in the rain."),
        ("3,5 Millionen kamen.", "1,2 Prozent blieben weg.", "0,5 Liter sind genug."),
        ("房间很大,早餐不错", "位置好,安静,服务也好", "太吵了,床很硬,没有热水,不会再来"),
        ("It fell to 3,5", "It rose to 12,25", "It ended at 7,1"),
    ],
)
def test_a_comma_inside_a_number_or_a_sentence_cuts_no_line(save, lines):
    assert read_sentences(save("\n".join(lines))).texts == lines


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("a.txt", ("1990, the year that we moved.", "2004, a wet summer all over.", "2011, when it all began.")),
        ("a.txt", ("north,It rained all day.", "south,Nobody came at all.", "north,We left for home.")),
        ("a.csv", ("Well, it rained all day.", "Sadly, nobody came at all.", "Later, we left for home.")),
        ("a.csv", ("1,200 people came here.", "3,500 homes lost power.", "10,000 fans waited outside.")),
    ],
)
def test_lines_that_may_be_a_table_name_the_option_that_settles_it(save, name, lines):
    path = save("\n".join(lines), name)
    with pytest.raises(InputError, match="--column lines"):
        read_sentences(path)
    assert read_sentences(path, column="lines").texts == lines
    assert read_sentences(path, column="2").texts == tuple(line.partition(",")[2].strip() for line in lines)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", json_lines({"id": f"conv-abc{n}", "tokens": [n, 7]} for n in range(4)), "no column of text.*id"),
        ("a.csv", delimited([["ref", "stars"], *([f"shop/item{n}", n] for n in range(4))]), "no column of text"),
        ("a.csv", "q,remark\nred shoes,\nblue hat,\nsocks,It was asked twice today.\n", "no column of text.*remark"),
        ("a.csv", delimited([["sentence", "words"], *NUMBERED]), "several columns"),
        ("a.csv", delimited([["text", "body"], *([f"doc-a{n}", text] for n, text in NUMBERED)]), "several columns"),
        ("a.jsonl", json_lines({"content": "text/plain", "body": text} for text in ENGLISH), "several columns"),
        ("a.jsonl", json_lines({"q": f"red {c}", "note": ENGLISH[0]} for c in ("hat", "cap")), "several columns"),
        ("a.jsonl", json_lines({"pieces": text.split()} for text in ENGLISH), "lists of single words"),
        ("a.csv", delimited([["id", "text", "tone"], *([*row, "ok"] for row in NUMBERED), [ENGLISH[0], "ok"]]), "2 f"),
        ("a.csv", 'id,text\n1,"Open it.\n2,Swallowed.\n3,He is 6 feet 2"\n4,Fine.\n', "line 2 .* runs on"),
        ("a.tsv", "May export\n" + "".join(f"{text}\tok\n" for text in ENGLISH), "Line 1 .* below a title"),
        ("a.tsv", "id\ttext\n1\tWhole as it is.\n2\tCut here\tand lost.\n", "Line 3 .* 3 fields"),
    ],
    ids=lambda value: value[:12],
)
def test_a_column_is_not_guessed_and_a_row_is_not_cut_or_merged(save, name, content, message):
    with pytest.raises(InputError, match=message):
        read_sentences(save(content, name))


def test_rows_are_not_dropped_in_silence(save, caplog, monkeypatch):
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    rows = (*ENGLISH[:3], "content", *ENGLISH[3:])
    assert read_sentences(save(delimited([text] for text in rows), "a.csv")).texts == rows
    with caplog.at_level("INFO", log.name):
        assert read_sentences(save(LAYOUTS["gaps.jsonl"], "a.jsonl")).summary["rows_without_text"] == 2
        read_sentences(save(LAYOUTS["title.csv"], "a.csv"))
    assert "no text in 2 rows" in caplog.text and "to line 3, for its heading" in caplog.text
    assert "Sample export" not in caplog.text


def test_one_word_above_short_phrases_is_a_header(save):
    assert read_sentences(save("Query\nred shoes\nblue wool hat\n", "a.csv")).texts == ("red shoes", "blue wool hat")


def test_a_short_first_row_whose_class_recurs_is_no_header(save):
    rows = [["Great", "good"], *([text, "good"] for text in ENGLISH)]
    assert read_sentences(save(delimited(rows), "a.csv")).texts == ("Great", *ENGLISH)


def test_a_row_that_is_taken_for_a_header_is_neither_logged_nor_summarized(save, caplog, monkeypatch):
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    with caplog.at_level("INFO", log.name):
        read = read_sentences(save(delimited([["Ann Lee", "Call me"], *NUMBERED]), "a.csv"))
    assert (read.texts, read.summary["column"]) == (ENGLISH, "2")
    assert "for its heading" in caplog.text and "Call me" not in caplog.text


def test_scores_may_be_percentages_beside_ids_with_gaps(save):
    rows = [[3 * index + 1, *pair[:2], f"{pair.score * 20:g}%"] for index, pair in enumerate(PAIRS)]
    for header in ([["id", "sentence1", "sentence2", "match"]], []):
        read = read_pairs(save(delimited([*header, *rows]), "a.csv"))
        assert [pair.score for pair in read.rows] == [90, 0, 45, 100, 20]


def test_a_rerankers_pairs_are_known_by_their_names(save):
    rows = [["passage", "note", "query", "relevance"], *([b, "It was checked twice.", a, s] for a, b, s in PAIRS)]
    assert read_pairs(save(delimited(rows), "a.csv")).rows == PAIRS


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("id", [0, 1, 2, 3, 4], "not clear which"),
        ("pair_id", [7, 2, 9, 4, 1], "not clear which"),
        ("year", [2001, 1999, 2001, 2020, 2003], "not clear which"),
        (None, [1, 2, 3, 5, 8], "not clear which"),
        (None, [0, 0, 1, 1, 2], "not clear which"),
        (None, [2001, 1999, 2001, 2020, 2003], "not clear which"),
        ("labeler", [2, 0, 1, 2, 0], "not clear which"),
        ("rating_count", [2, 3, 3, 2, 4], "not clear which"),
        ("score", ["37%", 0.5, "11%", 0.9, 0.2], "in one way"),
        ("score", ["1,200", 950, 30, 45, 800], "in one way"),
    ],
)
def test_other_numbers_are_not_taken_for_the_score(save, name, values, message):
    header = [[name, "sentence1", "sentence2"]] if name else []
    rows = [[value, *pair[:2]] for value, pair in zip(values, PAIRS, strict=True)]
    with pytest.raises(InputError, match=message):
        read_pairs(save(delimited([*header, *rows]), "a.csv"))


def test_a_label_that_counts_the_rows_is_no_score(save):
    rows = [["label", "sentence1", "sentence2", "sim"], *([index, *pair] for index, pair in enumerate(PAIRS * 2))]
    assert read_pairs(save(delimited(rows), "a.csv")).rows == PAIRS * 2
