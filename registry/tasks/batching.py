"""Rows of like length share a batch, so that little work goes into padding."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from registry.bundle.manifest import Text
from registry.bundle.signature import Signature
from registry.tasks.runner import Runner
from registry.tensors import MASK, Array, Feeds, Run

Indices = Array | list[int]

TOKEN_BUDGET = 512  # on a CPU, larger batches are no faster and leave the cache
GPU_TOKEN_BUDGET = 16384
_MOST_PADDING = 8
_GPU_MOST_PADDING = 1024
# Where a graph packs its tokens, only attention pays for padding, and it pays far more in longer rows.
_SPARE_ATTENTION = 2**19  # tokens of padding, times the square of the rows' length
_BATCHES_A_THREAD = 2  # with fewer, threads would stand idle at the end

# Held by the one call that is using every thread. Others, meanwhile, take turns in the shared session.
_spreading = threading.Lock()


def token_budget(runner: Runner) -> int:
    """The most tokens in one batch."""
    return TOKEN_BUDGET if runner.on_cpu else GPU_TOKEN_BUDGET


def run_batches(
    runner: Runner, lengths: Sequence[int], feeds_of: Callable[[Indices], Feeds]
) -> list[tuple[Indices, Array]]:
    """Run one or more rows in batches by length. Returns each batch's indices with the graph's first output."""
    graph, budget, threads = runner.graph, token_budget(runner), runner.threads
    output = graph.signature.outputs[0].name

    def through(run: Run) -> Callable[[Indices], tuple[Indices, Array]]:
        return lambda batch: (batch, run(feeds_of(batch))[output])

    if len(lengths) == 1:  # planning would be a noticeable share of its time
        return [through(graph.run)([0])]
    batches = plan_batches(lengths, _most_rows(runner), budget, graph.packs_tokens)
    # Rows beyond the budget come first. They run one at a time, since memory grows with the square of their length.
    results = [through(graph.run)(batch) for batch in batches if lengths[batch[0]] > budget]
    rest = batches[len(results) :]
    # Many batches finish sooner when each thread takes whole ones than when all threads share each.
    many = threads > 1 and len(rest) >= threads * _BATCHES_A_THREAD
    if many and graph.run_on_one_thread and _spreading.acquire(blocking=False):
        try:
            with ThreadPoolExecutor(threads, "ortship-encode") as pool:
                results += pool.map(through(graph.run_on_one_thread), rest)
        finally:
            _spreading.release()
    else:
        results += map(through(graph.run), rest)
    return results


def in_order(results: Sequence[tuple[Indices, Array]]) -> Array:
    """The batches' rows as one array, in the order in which the caller gave them."""
    rows = np.empty((sum(len(batch) for batch, _ in results), *results[0][1].shape[1:]), np.float32)
    for batch, result in results:
        rows[batch] = result
    return rows


def plan_batches(
    lengths: Sequence[int], most_rows: int, budget: int = TOKEN_BUDGET, packed: bool = False
) -> list[list[int]]:
    """The indices of each batch, longest rows first. Only a single row may exceed the budget of tokens."""
    batches: list[list[int]] = []
    longest = room = spare = 0  # of the last batch: its length, and the rows and the padding that it can still take
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        padding = longest - lengths[index]
        if room > 0 and padding <= spare:
            batches[-1].append(index)
            room, spare = room - 1, spare - padding
        else:
            batches.append([index])
            longest = lengths[index]
            room, spare = min(most_rows, budget // max(longest, 1)) - 1, _most_padding(longest, budget, packed)
    return batches


def _most_padding(length: int, budget: int, packed: bool) -> int:
    """The tokens of padding in a batch that cost about as much as one more call."""
    if budget >= GPU_TOKEN_BUDGET:
        return _GPU_MOST_PADDING
    if packed:
        return max(_SPARE_ATTENTION // max(length, 1) ** 2, _MOST_PADDING)
    return _MOST_PADDING


def pad(rows: Sequence[Sequence[int]], signature: Signature, text: Text, types: Sequence[Sequence[int]] = ()) -> Feeds:
    """One batch, padded to its longest row and to no less than the shortest length that was measured."""
    length_axis = signature.inputs[0].shape[1]
    least = signature.axes[length_axis].min if isinstance(length_axis, str) else length_axis
    ids = np.full((len(rows), max(least, *map(len, rows))), text.pad_id, np.int64)
    mask = np.zeros_like(ids)
    type_ids = np.full_like(ids, text.options.get("pad_type_id", 0))
    for index, row in enumerate(rows):
        place = index, unpadded(text, len(row), ids.shape[1])
        ids[place], mask[place] = row, 1
        type_ids[place] = types[index] if types else 0
    known = {"input_ids": ids, MASK: mask, "token_type_ids": type_ids}
    return {spec.name: known[spec.name].astype(spec.dtype, copy=False) for spec in signature.inputs}


def unpadded(text: Text, length: int, padded_length: int) -> slice:
    """Where a row's own tokens lie in its batch."""
    start = padded_length - length if text.options.get("pad_left") else 0
    return slice(start, start + length)


def _most_rows(runner: Runner) -> int:
    """One, where other rows or their padding would change a row's answer."""
    if runner.graph.batch_dependent or (runner.tokenizer and runner.tokenizer.text.options.get("one_row")):
        return 1
    signature = runner.graph.signature
    axis = signature.inputs[0].shape[0]
    return signature.axes[axis].max if isinstance(axis, str) else axis
