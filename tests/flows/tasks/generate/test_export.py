"""From a generator's folder to a promoted version and an answer over HTTP."""

import json
import shutil

import mlflow.pyfunc
import pytest
import transformers
from click.testing import CliRunner

import flows
import registry
from flows.cli import main
from registry.errors import InputError
from tests.support.generators import MAX_LENGTH, TEXTS, tiny_tokenizer, write_generator
from tests.support.serving import serving
from tests.support.stores import use_store

pytestmark = pytest.mark.slow
PRIVATE = "the quokka sat on a dog"
LONG = "cat " * MAX_LENGTH


def ortship(*words):
    result = CliRunner().invoke(main, list(map(str, words)))
    assert result.exit_code == 0, result.output
    return result.output


def by_transformers(folder, texts, **options):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
    return tokenizer.batch_decode(model.generate(**inputs, **options), skip_special_tokens=True)


@pytest.fixture(scope="module")
def home(tmp_path_factory, empty_database):
    """It holds a T5, its examples, and a store with the T5 as version 1 of `writer` and a BART as version 2."""
    home = tmp_path_factory.mktemp("generate")
    shutil.copy(empty_database, home / "mlflow.db")
    t5 = write_generator(home / "t5")
    settings = {"num_beams": 2, "forced_bos_token_id": 5, "no_repeat_ngram_size": 2}
    write_generator(home / "bart", "bart", tokenizer=tiny_tokenizer(clean_up_tokenization_spaces=True), **settings)
    texts = [text for text in TEXTS if text]
    rows = [{"text": text, "target": said} for text, said in zip(texts, by_transformers(t5, texts), strict=True)]
    (home / "eval.jsonl").write_text("\n".join(json.dumps(row) for row in rows if row["target"]))
    (home / "own.txt").write_text(f"{PRIVATE}\n{PRIVATE} in\n{PRIVATE} on\n{LONG * 9}\n")
    with pytest.MonkeyPatch.context() as patch:
        use_store(patch, f"sqlite:///{home / 'mlflow.db'}")
        patch.setenv("ORTSHIP_CACHE", str(home / "cache"))
        patch.chdir(home)
        export = ["export-model", "--name", "writer", "--threads", 1, "--model"]
        ortship(*export, t5, "--variants", "onnx", "--eval", "eval.jsonl", "--calibration", "own.txt")
        ortship(*export, home / "bart", "--variants", "onnx")
        yield home


@pytest.mark.parametrize(("family", "version"), [("t5", 1), ("bart", 2)])
def test_a_version_writes_what_transformers_does(home, family, version):
    model = registry.load(f"models:/writer/{version}", threads=1)
    for options in ({}, {"num_beams": 1}, {"num_beams": 16}, {"max_new_tokens": MAX_LENGTH - 1}):
        expected = by_transformers(home / family, [*TEXTS, LONG], **options)
        assert model.predict([*TEXTS, LONG], truncate=True, **options) == expected
        assert model.predict(TEXTS[0], **options) == expected[0]


def test_bad_input_is_refused(home):
    model = registry.load("models:/writer/1", threads=1)
    for inputs, options, message in [
        ([LONG], {}, "too long.*truncate"),
        ([None], {}, "takes strings"),
        (["a"], {"max_new_tokens": MAX_LENGTH + 1}, f"from 1 to {MAX_LENGTH}"),
        (["a"], {"max_new_tokens": 0}, "max_new_tokens"),
        (["a"], {"num_beams": 17}, "from 1 to 16"),
        (["a"], {"num_beams": 2.0}, "whole number"),
    ]:
        with pytest.raises(InputError, match=message):
            model.predict(inputs, **options)


def test_the_evidence_has_tokens_and_chrf_and_none_of_the_users_text(home):
    [evidence, *_] = registry.load("models:/writer/1", threads=1).manifest.variants["onnx"].evidence
    assert evidence.metrics == {"chrf": 100} and dict(evidence.agreement)["token_agreement"] == 1
    assert evidence.graphs["decoder"].batch_dependent is False
    assert not [path for path in home.glob("mlruns/**/*") if path.is_file() and b"quokka" in path.read_bytes()]


def test_a_worse_version_is_not_promoted_and_the_better_answers_over_http(home):
    ortship("promote", "writer", 1, "--stage", "Production")
    worse = CliRunner().invoke(main, ["promote", "writer", "2", "--stage", "Production", "--eval", "eval.jsonl"])
    assert worse.exit_code != 0 and "chrf" in worse.output
    with serving(home, "models:/writer/Production", "--threads", 1) as server:

        def post(inputs, **parameters):
            return server.post("/v1/models/writer:predict", {"inputs": inputs, "parameters": parameters})

        options = {"num_beams": 3, "max_new_tokens": 5}
        assert post(TEXTS, **options).json()["predictions"] == by_transformers(home / "t5", TEXTS, **options)
        assert post([LONG], truncate=True).status_code == 200
        for reply in (post([LONG]), post("a", num_beams=17), post("a", max_new_tokens=10**9), post("a", top_p=0.9)):
            assert reply.status_code == 400, reply.text


def test_the_command_predict_takes_texts_and_options(home):
    words = ["predict", "models:/writer/1", *TEXTS[:2], "--option", "num_beams=3", "--threads", "1", "--json"]
    said = json.loads(CliRunner().invoke(main, words).stdout)["predictions"]
    assert said == by_transformers(home / "t5", TEXTS[:2], num_beams=3)


def test_mlflow_takes_texts(home):
    assert list(mlflow.pyfunc.load_model("models:/writer/1").predict(TEXTS)) == by_transformers(home / "t5", TEXTS)


def test_fp16_of_a_model_that_overflows_fails_or_is_right(store, tmp_path):
    folder = write_generator(tmp_path / "t5", min_new_tokens=3, max_new_tokens=3)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    for stack in (model.encoder, model.decoder):
        stack.block[0].layer[-1].DenseReluDense.wo.weight.data *= 3e4
    model.save_pretrained(folder)
    exported = flows.export(flows.pretrained(folder), "loud", variants=["fp16"], threads=1)
    fp16 = exported.manifest.variants["fp16"]
    if fp16.status == "passed":
        assert registry.load("models:/loud/1", variant="fp16").predict(TEXTS) == by_transformers(folder, TEXTS)
    else:
        assert "tokens that the model wrote" not in fp16.reason
    assert registry.load("models:/loud/1").predict(TEXTS) == by_transformers(folder, TEXTS)


def test_int8_keeps_its_limits_or_is_not_served(store, tmp_path):
    folder = write_generator(tmp_path / "t5", min_new_tokens=3, max_new_tokens=3)
    exported = flows.export(flows.pretrained(folder), "small", variants=["int8"], threads=1, int8_budget=2)
    int8 = exported.manifest.variants["int8"]
    assert all(part.candidates for part in int8.parts.values() if part.model.startswith("int8")), int8.reason
    if int8.status == "passed":
        assert dict(int8.evidence[0].agreement)["token_agreement"] >= 0.97
    else:
        assert "is under" in int8.reason or "is over" in int8.reason
        assert registry.load("models:/small/1", device="cpu", threads=1).variant == "onnx"
