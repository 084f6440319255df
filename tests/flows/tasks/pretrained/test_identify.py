"""A model is never taken for something else. Most folders here hold no weights, as before a download."""

import logging

import pytest
import torch
import transformers
from click.testing import CliRunner

import flows
import registry
from flows.cli import main
from flows.cli.entry_point import from_parameters
from flows.inputs.recipe_file import load_recipe
from registry.errors import InputError
from tests.support.encoders import write_encoder
from tests.support.heads import write_text_head

pytestmark = pytest.mark.slow


def write_config(folder, architecture, model_type):
    transformers.AutoConfig.for_model(model_type, architectures=[architecture]).save_pretrained(folder)
    return folder


def refusal(*arguments, **options):
    with pytest.raises(InputError) as caught:
        flows.pretrained(*arguments, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("architecture", "model_type", "gives_vectors", "is_encoder"),
    [
        ("BertForMaskedLM", "bert", True, True),
        ("ElectraForPreTraining", "electra", True, True),
        ("GPT2LMHeadModel", "gpt2", True, True),
        ("LlamaForCausalLM", "llama", True, True),
        ("T5Model", "t5", True, True),
        ("BertForMultipleChoice", "bert", True, False),
        ("HF_ColBERT", "bert", True, False),
        ("WhisperForAudioClassification", "whisper", False, False),
        ("LEDForConditionalGeneration", "led", False, False),
        ("Wav2Vec2ForSequenceClassification", "wav2vec2", False, False),
        ("YolosForObjectDetection", "yolos", False, False),
        ("ViTMAEModel", "vit_mae", False, False),
        ("CLIPModel", "clip", False, False),
    ],
)
def test_other_kinds_of_model_are_refused_by_name(tmp_path, architecture, model_type, gives_vectors, is_encoder):
    folder = write_config(tmp_path, architecture, model_type)
    message = refusal(folder)
    assert f"is a {architecture}" in message and "export-module" in message
    assert ("--task embed" in message) == gives_vectors
    assert ("has no weights" in refusal(folder, "embed")) == gives_vectors
    assert ("has no weights" in refusal(folder, "embed", keep_head=True)) == is_encoder


@pytest.mark.parametrize(
    ("architecture", "model_type"),
    [("T5ForConditionalGeneration", "t5"), ("T5WithLMHeadModel", "t5"), ("BartForConditionalGeneration", "bart")],
)
def test_an_encoder_decoder_is_taken_for_a_generator(tmp_path, caplog, architecture, model_type):
    with caplog.at_level(logging.INFO, "ortship"):
        refusal(write_config(tmp_path, architecture, model_type))
    assert "The task is generate" in caplog.text


def test_questions_and_picture_vectors_are_told_from_the_config(tmp_path):
    assert "as the task answer" in refusal(write_config(tmp_path, "BertForQuestionAnswering", "bert"), "tag")
    for architecture, model_type in (("Dinov2Model", "dinov2"), ("ResNetModel", "resnet"), ("SwinModel", "swin")):
        assert "as the task embed-image" in refusal(write_config(tmp_path, architecture, model_type), "embed")
    for architecture, model_type in (("BertModel", "bert"), ("CLIPModel", "clip"), ("VideoMAEModel", "videomae")):
        assert "no one vector" in refusal(write_config(tmp_path, architecture, model_type), "embed-image")


@pytest.mark.parametrize(
    ("architecture", "model_type", "inputs"),
    [
        ("BertForMaskedLM", "bert", "input_ids"),
        ("BertForMultipleChoice", "bert", "input_ids"),
        ("GPT2LMHeadModel", "gpt2", "input_ids"),
        ("T5Model", "t5", "decoder_input_ids"),
        ("YolosForObjectDetection", "yolos", "pixel_values"),
        ("CLIPModel", "clip", "pixel_values"),
        ("Wav2Vec2ForSequenceClassification", "wav2vec2", "input_values"),
    ],
)
def test_a_refusal_comes_with_a_recipe_that_runs(tmp_path, architecture, model_type, inputs):
    folder = write_encoder(tmp_path / "it's a model", pooling=None, layers=1)
    transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(folder)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    own = {
        "clip": {"text_config": sizes, "vision_config": sizes | {"image_size": 32, "patch_size": 16}},
        "yolos": sizes | {"image_size": [32, 32]},
        "wav2vec2": sizes | {"conv_dim": [8] * 7},
        "t5": {"d_model": 32, "num_layers": 1, "d_ff": 32},
    }
    if model_type == "wav2vec2":
        transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    config = transformers.AutoConfig.for_model(model_type, **own.get(model_type, sizes | {"vocab_size": 512}))
    getattr(transformers, architecture)(config).save_pretrained(folder)
    shown = CliRunner().invoke(main, ["export-model", "--model", str(folder)]).stderr
    (tmp_path / "starter.py").write_text(shown.partition("--recipe recipe.py`:")[2])
    recipe = load_recipe(str(tmp_path / "starter.py"))
    assert inputs in recipe.samples[0] and type(recipe.module).__name__ == architecture
    with torch.no_grad():
        assert recipe.module(**recipe.samples[0])


def test_generate_refuses_other_families_and_names_the_engines_for_causal_ones(tmp_path):
    for architecture, model_type in (("GPT2LMHeadModel", "gpt2"), ("LlamaForCausalLM", "llama")):
        for task in (None, "generate"):
            assert "vLLM, llama.cpp" in refusal(write_config(tmp_path, architecture, model_type), task)
    assert "no tokenizer.json" in refusal(write_config(tmp_path, "MarianMTModel", "marian"))
    assert "families t5" in refusal(write_config(tmp_path, "LEDForConditionalGeneration", "led"), "generate")
    assert "as the task generate" in refusal(
        write_config(tmp_path, "T5ForConditionalGeneration", "t5"), "embed", keep_head=True
    )


def test_a_head_is_not_used_for_another_task(tmp_path):
    assert "as the task classify" in refusal(write_config(tmp_path, "BertForSequenceClassification", "bert"), "tag")
    assert "no trained head" in refusal(write_config(tmp_path, "BertForMultipleChoice", "bert"), "rerank")


def test_a_setfit_classifier_gives_vectors_only_on_request(tmp_path):
    folder = write_encoder(tmp_path, layers=1)
    (folder / "model_head.pkl").write_bytes(b"")
    for task in (None, "classify", "embed"):
        assert "SetFit" in refusal(folder, task, keep_head=True)
    assert flows.pretrained(folder, "embed").task.name == "embed"


def test_the_log_says_what_the_task_was_read_from(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "ortship"):
        refusal(write_config(tmp_path, "BertModel", "bert"))
    assert "names no head" in caplog.text and "by the model's config" not in caplog.text


def test_prompts_are_stored_for_an_encoder_alone(store, tmp_path):
    model = str(write_encoder(tmp_path / "e5", layers=1))
    words = ["export-model", "--model", model, "--variants", "onnx", "--threads", "1"]
    words += ["--prompt", "query=a = cat: ", "--prompt", '{"document": "dog: "}', "--prompt", ""]
    result = CliRunner().invoke(main, from_parameters(main, words))
    assert result.exit_code == 0, result.output
    encoder = registry.Encoder(registry.load("models:/e5/1", threads=1))
    for name, text in (("query", "a = cat: "), ("document", "dog: ")):
        assert (encoder.encode(["the cat"], prompt_name=name) == encoder.encode([text + "the cat"])).all()
    assert "NAME=TEXT" in CliRunner().invoke(main, ["export-encoder", "--model", model, "--prompt", "query"]).output
    assert "some text" in refusal(model, prompts={"query": ""})
    assert "for the task embed" in refusal(write_text_head(tmp_path / "reranker", 1), prompts={"query": "q: "})
