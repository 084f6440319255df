"""Nodes that work out, from a call's attention mask, where its tokens lie when packed and when padded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from flows.graph.editor import Editor

_LEAST_PADDING = 0.04  # of a call's positions; with less, the copies around attention cost more than packing saves
_END = np.iinfo(np.int64).max

Writer = Callable[[], Sequence[ir.Value]]


@dataclass(frozen=True)
class Rows:
    """Adjacent rows of a call, padded to one length."""

    editor: Editor
    start: object
    end: object
    length: object
    tokens: ir.Value  # [rows, length, 2]: where each position lies in a packed tensor
    places: ir.Value  # [1, tokens, 2]: the row and the position of each token

    def padded(self, packed: ir.Value) -> ir.Value:
        return self.editor.op("GatherND", packed, self.tokens)

    def packed(self, padded: ir.Value) -> ir.Value:
        return self.editor.op("GatherND", padded, self.places)

    def part_of(self, whole: ir.Value, *length_axes: int) -> ir.Value:
        """Their part of a tensor that holds all the rows of the call."""
        return _cut(self.editor, whole, self.start, self.end, self.length, length_axes)


class TokenLayout:
    """A packed tensor is [1, tokens, channels]. Only a call of several rows with enough padding is packed.

    Attention pays for padding, so it takes the long rows and the short ones apart. That suits rows that come longest
    first, and is right in any order. No token changes its position, so its sums round as they do in a call of its own.
    """

    def __init__(self, editor: Editor, mask: ir.Value) -> None:
        self._editor, op = editor, editor.op
        attended = op("Cast", op("Cast", mask, to=ir.DataType.BOOL), to=ir.DataType.FLOAT)
        is_padded = op("Less", op("ReduceMean", attended, keepdims=0), np.float32(1 - _LEAST_PADDING))
        self._packs = op("And", is_padded, op("Greater", op("Shape", mask, end=1), np.int64(1)))

        def unused() -> list[ir.Value]:
            return [op("Constant", value_ints=[0]) for _ in range(8)]

        found = self.choose(lambda: _indices(editor, attended), unused, "layout", ir.DataType.INT64)
        split, short_length, first, end = *found[:2], np.array([0]), np.array([_END])
        self.whole = Rows(editor, first, end, end, *found[2:4])
        self.parts = Rows(editor, first, split, end, *found[4:6]), Rows(editor, split, end, short_length, *found[6:])

    def choose(self, if_packed: Writer, otherwise: Writer, name: str, dtype: ir.DataType) -> Sequence[ir.Value]:
        """The results of one writer's nodes or of the other's, by whether the call is packed."""
        then, other = self._branch(if_packed, name, dtype), self._branch(otherwise, name, dtype)
        node = self._editor.node("If", [self._packs], len(then.outputs), then_branch=then, else_branch=other)
        for result in node.outputs:
            result.dtype = dtype
        return node.outputs

    def _branch(self, write: Writer, name: str, dtype: ir.DataType) -> ir.Graph:
        """The nodes that `write` adds, moved into a graph of their own."""
        graph = self._editor.model.graph
        before = len(graph)
        results = write()
        for result in results:
            result.dtype = dtype
        nodes = list(graph)[before:]
        graph.remove(nodes)
        return ir.Graph([], results, nodes=nodes, name=name)


def _indices(editor: Editor, attended: ir.Value) -> list[ir.Value]:
    """The first short row and the short rows' length; then `tokens` and `places` of all rows, the long and the short.

    A row keeps its first position, which a head may read whatever the mask says. Padding comes back as a copy of
    the token before it, so no row ever sees another's values. An empty row keeps all, since it may attend to all.
    """
    op, length_axis, first, end = editor.op, np.array([1]), np.array([0]), np.array([_END])
    kept = op("Equal", attended, op("ReduceMax", attended, length_axis))
    after_first = op("Slice", kept, np.array([1]), end, length_axis)
    kept = op("Pad", op("Cast", after_first, to=ir.DataType.INT64), np.array([0, 1, 0, 0]), np.int64(1))
    counts = op("Reshape", op("CumSum", op("Reshape", kept, np.array([-1])), np.int64(0)), op("Shape", kept))
    tokens = op("Pad", op("Unsqueeze", op("Sub", counts, np.int64(1)), np.array([2])), np.array([0, 0, 1, 0, 0, 0]))
    split, short_length = _best_split(editor, kept)
    found = [split, short_length, tokens, _places(editor, kept)]
    for start, stop, length in ((first, split, end), (split, end, short_length)):
        own_tokens, own_kept = (_cut(editor, whole, start, stop, length, [1]) for whole in (tokens, kept))
        found += [own_tokens, _places(editor, own_kept)]
    return found


def _best_split(editor: Editor, kept: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The row from which on a shorter length saves the most padding, and that length."""
    op, one = editor.op, np.int64(1)
    last_positions = op("ArgMax", op("Cast", kept, to=ir.DataType.FLOAT), axis=1, keepdims=0, select_last_index=1)
    lengths = op("Add", last_positions, one)
    rows_from_here = op("Range", op("Size", lengths), np.int64(0), np.int64(-1))
    saved = op("Mul", rows_from_here, op("Sub", op("Shape", kept, start=1), lengths))
    split = op("Max", op("ArgMax", op("Cast", saved, to=ir.DataType.FLOAT)), one)
    return split, op("ReduceMax", op("Slice", lengths, split, np.array([_END])))


def _places(editor: Editor, kept: ir.Value) -> ir.Value:
    return editor.op("Unsqueeze", editor.op("Transpose", editor.op("NonZero", kept)), np.array([0]))


def _cut(
    editor: Editor, whole: ir.Value, start: object, end: object, length: object, length_axes: Sequence[int]
) -> ir.Value:
    """The rows from `start` to `end`, each up to `length`."""
    starts = editor.op("Concat", start, np.zeros(len(length_axes), np.int64), axis=0)
    ends = editor.op("Concat", end, *[length] * len(length_axes), axis=0)
    return editor.op("Slice", whole, starts, ends, np.array([0, *length_axes]))
