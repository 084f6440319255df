"""Run sampled requests again on a thread of their own. The audit, the canary and shadow traffic all work this way."""

import functools
import logging
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from registry.server.batcher import costs_of, take_items
from registry.server.exchange import Call, is_finite
from registry.tasks.runner import Runner
from registry.tensors import Feeds, Outputs, Run

log = logging.getLogger("ortship")

_MOST_WAITING = 256  # requests
_BACKLOG = 8  # requests
_SPARE_SECONDS = 0.005  # with no work for this long, the server has time to spare
_POLL_SECONDS = 0.02
_TEND_SECONDS = 0.2


@dataclass(frozen=True)
class SampledCall:
    call: Call
    size: int  # the bytes that it keeps in memory
    answers: Sequence[Any] = ()  # those that the caller got, where they are judged
    sources: tuple[int, ...] = ()  # hashes of who sent it, and of what was sent


@dataclass
class Rerun:
    """One runner's answers to a call."""

    runner: Runner
    values: dict[int, Any] = field(default_factory=dict)  # by the item's index
    seconds: float = 0.0
    error: Exception | None = None

    def run(self, call: Call, indices: list[int]) -> None:
        items, started = [call.items[index] for index in indices], time.perf_counter()
        try:
            answers = call.answer(self.runner, items)
            self.seconds += time.perf_counter() - started
            self.values.update(zip(indices, answers, strict=True))
        except Exception as error:
            self.error = error.with_traceback(None)

    @property
    def answers(self) -> list[Any]:
        return [value for _, value in sorted(self.values.items())]


@dataclass(frozen=True)
class Allowance:
    """What reruns may take from a server."""

    memory: int  # bytes of waiting requests
    idle_seconds: Callable[[], float]  # for how long the server has had no work
    busy_share: float = 0.0  # of the time in which it has work
    run_share: float = 1.0  # of its threads, that a model's run takes


class _ClosedError(BaseException):
    """Ends the thread's work. It is no Exception, so that nothing takes it for the failure of a model."""


class Reruns:
    """Nothing that happens here reaches a caller.

    examine: takes a sampled call, gives it to `run`, and returns the outcome.
    count: is told each outcome.
    tend: loads and reports, between the calls and while there are none.
    """

    def __init__(
        self,
        label: str,
        allowance: Allowance,
        examine: Callable[[SampledCall], str],
        count: Callable[[str], object],
        tend: Callable[[], object],
    ) -> None:
        self._label, self._allowance = label, allowance
        self._examine, self._count, self._tend = examine, count, tend
        self._waiting: deque[SampledCall] = deque()
        self._offered, self._stop = threading.Event(), threading.Event()
        self._working_since: float | None = None
        self._run_seconds = 0.0  # of this turn
        self._rested_at = 0.0
        self._warned = False
        self._thread = threading.Thread(target=self._work, name="ortship-rerun", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def offer(self, sampled: SampledCall) -> None:
        """Keep the call if there is room. Never waits."""
        waiting = self._waiting.copy()
        size = sampled.size + sum(kept.size for kept in waiting)
        if len(waiting) >= _MOST_WAITING or (waiting and size > self._allowance.memory):
            self._count("skipped")
            return
        self._waiting.append(sampled)
        self._offered.set()

    def run(self, call: Call, runners: Sequence[Runner]) -> list[Rerun]:
        """Answer the call with each runner, one batch at a time, until one of them fails."""
        reruns = [Rerun(self._interruptible(runner)) for runner in runners]
        waiting = costs_of(call)
        while waiting and all(rerun.error is None for rerun in reruns):
            indices, _ = take_items(waiting)
            self._wait_for_turn()
            started = time.perf_counter()
            for rerun in random.sample(reruns, len(reruns)):  # the second finds the caches warm
                rerun.run(call, indices)
            self._run_seconds = time.perf_counter() - started
        return reruns

    def close(self) -> None:
        self._stop.set()
        self._offered.set()
        self._thread.join()

    def _work(self) -> None:
        while not self._stop.is_set():
            try:
                self._offered.clear()
                self._tend()
                if self._waiting:
                    self._examine_next()
                else:
                    self._offered.wait(_TEND_SECONDS)
            except _ClosedError:
                return
            except Exception as error:  # its message may quote a request
                if not self._warned:
                    log.warning("%s met %s, and goes on.", self._label, type(error).__name__)
                self._warned = True
                self._stop.wait(_TEND_SECONDS)

    def _examine_next(self) -> None:
        """A busy server may never catch up. It takes the newest then, so that a change in the traffic soon shows."""
        count, outcome = len(self._waiting), "skipped"
        index = count - 1 if count > _BACKLOG and not self._is_idle() else 0
        try:
            outcome = self._examine(self._waiting[index])
        finally:
            del self._waiting[index]
            self._end_turn()
            self._count(outcome)

    def _wait_for_turn(self) -> None:
        """Wait until the server is idle, or until the last turn has been paid for with rest."""
        self._end_turn()
        while not self._may_work():
            if self._stop.wait(_POLL_SECONDS):
                raise _ClosedError
            self._tend()
        self._working_since = time.perf_counter()

    def _may_work(self) -> bool:
        return self._is_idle() or (self._allowance.busy_share > 0 and time.perf_counter() >= self._rested_at)

    def _is_idle(self) -> bool:
        return self._allowance.idle_seconds() >= _SPARE_SECONDS

    def _end_turn(self) -> None:
        """A run may leave other threads free. The rest of a turn counts in full, since it holds Python's lock."""
        since, allowance = self._working_since, self._allowance
        if since is not None and allowance.busy_share > 0:
            seconds = time.perf_counter() - since - (1 - allowance.run_share) * self._run_seconds
            self._rested_at = since + seconds / allowance.busy_share
        self._working_since = None

    def _interruptible(self, runner: Runner) -> Runner:
        """One item may take minutes, and the server must not wait for that when it stops."""

        def run_unless_closed(run: Run, feeds: Feeds) -> Outputs:
            if self._stop.is_set():
                raise _ClosedError
            return run(feeds)

        graphs = {}
        for name, graph in runner.graphs.items():
            graphs[name] = replace(graph, run=functools.partial(run_unless_closed, graph.run))
        return replace(runner, graphs=graphs)


def are_finite(call: Call, answers: Sequence[Any]) -> bool:
    """Whether the answers hold no NaN or infinity, as a reply would give them."""
    return is_finite(call.task.http.write(answers, call.options))
