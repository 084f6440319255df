"""A tiny CTC model, from its folder to answers in Python, through MLflow and over HTTP."""

import base64
import http.client
import json
import os
import shutil

import mlflow
import numpy as np
import openai
import pandas
import pytest
import transformers
from click.testing import CliRunner

import flows
import registry
from flows.cli import main
from flows.tasks.pretrained.wanted import Wanted
from flows.tasks.transcribe.speech import read_speech
from registry.bundle.golden import read_cases
from registry.bundle.manifest import Source
from registry.errors import InputError
from registry.inputs.examples import DataFile
from registry.inputs.speech import built_in_files
from registry.tasks.transcribe.audio import Recording, read_audio
from registry.tasks.transcribe.words import word_error_rate
from tests.support.serving import serving, wait_until
from tests.support.speech import RATE, encoded, write_ctc

pytestmark = pytest.mark.slow

FILES = built_in_files()
SENTENCES = (FILES[0].parent / "sentences.txt").read_text().splitlines()


def samples_of(path):
    return read_audio(Recording(path, "It"), RATE)


def command(*words):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(scope="module")
def home(empty_database, tmp_path_factory):
    home = tmp_path_factory.mktemp("ctc")
    shutil.copy(empty_database, home / "mlflow.db")
    (home / "own").mkdir()
    for index in range(3):
        (home / f"own/secret-{index}.wav").write_bytes(encoded(samples_of(FILES[index])[::-1].copy()))
    (home / "eval.csv").write_text(f"audio,text\n{FILES[0]},secret words\n{FILES[1]},more of them")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{home / 'mlflow.db'}")
        patch.setenv("ORTSHIP_CACHE", str(home / "cache"))
        data = ("--calibration", home / "own", "--eval", home / "eval.csv")
        command("export-model", "--model", write_ctc(home / "ears"), *data, "--variants", "onnx", "--threads", 1)
        yield home


@pytest.fixture(scope="module")
def model(home):
    return registry.load("models:/ears/1", threads=1)


@pytest.fixture(scope="module")
def server(home):
    with serving(home, "models:/ears/1", "--threads", 1) as server:
        yield server


@pytest.fixture(scope="module")
def transcribe(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0).audio.transcriptions.create


def test_it_answers_as_transformers_does_whatever_form_the_audio_has(home, model):
    samples = samples_of(FILES[20])
    expected = transformers.pipeline("automatic-speech-recognition", str(home / "ears"), device="cpu")(samples)
    expected = {"text": " ".join(expected["text"].split())}
    assert len(expected["text"].split()) > 3
    forms = [FILES[20], str(FILES[20]), FILES[20].read_bytes(), (samples, RATE)]
    assert model.predict(forms) == [model.predict(form) for form in forms] == [expected] * 4
    assert model.predict([]) == []


def test_audio_of_any_length_has_an_answer(model):
    lengths = [1, 500, 30 * RATE, 30 * RATE + 1, 100 * RATE]
    noise = np.random.default_rng(0).normal(0, 0.1, max(lengths))
    answers = model.predict([(noise[:length], RATE) for length in lengths], timestamps=True)
    for length, answer in zip(lengths, answers, strict=True):
        times = [time for chunk in answer["chunks"] for time in chunk["timestamp"]]
        assert times == sorted(times)
        assert max(times, default=0) <= round(length / RATE, 3)
    assert times[-1] > 97


def test_bad_arguments_are_named(model):
    with pytest.raises(InputError, match="Audio 1 is damaged"):
        model.predict([FILES[0], b"no audio"])
    with pytest.raises(InputError, match="Leave out `language`"):
        model.predict(FILES[0], language="de")
    with pytest.raises(InputError, match="True or False"):
        model.predict(FILES[0], timestamps="word")


def test_the_gates_heard_the_users_audio_and_none_of_it_is_stored(home, model):
    [evidence] = model.manifest.variants["onnx"].evidence
    assert (evidence.agreement.words_changed, list(evidence.metrics)) == (0, ["word_accuracy"])
    [root] = [path.parent for path in (home / "mlruns").rglob("golden")]
    built_in = read_speech(Wanted(home, Source(kind="module", name="ears")), RATE, 4).clips.evaluation
    for case in read_cases(root, model.manifest.cases):
        assert any(np.array_equal(case.item, clip) for clip in built_in)
    for path in [home / "mlflow.db", *(home / "mlruns").rglob("*.json")]:
        assert b"secret-" not in path.read_bytes()
        assert b"secret words" not in path.read_bytes()


def test_the_command_predict_takes_files_and_lists(home, model):
    predict = ("predict", "models:/ears/1", "--threads", 1, "--json")
    timed = json.loads(command(*predict, FILES[3], "--option", "timestamps=true"))["predictions"]
    assert timed == model.predict(FILES[3:4], timestamps=True)
    assert json.loads(command(*predict, "--file", home / "eval.csv"))["predictions"] == model.predict(FILES[:2])


def test_mlflow_and_compare_take_it(home, model):
    table = pandas.DataFrame({"audio": [FILES[3].read_bytes()]})
    assert mlflow.pyfunc.load_model("models:/ears/1").predict(table).to_dict("records") == model.predict(FILES[3:4])
    assert "word_accuracy" in command("compare", "models:/ears/1", "models:/ears/1", "--eval", home / "eval.csv")


@pytest.mark.parametrize("seconds", [(1,), (700,), (10.5,) * 40])
def test_each_set_has_short_and_long_clips_however_the_audio_comes(seconds, tmp_path):
    random = np.random.default_rng(0)
    for index, length in enumerate(seconds):
        (tmp_path / f"{index}.wav").write_bytes(encoded(random.normal(0, 0.1, int(length * 1_000)), 1_000))
    speech = read_speech(Wanted(tmp_path, Source(kind="module", name="ears"), DataFile(tmp_path)), 1_000, 12)
    assert bool(speech.notes) == (sum(seconds) < 60)
    lengths = [sorted(len(clip) / 1_000 for clip in clips) for clips in (*speech.clips, speech.stand_ins)]
    assert all(one[0] <= 20 < one[-1] < 40 for one in lengths)
    *short, long, longest = lengths[2]
    assert len(short) == 12 and max(short) <= 20 < long < 30 < longest
    assert len({clip.tobytes() for clips in speech.clips for clip in clips}) == sum(map(len, speech.clips))


def test_the_openai_client_gets_each_format(transcribe, model):
    expected = model.predict(FILES[20], timestamps=True)
    text, chunks = expected["text"], expected["chunks"]
    assert transcribe(model="ears", file=FILES[20], temperature=0).text == text
    assert transcribe(model="ears", file=FILES[20], response_format="text").strip() == text
    verbose = transcribe(
        model="ears", file=FILES[20], response_format="verbose_json", timestamp_granularities=["segment"]
    )
    assert (verbose.text, verbose.duration) == (text, len(samples_of(FILES[20])) / RATE)
    assert [{"timestamp": [one.start, one.end], "text": one.text} for one in verbose.segments] == chunks
    times = " --> ".join(f"00:00:{time:06.3f}" for time in chunks[0]["timestamp"])
    srt, vtt = (transcribe(model="ears", file=FILES[20], response_format=kind) for kind in ("srt", "vtt"))
    assert srt.startswith(f"1\n{times.replace('.', ',')}\n{chunks[0]['text']}\n\n")
    assert vtt.startswith(f"WEBVTT\n\n{times}\n{chunks[0]['text'].replace('<', '&lt;').replace('>', '&gt;')}\n\n")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"file": b""}, "The file is empty"),
        ({"file": b"no audio"}, "The file is damaged"),
        ({"prompt": "Dear Sir"}, "prompt.* is not supported"),
        ({"temperature": 0.7}, "does not sample"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities"),
    ],
)
def test_the_openai_client_is_told_what_is_wrong(given, message, transcribe):
    with pytest.raises(openai.BadRequestError, match=message):
        transcribe(**{"model": "ears", "file": FILES[0], **given})


def test_a_request_holds_a_file_and_never_its_path(server, model):
    files = [base64.b64encode(path.read_bytes()).decode() for path in FILES[:2]]
    reply = server.post("/v1/models/ears:predict", {"inputs": files, "parameters": {"timestamps": True}})
    assert reply.json()["predictions"] == model.predict(FILES[:2], timestamps=True)
    path, route = str(FILES[0]), "/v1/audio/transcriptions"
    assert "not base64" in server.post("/v1/models/ears:predict", {"inputs": [path]}).text
    assert "holds text, and no file" in server.post(route, files={"file": (None, path)}).text
    assert "takes multipart/form-data" in server.post(route, {"file": path}).text
    for kind in ("multipart/form-data", "multipart/form-data; boundary=x"):
        assert server.post(route, data=b"no form", headers={"content-type": kind}).status_code == 400
    assert route in server.get("/docs").text


def test_a_short_file_is_answered_while_a_long_one_runs(server, transcribe):
    hours = encoded(np.resize(np.float32([0.5, 0.5, -0.5, -0.5]), 2 * 3_600_000), 1_000, "flac", "flac")
    batches = server.metric("ortship_batch_seconds_count")
    caller = http.client.HTTPConnection("127.0.0.1", server.port)
    caller.request("POST", "/v1/models/ears:predict", json.dumps({"inputs": base64.b64encode(hours).decode()}))
    wait_until(lambda: server.metric("ortship_queued_requests") == 1)
    assert transcribe(model="ears", file=FILES[0]).text
    assert server.metric("ortship_batch_seconds_count") == batches + 1
    caller.close()
    wait_until(lambda: server.metric("ortship_requests_total", status="499") == 1)


def test_no_reduced_precision_passes_on_audio_without_words(store, tmp_path):
    (tmp_path / "quiet.wav").write_bytes(encoded(np.random.default_rng(0).normal(0, 0.1, 400 * 1_000), 1_000))
    folder = write_ctc(tmp_path / "deaf", "Hubert")
    deaf = transformers.AutoModelForCTC.from_pretrained(folder)
    deaf.lm_head.bias.data[0] = 100
    deaf.save_pretrained(folder)
    recipe = flows.pretrained(folder, calibration=tmp_path / "quiet.wav")
    variants = flows.export(recipe, "deaf", variants="fp16,int8", threads=1).manifest.variants
    assert [variants[name].status for name in ("onnx", "fp16", "int8")] == ["passed", "failed", "failed"]
    assert all("number of words heard" in variants[name].reason for name in ("fp16", "int8"))


@pytest.mark.skipif("ORTSHIP_TEST_WAV2VEC2" not in os.environ, reason="takes minutes; set ORTSHIP_TEST_WAV2VEC2=1")
def test_the_real_wav2vec2_hears_short_and_long_speech_and_nothing_in_noise(store):
    flows.export(flows.pretrained("facebook/wav2vec2-base-960h"), "wav2vec2", variants="onnx")
    model = registry.load("models:/wav2vec2/1")
    assert model.predict(FILES[0])["text"].endswith("LEAVE THE PARCEL BY THE SIDE DOOR")
    long = model.predict((np.concatenate([samples_of(path) for path in FILES[:8]]), RATE))
    assert word_error_rate([" ".join(SENTENCES[:8])], [long["text"]]) < 0.1
    assert "TO READ THEM THE MUSEUM WILL BE CLOSED FOR REPAIRS UNTIL THE SPRING" in long["text"]  # where windows meet
    noise = np.random.default_rng(0).normal(0, 1, 3 * RATE)
    assert model.predict([(noise * level, RATE) for level in (0, 0.001, 0.1)]) == [{"text": ""}] * 3
