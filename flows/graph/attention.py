"""Replace spelled-out attention by the Attention operator, which needs no transposed copies.

Exporters spell it in many ways, so only its core is matched: MatMul, scales and masks, Softmax, MatMul. What the
reshapes and transposes around the core amount to is read from the tensors of a real run.
The standard operator is used because it takes half the time of MultiHeadAttention on short inputs.
"""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from flows.graph.editor import Editor, made_by, name_of, nodes_of, only_reader, operands, opset_of, scalar, stored
from flows.graph.sessions import probing
from registry.tensors import Array, Feeds

ATTENTION_OPSET = 23
_LONGEST_CHAIN = 8


@dataclass(frozen=True)
class _Core:
    # The scales and masks from the softmax back, each with the index of the input that carries the scores.
    score_ops: Sequence[tuple[ir.Node, int]]
    query: Sequence[str]  # the operand, then what it was rearranged from
    key: Sequence[str]
    value: Sequence[str]
    result: Sequence[str]  # the product, then what it is rearranged into

    def probed(self) -> list[str]:
        factors = [name_of(operands(op)[1 - index]) for op, index in self.score_ops if op.op_type in ("Mul", "Div")]
        return [*self.query, *self.key, *self.value, *self.result, *factors]


def fuse_attention(
    model: ir.Model, sample: Feeds, threads: int | None, leave: Collection[str] = ()
) -> tuple[ir.Model, int]:
    """The rewritten model and the number of places, less those that make a tensor in `leave`. The caller checks it."""
    matches = map(_match, nodes_of(model, "Softmax"))
    cores = [core for core in matches if core is not None and set(core.result).isdisjoint(leave)]
    if not cores or opset_of(model) < ATTENTION_OPSET:
        return model, 0
    with probing(model, itertools.chain.from_iterable(core.probed() for core in cores), threads) as run:
        tensors = run(sample)
    editor = Editor(model)
    masks: dict[object, ir.Value] = {}
    rewritten = [_rewrite(editor, core, tensors, masks) for core in cores]
    return editor.finish(), rewritten.count(True)


def _match(softmax: ir.Node) -> _Core | None:
    if softmax.attributes.get_int("axis", -1) not in (-1, 3):
        return None
    weights = _past_nan_guard(softmax.outputs[0])
    mix, score_ops = only_reader(weights, "MatMul"), _score_ops(operands(softmax)[0], depth=4)
    if mix is None or mix.inputs[0] is not weights or score_ops is None:
        return None
    earliest, index = score_ops[-1] if score_ops else (softmax, 0)
    product = made_by(earliest.inputs[index], "MatMul")
    if product is None:
        return None
    result = [mix.outputs[0]]
    while len(result) < _LONGEST_CHAIN and (reader := _only_data_reader(result[-1])):
        result.append(reader.outputs[0])
    query, key, value = map(_sources, (*operands(product), operands(mix)[1]))
    return _Core(score_ops, query, key, value, [name_of(item) for item in result])


def _past_nan_guard(weights: ir.Value) -> ir.Value:
    """Skip the Where by which torch zeroes the rows whose keys are all masked. The operator does that itself."""
    for node in weights.consumers():
        guards = node.op_type == "Where" and made_by(node.inputs[0], "IsNaN") and scalar(node.inputs[1]) == 0
        if guards and node.inputs[2] is weights:
            return node.outputs[0]
    return weights


def _only_data_reader(value: ir.Value) -> ir.Node | None:
    readers = [node for node in value.consumers() if node.op_type != "Shape"]
    return readers[0] if len(readers) == 1 and readers[0].op_type in ("Transpose", "Reshape") else None


def _score_ops(scores: ir.Value, depth: int) -> list[tuple[ir.Node, int]] | None:
    if product := made_by(scores, "MatMul"):
        return [] if stored(product.inputs[1]) is None else None
    node = made_by(scores, "Add", "Mul", "Div", "Where")
    if node is None or depth == 0:
        return None
    for index in {"Where": (1, 2), "Div": (0,)}.get(node.op_type, (0, 1)):
        earlier = _score_ops(operands(node)[index], depth - 1)
        if earlier is not None:
            return [(node, index), *earlier]
    return None


def _sources(operand: ir.Value) -> list[str]:
    chain = [operand]
    while len(chain) < _LONGEST_CHAIN and (node := made_by(chain[-1], "Reshape", "Transpose", "Mul", "Div")):
        chain.append(operands(node)[0 if stored(node.inputs[0]) is None else 1])
    return [name_of(value) for value in chain]


def _rewrite(editor: Editor, core: _Core, tensors: Feeds, masks: dict[object, ir.Value]) -> bool:
    query, key, value, result = (tensors[chain[0]] for chain in (core.query, core.key, core.value, core.result))
    for part in (query, key, value):
        if part.ndim != 4 or part.dtype != np.float32 or part.shape[:2] != query.shape[:2]:
            return False
    scale = _scale_of_scores(core, tensors)
    if scale is None:
        return False
    heads = query.shape[1]
    chains = core.query, core.key, core.value, core.result
    by_head = query, key.swapaxes(2, 3), value, result
    heads_merged = [part.swapaxes(1, 2).reshape(part.shape[0], part.shape[2], -1) for part in by_head]
    merged = [_farthest(chain, tensors, part) for chain, part in zip(chains, heads_merged, strict=True)]
    split = [_farthest(chain, tensors, part) for chain, part in zip(chains[:2], by_head, strict=False)]
    found = [item for item in merged if item]
    # The operator can split and merge the heads itself. It scales the query and the key, but nothing else.
    if found == merged and all(abs(factor - 1) < 1e-6 for _, factor in found[2:]):
        inputs, output = [editor.values[name] for name, _ in found[:3]], found[3][0]
        scale, attributes = scale * found[0][1] * found[1][1], {"q_num_heads": heads, "kv_num_heads": heads}
    elif split[0] and split[1]:  # something, such as a rotation, works on the heads after they are split
        inputs, output = [editor.values[name] for name in (split[0][0], split[1][0], core.value[0])], core.result[0]
        scale, attributes = scale * split[0][1] * split[1][1], {}
    else:
        return False
    if not scale > 0:
        return False
    mask = _mask(editor, core, inputs, (query.shape[2], key.shape[3]), 1 if attributes else 2, masks)
    editor.replace(output, editor.op("Attention", *inputs, *mask, scale=float(scale), **attributes))
    return True


def _farthest(chain: Sequence[str], tensors: Feeds, wanted: Array) -> tuple[str, float] | None:
    """The last tensor of a chain that `wanted` is a multiple of, and the multiple."""
    for name in reversed(chain):
        if tensors[name].shape != wanted.shape:
            continue
        if np.array_equal(tensors[name], wanted) and wanted.any():
            return name, 1.0
        tensor = tensors[name].astype(np.float64)
        energy = np.vdot(tensor, tensor)
        if energy > 0:
            factor = float(np.vdot(tensor, wanted) / energy)
            if np.allclose(tensor * factor, wanted, rtol=1e-5, atol=0):
                return name, factor
    return None


def _scale_of_scores(core: _Core, tensors: Feeds) -> float | None:
    scale, masked = 1.0, False
    for node, index in reversed(core.score_ops):
        if node.op_type in ("Add", "Where"):
            masked = True
            continue
        factor = tensors[name_of(operands(node)[1 - index])]
        if masked or factor.size != 1 or not factor.item():
            return None
        scale *= factor.item() if node.op_type == "Mul" else 1 / factor.item()
    return scale


def _mask(
    editor: Editor,
    core: _Core,
    inputs: Sequence[ir.Value],
    lengths: tuple[int, int],
    axis: int,
    masks: dict[object, ir.Value],
) -> list[ir.Value]:
    """All masks as one addend of [..., queries, keys], which layers share; an empty list where there is none."""
    score_ops = [(node, index) for node, index in core.score_ops if node.op_type in ("Add", "Where")]
    if not score_ops:
        return []
    key = (lengths, *(_spelling(node, index) for node, index in score_ops))
    if key not in masks:
        addends = []
        for node, index in score_ops:
            parts = [editor.values[name_of(item)] for item in operands(node)]
            zeroed = [*parts[:index], np.float32(0), *parts[index + 1 :]]
            addends.append(parts[1 - index] if node.op_type == "Add" else editor.op("Where", *zeroed))
        sizes = [editor.op("Shape", part, start=axis, end=axis + 1) for part in inputs[:2]]
        shape = editor.op("Concat", np.ones(2, np.int64), *sizes, axis=0)
        masks[key] = editor.op("Expand", editor.op("Sum", *addends) if len(addends) > 1 else addends[0], shape)
    return [masks[key]]


def _spelling(node: ir.Node, index: int) -> object:
    """A key that is equal for masks computed alike: exporters repeat the last step in every layer."""

    def spell(value: ir.Value) -> object:
        if where := made_by(value, "Where"):
            return tuple(map(spell, operands(where)))
        number = scalar(value)
        return name_of(value) if number is None else number

    return node.op_type, index, *(spell(value) for place, value in enumerate(operands(node)) if place != index)
