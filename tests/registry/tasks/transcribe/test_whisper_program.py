"""Whisper's program over scripted graphs: windows, loops and silence need a model that does what the test says."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models

from registry.bundle.manifest import Text
from registry.tasks.decoding import Decoded, compare_tokens
from registry.tasks.runner import GraphRunner, Runner
from registry.tasks.tokenizer import build_tokenizer
from registry.tasks.transcribe.task import TASK
from registry.tasks.transcribe.whisper_timestamps import timestamp_rule

WORDS = ["one", "two", "three", "again"]
ONE, TWO, THREE, AGAIN, END, START, NO_SPEECH, NO_TIMESTAMPS, FIRST_TIME = range(9)
SIZE = FIRST_TIME + 1501
CONFIG = {"bands": 80, "window": 3000, "most_tokens": 30, "start": START, "end": END}
CONFIG |= {"no_speech": NO_SPEECH, "no_timestamps": NO_TIMESTAMPS, "suppressed": [START, NO_SPEECH]}


def at(seconds):
    return FIRST_TIME + round(seconds * 50)


def scripted(*scripts, no_speech=0.0, widths=None):
    """For each window in turn, the decoder prefers the tokens of one script, and after those the end."""
    windows = iter(range(len(scripts)))

    def encoder(feeds):
        if widths is not None:
            widths.append(feeds["features"].shape[2])
        return {"window": np.array(next(windows))}

    def decoder(feeds):
        cache = np.concatenate([feeds["past_ids"], np.float32(feeds["ids"])[:, None, :, None]], axis=2)
        said = [token for token in cache.ravel() if token not in (START, NO_TIMESTAMPS)]
        script = scripts[int(feeds["window"])]
        if NO_TIMESTAMPS in cache:
            script = [token for token in script if token < END]
        logits = np.zeros((1, SIZE), np.float32)
        logits[0, END] = 15
        logits[0, [*script, END][min(len(said), len(script))]] = 30
        logits[0, NO_SPEECH] = 30 + np.log(no_speech / (1 - no_speech) + 1e-12)
        return {"logits": logits, "present_ids": cache}

    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="one"))
    graphs = {"encoder": encoder, "decoder": decoder}
    options = {"family": "whisper", "rate": 16_000, "whisper": CONFIG, "cache": {"past_ids": [1, 1]}}
    options["short_window"] = widths is not None
    tokenizer = build_tokenizer(backend.to_str(), Text(max_length=30))
    return Runner({name: GraphRunner(run, None) for name, run in graphs.items()}, tokenizer, options)


def hiss(seconds):
    return np.float32(0.01 * np.random.default_rng(0).standard_normal(int(seconds * 16_000)))


def talk(seconds):
    return hiss(seconds) * np.float32(1 + 20 * (np.arange(int(seconds * 16_000)) % 16_000 < 8_000))


def test_a_segment_that_a_window_cuts_off_is_heard_whole_in_the_next():
    runner = scripted([at(0), ONE, at(24), at(24), THREE], [at(0), TWO, at(9), at(9), THREE, at(20)])
    answer = TASK.predict(runner, (talk(45), 16_000), timestamps=True)
    assert answer["text"] == "one two three"
    assert [chunk["timestamp"] for chunk in answer["chunks"]] == [[0, 24], [24, 33], [33, 44]]


def test_a_loop_is_decoded_again_and_ends():
    words = TASK.predict(scripted([at(0), ONE, *[AGAIN] * 40]), (talk(5), 16_000))["text"].split()
    assert words[0] == "one"
    assert 1 <= words.count("again") <= 5


def test_silence_and_a_click_get_no_text_though_the_model_is_sure_of_some():
    clicked = hiss(5)
    clicked[30_000:30_100] = 0.5
    for sound in (np.zeros(80_000, np.float32), hiss(5), clicked):
        assert TASK.predict(scripted([ONE], no_speech=0.9), (sound, 16_000)) == {"text": ""}
    assert TASK.predict(scripted([ONE], no_speech=0.9), (talk(5), 16_000)) == {"text": "one"}
    assert TASK.predict(scripted([ONE], no_speech=0.01), (hiss(5), 16_000)) == {"text": "one"}


def test_speech_after_a_long_silence_keeps_its_time():
    sound = np.concatenate([np.zeros(60 * 16_000, np.float32), talk(5)])
    answer = TASK.predict(scripted([at(0), TWO, at(4)]), (sound, 16_000), timestamps=True)
    assert answer["chunks"] == [{"timestamp": [60, 64], "text": "two"}]


@pytest.mark.parametrize(
    ("first", "text", "expected"),
    [
        ([ONE], "one", [1300]),
        ([ONE, TWO, THREE, ONE, TWO], "one two three one two", [1300]),
        ([AGAIN] * 40, "two", [1300, 3000]),
        ([ONE, THREE] * 2, "two", [1300, 3000]),
        ([ONE, TWO, THREE, AGAIN, THREE, ONE, TWO, THREE, AGAIN], "two", [1300, 3000]),
    ],
)
def test_a_short_window_that_repeats_itself_gives_way_to_the_whole(first, text, expected):
    widths = []
    assert TASK.predict(scripted(first, [TWO], widths=widths), (talk(10), 16_000)) == {"text": text}
    assert widths == expected


@given(st.integers(0, 2**16))
def test_the_timestamp_rule_equals_transformers(seed):
    from transformers import GenerationConfig, WhisperTimeStampLogitsProcessor

    config = GenerationConfig(eos_token_id=END, no_timestamps_token_id=NO_TIMESTAMPS, max_initial_timestamp_index=3)
    theirs, ours = WhisperTimeStampLogitsProcessor(config, 1), timestamp_rule(FIRST_TIME, END, 3)
    random, said = np.random.default_rng(seed), []
    for _ in range(8):
        logits = np.float32(random.standard_normal(FIRST_TIME + 40) * 3)
        logits[:END] += 4
        expected = theirs(torch.tensor([[START, *said]]), torch.tensor(logits[None]))[0].numpy()
        ours(said, logits)
        np.testing.assert_array_equal(logits, expected)
        said.append(int(logits.argmax()))


def test_one_changed_token_counts_once():
    expected = [Decoded([1, 2, 3, 4, 5, 6], [1.0] * 6), Decoded([7, 8], [1.0] * 2), Decoded([9], [1.0])]
    got = [Decoded([1, 2, 0, 0, 0, 0], [0.5] * 6), Decoded([7, 8], [1.0] * 2), Decoded([9, 9], [1.0] * 2)]
    assert compare_tokens(expected, got) == {"token_agreement": 1 - 2 / 7, "score_error_mean": 0.2}
