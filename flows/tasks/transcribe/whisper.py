"""The recipes of a Whisper model, held to transformers from the samples to the text."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from flows.prepare.recorder import recorded_recipes, torch_runner
from flows.progress import step
from flows.recipe import Recipe, Recipes, TaskSetup
from flows.tasks.pretrained.layout import cannot_reproduce
from flows.tasks.pretrained.loading import load_original_tokenizer, load_with_head, reading
from flows.tasks.pretrained.wanted import Wanted
from flows.tasks.transcribe.speech import TASK, load_extractor, read_speech
from flows.tasks.transcribe.whisper_graphs import Decoder, Encoder, cache_names
from registry.bundle.manifest import Text
from registry.errors import ExportError, InputError
from registry.tasks.decoding import PAST, PRESENT
from registry.tasks.runner import Runner
from registry.tasks.tokenizer import TOKENIZER_FILE, build_tokenizer
from registry.tasks.transcribe import whisper
from registry.tasks.transcribe.audio import as_floats
from registry.tasks.transcribe.task import FEATURES_DIFFER_BY
from registry.tasks.transcribe.whisper import Generation
from registry.tasks.transcribe.whisper_features import HOP, RATE
from registry.tensors import Array

_SHORT_FRAMES = 200  # golden samples are cut to these, since a whole window's keys and values weigh tens of megabytes
_SHORT_CLIPS = 12  # int8's short window is gated on these
_CHECKED_TOKENS = 24
# The settings that would change the text, each with the value at which it does not.
_NEUTRAL = {
    "num_beams": 1, "do_sample": False, "temperature": 1, "repetition_penalty": 1, "no_repeat_ngram_size": 0,
    "min_length": 0, "min_new_tokens": 0, "condition_on_prev_tokens": False, "bad_words_ids": None,
    "sequence_bias": None, "forced_bos_token_id": None, "forced_eos_token_id": None, "penalty_alpha": 0,
    "exponential_decay_length_penalty": None, "no_speech_threshold": None, "logprob_threshold": None,
    "compression_ratio_threshold": None, "stop_strings": None, "guidance_scale": 1,
}  # fmt: skip


def recipe(wanted: Wanted) -> Recipes:
    speech = read_speech(wanted, RATE, _SHORT_CLIPS)
    with step(f"Loading {wanted.source.name}"):
        model = load_with_head(wanted.folder, "AutoModelForSpeechSeq2Seq")
        extractor, original = load_extractor(wanted.folder), load_original_tokenizer(wanted.folder)
    if model.config.model_type != "whisper":
        raise cannot_reproduce(f"a {model.config.model_type} model on Whisper's features")
    config, heads = _generation_of(model), model.config.decoder_attention_heads
    options = {
        "family": "whisper",
        "rate": RATE,
        "languages": list(config.languages or ["en"]),
        "cache": {
            name: [heads, model.config.d_model // heads] for name in cache_names(PAST, model.config.decoder_layers)
        },
        "whisper": config.model_dump(mode="json"),
    }
    tokenizer = build_tokenizer(original.backend_tokenizer.to_str(), Text(max_length=config.most_tokens))
    setup, graphs = TaskSetup(TASK, tokenizer.text, options, examples=speech.examples), _graphs_of(model, config)
    runner = torch_runner(graphs, setup, tokenizer)
    with step("Comparing with transformers"), reading("model", wanted.folder):
        _check_against_library(model, extractor, runner, config, as_floats(speech.sentences[0]))
    files = {TOKENIZER_FILE: tokenizer.backend.to_str().encode(), **speech.replayed_files(runner)}
    provenance = speech.provenance(wanted, {"family": "whisper", "languages": len(config.languages) or 1})
    graphs = {name: replace(graph, files=files, provenance=provenance) for name, graph in graphs.items()}
    cut_to = {"frames": _SHORT_FRAMES, "positions": _SHORT_FRAMES // 2}
    return recorded_recipes(graphs, setup, runner, speech.clips, speech.stand_ins, cut_to)


def _check_against_library(model: Any, extractor: Any, runner: Runner, config: Generation, samples: Array) -> None:
    expected = extractor(samples, sampling_rate=extractor.sampling_rate, return_tensors="pt")["input_features"]
    actual = whisper.features(runner, samples[: config.window * HOP])["features"]
    if expected.shape != actual.shape or not np.allclose(expected, actual, atol=FEATURES_DIFFER_BY):
        raise cannot_reproduce("a feature extractor with other settings than Whisper's")
    brief = config.replace(most_tokens=min(config.most_tokens, _CHECKED_TOKENS))
    encoded = runner.graphs["encoder"].run({"features": actual})
    with torch.no_grad():
        states = model.model.encoder(expected)
    for with_times in (False, True):
        ours = whisper.first_tokens(runner, brief, encoded, with_times)
        options = {"return_timestamps": with_times, "return_dict_in_generate": True, "force_unique_generate_call": True}
        found = model.generate(encoder_outputs=states, max_new_tokens=len(ours), **options)
        theirs = found.sequences[0, -len(ours) :].tolist()
        if ours != theirs:
            raise ExportError(
                f"For a built-in sentence, transformers' generate gives the tokens {theirs} and ortship would give "
                f"{ours}. Look for unusual settings in generation_config.json."
            )


def _generation_of(model: Any) -> Generation:
    given = model.generation_config.to_dict()
    for name, neutral in _NEUTRAL.items():
        if given.get(name) not in (None, neutral):
            raise cannot_reproduce(f"the generation setting {name}={given[name]!r:.40}")
    if given.get("no_timestamps_token_id") is None:
        raise InputError(
            "This Whisper has no generation_config.json with its special tokens. Copy that file into its folder from "
            "the model that it was tuned from."
        )
    languages = {token.strip("<|>"): number for token, number in (given.get("lang_to_id") or {}).items()}
    tasks = given.get("task_to_id") or {}
    task = (tasks[given.get("task") or "transcribe"],) if languages and tasks else ()
    language, default_task = given.get("language"), task
    if language:
        language = TO_LANGUAGE_CODE.get(language.lower(), language.lower().strip("<|>"))
    elif languages and not given.get("task"):  # an older config holds both as the tokens that open every transcript
        forced = dict(given.get("forced_decoder_ids") or getattr(model.config, "forced_decoder_ids", None) or ())
        language = next((code for code, number in languages.items() if number == forced.get(1)), None)
        default_task = (forced[2],) if forced.get(2) in tasks.values() else ()
    longest = given.get("max_new_tokens") or given.get("max_length") or model.config.max_target_positions
    return Generation(
        bands=model.config.num_mel_bins,
        window=2 * model.config.max_source_positions,
        most_tokens=min(longest + len(task) + 3, model.config.max_target_positions),
        start=given["decoder_start_token_id"],
        end=int(np.ravel(given["eos_token_id"])[0]),
        no_speech=given["no_timestamps_token_id"] - 1,
        no_timestamps=given["no_timestamps_token_id"],
        languages=languages,
        language_names={name: code for name, code in TO_LANGUAGE_CODE.items() if code in (languages or ["en"])},
        language=language,
        task=task,
        default_task=default_task,
        timestamps=bool(given.get("return_timestamps")),
        latest_start=given.get("max_initial_timestamp_index"),
        suppressed=given.get("suppress_tokens") or (),
        suppressed_first=given.get("begin_suppress_tokens") or (),
    )


def _graphs_of(model: Any, config: Generation) -> dict[str, Recipe]:
    layers = model.config.decoder_layers
    cross, past = cache_names("cross_", layers), cache_names(PAST, layers)
    encoder = Recipe(
        Encoder(model).eval(),
        (),
        axes={"features": {2: "frames"}},
        ranges={"frames": (min(_SHORT_FRAMES, config.window), config.window)},
        outputs=cross,
    )
    decoder = Recipe(
        Decoder(model).eval(),
        (),
        axes={"ids": {1: "tokens"}} | {name: {2: "past"} for name in past} | {name: {2: "positions"} for name in cross},
        ranges={
            "tokens": (1, 3),
            "past": (0, config.most_tokens - 1),
            "positions": (min(_SHORT_FRAMES, config.window) // 2, config.window // 2),
        },
        outputs=["logits", *cache_names(PRESENT, layers)],
    )
    return {"encoder": encoder, "decoder": decoder}
