"""The audit and the canary, through real servers."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import helper, numpy_helper

import registry
from flows.cli import main
from registry.bundle.files import describe_folder
from registry.bundle.manifest import MAIN, MANIFEST_NAME, Part
from registry.errors import GateError
from registry.evidence.audit import AuditEvidence
from registry.server.audit import Audit
from registry.server.canary import Slowness
from registry.server.exchange import Call
from registry.server.metrics import Metrics
from registry.server.reports import Report
from registry.server.reruns import Allowance, Reruns, SampledCall
from registry.server.served import Served
from registry.storage.store import Store
from registry.tasks import tensors
from registry.tasks.limits import HALF, REDUCED
from registry.tasks.table import TASKS
from tests.registry.server.test_shadow import breaks_on_zebra
from tests.support.bundles import WORDS, feeds, weights, write_bundle
from tests.support.serving import serving, wait_until, write_slow_model, write_student
from tests.support.task_bundles import EXAMPLES, write_task_bundle
from tests.support.versions import rewrite

PREDICT = "/v1/models/m:predict"


def clips_its_input(folder):
    """As static quantization does, int8 cuts off what lies beyond its calibration. The golden samples lie within."""
    model = onnx.load(folder / "int8" / "model.onnx")
    model.graph.node[-1].input[0] = "clipped"
    model.graph.node.insert(0, helper.make_node("Clip", ["x", "low", "high"], ["clipped"]))
    for name, bound in (("low", -5), ("high", 5)):
        model.graph.initializer.append(numpy_helper.from_array(np.array(bound, np.float32), name))
    onnx.save(model, folder / "int8" / "model.onnx")
    rewrite(folder)


def ask(server, seed, scale=1, **arguments):
    x = scale * feeds(2, seed)["x"]
    reply = server.post(PREDICT, {"inputs": {"x": x.tolist()}}, **arguments)
    assert reply.status_code == 200, reply.text
    return reply


@pytest.mark.slow
def test_a_variant_that_is_fed_beyond_its_calibration_is_left_with_no_failed_request(shelf, tmp_path):
    shelf.add(clips_its_input)
    with serving(tmp_path, f"m={shelf.champion}", "--audit-share", 1, "--interval", 0.2) as server:
        assert server.health("m")["audit"]["state"] == "inconclusive"
        for seed in range(60):
            ask(server, seed)
        wait_until(lambda: server.health("m")["audit"]["requests"] == 60)
        for seed in range(30):
            ask(server, seed, 100, headers={"x-ortship-caller": "odd"})
        wait_until(lambda: server.health("m")["audit"]["requests"] == 90)
        assert (server.health("m")["audit"]["state"], server.health("m")["variant"]) == ("holding", "int8")

        def ask_until_moved(first):
            for seed in range(first, first + 5000):
                reply = ask(server, seed, 100)
                if reply.headers["x-ortship-variant"] == "onnx":
                    return reply.json()["predictions"]["y"], 100 * feeds(2, seed)["x"] @ weights()

        with ThreadPoolExecutor(3) as pool:
            for got, expected in pool.map(ask_until_moved, [1000, 10_000, 20_000]):
                np.testing.assert_allclose(got, expected, atol=1e-3)
        wait_until(lambda: server.health("m")["audit"]["moved_to"] == "onnx")
        audit = server.health("m")["audit"]
        assert (audit["state"], audit["failed"]) == ("failing", ["int8"]) and audit["requests"] <= 90 + 50
        assert server.get("/health").json()["ok"]
        assert server.metric("ortship_audit_state", variant="int8", state="failing") == 1
        assert server.metric("ortship_requests_total", version="1", variant="onnx", status="200") == 3
        wait_until(lambda: "a server moved to onnx" in shelf.client.get_model_version(shelf.name, "1").description)
        assert "Audit of int8 on CPU: failing after" in CliRunner().invoke(main, ["show", shelf.champion]).stdout
        assert "int8 fails its audit" in server.log and "moved from int8 to onnx of version 1" in server.log

        shelf.add()
        wait_until(lambda: server.health("m")["audit"]["state"] == "inconclusive")
        assert (server.health("m")["version"], server.health("m")["variant"]) == (2, "int8")


def test_the_audits_of_many_servers_take_two_tags_and_keep_a_failure(shelf):
    shelf.add()
    version = Store().resolve(shelf.champion)
    about = {"manifest_sha256": version.tags["ortship.manifest_sha256"], "variant": "int8", "provider": "CPU"}

    def report(state, requests):
        evidence = AuditEvidence(format=1, cpu="any", measured_at="", state=state, requests=requests, **about)
        Report(version, lambda: evidence, quiet_seconds=0).attach(Store())
        return Store().resolve(shelf.champion)

    report("inconclusive", 3), report("holding", 400), report("holding", 90)
    assert "holding after 400 requests" in report("inconclusive", 900).description
    report("failing", 40)
    latest = report("holding", 5000)
    assert "failing after 40 requests" in latest.description
    assert sum(key.startswith(AuditEvidence.TAG_PREFIX) for key in latest.tags) == 2


def fails_on_large_inputs(folder):
    """int8 reshapes each row to a width that is wrong once any value is over 10."""
    model = onnx.load(folder / "int8" / "model.onnx")
    model.graph.node[-1].input[0] = "reshaped"
    nodes = [
        helper.make_node("ReduceMax", ["x"], ["peak"], keepdims=0),
        helper.make_node("Greater", ["peak", "ten"], ["is_large"]),
        helper.make_node("Where", ["is_large", "wrong", "right"], ["shape"]),
        helper.make_node("Reshape", ["x", "shape"], ["reshaped"]),
    ]
    for node in reversed(nodes):
        model.graph.node.insert(0, node)
    for name, value in (("ten", np.float32(10)), ("wrong", np.int64([-1, 7])), ("right", np.int64([-1, 8]))):
        model.graph.initializer.append(numpy_helper.from_array(np.array(value), name))
    onnx.save(model, folder / "int8" / "model.onnx")
    rewrite(folder)


@pytest.mark.slow
def test_a_variant_that_fails_what_onnx_answers_is_left(tmp_path):
    write_bundle(tmp_path / "m")
    fails_on_large_inputs(tmp_path / "m")
    body = {"inputs": (100 * feeds()["x"]).tolist()}
    with serving(tmp_path, "m=m", "--audit-share", 1, "--threads", 1) as server:
        assert server.post(PREDICT, body).status_code == 500
        wait_until(lambda: server.post(PREDICT, body).ok)
        assert server.health("m")["variant"] == "onnx" and "it fails where onnx answers" in server.log


def with_variants(folder, precisions=("int8",)):
    """Add copies of `onnx` as variants of these precisions, with the task's limits for them."""
    manifest = registry.load(folder, threads=1).manifest
    limits = TASKS[manifest.task].limits({**manifest.task_options, "spread": 2.0})
    variants = dict(manifest.variants)
    for name in precisions:
        (folder / name).mkdir(exist_ok=True)
        (folder / name / "model.onnx").write_bytes((folder / "onnx" / "model.onnx").read_bytes())
        tolerance = limits[HALF if name == "fp16" else REDUCED]
        parts = {MAIN: Part(model=f"{name}/model.onnx", tolerance=tolerance)}
        files = describe_folder(folder, folder / name)
        changes = {"parent": "onnx", "precision": name, "files": files, "parts": parts, "tolerance": tolerance}
        variants[name] = variants["onnx"].replace(**changes)
    manifest = manifest.replace(variants=variants, preference={"cpu": (*precisions, "onnx")})
    (folder / MANIFEST_NAME).write_bytes(manifest.to_bytes())


class Audited:
    """An audit on a server that is never idle, which is offered answers from outputs with some noise in them."""

    def __init__(self, folder):
        self.served = Served(str(folder), "m", interval=5, allow_new_vectors=False, threads=1)
        self.audit = Audit(self.served, 1.0, Allowance(2**24, lambda: 0.0), Metrics({}))
        self.random = np.random.default_rng(0)

    def offer(self, items, noise, task=None):
        loaded = self.served.current
        task, graph = task or loaded.task, loaded.runner.graph

        def run(feeds):
            outputs = graph.run(feeds)
            return {
                key: out + noise * self.random.standard_normal(out.shape, np.float32) for key, out in outputs.items()
            }

        call = Call("m", loaded, task, items, task.http.options(), None)
        answers = call.answer(replace(loaded.runner, graphs={MAIN: replace(graph, run=run, bind=None)}), items)
        self.audit.offer(call, answers, 10, (0, self.random.integers(2**60)))

    def settles_on(self, state):
        wait_until(lambda: self.served.audits[0].state == state, 30)
        return self.served.audits[0]


def inputs_for(task, rng):
    def text():
        return " ".join(rng.choices(WORDS[2:], k=5))

    if task == "flow":
        shapes = {"mu": (1, 80, 4), "spks": (1, 80), "cond": (1, 80, 4)}
        return {
            name: np.random.default_rng(rng.getrandbits(30)).random(shape).tolist() for name, shape in shapes.items()
        }
    if task == "tensors":
        return {"x": feeds(3, rng.getrandbits(30))["x"].tolist()}
    if task == "classify-image":
        return EXAMPLES[task]
    return [[text(), text()] if task == "rerank" else text() for _ in range(rng.choice([1, 3, 20]))]


@pytest.mark.parametrize("task", ["tensors", "embed", "rerank", "classify", "tag", "classify-image", "flow"])
def test_each_task_is_judged_by_its_own_figures_under_steady_load(tmp_path, task):
    if task in EXAMPLES:
        write_task_bundle(tmp_path, task)
    elif task == "flow":
        write_student(tmp_path)
    else:
        write_bundle(tmp_path, encoder=task == "embed")
    with_variants(tmp_path)
    run, rng = Audited(tmp_path), random.Random(0)
    runner = run.served.current.runner
    for noise, state in ((1e-4, "holding"), (3, "failing")):
        for _ in range(40):
            run.offer(TASKS[task].http.read(runner, inputs_for(task, rng)), noise)
        assert run.settles_on(state).requests <= 80
    wait_until(lambda: run.served.current.model.variant == "onnx")
    run.audit.close()


@pytest.mark.parametrize("noise", [3, np.nan])
def test_bare_tensors_are_judged_by_the_tasks_limits_and_the_next_precision_is_audited_in_turn(tmp_path, noise):
    write_task_bundle(tmp_path, "rerank")
    with_variants(tmp_path, ("int8", "fp16"))
    run = Audited(tmp_path)
    ids = np.array([[2, 4, 5, 3]])
    for variant in ("int8", "fp16"):
        wait_until(lambda variant=variant: run.served.audits[-1].variant == variant, 30)
        for _ in range(30):
            run.offer(
                [{"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}], noise, tensors.TASK
            )
    wait_until(lambda: run.served.audits[-1].moved_to == "onnx", 30)
    run.audit.close()
    assert [(audit.variant, audit.moved_to) for audit in run.served.audits] == [("int8", "fp16"), ("fp16", "onnx")]
    assert ("error of a score" if noise == 3 else "NaN") in run.served.audits[0].reason


def test_a_folder_without_onnx_goes_on_serving_and_says_that_it_is_not_audited(tmp_path, caplog):
    write_bundle(tmp_path)
    (tmp_path / "onnx" / "model.onnx").unlink()
    run = Audited(tmp_path)
    wait_until(lambda: run.served.audits[0].reason)
    run.audit.close()
    assert run.served.audits[0].state == "inconclusive" and run.served.is_ok and "m is not audited" in caplog.text


def test_a_busy_server_with_a_backlog_examines_the_newest_requests_first():
    sizes = []
    reruns = Reruns("A test", Allowance(2**20, lambda: 0.0), lambda sampled: sizes.append(sampled.size), id, list)
    for size in range(100):
        reruns.offer(SampledCall(None, size))
    reruns.start()
    wait_until(lambda: len(sizes) == 100)
    reruns.close()
    assert sizes[:3] == [99, 98, 97]


def test_stalls_of_the_host_do_not_make_a_canary_slow():
    rng, even, slow = random.Random(0), Slowness(), Slowness()

    def seconds(usual):
        return usual * rng.lognormvariate(0, 0.3) * (20 if rng.random() < 0.05 else 1)

    for _ in range(100_000):
        even.add(seconds(0.01), seconds(0.012))
        assert not even.is_proven
    for _ in range(25):
        slow.add(seconds(0.01), seconds(0.1))
    assert slow.is_proven


def test_a_canary_with_other_vectors_or_labels_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_bundle(tmp_path / "a", encoder=True), write_bundle(tmp_path / "b", encoder=True, seed=1)
    write_task_bundle(tmp_path / "c", "classify"), write_task_bundle(tmp_path / "d", "classify", labels=["x", "y"])
    for holder, candidate, cause in (("a", "b", "cosine"), ("c", "d", "lacks the labels"), ("a", "c", "its task is")):
        arguments = ["serve", "--port", "0", f"m={holder}", "--canary", f"m={candidate}", "--allow-new-vectors"]
        result = CliRunner().invoke(main, arguments)
        assert result.exit_code and "cannot be a canary of m" in result.stderr and cause in result.stderr


@pytest.mark.slow
def test_a_canary_is_sticky_is_withdrawn_at_a_failure_and_is_not_promoted(shelf, tmp_path):
    shelf.add(encoder=True), shelf.add(breaks_on_zebra, promote=False, encoder=True)
    shelf.add(promote=False, encoder=True, seed=1), shelf.add(promote=False, encoder=True)
    canary = ["--canary", f"m=models:/{shelf.name}@next", "--canary-share", 0.5, "--interval", 0.1]

    def version_for(caller, text="the cat"):
        reply = server.post(PREDICT, {"inputs": [text]}, headers={"x-ortship-caller": caller})
        assert reply.status_code == 200 and reply.headers["x-ortship-version"] == str(reply.json()["version"])
        return reply.json()["version"]

    def point_at(version, state):
        shelf.client.set_registered_model_alias(shelf.name, "next", str(version))
        wait_until(lambda: {"version": version, "state": state}.items() <= server.health("m")["canary"].items())

    with serving(tmp_path, f"m={shelf.champion}", *canary, "--audit-share", 0) as server:
        assert (server.health("m")["canary"]["state"], server.health("m")["audit"]) == ("waiting", None)
        point_at(2, "serving")
        versions = [version_for(f"user {number}") for number in range(20)]
        assert versions == [version_for(f"user {number}") for number in range(20)] and 5 <= versions.count(2) <= 15
        assert server.metric("ortship_requests_total", version="2") == 2 * versions.count(2)
        chosen = f"user {versions.index(2)}"
        assert server.post(PREDICT, {"inputs": [5]}, headers={"x-ortship-caller": chosen}).status_code == 400
        assert [version_for(chosen, text) for text in ("home", "a zebra", "home")] == [2, 1, 1]
        assert server.metric("ortship_canary_state", state="withdrawn") == 1
        point_at(3, "refused")
        assert version_for(chosen) == 1
        point_at(4, "serving")
        assert version_for(chosen) == 4
        assert server.stop() == 0
    page = shelf.client.get_model_version(shelf.name, "2").description
    assert "❌ **Canary** beside version 1" in page and "zebra" not in page + server.log
    with pytest.raises(GateError, match="withdrawn as a canary because it failed a request"):
        registry.promote(shelf.name, 2, alias="champion", max_slowdown=100)
    checks = registry.promote(shelf.name, 4, alias="champion", dry_run=True, max_slowdown=100).checks
    assert [check.outcome for check in checks if check.name == "shadow"] == ["passed"]


@pytest.mark.slow
def test_a_much_slower_canary_is_withdrawn_and_a_classifier_counts_its_labels(tmp_path):
    write_slow_model(tmp_path / "quick", 0), write_slow_model(tmp_path / "slow", 12)
    write_task_bundle(tmp_path / "c", "classify")
    with serving(tmp_path, "m=quick", "c=c", "--canary", "m=slow", "--canary-share", 1, "--threads", 1) as server:
        wait_until(lambda: server.post(PREDICT, {"inputs": [[1.0]]}).ok and server.health("m")["canary"]["reason"])
        assert server.health("m")["canary"]["state"] == "withdrawn" and "times as long as the holder" in server.log
        reply = server.post("/v1/models/c:predict", {"inputs": EXAMPLES["classify"]})
        labels = [answer["label"] for answer in reply.json()["predictions"]]
        assert server.metric("ortship_labels_total", model="c") == 3
        assert server.metric("ortship_labels_total", variant="onnx", label=labels[0]) == labels.count(labels[0])
