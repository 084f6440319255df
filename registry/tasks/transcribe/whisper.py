"""Whisper: from samples to a transcript, one window of 30 seconds after another."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from registry.bundle.record import Record
from registry.errors import InputError
from registry.tasks.decoding import Decoded, Decoder, Rule, greedy, no_repeated_ngram, suppress
from registry.tasks.runner import Runner
from registry.tasks.transcribe.transcript import Chunk, Transcript
from registry.tasks.transcribe.whisper_features import HOP, RATE, LogMel
from registry.tasks.transcribe.whisper_timestamps import segments_of, timestamp_rule
from registry.tensors import Array, Feeds

# Whisper's own signs of a loop and of silence.
_MOST_COMPRESSION = 2.4
_NO_SPEECH = 0.6
_LEAST_LOG_PROBABILITY = -1.0
_LOOP_TOKENS = 5  # after a loop, no run of so many tokens may come twice
_REPEATED_TOKENS = 4  # a short window in which so many come twice is read again whole
_SHORT_WINDOW_MARGIN = 300  # frames of silence, by which the model tells that the speech has ended
_SHORTEST_WINDOW = 800
_SOUND_FRAMES = 10  # a tenth of a second
_LEAST_RISE = 4.0  # speech is at times so many times as powerful as the quiet around it


class Generation(Record):
    """A checkpoint's generation config, as `task_options["whisper"]` holds it."""

    bands: int
    window: int  # in frames
    most_tokens: int  # the prompt included
    start: int
    end: int
    no_speech: int
    no_timestamps: int  # the timestamps follow it
    languages: dict[str, int] = {}  # by code; a model for English alone has none
    language_names: dict[str, str] = {}
    language: str | None = None  # where a fine-tune fixes it
    task: tuple[int, ...] = ()  # what follows a language that the caller names
    default_task: tuple[int, ...] = ()  # and what follows any other
    timestamps: bool = False
    latest_start: int | None = None
    suppressed: tuple[int, ...] = ()
    suppressed_first: tuple[int, ...] = ()


@dataclass(frozen=True)
class _Heard:
    """What the model made of one window."""

    decoded: Decoded
    language: str | None
    no_speech: float  # its probability

    @property
    def log_probability(self) -> float:
        return float(np.log(self.decoded.scores).mean())


def features(runner: Runner, samples: Array) -> Feeds:
    config = Generation.model_validate(runner.options["whisper"])
    return {"features": LogMel(samples, config.bands, config.window).window_at(0)}


def transcribe(runner: Runner, samples: Array, *, language: str | None = None, timestamps: bool = False) -> Transcript:
    """As transformers' `generate` does, but a window that loops is decoded again, and silence gives no text."""
    config = Generation.model_validate(runner.options["whisper"])
    task = config.task if language else config.default_task
    language = _language_code(config, language) if language else config.language
    mel = LogMel(samples, config.bands, config.window)
    with_times = timestamps or config.timestamps or mel.is_long
    spoken = Decoded([], [])
    chunks: list[Chunk] = []
    start = 0
    while start < mel.frames:
        frames = min(config.window, mel.frames - start)
        sound = samples[start * HOP : (start + frames) * HOP]
        heard = _hear(runner, config, mel.window_at(start), frames, language, task, with_times) if sound.any() else None
        if heard is None or _is_silence(heard, sound):
            start += frames
            continue
        language, tokens, scores = heard.language, heard.decoded.tokens, heard.decoded.scores
        said = tokens[:-1] if tokens[-1] == config.end else tokens
        segments, done = segments_of(said, config.no_timestamps + 1, frames)
        for segment in segments:
            if text := _text(runner, config, tokens[segment.tokens]):
                times = [(start + min(frame, frames)) * HOP / RATE for frame in (segment.start, segment.end)]
                chunks.append({"timestamp": times, "text": text})
        for index in range(segments[-1].tokens.stop):
            if tokens[index] < config.end:
                spoken.tokens.append(tokens[index])
                spoken.scores.append(scores[index])
        start += done
    return Transcript(
        text=_text(runner, config, spoken.tokens),
        language=language,
        duration=len(samples) / RATE,
        chunks=chunks if with_times else [],
        tokens=spoken.tokens,
        scores=spoken.scores,
    )


def first_tokens(runner: Runner, config: Generation, encoded: Feeds, with_times: bool) -> list[int]:
    """What the model says to one window, before anything is made of it."""
    return _decode(runner, config, encoded, config.language, config.default_task, with_times).decoded.tokens


def _hear(
    runner: Runner,
    config: Generation,
    window: Array,
    frames: int,
    language: str | None,
    task: Sequence[int],
    with_times: bool,
) -> _Heard:
    """`frames` of the window hold audio."""
    short = max(frames + _SHORT_WINDOW_MARGIN, _SHORTEST_WINDOW) // 2 * 2
    if runner.options.get("short_window") and short < config.window and not with_times:
        # The model was trained on whole windows, so any doubt about a short one sends it back to those.
        encoded = runner.graphs["encoder"].run({"features": np.ascontiguousarray(window[:, :, :short])})
        heard = _decode(runner, config, encoded, language, task, with_times)
        is_sure = heard.no_speech < _NO_SPEECH / 2 and heard.log_probability > _LEAST_LOG_PROBABILITY / 2
        if is_sure and not _repeats(heard.decoded.tokens) and not _has_looped(runner, config, heard.decoded.tokens):
            return heard
    encoded = runner.graphs["encoder"].run({"features": window})
    heard = _decode(runner, config, encoded, language, task, with_times)
    if _has_looped(runner, config, heard.decoded.tokens):
        # With timestamps, what does not fit the decoder's length is left for the next window.
        return _decode(runner, config, encoded, heard.language, task, True, [no_repeated_ngram(_LOOP_TOKENS)])
    return heard


def _decode(
    runner: Runner,
    config: Generation,
    encoded: Feeds,
    language: str | None,
    task: Sequence[int],
    with_times: bool,
    more_rules: Sequence[Rule] = (),
) -> _Heard:
    decoder = Decoder(runner, encoded)
    logits = decoder.step([[config.start]])
    [first] = logits
    no_speech = float(np.exp(first[config.no_speech] - first.max()) / np.exp(first - first.max()).sum())
    prompt = []
    if config.languages:
        language = language or max(config.languages, key=lambda code: first[config.languages[code]])
        prompt = [config.languages[language], *task]
    rules = [*more_rules, suppress(config.suppressed_first, only_first=True), suppress(config.suppressed)]
    if with_times:
        rules.append(timestamp_rule(config.no_timestamps + 1, config.end, config.latest_start))
    else:
        prompt.append(config.no_timestamps)
    if prompt:
        logits = decoder.step([prompt])
    [decoded] = greedy(decoder, logits, rules, {config.end}, config.most_tokens - 1 - len(prompt))
    return _Heard(decoded, language, no_speech)


def _has_looped(runner: Runner, config: Generation, tokens: Sequence[int]) -> bool:
    text = _text(runner, config, tokens).encode()
    return tokens[-1] != config.end or len(text) > _MOST_COMPRESSION * len(zlib.compress(text))


def _repeats(tokens: Sequence[int]) -> bool:
    """In a short window the model may say its sentence twice, which compresses too little to count as a loop."""
    runs = [tuple(tokens[start : start + _REPEATED_TOKENS]) for start in range(len(tokens) - _REPEATED_TOKENS + 1)]
    half = (len(tokens) - 1) // 2  # for a sentence that is shorter than a run
    return len(set(runs)) < len(runs) or (half > 0 and tokens[:half] == tokens[half:-1])


def _is_silence(heard: _Heard, sound: Array) -> bool:
    """Whisper can be sure of the words that it makes up, so a sound that never rises for long counts against them."""
    if heard.no_speech > _NO_SPEECH and heard.log_probability < _LEAST_LOG_PROBABILITY:
        return True
    size = min(_SOUND_FRAMES * HOP, len(sound))
    power = np.sort(sound[: len(sound) // size * size].reshape(-1, size).var(axis=1))
    is_steady = power[-3:][0] < _LEAST_RISE * power[len(power) // 10]  # a click lasts under three tenths of a second
    return bool(is_steady) and heard.no_speech > _NO_SPEECH / 2


def _text(runner: Runner, config: Generation, tokens: Sequence[int]) -> str:
    assert runner.tokenizer is not None
    return str(runner.tokenizer.backend.decode([token for token in tokens if token < config.end]))


def _language_code(config: Generation, language: str) -> str:
    name = str(language).lower()
    code, known = config.language_names.get(name, name), list(config.languages or ["en"])
    if code not in known:
        raise InputError(f"This model does not know the language {language!r:.40}. It knows: {', '.join(known)}.")
    return code
