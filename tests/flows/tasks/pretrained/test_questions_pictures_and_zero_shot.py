"""`answer`, `embed-image` and zero-shot `classify`, from one export of each to every way of calling it."""

import json
import shutil
import sys

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from click.testing import CliRunner

import flows
import registry
from flows.cli import main
from flows.tasks.pretrained.library import running
from registry.bundle.golden import Case
from registry.errors import InputError
from registry.evidence.gates import Gate
from registry.inputs.examples import DataFile
from registry.tasks import embed_image
from registry.tasks.images import to_base64
from registry.tasks.pictures import generated_picture
from registry.tasks.runner import Runner
from registry.tasks.scores import Logits
from registry.tasks.table import TASKS
from tests.support.heads import assert_same_answers, write_image_head, write_text_head
from tests.support.serving import serving

pytestmark = pytest.mark.slow

PAIRS = [("Who?", "the cat and a dog"), ("Where is the dog?", "The dog is in Naxos with an owl.")]
TEXTS, TOPICS = ["the cat", "a dog in the sea"], ["cat", "dog", "the {0} sea"]


def command(*words):
    result = CliRunner().invoke(main, [*map(str, words), "--json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def home(tmp_path_factory, empty_database):
    home = tmp_path_factory.mktemp("tasks")
    shutil.copy(empty_database, home / "mlflow.db")
    write_text_head(home / "qa", 2, architecture="distilbert", kind="QuestionAnswering")
    write_text_head(home / "nli", ["contradiction", "neutral", "entailment"])
    write_image_head(home / "classifier", "vit")
    transformers.AutoModel.from_pretrained(home / "classifier").save_pretrained(home / "vit")
    shutil.copy(home / "classifier" / "preprocessor_config.json", home / "vit")
    rows = [{"question": question, "context": context, "answer": context} for question, context in PAIRS]
    (home / "qa.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (home / "nli.csv").write_text("text,label,label_text\nthe cat,0,pets\na dog,0,Pets\nthe sea,1,travel\n")
    for seed in range(2):
        (home / "photos" / f"kind{seed}").mkdir(parents=True)
        for kind in ("png", "jpg"):
            generated_picture(seed).save(home / "photos" / f"kind{seed}" / f"a.{kind}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{home}/mlflow.db")
        patch.setenv("ORTSHIP_CACHE", str(home / "cache"))
        patch.chdir(home)
        for name, examples in (("qa", "qa.jsonl"), ("nli", "nli.csv"), ("vit", "photos")):
            command("export-model", "--model", home / name, "--variants", "onnx", "--threads", 1, "--eval", examples)
        with serving(home, "models:/qa/1", "models:/nli/1", "models:/vit/1", "--threads", 1) as server:
            yield home, server, f"sqlite:///{home}/mlflow.db"


@pytest.fixture
def exported(home, monkeypatch):
    folder, server, uri = home
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    monkeypatch.setattr(sys, "path", list(sys.path))  # MLflow adds a bundle's code to it
    return folder, server


def posted(server, name, inputs, **parameters):
    reply = server.post(f"/v1/models/{name}:predict", {"inputs": inputs, "parameters": parameters})
    assert reply.status_code == 200, reply.text
    return reply.json()["predictions"]


def best_span(folder, question, context):
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(question, context, return_tensors="pt")
    with torch.no_grad():
        model = transformers.AutoModelForQuestionAnswering.from_pretrained(folder)
        output = model(inputs["input_ids"], inputs["attention_mask"])
    tokens = [index for index, part in enumerate(inputs.sequence_ids()) if part == 1]
    starts, ends = (logits[0, [*tokens, 0]].softmax(0) for logits in (output.start_logits, output.end_logits))
    spans = [(first, last) for first in range(len(tokens)) for last in range(first, min(first + 30, len(tokens)))]
    first, last = max(spans, key=lambda span: starts[span[0]] * ends[span[1]])
    start, end = inputs.token_to_chars(tokens[first]).start, inputs.token_to_chars(tokens[last]).end
    return {"answer": context[start:end], "start": start, "end": end, "score": starts[first] * ends[last]}


def test_a_question_gets_torchs_answer_by_every_way_of_asking(exported):
    home, server = exported
    expected = [best_span(home / "qa", *pair) for pair in PAIRS]
    records = [{"question": question, "context": context} for question, context in PAIRS]
    assert_same_answers(registry.load("models:/qa/1").predict(PAIRS), expected)
    assert_same_answers(posted(server, "qa", records), expected)
    assert_same_answers(server.post("/invocations", {"dataframe_records": records}).json()["predictions"], expected)
    assert_same_answers(command("predict", "models:/qa/1", "--file", home / "qa.jsonl")["predictions"], expected)
    pyfunc = mlflow.pyfunc.load_model("models:/qa/1")
    assert_same_answers(pyfunc.predict(pd.DataFrame(records)).to_dict("records"), expected)
    long = "the cat and a dog " * 2000
    [found] = posted(server, "qa", [["Who?", long]])
    assert found["answer"] == long[found["start"] : found["end"]] != ""


@pytest.mark.parametrize(
    "options",
    [
        {"candidate_labels": TOPICS},
        {"candidate_labels": "cat, Dog", "multi_label": True, "hypothesis_template": "It is {}"},
        {"candidate_labels": ["cat"]},
    ],
)
def test_candidate_labels_are_ranked_as_by_the_zero_shot_pipeline(exported, options):
    home, server = exported
    expected = transformers.pipeline("zero-shot-classification", str(home / "nli"), device="cpu")(TEXTS, **options)
    near = [row | {"scores": pytest.approx(row["scores"], abs=1e-4)} for row in expected]
    model = registry.load("models:/nli/1")
    assert model.predict(TEXTS, **options) == near and model.predict(TEXTS[0], **options) == near[0]
    assert posted(server, "nli", TEXTS, **options) == near
    typed = [f"--option={name}={json.dumps(value).strip(chr(34))}" for name, value in options.items()]
    assert command("predict", "models:/nli/1", *TEXTS, *typed)["predictions"] == near
    if len(options) == 1:
        best = mlflow.pyfunc.load_model("models:/nli/1").predict(pd.DataFrame({"text": TEXTS}), params=options)
        assert best["label"].tolist() == [row["labels"][0] for row in expected]
    assert '"cat"' not in server.get("/metrics").text


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (TEXTS, {"candidate_labels": []}, "at least one label"),
        (TEXTS, {"candidate_labels": ["a", "a"]}, "a label twice"),
        (TEXTS, {"candidate_labels": ["a"], "hypothesis_template": "{0.__class__}"}, "where the label goes"),
        (TEXTS, {"multi_label": True}, "go with candidate_labels"),
        (TEXTS, {"candidate_labels": list(map(str, range(257)))}, "at most 256"),
        ([TEXTS], {"candidate_labels": ["a"]}, "item 0 is a pair"),
    ],
)
def test_bad_candidates_are_refused(exported, inputs, options, message):
    reply = exported[1].post("/v1/models/nli:predict", {"inputs": inputs, "parameters": options})
    assert reply.status_code == 400 and message in reply.text


def test_a_picture_gets_the_pipelines_vector_by_every_way_of_asking(exported):
    home, server = exported
    paths = sorted((home / "photos").glob("*/*"))
    pipeline = transformers.pipeline("image-feature-extraction", str(home / "vit"), device="cpu", pool=True)
    expected, files = np.concatenate(pipeline(list(map(str, paths)))), [path.read_bytes() for path in paths]
    model = registry.load("models:/vit/1")
    for found in (
        model.predict(paths),
        [model.predict(data) for data in files],
        posted(server, "vit", list(map(to_base64, files))),
        command("predict", "models:/vit/1", home / "photos")["predictions"],
        mlflow.pyfunc.load_model("models:/vit/1").predict(pd.DataFrame({"image": files})),
    ):
        np.testing.assert_allclose(found, expected, atol=1e-4)
    assert model.predict([]).shape == (0, 32)


def test_other_picture_vectors_cannot_join_an_index(exported):
    home, _ = exported
    model = registry.load("models:/vit/1")
    index = embed_image.TASK.index(model.runner, [model.manifest])
    assert index.conflicts(model.runner) == []
    headless = flows.pretrained(home / "classifier", "embed-image")
    assert any("first token's" in note for note in headless.provenance.notes)
    run = running(headless.module, "image_embedding")
    other = Runner.of_graph(run, model.runner.signature, options=model.runner.options)
    assert "differ on 16 generated pictures" in index.conflicts(other)[0]


def test_each_model_has_an_example_that_it_answers(exported):
    server = exported[1]
    for model in server.get("/docs/models").json():
        request = {"inputs": model["example"], **model["example_request"]}
        assert server.post(f"/v1/models/{model['id']}:predict", request).status_code == 200
        assert ("parameters" in request) == (model["id"] == "nli")


@pytest.mark.parametrize(
    ("name", "examples", "metric"),
    [("qa", "qa.jsonl", "f1"), ("nli", "nli.csv", "accuracy"), ("vit", "photos", "recall_at_1")],
)
def test_a_file_is_scored_now_as_it_was_by_the_export(exported, name, examples, metric):
    home, uri = exported[0], f"models:/{name}/1"
    recorded = registry.load(uri).manifest.variants["onnx"].evidence[0].metrics
    compared = registry.compare(uri, uri, evaluation=home / examples, threads=1)
    assert list(recorded) == [metric] and recorded[metric] > 0
    assert compared.second.metrics == pytest.approx(recorded) and not compared.index_conflicts


def test_a_model_with_no_entailment_takes_no_candidates(exported):
    runner = registry.load("models:/nli/1").runner
    other = Runner(runner.graphs, runner.tokenizer, runner.options | {"labels": ["a", "b", "c"]})
    with pytest.raises(InputError, match="a label named entailment"):
        TASKS["classify"].predict(other, TEXTS, candidate_labels=TOPICS)


def test_pictures_of_one_class_cannot_score_a_search(exported, tmp_path):
    shutil.copytree(exported[0] / "photos" / "kind0", tmp_path / "one" / "kind0")
    with pytest.raises(InputError, match="nothing to search"):
        embed_image.read_examples(DataFile(tmp_path / "one"))


def test_int8_fails_where_it_would_rank_candidates_or_pictures_otherwise():
    chance = np.random.default_rng(0)
    options = {"labels": ["contradiction", "entailment"], "activation": "softmax"}
    logits = chance.normal([9, -9], 0.3, (100, 2))  # The probability of entailment is always near 0.
    vectors = chance.normal(size=(30, 64))
    alike = vectors[:1] + 0.01 * vectors
    for name, values, noise, wrap, reason in (
        ("classify", logits, 0.3, lambda row: Logits(row, options), "rank correlation of entailment"),
        ("embed-image", alike, 0.01, np.asarray, "rank correlation of cosines"),
    ):
        task = TASKS[name]
        gate = Gate(task, options, task.limits(options)["reduced"])
        cases = [Case(None, wrap(row)) for row in values]
        assert gate.judge_cases(cases, list(map(wrap, values))).reasons == []
        [failure] = gate.judge_cases(cases, list(map(wrap, values + chance.normal(0, noise, values.shape)))).reasons
        assert reason in failure
