"""A time that followed the host's load is marked, stays out of the verdict and chooses nothing."""

import contextlib
import subprocess
import sys
import time

import pytest

from flows.variants.table import preference_of
from registry.bundle.attached import evidence_tag, with_attached
from registry.devices.hardware import cpu_quota
from registry.evidence import summary
from registry.measuring.busy import free_threads
from registry.measuring.timer import latency_of_slow_calls, measure_latencies, measure_latency, why_unreliable
from registry.operations.description import render_description, verdict_tags
from tests.support.bundles import write_bundle

BUSY = "the host was busy"


@contextlib.contextmanager
def hogs(count):
    code = "print(flush=True)\nwhile True: pass"
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-S", "-c", code], stdout=subprocess.PIPE))
            stack.callback(process.kill)
            process.stdout.readline()
        yield


def test_other_processes_on_every_core_are_noticed():
    threads = cpu_quota()
    with hogs(4 * threads):
        [latency] = measure_latencies([lambda: sum(range(1000))], "fixed", threads)
        assert free_threads(threads) <= max(threads // 2, 1)
    assert BUSY in latency.unreliable


def test_the_runs_take_turns():
    order = []
    runs = [lambda name=name: (order.append(name), time.sleep(1e-4)) for name in "ab"]
    first, second = measure_latencies(runs, "fixed", threads=1)
    assert "".join(order).count("ba") >= 2
    assert first.unreliable == second.unreliable


def test_slow_calls_give_a_latency_only_if_they_are_alike():
    latency = latency_of_slow_calls([900, 1100], "fixed", threads=1)
    assert (latency.p50_ms, latency.runs) == (1000, 2)
    for times in ([], [900], [9, 11], [9000, 1000]):
        assert latency_of_slow_calls(times, "fixed", threads=1) is None


def test_a_slow_first_call_is_not_counted():
    pauses = iter([0.35])
    [latency] = measure_latencies([lambda: time.sleep(next(pauses, 0))], "fixed", threads=1)
    assert latency.runs > 2


def test_a_cold_call_that_was_made_anyway_is_not_counted():
    latency = measure_latency(lambda: None, "fixed", earlier=[1e9])
    assert latency.runs >= 3
    assert latency.p95_ms < 1e6


def test_a_wide_spread_is_unreliable_and_one_slow_round_is_not():
    assert why_unreliable([1, 0.95], [[1, 1, 1.1, 1, 9, 1, 1], [5] * 7]) == ""
    assert "3.0 times as long" in why_unreliable([1], [[1] * 6, [1, 1, 1, 3, 3, 3]])
    assert "50% of its cores" in why_unreliable([0.5], [[1] * 6])


@pytest.fixture(scope="module")
def timed(tmp_path_factory):
    manifest = write_bundle(tmp_path_factory.mktemp("bundle"))
    [evidence] = manifest.variants["onnx"].evidence

    def with_times(unreliable="", **milliseconds):
        variants = dict(manifest.variants)
        for name, p50 in milliseconds.items():
            latency = evidence.latency.replace(p50_ms=p50, unreliable=unreliable)
            variants[name] = variants[name].replace(evidence=(evidence.replace(latency=latency),))
        variants, preference = preference_of(variants)
        return manifest.replace(variants=variants, preference=preference)

    return with_times


def verified(manifest, later):
    tags = dict(evidence_tag(manifest, name, later.variants[name].evidence[0]) for name in ("onnx", "int8"))
    return with_attached(manifest, tags)


def test_unreliable_speed_is_said_and_stays_out_of_the_verdict(timed):
    quiet, busy = (timed(why, checkpoint=61.4, onnx=2, int8=1) for why in ("", BUSY))
    assert summary.verdict(quiet).startswith("PASSED: int8 at 61.4x torch,")
    assert summary.speed_warnings(quiet) == []
    assert summary.verdict(busy).startswith("PASSED: int8, mean cosine")
    assert verdict_tags(busy)["ortship.cpu"] == "int8"
    assert not any("speedup" in row.figures for row in summary.rows(busy))
    assert "Speed is unreliable" in render_description(busy, None, None)


def test_unreliable_speed_chooses_no_variant(timed):
    assert timed(BUSY, onnx=1, int8=9).preference == timed(BUSY, onnx=9, int8=1).preference
    assert timed(onnx=1, int8=9).preference["cpu"] == ("onnx",)


def test_verify_on_a_quiet_host_supplies_the_speed(timed):
    busy = timed(BUSY, checkpoint=61.4, onnx=1, int8=9)
    faster, slower = (verified(busy, timed(onnx=2, int8=int8)) for int8 in (0.8, 3))
    assert summary.verdict(faster).startswith("PASSED: int8 at 2.5x onnx,")
    assert summary.speed_warnings(faster) == []
    assert (slower.preference["cpu"], summary.served_on_cpu(slower).name) == (("onnx",), "onnx")
    assert "no faster than fp32" in slower.variants["int8"].reason
    assert verified(busy, timed(BUSY, onnx=2, int8=3)).preference == busy.preference
