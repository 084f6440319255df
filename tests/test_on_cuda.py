"""Every task on a real NVIDIA GPU, from its export to its answers. The CPU provider's answers are the reference."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

import flows
import registry
from registry.devices.machine import this_machine
from registry.devices.providers import CUDA
from registry.inputs.speech import built_in_files
from registry.tasks.flow.gpu_loops import Solver
from registry.tasks.transcribe.words import word_error_rate
from tests.flows.tasks.transcribe.test_whisper import write_whisper
from tests.support.devices import export, export_student
from tests.support.encoders import write_architecture, write_encoder
from tests.support.generators import TEXTS, write_generator
from tests.support.heads import TAGS, write_image_head, write_text_head
from tests.support.serving import serving, wait_until
from tests.support.speech import write_ctc
from tests.support.students import conditioning
from tests.support.versions import PROJECT

pytestmark = pytest.mark.gpu

LIMITS = {"onnx": 1e-4, "fp16": 0.02}  # relative L2 from the CPU's fp32
SENTENCES = [" ".join(["the cat", "on a dog"][index % 2] for index in range(count)) for count in range(40)]


@pytest.fixture(autouse=True)
def cuda(request):
    if obstacle := this_machine().obstacle(CUDA):
        pytest.skip(f"CUDA cannot open here: {obstacle}")
    request.getfixturevalue("store")


def distance(got, expected):
    return np.linalg.norm(np.subtract(got, expected)) / np.linalg.norm(expected)


def from_threads(call, inputs):
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(call, inputs))


def exported(folder, *options):
    """The version on the CPU, and each of its variants on CUDA."""
    variants = export("export-model", "--model", folder, "--name", "m", "--variants", "fp16", *options)["variants"]
    for name in LIMITS:
        [evidence] = [item for item in variants[name]["evidence"] if item["provider"] == CUDA]
        assert evidence["status"] == "passed", (name, evidence["reasons"])
    on_cuda = {name: registry.load("models:/m/1", device="cuda", variant=name) for name in LIMITS}
    assert [model.provider for model in on_cuda.values()] == [CUDA, CUDA]
    return registry.load("models:/m/1", device="cpu", variant="onnx"), on_cuda


@pytest.mark.parametrize("architecture", ["bert", "mpnet", "xlm-roberta", "distilbert", "t5", "llama"])
def test_threads_that_share_an_encoder_each_get_their_own_vectors(tmp_path, architecture):
    write = write_encoder if architecture == "bert" else partial(write_architecture, architecture=architecture)
    cpu, on_cuda = exported(write(tmp_path / "model"))
    batches = [SENTENCES[start : start + 1 + start % 7] for start in range(40)]
    expected = [cpu.predict(batch) for batch in batches]
    for name, model in on_cuda.items():
        got = from_threads(model.predict, batches * 20)
        assert max(map(distance, got, expected * 20)) < LIMITS[name]


@pytest.mark.parametrize("kind", ["rerank", "classify", "tag", "resnet", "vit"])
def test_a_model_with_a_head_passes_its_gates(tmp_path, kind):
    writers = {
        "rerank": partial(write_text_head, labels=1),
        "classify": partial(write_text_head, labels=["bad", "good"]),
        "tag": partial(write_text_head, labels=TAGS, kind="Token"),
        "resnet": write_image_head,
        "vit": partial(write_image_head, architecture="vit"),
    }
    exported(writers[kind](tmp_path / "model"))


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_a_generator_writes_what_it_does_on_the_cpu(tmp_path, family):
    cpu, on_cuda = exported(write_generator(tmp_path / "model", family))
    for beams in (1, 4):
        expected = cpu.predict(TEXTS, num_beams=beams)
        assert on_cuda["onnx"].predict(TEXTS, num_beams=beams) == expected
        assert from_threads(partial(on_cuda["onnx"].predict, num_beams=beams), TEXTS * 8) == expected * 8
        in_fp16 = partial(on_cuda["fp16"].predict, num_beams=beams)
        alone = list(map(in_fp16, TEXTS))
        assert sum(map(str.__eq__, alone, expected)) >= len(TEXTS) - 1
        assert from_threads(in_fp16, TEXTS * 8) == alone * 8


@pytest.mark.parametrize("write", [write_whisper, write_ctc])
def test_a_recognizer_hears_what_it_does_on_the_cpu(tmp_path, write):
    # A random Whisper writes no spaces, so each recording counts as one word.
    cpu, on_cuda = exported(write(tmp_path / "model"), "--tolerance", "fp16.words_compared=10")
    files = built_in_files()[:8]
    expected = cpu.predict(files)
    assert from_threads(on_cuda["onnx"].predict, files * 4) == expected * 4
    alone = list(map(on_cuda["fp16"].predict, files))
    assert word_error_rate([one["text"] for one in expected], [one["text"] for one in alone]) < 0.2
    assert from_threads(on_cuda["fp16"].predict, files * 4) == alone * 4


def test_fp16_is_served_once_it_is_verified_and_its_audit_holds(tmp_path):
    folder = write_encoder(tmp_path / "model")
    command = [sys.executable, "-m", "flows", "export-model", "--model", folder, "--name", "m", "--variants", "fp16"]
    subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(PROJECT)}, check=True)
    model = registry.load("models:/m/1")
    assert (model.variant, model.provider) == ("onnx", CUDA)
    measured = export("verify", "models:/m/1")["measured"]
    assert [item["status"] for item in measured["fp16"] if item["provider"] == CUDA] == ["passed"]
    expected = registry.load("models:/m/1", device="cpu").predict(SENTENCES)
    with serving(tmp_path, "models:/m/1", "--audit-share", 1) as server:

        def embed(text):
            reply = server.post("/v1/models/m:predict", {"inputs": [text]})
            assert reply.headers["x-ortship-variant"] == "fp16", reply.text
            return reply.json()["predictions"][0]

        assert max(map(distance, from_threads(embed, SENTENCES * 10), [*expected] * 10)) < LIMITS["fp16"]
        wait_until(lambda: server.health("m")["audit"]["state"] == "holding")


def test_a_server_leaves_fp16_when_its_traffic_overflows_it(tmp_path):
    net = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 8))
    samples = [{"input": torch.randn(rows, 16)} for rows in (2, 3, 5, 8)]
    flows.export(flows.Recipe(net, samples=samples), "m", variants=["fp16"])
    with serving(tmp_path, "models:/m/1", "--audit-share", 1) as server:
        assert server.health("m")["variant"] == "fp16"

        def ask(x):
            return server.post("/v1/models/m:predict", {"inputs": {"input": x.tolist()}})

        def has_moved():
            ask(torch.randn(2, 16) * 1e6)
            return server.health("m")["audit"]["moved_to"] == "onnx"

        wait_until(has_moved)
        x = torch.randn(2, 16) * 1e6
        reply = ask(x)
        [got] = reply.json()["predictions"].values()
        assert distance(got, net(x).detach().numpy()) < LIMITS["onnx"]


def test_threads_go_on_sampling_while_another_load_captures_its_graphs(tmp_path, caplog):
    export_student(tmp_path, "--variants", "fp16")
    cpu = registry.Sampler(registry.load("models:/student/1", device="cpu", variant="onnx"))
    inputs = [conditioning(frames, seed=frames) for frames in (4, 23, 24, 25, 40, 41, 64, 79, 80, 81, 300)]
    expected = [cpu.sample(**one) for one in inputs]
    loaded = threading.Event()

    def worst_error(model):
        sampler, errors = registry.Sampler(model), []
        while not errors or not loaded.is_set():
            errors += map(distance, [sampler.sample(**one) for one in inputs], expected)
        return np.max(errors)

    for name, limit in LIMITS.items():
        loaded.clear()
        load = partial(registry.load, "models:/student/1", device="cuda", variant=name)
        model = load()
        assert isinstance(model.runner.accelerator, Solver)
        with ThreadPoolExecutor(4) as pool:
            errors = pool.map(worst_error, [model] * 4)
            try:
                later = [load() for _ in range(2)][-1]
            finally:
                loaded.set()
            assert np.max([*errors, worst_error(later)]) < limit
    assert not [message for message in caplog.messages if "not used" in message or "no longer used" in message]


def test_streams_give_the_cpus_mel(tmp_path):
    export_student(tmp_path, "--streaming", "--variants", "fp16")
    inputs = conditioning(170)
    expected = registry.Sampler(registry.load("models:/student/1", device="cpu", variant="onnx")).sample(**inputs)

    def streamed(sampler, frames):
        stream, parts = sampler.stream(inputs["spks"], seed=0), []
        for start in range(0, 170, frames):
            parts.append(stream.push(*(inputs[name][..., start : start + frames] for name in ("mu", "cond"))))
        return np.concatenate([*parts, stream.finish()], axis=-1)

    for name, limit in LIMITS.items():
        sampler = registry.Sampler(registry.load("models:/student/1", device="cuda", variant=name))
        for mel in from_threads(partial(streamed, sampler), [7, 50, 64, 170] * 4):
            assert distance(mel, expected) < limit
