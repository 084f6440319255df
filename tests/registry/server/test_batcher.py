"""The queue, with a real model whose first run waits until the test lets it go."""

import asyncio
import threading
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from registry.bundle.manifest import MAIN
from registry.errors import InputError
from registry.server.batcher import Batcher, take_items
from registry.server.exchange import Call, HttpError
from registry.server.limits import Limits
from registry.server.metrics import Metrics
from registry.server.served import Served
from tests.support.bundles import WORDS, write_bundle
from tests.support.versions import rewrite


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("encoder") for _ in range(2)]
    for seed, folder in enumerate(folders):
        write_bundle(folder, encoder=True, seed=seed)
    return [Served(str(folder), "m", interval=5, allow_new_vectors=False, threads=1).current for folder in folders]


class Queue:
    """`batches` lists the texts of each batch. A text "poison" fails the batch that holds it."""

    def __init__(self, loaded, threads=1, **limits):
        self.loaded, self.batches, self.gate = loaded, [], threading.Event()
        self.batcher = Batcher(Limits(**limits), threads, Metrics({}).of_queue("m"))
        self.task = replace(loaded.task, answer=self.answer)

    def answer(self, runner, texts, **options):
        assert self.gate.wait(60)
        self.batches.append(list(texts))
        if "poison" in texts:
            raise InputError("poisoned")
        return self.loaded.task.answer(runner, texts, **options)

    def submit(self, *texts, loaded=None, **options):
        call = Call("m", loaded or self.loaded, self.task, list(texts), self.task.http.options(**options), None)
        return self.batcher.submit(call)

    async def busy(self):
        job = self.submit("home")
        await asyncio.sleep(0)
        assert not job.waiting  # it started in this turn of the loop, with no timer
        return job

    async def results(self, *jobs):
        self.gate.set()
        return await asyncio.gather(*(job.future for job in jobs), return_exceptions=True)


def vectors(answers):
    return [answer.vector for answer in answers]


def test_requests_that_wait_share_a_batch_but_not_across_versions_or_prompts(versions):
    async def scenario():
        queue = Queue(versions[0])
        await queue.busy()
        jobs = [queue.submit("cat"), queue.submit("dog", loaded=versions[1]), queue.submit("mat", prompt="far ")]
        return queue, await queue.results(*jobs, queue.submit("the dog", "a"))

    queue, (cat, dog, mat, pair) = asyncio.run(scenario())
    assert queue.batches == [["home"], ["cat", "the dog", "a"], ["dog"], ["mat"]]
    np.testing.assert_allclose(vectors(cat + mat), versions[0].model.predict(["cat", "far mat"]), atol=1e-6)
    np.testing.assert_allclose(vectors(dog), versions[1].model.predict(["dog"]), atol=1e-6)
    assert [answer.tokens for answer in pair] == [2, 1]


def test_where_rows_affect_each_other_no_two_share_a_run(tmp_path):
    write_bundle(tmp_path, encoder=True)
    rewrite(tmp_path, lambda manifest: manifest["variants"]["int8"]["evidence"][0].update(batch_dependent=True))
    loaded, rows = Served(str(tmp_path), "m", interval=5, allow_new_vectors=False, threads=1).current, []

    def run(feeds):
        rows.append(len(feeds["input_ids"]))
        return loaded.model.run(feeds)

    async def scenario():
        graphs = {MAIN: replace(loaded.runner.graph, run=run)}
        queue = Queue(replace(loaded, runner=replace(loaded.runner, graphs=graphs)))
        await queue.results(queue.submit("cat"), queue.submit("the dog", "a"))
        return queue

    assert asyncio.run(scenario()).batches == [["cat"], ["the dog", "a"]]
    assert rows == [1, 1, 1]


def test_a_burst_of_requests_is_shared_among_the_threads(versions):
    texts = WORDS[2:10]

    async def scenario():
        queue = Queue(versions[0], threads=4)
        await queue.results(*map(queue.submit, texts))
        return queue

    batches = asyncio.run(scenario()).batches
    assert sorted(batches) == sorted(list(texts[start : start + 2]) for start in range(0, 8, 2))


@pytest.mark.parametrize(("count", "taken"), [(3, 2), (6, 4), (12, 12), (30, 30)])
def test_only_under_load_does_a_batch_line_up_behind_those_that_run(versions, count, taken):
    async def scenario():
        queue = Queue(versions[0], threads=2)
        jobs = [queue.submit("cat") for _ in range(count)]
        await asyncio.sleep(0)
        jobs.append(queue.submit("dog"))
        await asyncio.sleep(0)
        started = sum(not job.waiting for job in jobs)
        await queue.results(*jobs)
        return started

    assert asyncio.run(scenario()) == taken


def test_a_bad_request_fails_alone(versions):
    async def scenario():
        queue = Queue(versions[0])
        return await queue.results(queue.submit("cat"), queue.submit("a", "poison"), queue.submit("dog"))

    cat, bad, dog = asyncio.run(scenario())
    assert isinstance(bad, InputError)
    np.testing.assert_allclose(vectors(cat + dog), versions[0].model.predict(["cat", "dog"]), atol=1e-6)


def test_a_small_request_does_not_wait_for_the_whole_of_a_large_one(versions):
    texts = [" ".join(WORDS[2 : 3 + index % 10]) for index in range(1000)]

    async def scenario():
        queue = Queue(versions[0])
        return queue, await queue.results(queue.submit(*texts), queue.submit("home"))

    queue, (large, _) = asyncio.run(scenario())
    assert len(queue.batches) > 4 and "home" in queue.batches[1]
    assert min(map(len, queue.batches[0])) >= max(map(len, queue.batches[-1]))
    np.testing.assert_allclose(vectors(large), versions[0].model.predict(texts), atol=1e-6)


def test_a_full_queue_refuses_and_a_released_request_never_runs(versions):
    async def scenario():
        queue = Queue(versions[0], queue=3, items=2)
        await queue.busy()
        with pytest.raises(HttpError, match="items are queued"):
            queue.submit(*["a"] * 8)
        abandoned, kept = queue.submit("cat"), queue.submit("dog")
        with pytest.raises(HttpError, match="3 requests are queued") as refusal:
            queue.submit("mat")
        assert refusal.value.status == 429
        queue.batcher.release(abandoned)
        await queue.results(kept, queue.submit("mat"))
        return queue

    assert asyncio.run(scenario()).batches == [["home"], ["dog", "mat"]]


@pytest.mark.parametrize("size", [2048, 100, 2])
def test_a_query_gets_in_beside_all_the_bulk_work_that_fits(versions, size):
    async def scenario():
        queue, bulk = Queue(versions[0]), []
        with pytest.raises(HttpError, match="overloaded"):
            while True:
                bulk.append(queue.submit(*["a"] * size))
        queries = [queue.submit("cat") for _ in range(32)]
        assert len(bulk) >= 4
        for job in bulk:
            queue.batcher.release(job)
        return await queue.results(*queries)

    assert [len(answers) for answers in asyncio.run(scenario())] == [1] * 32


@given(st.lists(st.floats(0.001, 1.5), max_size=40))
def test_every_item_is_taken_once_and_only_a_lone_one_overfills_a_batch(costs):
    waiting, taken = sorted((cost, index) for index, cost in enumerate(costs)), []
    while waiting:
        indices, filled = take_items(waiting)
        assert indices and (filled <= 1 or len(indices) == 1)
        taken += indices
    assert sorted(taken) == list(range(len(costs)))
