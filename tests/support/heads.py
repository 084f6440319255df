"""Tiny random models with trained heads, saved as transformers saves them."""

import shutil

import pytest
import torch
import transformers

from flows.tasks.pretrained.library import running
from registry.bundle.signature import Axis, Signature, TensorSpec
from registry.tasks.runner import Runner
from registry.tasks.table import TASKS
from registry.tasks.tokenizer import TOKENIZER_FILE, build_tokenizer
from tests.support.encoders import write_architecture, write_encoder

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
_SENTENCE_FILES = ("modules.json", "sentence_bert_config.json")


def write_text_head(folder, labels, *, architecture="bert", kind="Sequence", seed=0, **settings):
    """`labels` are names, or a number of unnamed outputs. `kind` is "Sequence", "Token" or "QuestionAnswering"."""
    if architecture == "bert":
        write_encoder(folder, cased=True)
    else:
        write_architecture(folder, architecture)
    shutil.rmtree(folder / "1_Pooling")
    for name in _SENTENCE_FILES:
        (folder / name).unlink()
    names = [f"LABEL_{index}" for index in range(labels)] if isinstance(labels, int) else labels
    config = transformers.AutoConfig.from_pretrained(folder)
    config.update({"initializer_range": 0.2, **_named(names), **settings})  # so that answers differ between texts
    loader = f"AutoModelFor{kind}" if kind == "QuestionAnswering" else f"AutoModelFor{kind}Classification"
    return _save(getattr(transformers, loader), config, folder, seed)


def write_image_head(folder, architecture="resnet", labels=("cat", "dog, puppy", "owl"), **preprocessing):
    """A "resnet", which is resized and cropped, or a "vit", which is only resized."""
    if architecture == "resnet":
        config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1])
        processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}, **preprocessing)
    else:
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
        config = transformers.ViTConfig(image_size=32, patch_size=8, initializer_range=0.2, **sizes)
        processor = transformers.ViTImageProcessorPil(**{"size": {"height": 32, "width": 32}, **preprocessing})
    processor.save_pretrained(folder)
    config.update(_named(labels))
    return _save(transformers.AutoModelForImageClassification, config, folder, 0)


def _named(labels):
    return {"id2label": dict(enumerate(labels)), "label2id": {label: index for index, label in enumerate(labels)}}


def _save(loader, config, folder, seed):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        loader.from_config(config).save_pretrained(folder)
    return folder


def predict_with_torch(recipe, items, **options):
    """What `model.predict` would give for a recipe, with the torch module in place of a session."""
    return TASKS[recipe.task.name].predict(runner_of(recipe, running(recipe.module)), items, **options)


def metric_of(recipe, run):
    return TASKS[recipe.task.name].metric(runner_of(recipe, run), recipe.task.examples)


def runner_of(recipe, run):
    inputs = recipe.samples[0]
    specs = [TensorSpec(name=name, dtype=str(array.dtype), shape=("batch", "length")) for name, array in inputs.items()]
    signature = Signature(
        inputs=tuple(specs),
        outputs=(TensorSpec(name="logits", dtype="float32", shape=("batch", len(recipe.task.options["labels"]))),),
        axes={name: Axis(min=low, opt=usual, max=high) for name, (low, usual, high) in recipe.ranges.items()},
    )
    text = recipe.task.text
    tokenizer = build_tokenizer(recipe.files[TOKENIZER_FILE].decode(), text) if text else None
    return Runner.of_graph(run, signature, tokenizer, options=recipe.task.options)


def assert_same_answers(actual, expected):
    """Equal in structure, with scores that agree to four decimals."""
    if isinstance(expected, dict):
        assert actual == expected | {"score": pytest.approx(float(expected["score"]), abs=1e-4)}
        return
    assert isinstance(actual, list) and len(actual) == len(expected)
    for got, want in zip(actual, expected, strict=True):
        assert_same_answers(got, want)
