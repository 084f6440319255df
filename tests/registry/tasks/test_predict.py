"""The tasks that have a trained head, from a caller's items to answers, on tiny bundles."""

import io
import json
import struct
import sys

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from scipy import special, stats

import registry
from registry.errors import BundleError, InputError, MissingExtraError
from registry.inputs.examples import DataFile
from registry.loading.compatibility import manifest_conflicts
from registry.tasks import images, rerank
from registry.tasks.entities import spans_of
from registry.tasks.runner import Runner
from registry.tasks.scores import rank_correlation
from registry.tasks.table import TASKS
from tests.support.task_bundles import (
    EXAMPLES,
    LABELS,
    MAX_LENGTH,
    WORDS,
    picture,
    register_task,
    table,
    write_task_bundle,
)
from tests.support.versions import rewrite


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    home = tmp_path_factory.mktemp("tasks")
    for task in LABELS:
        write_task_bundle(home / task, task)
    return {task: registry.load(home / task, threads=2) for task in LABELS}


def logits(task, first, second=None):
    def total(words):
        return table(task)[[WORDS.index(word) for word in words.split()]].sum(axis=0)

    return total(f"[CLS] {first} [SEP]") + (0 if second is None else 2 * total(f"{second} [SEP]"))


def test_a_reranker_scores_pairs_in_input_order(models):
    model = models["rerank"]
    pairs = [("the cat", " ".join(WORDS[4 + count % 3 : 5 + count % 10])) for count in range(600)]
    scores = model.predict(pairs)
    assert (model.task, model.manifest.format, scores.dtype) == ("rerank", 3, np.float32)
    np.testing.assert_allclose(scores, [logits("rerank", *pair)[0] for pair in pairs], atol=1e-5)
    for bare in (pairs[5], list(pairs[5]), {"query": pairs[5][0], "document": pairs[5][1]}):
        assert model.predict(bare) == pytest.approx(scores[5], abs=1e-5)
    np.testing.assert_allclose(model.predict(np.array(pairs[:2])), scores[:2], atol=1e-5)


def test_a_classifier_gives_the_best_label_or_the_best_few(models):
    model, items = models["classify"], ["the cat", ("a dog", "ran far")]
    expected = special.softmax([logits("classify", "the cat"), logits("classify", "a dog", "ran far")], axis=1)
    for labels, row in zip(model.predict(items, top_k=None), expected, strict=True):
        assert [label["label"] for label in labels] == [LABELS["classify"][index] for index in np.argsort(-row)]
        assert [label["score"] for label in labels] == pytest.approx(sorted(row, reverse=True), abs=1e-6)
    assert model.predict(items) == [labels[0] for labels in model.predict(items, top_k=2)]
    assert model.predict("the cat") == model.predict(["the cat"])


def test_tokens_group_into_entities():
    labels = ["I-A", "I-A", "B-A", "I-A", "O", "O", "B-B", "I-A", "C", "C", "S-D", "S-D"]
    assert spans_of(labels) == [
        ("A", 0, 1),
        ("A", 2, 3),
        ("B", 6, 6),
        ("A", 7, 7),
        ("C", 8, 9),
        ("D", 10, 10),
        ("D", 11, 11),
    ]


@given(
    st.lists(st.tuples(st.sampled_from("AZO"), st.integers(1, 4))),
    st.sampled_from(["BIES", "BILU", "BMES", "BMEW"]),
    st.sampled_from(["{0}-{1}", "{0}_{1}"]),
)
def test_entities_come_back_from_any_scheme_that_marks_their_ends(entities, marks, form):
    labels, expected = [], []
    for kind, length in entities:
        if kind == "O":
            labels += ["O"] * length
            continue
        expected.append((kind, len(labels), len(labels) + length - 1))
        own = marks[3] if length == 1 else marks[0] + marks[1] * (length - 2) + marks[2]
        labels += [form.format(mark, kind) for mark in own]
    assert spans_of(labels) == expected


def test_marks_may_follow_the_kind():
    assert spans_of(["PER-B", "PER-I", "PER-B", "O"]) == [("PER", 0, 1), ("PER", 2, 2)]


@settings(max_examples=30)
@given(st.lists(st.tuples(st.sampled_from(WORDS[4:]), st.sampled_from([1, 2, 30])), max_size=20))
def test_a_long_text_is_tagged_whole(models, runs):
    words = [word for word, count in runs for _ in range(count)]
    labels = [LABELS["tag"][table("tag")[WORDS.index(word)].argmax()] for word in words]
    expected = [(kind, " ".join(words[first : last + 1])) for kind, first, last in spans_of(labels)]
    text = " ".join(words)
    found = models["tag"].predict(["home", text])[1]
    assert [(entity["entity_group"], text[entity["start"] : entity["end"]]) for entity in found] == expected
    assert models["tag"].predict(text, truncate=True) == models["tag"].predict(" ".join(words[: MAX_LENGTH - 2]))


def test_a_long_document_gets_the_score_of_its_best_window(models):
    worst, *_, best = sorted(WORDS[4:], key=lambda word: table("rerank")[WORDS.index(word), 0])
    room = MAX_LENGTH - 4
    for before in (0, 11, 12, 13, 100):
        document = " ".join([worst] * before + [best] + [worst] * (100 - before))
        [score] = models["rerank"].predict([("cat", document)])
        assert score == pytest.approx(logits("rerank", "cat", " ".join([best] + [worst] * (room - 1)))[0], abs=1e-4)
    [cut] = models["rerank"].predict([("cat", document)], truncate=True)
    assert cut == pytest.approx(logits("rerank", "cat", " ".join([worst] * room))[0], abs=1e-4)


@pytest.mark.parametrize("in_query", [0, 5, 6, 40])
@pytest.mark.parametrize("in_document", [0, 7, 100])
def test_a_long_query_is_read_whole_too(models, in_query, in_document):
    worst, *_, best = sorted(WORDS[4:], key=lambda word: table("rerank")[WORDS.index(word), 0])

    def text(place, others):
        return " ".join([worst] * place + [best] + [worst] * (others - place))

    long_query = text(in_query, 40)
    pairs = [("cat", "dog"), (long_query, text(in_document, 100)), (long_query, "dog"), (long_query, "")]
    windows = [("cat", "dog"), (text(0, 5), text(0, 6)), (text(0, 11), "dog"), (text(0, 12), "")]
    np.testing.assert_allclose(
        models["rerank"].predict(pairs), [logits("rerank", *pair)[0] for pair in windows], atol=1e-4
    )


def test_the_work_on_a_long_pair_is_linear(models):
    runner, rows = models["rerank"].runner, []

    def run(feeds):
        rows.extend(feeds["input_ids"])
        return runner.run(feeds)

    rerank.predict(
        Runner.of_graph(run, runner.signature, runner.tokenizer, options=runner.options), [("cat " * 1000,) * 2]
    )
    assert 2000 / MAX_LENGTH < len(rows) < 2000 / 4


@pytest.mark.parametrize("task", ["classify", "rerank", "tag"])
def test_long_rows_of_an_eval_file_are_scored(models, task, tmp_path):
    rows = []
    for index, text in enumerate([*EXAMPLES["tag"], "cat " * 99, "the cat" + " " * 2**18 + "dog"]):
        more = {"classify": {"label": index % 3}, "rerank": {"text2": text, "score": index}, "tag": {}}[task]
        rows.append(json.dumps({"text1" if task == "rerank" else "text": text, **more}))
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    runner = models[task].runner
    examples = TASKS[task].read_examples(DataFile(tmp_path / "rows.jsonl"), runner, runner)
    [score] = TASKS[task].metric(runner, examples).values()
    assert len(examples) == 5 and -100 <= score <= 100


def gold_rows(model):
    """The model's own tags, but for one entity that it misses."""
    rows = []
    for text in EXAMPLES["tag"]:
        rows.append((text.split(), [LABELS["tag"][table("tag")[WORDS.index(word)].argmax()] for word in text.split()]))
    found = sum(map(len, model.predict(EXAMPLES["tag"])))
    [quiet] = [word for word in WORDS[4:] if not model.predict(word)][:1]
    return [*rows, ([quiet], ["B-PET"])], 100 * 2 * found / (2 * found + 1)


@pytest.mark.parametrize("form", ["conll", "conll2003", "jsonl", "csv", "parquet"])
def test_a_tagger_is_scored_against_gold_tags(models, tmp_path, form):
    (rows, expected), path = gold_rows(models["tag"]), tmp_path / f"gold.{form}"
    if form.startswith("conll"):
        between = " NN B-NP " if form == "conll2003" else "\t"
        path.write_text("\n\n".join("\n".join(map(between.join, zip(*row, strict=True))) for row in rows))
    elif form == "jsonl":
        path.write_text("\n".join(json.dumps({"tokens": words, "ner_tags": tags}) for words, tags in rows))
    elif form == "csv":
        path.write_text("text,tags\n" + "".join(f"{' '.join(words)},{' '.join(tags)}\n" for words, tags in rows))
    else:
        names = LABELS["tag"][::-1]
        records = [{"tokens": words, "ner_tags": list(map(names.index, tags))} for words, tags in rows]
        features = {"ner_tags": {"_type": "List", "feature": {"_type": "ClassLabel", "names": names}}}
        stored = {"huggingface": json.dumps({"info": {"features": features}})}
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records, metadata=stored), path)
    task, runner = TASKS["tag"], models["tag"].runner
    examples = task.read_examples(DataFile(path), runner, runner)
    assert task.metric(runner, examples) == {"entity_f1": pytest.approx(expected)} and task.has_right_answers(examples)
    alone = task.read_examples(DataFile(path, columns="text" if form[0] == "c" else "tokens"), runner, runner)
    assert task.metric(runner, alone) == {"entity_f1": 100} and not task.has_right_answers(alone)


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ([[0, 1, "PET"]] * 2, "no tag for each word"),
        ([0, 1], "not as a number"),
        (["O", "B-ANIMAL"], "none of the model's kinds"),
        (["O", "B-PET"], "3 words and 2"),
    ],
)
def test_tags_that_do_not_fit_are_refused(models, tmp_path, tags, message):
    rows = [{"tokens": words.split(), "tags": tags} for words in ("a cat", "a dog", "the cat sat")]
    (tmp_path / "gold.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(InputError, match=message):
        TASKS["tag"].read_examples(DataFile(tmp_path / "gold.jsonl"), models["tag"].runner, models["tag"].runner)


@pytest.mark.parametrize(
    ("task", "item"),
    [
        ("classify", "cat " * (MAX_LENGTH - 1)),
        ("classify", ("cat " * 7, "dog " * 7)),
        ("classify", " " * 2**18 + "cat"),
        ("rerank", ("cat", "dog " * 2**17)),
        ("tag", "dog " * 2**17),
    ],
    ids=range(5),
)
def test_what_cannot_be_read_whole_is_refused_unless_it_may_be_cut(models, task, item):
    with pytest.raises(InputError, match=r"limit is.*truncate"):
        models[task].predict([item])
    assert len(models[task].predict([item], truncate=True)) == 1


def test_a_text_that_just_fits_is_classified(models):
    assert models["classify"].predict("cat " * (MAX_LENGTH - 2))


@pytest.mark.parametrize("activation", ["sigmoid", "tanh"])
def test_saturated_scores_keep_the_order_of_their_logits(tmp_path, monkeypatch, activation):
    steep = 40 * np.abs(table("classify"))
    monkeypatch.setattr("tests.support.task_bundles.table", lambda task, seed, labels: steep[:, : len(labels)].copy())
    for task in ("rerank", "classify"):
        write_task_bundle(tmp_path / task, task)
        rewrite(tmp_path / task, lambda manifest: manifest["task_options"].update(activation=activation))
    scores = registry.load(tmp_path / "rerank").predict([("cat", word) for word in WORDS[4:]])
    assert np.argsort(scores).tolist() == np.argsort(steep[4:, 0]).tolist()
    np.testing.assert_allclose(scores, 1, atol=1e-7)
    for index, labels in enumerate(registry.load(tmp_path / "classify").predict(WORDS[4:], top_k=None), 4):
        order = np.argsort(-steep[[2, index, 3]].sum(axis=0))
        assert [label["label"] for label in labels] == [LABELS["classify"][at] for at in order]


def saved(pixels, kind, **options):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, kind, **options)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("dtype", "white", "kind"),
    [
        *(("uint16", 65535, kind) for kind in ("PNG", "TIFF", "PPM")),
        (">u2", 65535, "TIFF"),
        *(("int32", white, "TIFF") for white in (255, 65535, 2**31 - 1)),
        *(("float32", white, "TIFF") for white in (1, 255, 65535)),
    ],
)
def test_a_deep_grey_picture_is_scaled_and_not_clipped(dtype, white, kind):
    grey = np.arange(256, dtype=np.uint8).reshape(16, 16)
    opened = images.open_image(saved((grey / 255 * white).astype(dtype), kind), "It")
    assert np.abs(np.asarray(opened, int) - grey[..., None]).max() <= 1


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_picture_is_turned_upright_whatever_its_other_tags_hold(orientation):
    def tags(*more):
        entries = [struct.pack("<HHIH2x", 274, 3, 1, orientation), *more]
        return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + b"".join(entries) + bytes(4)

    pixels = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)
    resolution_as_text = struct.pack("<HHI4s", 282, 2, 3, b"72")
    for kind, more in (("JPEG", [resolution_as_text]), ("PNG", [resolution_as_text]), ("TIFF", [])):
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(saved(pixels, kind, exif=tags()))))
        np.testing.assert_array_equal(images.open_image(saved(pixels, kind, exif=tags(*more)), "It"), expected)


def test_an_entity_points_into_its_text(models):
    texts = [*EXAMPLES["tag"], "", "zebra \ud800 cat"]
    answers = models["tag"].predict(texts)
    assert answers[3] == [] and answers[0] and answers[0] == models["tag"].predict(texts[0])
    assert all(
        e["word"] == text[e["start"] : e["end"]] for text, found in zip(texts[:3], answers, strict=False) for e in found
    )
    json.dumps(answers)


def test_an_image_comes_in_any_form(models, tmp_path):
    data = picture("blue")
    (tmp_path / "a.png").write_bytes(data)
    image = Image.open(io.BytesIO(data))
    array = np.asarray(image)
    forms = [data, tmp_path / "a.png", str(tmp_path / "a.png"), image, array, array.transpose(2, 0, 1)]
    expected = models["classify-image"].predict(data)
    assert [label["label"] for label in expected] == ["blue", "red", "green"]
    assert models["classify-image"].predict(forms * 3) == [expected] * 18
    assert [models["classify-image"].predict(form) for form in forms] == [expected] * 6


@pytest.mark.parametrize("task", LABELS)
def test_no_items_give_no_answers(models, task):
    assert len(models[task].predict([])) == 0


@pytest.mark.parametrize(
    ("task", "given", "message"),
    [
        ("rerank", "a text", "list of \\(query, document\\) pairs, not str"),
        ("rerank", ["a", "b", "c"], "Item 0 is a str that is no pair"),
        ("rerank", [("a", "b"), ("a", None)], "Item 1"),
        ("classify", [("a", "b", "c")], "Item 0"),
        ("classify", pd.DataFrame({"text": ["a"]}), "not DataFrame"),
        ("tag", ["a", 3], "item 1 is of type int"),
        ("classify-image", [picture("red"), b"%PDF-1.4"], "Image 1 is not an image"),
        ("classify-image", picture("red", (300, 300))[:-200], "Image 0 is damaged"),
        ("classify-image", "absent.png", "absent.png\\) is not a file"),
        ("classify-image", picture("red", (1, 900)), "at most 200 times"),
        ("classify-image", np.zeros((9, 9, 3), np.float32), "Give uint8"),
        ("classify-image", [None], "is a NoneType"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_item_is_named(models, task, given, message):
    with pytest.raises(InputError, match=message):
        models[task].predict(given)


def test_limits_are_checked_before_any_decoding(models):
    with pytest.raises(InputError, match="top_k must be"):
        models["classify"].predict(["a"], top_k=0)
    with pytest.raises(InputError, match="over the limit of 64 MiB"):
        models["classify-image"].predict(bytes(images.MOST_BYTES + 1))
    for side in (9000, 60000):
        with pytest.raises(InputError, match="over the limit of 64,000,000 pixels"):
            models["classify-image"].predict(b"P6 %d %d 255 " % (side, side))


def test_without_pillow_the_load_names_the_extra(models, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(MissingExtraError, match=r"\[vision\]"):
        registry.load(models["classify-image"].root)


def test_a_host_that_preprocesses_differently_is_refused(models, monkeypatch):
    monkeypatch.setattr(Image.Image, "resize", lambda image, size, resample: Image.new("RGB", size, (250, 0, 0)))
    with pytest.raises(BundleError, match="makes another pixels of item 0"):
        registry.load(models["classify-image"].root)
    monkeypatch.setattr("registry.tasks.texts.read_pair", lambda item, index: (item[1], item[0]))
    with pytest.raises(BundleError, match="makes another input_ids of item 1"):
        registry.load(models["rerank"].root)


def test_changed_labels_conflict_but_not_their_order_or_the_tensors(models):
    old = models["classify"].manifest

    def conflicts(**options):
        return manifest_conflicts(old, old.replace(task_options=old.task_options | options))

    assert conflicts(labels=["good", "bad", "fair"]) == []
    assert conflicts(labels=["bad", "so-so", "good"]) == ["it lacks the labels 'fair'", "it adds the labels 'so-so'"]
    assert "activation is sigmoid, not softmax" in conflicts(activation="sigmoid")[0]
    fewer_inputs = old.graphs["main"].replace(signature=old.signature.replace(inputs=old.signature.inputs[:2]))
    assert manifest_conflicts(old, old.replace(graphs={"main": fewer_inputs})) == []
    assert "its task is tag, not classify" in manifest_conflicts(old, models["tag"].manifest)


def test_rank_correlation_is_spearmans_with_ties():
    for first, second in np.random.default_rng(0).integers(0, 6, (20, 2, 30)):
        assert rank_correlation(first, second) == pytest.approx(stats.spearmanr(first, second).statistic)


@pytest.mark.usefixtures("store")
@pytest.mark.parametrize("task", LABELS)
def test_pyfunc_answers_as_predict_does(models, task, tmp_path, monkeypatch):
    from mlflow.models import validate_serving_input

    monkeypatch.setattr(sys, "path", list(sys.path))
    register_task(tmp_path / "b", "m", task)
    pyfunc, model, items = mlflow.pyfunc.load_model(tmp_path / "b"), models[task], EXAMPLES[task]
    if task == "rerank":
        answers = pyfunc.predict(pd.DataFrame(items, columns=["query", "document"]))
        assert answers.tolist() == model.predict(items).tolist()
    elif task == "tag":
        assert pyfunc.predict(items)["entities"].tolist() == model.predict(items)
    elif task == "classify":
        assert pyfunc.predict(pd.DataFrame({"text": items})).to_dict("records") == model.predict(items)
        assert pyfunc.predict(items).to_dict("records") == model.predict(items)
        cut = pyfunc.predict(["cat " * 99], params={"truncate": True})
        assert cut.to_dict("records") == model.predict("cat " * 99, truncate=True)
        register_task(tmp_path / "pairs", "m", task, pairs=True)
        paired = mlflow.pyfunc.load_model(tmp_path / "pairs")
        assert paired.predict([{"text": "a", "text_pair": "cat"}]).to_dict("records") == model.predict([("a", "cat")])
    else:
        files = [images.from_base64(item, 0) for item in items]
        assert pyfunc.predict(pd.DataFrame({"image": files}))["label"].tolist() == LABELS[task]
    assert len(pyfunc.predict(pyfunc.input_example))
    assert len(validate_serving_input(str(tmp_path / "b"), (tmp_path / "b" / "serving_input_example.json").read_text()))
