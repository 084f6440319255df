"""export-model from the command line to `predict` in a process with no torch, against each model's library."""

import itertools
import json

import numpy as np
import pytest
import transformers
from click.testing import CliRunner
from sentence_transformers import CrossEncoder
from sklearn.datasets import load_sample_images

import registry
from flows.cli import main
from registry.inputs.text.sentences import built_in_sentences
from registry.tasks.texts import WORKLOAD_TEXTS
from tests.support.heads import TAGS, assert_same_answers, write_image_head, write_text_head
from tests.support.versions import run_python

pytestmark = pytest.mark.slow

TEXTS = ["", *WORKLOAD_TEXTS[1:5], " ".join(WORKLOAD_TEXTS * 8)]
PAIRS = [("", ""), *itertools.pairwise(TEXTS)]

WITHOUT_TORCH = """
import json, sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "onnx", "scipy", "flows"]))
import registry
model = registry.load("pulled", variant="onnx", threads=1)
options = {"truncate": True} if model.manifest.text else {}  # as the libraries do
answers = model.predict(json.load(open("items.json")), **options)
print(json.dumps(answers.tolist() if hasattr(answers, "tolist") else answers))
"""


def command(*words):
    result = CliRunner().invoke(main, list(map(str, words)))
    assert result.exit_code == 0, result.output
    return result.stdout


def export(model, *arguments, variants="onnx"):
    return json.loads(
        command("export-model", "--json", "--model", model, "--name", "m", "--variants", variants, *arguments)
    )


def assert_answers_as_its_library(model, task, tmp_path):
    items = {"rerank": PAIRS, "classify-image": load_sample_images().filenames}.get(task, TEXTS)
    (tmp_path / "items.json").write_text(json.dumps(items))
    command("pull", "models:/m/1", "--to", "pulled")
    actual = run_python(WITHOUT_TORCH)[0]
    if task == "rerank":
        np.testing.assert_allclose(actual, CrossEncoder(str(model), device="cpu").predict(items), atol=1e-4)
        return
    name, options = {
        "classify": ("text-classification", {"truncation": True}),
        "tag": ("token-classification", {"aggregation_strategy": "first"}),
        "classify-image": ("image-classification", {}),
    }[task]
    pipeline = transformers.pipeline(name, str(model), device="cpu")
    if pipeline.tokenizer:
        pipeline.tokenizer.model_max_length = pipeline.model.config.max_position_embeddings
    assert_same_answers(actual, pipeline(items, **options))


def test_a_classifier_is_gated_by_its_decisions_and_scored_on_labelled_rows(store, tmp_path):
    model = write_text_head(tmp_path / "model", ["bad", "good"])
    texts = [*built_in_sentences().texts[:19], "the cat and a dog " * 200 + "ran"]  # The last is cut for the metric.
    labels = [
        answer["label"]
        for answer in transformers.pipeline("text-classification", str(model))(
            list(texts), truncation=True, max_length=64
        )
    ]
    labels[0] = "bad" if labels[0] == "good" else "good"
    rows = (json.dumps({"text": text, "label": label}) for text, label in zip(texts, labels, strict=True))
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    document = export(model, "--eval", "rows.jsonl", "--threads", "1", variants="int8")
    assert (document["task"], document["format"], document["eval"]["rows"]) == ("classify", 3, 20)
    assert document["variants"]["onnx"]["evidence"][0]["metrics"] == {"accuracy": 95}
    int8 = document["variants"]["int8"]
    assert int8["tolerance"]["rel_l2_worst"] is None and int8["evidence"][0]["agreement"]["score_error_mean"] < 0.01
    assert int8["settings"]["fusions"]["first_token_products"] == 4
    assert registry.load("models:/m/1", variant="int8").runner.graph.packs_tokens
    assert int8["evidence"][0]["batch_dependent"] is False
    assert_answers_as_its_library(model, "classify", tmp_path)


def test_promotion_refuses_other_labels_but_not_another_architecture(store, tmp_path):
    for index, (architecture, labels) in enumerate([("bert", "ab"), ("distilbert", "ba"), ("bert", "ac")]):
        export(write_text_head(tmp_path / str(index), list(labels), architecture=architecture))
    registry.promote("m", 1, alias="live")
    registry.promote("m", 2, alias="live", max_slowdown=1000)
    with pytest.raises(registry.RegistryError, match="lacks the labels 'b'"):
        registry.promote("m", 3, alias="live", max_slowdown=1000)
    assert registry.compare("models:/m/1", "models:/m/2").difference.score_error_worst > 0


def test_an_image_classifiers_convolutions_sums_and_pooling_run_in_integers(store, tmp_path):
    model = write_image_head(tmp_path / "model")
    settings = export(model, "--int8-recipe", "smoothquant", "--threads", "1", variants="int8")["variants"]["int8"][
        "settings"
    ]
    assert settings["integer_convolutions"] == 9 and "float_convolutions" not in settings
    assert settings["integer_sums_and_pools"] == 3
    assert_answers_as_its_library(model, "classify-image", tmp_path)


def test_a_tiny_tagger_passes_in_int8(store, tmp_path):
    model = write_text_head(tmp_path / "model", TAGS, kind="Token")
    (tmp_path / "texts.txt").write_text("\n".join(WORKLOAD_TEXTS))
    variants = export(model, "--eval", "texts.txt", variants="int8")["variants"]
    assert (variants["onnx"]["evidence"][0]["metrics"], variants["int8"]["status"]) == ({"entity_f1": 100}, "passed")


@pytest.mark.parametrize(
    ("model", "task"),
    [
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "rerank"),
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "classify"),
        ("dslim/bert-base-NER", "tag"),
        ("microsoft/resnet-50", "classify-image"),
        ("google/vit-base-patch16-224", "classify-image"),
    ],
)
def test_a_real_model_answers_as_its_library(store, tmp_path, monkeypatch, model, task):
    # Fewer samples than an export takes, for time. The answers are checked below.
    monkeypatch.setattr("flows.tasks.pretrained.samples.ENOUGH", 8)
    monkeypatch.setattr("flows.tasks.pretrained.text_heads._MAX_BATCH", 8)
    monkeypatch.setattr("flows.tasks.pretrained.pictures._GENERATED_ROWS", 6)
    monkeypatch.setattr("flows.tasks.pretrained.picture_recipe._MAX_BATCH", 3)
    assert export(model)["task"] == task
    assert_answers_as_its_library(model, task, tmp_path)
