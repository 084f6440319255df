"""The recipe of a CTC model, such as wav2vec2, held to transformers' pipeline from the samples to the text."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from torch import Tensor, nn

from flows.prepare.recorder import recorded_recipes
from flows.progress import step
from flows.recipe import Recipe, Recipes, TaskSetup
from flows.tasks.pretrained import library
from flows.tasks.pretrained.layout import cannot_reproduce
from flows.tasks.pretrained.loading import load_original_tokenizer, load_with_head
from flows.tasks.pretrained.wanted import Wanted
from flows.tasks.transcribe.speech import TASK, load_extractor, read_speech
from registry.bundle.manifest import MAIN
from registry.bundle.signature import Signature
from registry.errors import ExportError
from registry.tasks.runner import Runner
from registry.tasks.transcribe import ctc
from registry.tasks.transcribe.audio import as_floats
from registry.tasks.transcribe.task import FEATURES_DIFFER_BY
from registry.tensors import Array

_WINDOW_SECONDS = 30
_OVERLAP_SECONDS = 4
_TYPICAL_SECONDS = 5
_FEWEST_FRAMES = 10
_SHORT_CLIPS = 4
_CHECKED_SENTENCES = 2
_SAMPLE_SECONDS = 2  # most golden samples are cut to these, since the cases run the whole clips


class Listener(nn.Module):
    """`[1, samples]` to `[1, frames, tokens]`. With no padding it needs no mask."""

    def __init__(self, transformer: nn.Module) -> None:
        super().__init__()
        self.transformer = transformer

    def forward(self, samples: Tensor) -> Tensor:
        logits: Tensor = self.transformer(samples).logits
        return logits


def recipe(wanted: Wanted) -> Recipes:
    extractor = load_extractor(wanted.folder)
    speech = read_speech(wanted, extractor.sampling_rate, _SHORT_CLIPS)
    with step(f"Loading {wanted.source.name}"):
        transformer = load_with_head(wanted.folder, "AutoModelForCTC")
        tokenizer = load_original_tokenizer(wanted.folder)
    config, module = _config_of(transformer, extractor, tokenizer), Listener(transformer).eval()
    options = {"family": "ctc", "rate": speech.rate, "ctc": config.model_dump(mode="json")}
    runner = Runner.of_graph(library.running(module), Signature(inputs=(), outputs=()), options=options)
    parts = {"model": transformer, "feature_extractor": extractor, "tokenizer": tokenizer}
    _check_against_library(wanted.folder, parts, runner, speech.sentences[:_CHECKED_SENTENCES])
    notes = []
    if (wanted.folder / "alphabet.json").exists():
        notes.append("The model comes with an n-gram language model. It is not used: each frame's likeliest token is.")
    graph = Recipe(
        module,
        (),
        axes={ctc.INPUT: {1: "samples"}},
        ranges={"samples": (config.shortest, _TYPICAL_SECONDS * speech.rate, config.window)},
        outputs=[ctc.OUTPUT],
        files=speech.replayed_files(runner),
        provenance=speech.provenance(wanted, {"family": "ctc", "rate": speech.rate}, notes),
    )
    setup = TaskSetup(TASK, options=options, examples=speech.examples)
    cut_to = {"samples": _SAMPLE_SECONDS * speech.rate}
    return recorded_recipes({MAIN: graph}, setup, runner, speech.clips, speech.stand_ins, cut_to)


def _config_of(transformer: Any, extractor: Any, tokenizer: Any) -> ctc.Ctc:
    if not isinstance(tokenizer, transformers.Wav2Vec2CTCTokenizer):
        raise cannot_reproduce(f"the decoding of a {type(tokenizer).__name__}")
    vocabulary = []
    for token in tokenizer.convert_ids_to_tokens(list(range(transformer.config.vocab_size))):
        text = tokenizer.replace_word_delimiter_char if token == tokenizer.word_delimiter_token else token
        vocabulary.append(text.lower() if tokenizer.do_lower_case else text)
    hop, rate = int(transformer.config.inputs_to_logits_ratio), extractor.sampling_rate
    if getattr(transformer.config, "add_adapter", False):
        hop *= transformer.config.adapter_stride**transformer.config.num_adapter_layers
    return ctc.Ctc(
        normalizes=extractor.do_normalize,
        hop=hop,
        shortest=_FEWEST_FRAMES * hop,
        window=-(-_WINDOW_SECONDS * rate // hop) * hop,
        overlap=_OVERLAP_SECONDS * rate // hop * hop,
        vocabulary=tuple(vocabulary),
        blank=tokenizer.pad_token_id,
    )


def _check_against_library(folder: Path, parts: dict[str, Any], runner: Runner, clips: Sequence[Array]) -> None:
    extractor, audio = parts["feature_extractor"], [as_floats(clip) for clip in clips]
    answers = library.pipeline_answers(folder, "automatic-speech-recognition", parts, audio)
    for samples, answer in zip(audio, answers, strict=True):
        expected = extractor(samples, sampling_rate=extractor.sampling_rate, return_tensors="np")["input_values"]
        actual = ctc.features(runner, samples)[ctc.INPUT]
        if expected.shape != actual.shape or not np.allclose(expected, actual, atol=FEATURES_DIFFER_BY):
            raise cannot_reproduce(f"this {type(extractor).__name__}, which does more than normalize")
        text = ctc.transcribe(runner, samples)["text"]
        if text != " ".join(answer["text"].split()):
            raise ExportError(
                f"For a built-in sentence, transformers' pipeline answers {answer['text']!r:.200} and ortship would "
                f"answer {text!r:.200}. Use `ortship export-module`, and read the outputs yourself."
            )
