"""export-encoder from the command line to `Encoder`, against sentence-transformers."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from mlflow import MlflowClient
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer

import registry
from flows.cli import main
from registry.inputs.text.sentences import built_in_sentences
from tests.support.encoders import (
    AWKWARD,
    edit_json,
    write_architecture,
    write_encoder,
    write_json,
    write_mecab_encoder,
)

pytestmark = pytest.mark.slow

ROOT = Path(registry.__file__).parents[1]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = list(built_in_sentences().texts)


def invoke(*arguments):
    return CliRunner().invoke(main, ["export-encoder", "--json", "--threads", "1", *map(str, arguments)])


def export(model, *arguments, variants="onnx"):
    result = invoke("--model", model, "--variants", variants, *arguments)
    assert result.exit_code == 0, result.output
    document = json.loads(result.stdout)
    return document, f"models:/{document['name']}/{document['version']}"


def assert_matches(uri, model, texts=AWKWARD, **prompting):
    vectors = registry.Encoder(registry.load(uri, variant="onnx", threads=1)).encode(texts, **prompting)
    expected = SentenceTransformer(str(model), device="cpu").encode(texts, **prompting)
    np.testing.assert_allclose(vectors, expected, atol=1e-4, rtol=0)


def write_pairs(path, model, noise):
    """Scores that follow the model's own cosines; returns the Spearman correlation, in points."""
    firsts, seconds = SENTENCES[:40], SENTENCES[40:80]
    reference = SentenceTransformer(str(model), device="cpu")
    cosines = (reference.encode(firsts) * reference.encode(seconds)).sum(axis=1)
    scores = (cosines + np.random.default_rng(0).normal(0, noise * cosines.std(), 40)).tolist()
    path.write_text("".join(json.dumps(row) + "\n" for row in zip(firsts, seconds, scores, strict=True)))
    return 100 * spearmanr(cosines, scores).statistic


def test_an_export_reports_what_it_read_and_scores_the_pairs(store, tmp_path):
    model = write_encoder(tmp_path / "my encoder", layers=1)
    (tmp_path / "own.csv").write_bytes("ID;Text\r\n1;猫が窓辺で眠っている。\r\n2;明日は雨です。\r\n".encode("cp932"))
    spearman = write_pairs(tmp_path / "pairs.jsonl", model, noise=1)
    document, uri = export(model, "--calibration", "own.csv", "--eval", "pairs.jsonl")
    assert document["name"] == "my-encoder"
    assert {"encoding": "cp932", "sentences": 2}.items() <= document["calibration"].items()
    assert_matches(uri, model)
    manifest = registry.load(uri).manifest
    assert [spec.name for spec in manifest.signature.inputs] == ["input_ids", "attention_mask", "token_type_ids"]
    assert [spec.name for spec in manifest.signature.outputs] == ["sentence_embedding"]
    assert manifest.metric_data.startswith("sha256:")
    for variant in ("checkpoint", "onnx"):
        assert manifest.variants[variant].evidence[0].metrics["spearman"] == pytest.approx(spearman, abs=0.1)


def test_a_drop_in_spearman_alone_fails_int8(store, tmp_path):
    model = write_encoder(tmp_path / "model", layers=1)
    write_pairs(tmp_path / "pairs.jsonl", model, noise=0)
    parity = ("rel_l2_worst", "cosine_mean", "cosine_worst", "centered_cosine_mean")
    limits = ",".join([*(f"int8.{limit}=none" for limit in parity), "int8.metric_drop=0.001"])
    options = ["--eval", "pairs.jsonl", "--int8-recipe", "qdq-all-operators", "--tolerance", limits]
    _, uri = export(model, *options, variants="int8")
    int8 = registry.load(uri).manifest.variants["int8"]
    assert int8.status == "failed"
    assert int8.reason.startswith("spearman fell from")


def test_every_pooling_and_an_unpooled_prompt_survive_the_export(store, tmp_path):
    model = write_architecture(tmp_path / "model", "xlm-roberta")
    poolings = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    edit_json(model / "1_Pooling" / "config.json", pooling_mode=poolings, include_prompt=False)
    write_json(model / "config_sentence_transformers.json", {"prompts": {"query": "query:"}})
    _, uri = export(model)
    assert_matches(uri, model)
    assert_matches(uri, model, prompt_name="query")


def test_a_japanese_bert_is_served_without_torch(store, tmp_path):
    model = write_mecab_encoder(tmp_path / "model", mecab_kwargs={"mecab_dic": "ipadic"})
    _, uri = export(model)
    assert CliRunner().invoke(main, ["pull", uri, "--to", "pulled"]).exit_code == 0
    script = (
        "import json, sys, registry\n"
        "sys.modules.update(torch=None, transformers=None)\n"
        "print(registry.Encoder(registry.load(sys.argv[1])).encode(json.load(sys.stdin)).tolist())"
    )
    command = [sys.executable, "-c", script, str(tmp_path / "pulled")]
    served = subprocess.run(command, input=json.dumps(AWKWARD), text=True, capture_output=True, cwd=ROOT)
    assert served.returncode == 0, served.stderr
    expected = SentenceTransformer(str(model), device="cpu").encode(AWKWARD)
    np.testing.assert_allclose(json.loads(served.stdout), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--model", "./absent"], 1, "is not a folder"),
        (["--model", "bert", "--calibration", "empty.txt"], 1, "is empty"),
        (["--model", ".", "--eval", "absent.csv"], 1, "no file or folder"),
        (["--model", ".", "--encoding", "cp932"], 2, "--calibration"),
        (["--model", ".", "--max-length", "0"], 2, "--max-length"),
    ],
)
def test_bad_input_gets_a_message_and_no_version(store, tmp_path, arguments, status, message):
    (tmp_path / "empty.txt").touch()
    write_encoder(tmp_path / "bert", layers=1)
    result = invoke(*arguments)
    assert result.exit_code == status
    assert message in result.stderr
    assert not MlflowClient().search_model_versions()


def test_a_model_that_the_hub_does_not_give_gets_a_message(store, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    result = invoke("--model", "nobody/no-such-model")
    assert result.exit_code == 1
    assert "Check the name" in result.stderr


@pytest.mark.parametrize("architecture", ["mpnet", "distilbert", "t5", "llama"])
def test_other_architectures_survive_the_export(store, tmp_path, architecture):
    model = write_architecture(tmp_path / "model", architecture)
    assert_matches(export(model)[1], model)


def test_minilm_as_onnx_as_int8_and_with_every_operator_quantized(store):
    texts = [f"{first} {second}" for first, second in zip(SENTENCES[:60], SENTENCES[60:120], strict=True)]
    document, uri = export(MINILM, "--int8-budget", "20", variants="int8")
    assert document["variants"]["int8"]["status"] == "passed"
    assert_matches(uri, MINILM, [*AWKWARD, *texts])
    int8 = registry.load(uri, variant="int8")
    assert len(int8.manifest.source.revision) == 40
    cosines = (registry.Encoder(int8).encode(texts) * SentenceTransformer(MINILM, device="cpu").encode(texts)).sum(1)
    assert cosines.mean() >= 0.99
    assert int8.manifest.variants["int8"].evidence[0].by_kind["short texts"].cosine_mean >= 0.998
    assert int8.runner.graph.packs_tokens and not int8.runner.graph.batch_dependent

    document, uri = export(MINILM, "--int8-recipe", "qdq-all-operators", "--max-length", "64", variants="int8")
    assert document["variants"]["int8"]["status"] == "failed"
    assert registry.load(uri).variant == "onnx"
