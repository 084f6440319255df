"""The one timer. Calls take turns, so that other load on the host slows them all alike."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain

import numpy as np

from registry.bundle.evidence import Latency
from registry.devices.hardware import cpu_quota
from registry.measuring.busy import QUIET, free_share
from registry.tensors import Feeds, Run

Timed = Callable[[], object]
Clock = Callable[[], float]

# An idle session's threads spin for a while, which would slow the one that is timed beside it.
TIMING_CONFIG: Mapping[str, str] = {"session.force_spinning_stop": "1"}
TIE = 1.03  # a smaller ratio of times is noise
_WARM_UP_CALLS = 5
_FEWEST_CALLS, _MOST_CALLS = 3, 200  # of a quick look
_TURN_CALLS = 20
_TURN_SECONDS = 0.1
_SECONDS_BETWEEN_LOOKS = 0.25  # at the host's load
_MOST_SPREAD = 1.5  # between the quartiles of one call's times
_SLOW_MS = 300  # a call this long evens out the host's hiccups by itself


def time_in_rounds(
    calls: Sequence[Timed],
    *,
    least: int,
    most: int,
    seconds: float,
    turn_seconds: float = 0,
    turn_calls: float = math.inf,
    clock: Clock = time.perf_counter,
) -> list[list[float]]:
    """Return the milliseconds of each call in each round. Past `least` rounds, it stops once `seconds` are spent.

    The order is reversed in every second round. A turn repeats its call for `turn_seconds`, but at most
    `turn_calls` times, and counts the median.
    """
    times: list[list[float]] = [[] for _ in calls]
    order = list(range(len(calls)))
    deadline = time.perf_counter() + seconds
    for done in range(most):
        if done >= least and time.perf_counter() > deadline:
            break
        for index in order:
            times[index].append(statistics.median(_repeat(calls[index], turn_seconds, turn_calls, clock)))
        order.reverse()
    return times


def measure_latencies(runs: Sequence[Timed], shape: str, threads: int) -> list[Latency]:
    """Time the runs in interleaved rounds, for about a second each, and say whether the host spoilt the times.

    Slow runs that gain nothing from their warm-up are called only once more.
    """
    turns: list[list[list[float]]] = [[] for _ in runs]
    shares: list[float] = []
    looked = time.perf_counter()

    def take_turn(index: int) -> None:
        nonlocal looked
        times = _repeat(runs[index], _TURN_SECONDS, _TURN_CALLS)
        turns[index].append(times[1:] if len(times) > 2 else times)  # the first call finds the caches cold
        if time.perf_counter() > looked + _SECONDS_BETWEEN_LOOKS:
            shares.append(free_share(threads))
            looked = time.perf_counter()

    warm_ups = [_repeat(run, _TURN_SECONDS, _WARM_UP_CALLS) for run in runs]
    takers, deadline = [partial(take_turn, index) for index in range(len(runs))], time.perf_counter() + len(runs)
    for take in reversed(takers):
        take()
    if all(_are_slow_and_alike(warm_up + own[0]) for warm_up, own in zip(warm_ups, turns, strict=True)):
        for warm_up, own in zip(warm_ups, turns, strict=True):
            own.append(warm_up)
    else:
        time_in_rounds(takers, least=2, most=9, seconds=deadline - time.perf_counter())
    unreliable = why_unreliable([*shares, free_share(threads)], [list(map(statistics.median, own)) for own in turns])
    return [_latency([*chain.from_iterable(own)], shape).replace(unreliable=unreliable) for own in turns]


def latency_of_slow_calls(times: Sequence[float], shape: str, threads: int) -> Latency | None:
    """From the milliseconds of calls that were made anyway. It is None where more calls should be timed."""
    if not _are_slow_and_alike(times):
        return None
    return _latency(times, shape).replace(unreliable=why_unreliable([free_share(threads)], [times]))


def why_unreliable(shares: Sequence[float], rounds: Sequence[Sequence[float]]) -> str:
    """From the shares of its cores that this process got, and each run's time in each round. Empty if all is well."""
    if statistics.mean(shares) < QUIET:
        return f"the host was busy, and gave this process {statistics.mean(shares):.0%} of its cores"
    spread = max((np.percentile(times, 75) / np.percentile(times, 25) for times in rounds), default=1)
    if spread > _MOST_SPREAD:
        return f"the same call took {spread:.1f} times as long in some rounds as in others"
    return ""


def measure_latency(call: Timed, shape: str, earlier: Sequence[float] = ()) -> Latency:
    """A quick look at one run. `earlier` has the milliseconds of like calls that were made anyway.

    Where those were long, they are the warm-up. A long warm-up counts too, if the next call was no quicker for it.
    """
    warm_up = list(earlier) if _are_long(earlier) else _repeat(call, _TURN_SECONDS / 5, _WARM_UP_CALLS)
    times = _repeat(call, _TURN_SECONDS, _MOST_CALLS)
    if _are_long(times) and _are_alike(warm_up + times):
        times += warm_up
    while len(times) < _FEWEST_CALLS and not _are_slow_and_alike(times):
        times += _repeat(call, 0)
    return _latency(times, shape)


def race(runs: Sequence[Run], feeds: Feeds) -> list[float]:
    """Return the best time of each run on the CPU, in milliseconds. Very quick runs get more rounds.

    On a busy host it is the calling thread's CPU time, which leaves out the waits for a core.
    """
    clock = time.perf_counter if free_share(cpu_quota()) >= QUIET else time.thread_time
    calls = [partial(run, feeds) for run in runs]
    times = time_in_rounds(calls, least=3, most=12, seconds=3, clock=clock)
    more = time_in_rounds(calls, least=0, most=48, seconds=0.1 - np.sum(times) / 1000, clock=clock)
    return [min(first + second) for first, second in zip(times, more, strict=True)]


def _are_long(times: Sequence[float]) -> bool:
    return min(times, default=0) > _TURN_SECONDS * 1000


def _are_slow_and_alike(times: Sequence[float]) -> bool:
    return len(times) > 1 and min(times) > _SLOW_MS and _are_alike(times)


def _are_alike(times: Sequence[float]) -> bool:
    return max(times) < _MOST_SPREAD * min(times)


def _repeat(call: Timed, seconds: float, most: float = math.inf, clock: Clock = time.perf_counter) -> list[float]:
    """The milliseconds of each call, made at least once and until `seconds` are spent."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or (len(times) < most and time.perf_counter() < deadline):
        start = clock()
        call()
        times.append(max(clock() - start, 1e-9) * 1000)
    return times


def _latency(times: Sequence[float], shape: str) -> Latency:
    p50, p95 = np.percentile(times, [50, 95])
    return Latency(shape=shape, p50_ms=p50, p95_ms=p95, runs=len(times))
