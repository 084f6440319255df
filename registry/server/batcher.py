"""One model's queue. Requests that wait share a batch, and nothing waits while a thread is free.

The queue lives on the event loop, so it needs no lock. Only `run_batch` runs on other threads.
"""

import asyncio
import functools
import itertools
import math
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from registry.server.exchange import Call, overloaded
from registry.server.limits import Limits
from registry.server.metrics import QueueMetrics
from registry.tasks.runner import Runner
from registry.tensors import Feeds, Outputs, Run

Answers = list[Any]
Outcomes = list[Answers | Exception]  # one for each portion of a batch

_FEWEST_TO_LINE_UP = 4  # requests; fewer gain more by waiting for others to join them


class QueuedCall:
    """A call in the queue. A large one is answered in parts, longest items first, between other callers' work."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.future: asyncio.Future[Answers] = asyncio.get_running_loop().create_future()
        self.queued_at = time.perf_counter()
        self.waiting = costs_of(call)
        self.unanswered = len(call.items)
        self.answers: Answers = [None] * len(call.items)

    def can_join(self, other: "QueuedCall") -> bool:
        ours, theirs = self.call, other.call
        if any(graph.batch_dependent for graph in ours.loaded.runner.graphs.values()):
            return self is other
        if ours.loaded.model is not theirs.loaded.model or ours.task is not theirs.task:
            return False
        return ours.keywords == theirs.keywords


@dataclass(slots=True)
class Portion:
    """What one batch takes of a queued call."""

    job: QueuedCall
    indices: list[int]  # of its items
    is_first: bool


def costs_of(call: Call) -> list[tuple[float, int]]:
    """The cost and the index of each item, cheapest first."""
    cost, runner = call.task.http.cost, call.loaded.runner
    repeats = call.task.http.repeats(call.options)
    return sorted([(repeats * cost(runner, item), index) for index, item in enumerate(call.items)])


def take_items(waiting: list[tuple[float, int]], filled: float = 0.0) -> tuple[list[int], float]:
    """Remove the costliest items for as long as they fit the batch. Returns their indices, and how full it is then."""
    indices: list[int] = []
    while waiting and (filled == 0 or filled + waiting[-1][0] <= 1):
        cost, index = waiting.pop()
        indices.append(index)
        filled += cost
    return indices, filled


class Batcher:
    def __init__(self, limits: Limits, threads: int, metrics: QueueMetrics) -> None:
        self._limits, self._metrics = limits, metrics
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads, "ortship-batch")
        self._queue: deque[QueuedCall] = deque()
        self._running = 0  # batches, with the one that may be lined up for a thread
        self._dispatch_due = False
        self._crowded = False  # the last batch met other work
        self._worked_at = 0.0
        self.requests = 0  # that wait or run
        self._items = 0

    @property
    def idle_seconds(self) -> float:
        """For how long it has had no work. Any thread may ask."""
        return 0.0 if self.requests or self._running else time.perf_counter() - self._worked_at

    def submit(self, call: Call) -> QueuedCall:
        """Queue a call, or refuse it at once. Await the job's future, and `release` the job whatever happens."""
        places, count = self._limits.queue, len(call.items)
        if count > 1:  # bulk work leaves places free, and room for as many items again
            places -= places // 8
            if self._items + 2 * count > self._limits.queued_items:
                raise overloaded(f"{self._items} items are queued for {call.name!r}")
        if self.requests >= places:
            raise overloaded(f"{self.requests} requests are queued for {call.name!r}")
        job = QueuedCall(call)
        self.requests += 1
        self._items += len(call.items)
        self._queue.append(job)
        self._dispatch_soon()
        return job

    def release(self, job: QueuedCall) -> None:
        """Give up the job's place, and drop whatever of it has not started."""
        self.requests -= 1
        self._items -= len(job.call.items)
        if job.waiting:
            job.waiting.clear()
            self._queue.remove(job)

    def close(self) -> None:
        self._pool.shutdown()

    def _run(self, runner: Runner, parts: Sequence[Portion]) -> Outcomes:
        return run_batch(runner, parts)

    def _timed(self, runner: Runner, parts: Sequence[Portion]) -> tuple[float, Outcomes]:
        """When the batch started, and what came of it."""
        return time.perf_counter(), self._run(runner, parts)

    def _can_dispatch(self) -> bool:
        """Under load, one batch lines up behind those that run, so that no thread stands idle between two."""
        if self._running < self._threads:
            return bool(self._queue)
        enough = max(self.requests / (self._threads + 2), _FEWEST_TO_LINE_UP)
        return self._running == self._threads > 1 and len(self._queue) >= enough

    def _fair_share(self) -> int:
        """The most requests in a batch. With more, other threads would have little to do, and none would line up."""
        return math.ceil(self.requests / (self._threads + 1)) if self._threads > 1 else self.requests

    def _dispatch_soon(self) -> None:
        """At the end of this turn of the loop, so that requests that arrived together start together."""
        if not self._dispatch_due and self._can_dispatch():
            self._dispatch_due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatch_due = False
        while self._can_dispatch():
            parts = self._take_batch()
            loaded = parts[0].job.call.loaded
            # A lone caller gets every thread. With several callers, one thread for each batch is quicker.
            crowded = self._threads > 1 and (self._running > 0 or len(parts) > 1 or bool(self._queue))
            runner = loaded.one_thread if loaded.one_thread and (crowded or self._crowded) else loaded.runner
            self._crowded = crowded
            self._running += 1
            self._metrics.batch_items.observe(sum([len(part.indices) for part in parts]))
            running = asyncio.get_running_loop().run_in_executor(self._pool, self._timed, runner, parts)
            running.add_done_callback(functools.partial(self._finish, parts))

    def _take_batch(self) -> list[Portion]:
        """The oldest job's items, and those of the jobs that can join it. One with items left goes to the back."""
        first, fair_share = self._queue[0], self._fair_share()
        parts: list[Portion] = []
        passed_over, filled = [], 0.0
        while self._queue and filled < 1 and len(parts) < fair_share:
            job = self._queue.popleft()
            if not job.can_join(first):
                passed_over.append(job)
                continue
            is_first = len(job.waiting) == len(job.answers)
            indices, filled = take_items(job.waiting, filled)
            if not indices:
                passed_over.append(job)
                break
            parts.append(Portion(job, indices, is_first))
            if job.waiting:
                self._queue.append(job)
                break
        self._queue.extendleft(reversed(passed_over))
        return parts

    def _finish(self, parts: list[Portion], running: asyncio.Future[tuple[float, Outcomes]]) -> None:
        started, outcomes = running.result()
        self._running -= 1
        self._worked_at = time.perf_counter()
        self._metrics.batch_seconds.observe(self._worked_at - started)
        self._dispatch()
        for part, outcome in zip(parts, outcomes, strict=True):
            job = part.job
            if part.is_first:
                self._metrics.queue_seconds.observe(started - job.queued_at)
            if job.future.done():
                continue
            if isinstance(outcome, Exception):
                job.future.set_exception(outcome)
                continue
            for index, answer in zip(part.indices, outcome, strict=True):
                job.answers[index] = answer
            job.unanswered -= len(part.indices)
            if not job.unanswered:
                job.future.set_result(job.answers)


class LongBatcher(Batcher):
    """A second queue, for items that take minutes. Such work stops once nobody waits for it."""

    def _run(self, runner: Runner, parts: Sequence[Portion]) -> Outcomes:
        def run_if_awaited(run: Run, feeds: Feeds) -> Outputs:
            if all(part.job.future.done() for part in parts):
                raise ConnectionAbortedError
            return run(feeds)

        graphs = {}
        for name, graph in runner.graphs.items():
            graphs[name] = replace(graph, run=functools.partial(run_if_awaited, graph.run))
        return run_batch(replace(runner, graphs=graphs), parts)


def run_batch(runner: Runner, parts: Sequence[Portion]) -> Outcomes:
    """The outcome of each part. If the batch fails, each runs alone, so that only the request at fault fails."""
    call = parts[0].job.call
    items = [part.job.call.items[index] for part in parts for index in part.indices]
    try:
        answers = iter(call.answer(runner, items))
    except Exception as error:
        if len(parts) == 1:
            return [error]
        return [run_batch(runner, [part])[0] for part in parts]
    return [list(itertools.islice(answers, len(part.indices))) for part in parts]
