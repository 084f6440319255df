"""Token ids in, vectors out: rows of like length share a batch, so that little work goes into padding."""

from collections.abc import Sequence

import numpy as np

from registry.manifest import Signature, Text
from registry.tensors import Array, Feeds, Run

TOKEN_BUDGET = 512


def embed(run: Run, signature: Signature, text: Text, rows: Sequence[Sequence[int]], *, threads: int) -> Array:
    """The model's first output for every row, in the order of `rows`."""
    output = signature.outputs[0]
    if not len(rows):
        return np.empty((0, *(size if isinstance(size, int) else 0 for size in output.shape[1:])), np.float32)
    batches = plan_batches([len(row) for row in rows], _most_rows(signature))
    results = [run(pad([rows[index] for index in batch], signature, text))[output.name] for batch in batches]
    vectors = np.empty((len(rows), *results[0].shape[1:]), np.float32)
    for batch, result in zip(batches, results, strict=True):
        vectors[batch] = result
    return vectors


def plan_batches(lengths: Sequence[int], most_rows: int, budget: int = TOKEN_BUDGET) -> list[Array]:
    """The indices of each batch, longest rows first. Only a single row may exceed the budget of tokens."""
    order = np.argsort(-np.asarray(lengths, np.int64), kind="stable")
    batches, start = [], 0
    while start < len(order):
        count = min(most_rows, max(1, budget // max(1, lengths[order[start]])))
        batches.append(order[start : start + count])
        start += count
    return batches


def pad(rows: Sequence[Sequence[int]], signature: Signature, text: Text) -> Feeds:
    """One batch, padded to its longest row and to no less than the shortest length that was measured."""
    length_axis = signature.inputs[0].shape[1]
    least = signature.axes[length_axis].min if isinstance(length_axis, str) else length_axis
    ids = np.full((len(rows), max(least, *map(len, rows))), text.pad_id, np.int64)
    mask = np.zeros_like(ids)
    for index, row in enumerate(rows):
        place = slice(ids.shape[1] - len(row), None) if text.pad_left else slice(len(row))
        ids[index, place], mask[index, place] = row, 1
    known = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    return {spec.name: known[spec.name].astype(spec.dtype, copy=False) for spec in signature.inputs}


def _most_rows(signature: Signature) -> int:
    axis = signature.inputs[0].shape[0]
    return signature.axes[axis].max if isinstance(axis, str) else axis
