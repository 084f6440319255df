"""Cheaper forms of a mask that only shuts out whole keys.

On a GPU, Attention gets the number of valid keys in its place, since FlashAttention takes no mask. Lengths can only
say "the first n keys". Attention does not depend on the order of its keys, so the graph moves the valid ones to the
front. Padding on the left, and holes, then give what the mask gave.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import chain, starmap

import numpy as np
import onnx_ir as ir

from flows.graph.editor import Editor, made_by, name_of, nodes_of, operands, reachable, stored
from flows.graph.sessions import probing
from registry.bundle.signature import Signature
from registry.errors import RegistryError
from registry.faults import raise_if_host_fault
from registry.tensors import MASK, Array, Feeds

LENGTHS_OPSET = 24
_SHUT_OUT = 1000.0  # a key this far below the best one gets no weight
_SWALLOWS_SCORES = np.float32(-1e7)  # in fp32, adding this leaves nothing of a score
_LONGEST_PROBE = 8192  # a mask's memory grows with the square of the length
_PAST_A_WINDOW = 1100  # the usual ones span 128 to 1,024 tokens
_ARITHMETIC = {"Where", "Cast", "Add", "Sum", "Sub", "Mul", "Neg", "Constant", "ConstantOfShape"}
_REARRANGING = {"Expand", "Reshape", "Unsqueeze", "Squeeze", "Slice", "Transpose", "Identity"}

Probe = tuple[Feeds, Array]  # a call's inputs, and the mask that the graph made of them


def with_other_masks(model: ir.Model, signature: Signature, samples: Sequence[Feeds], threads: int) -> list[str]:
    """The outputs of the Attention nodes whose masks do more than shut out whole keys: causal ones, windows, biases."""
    addends = {name_of(node.outputs[0]): _addend(node) for node in _masked(model)}
    verdicts = {}
    for addend in set(addends.values()):
        verdicts[addend] = _always(lambda _, mask: _is_key_mask(mask), model, addend, signature, samples, threads)
    return [output for output, addend in addends.items() if not verdicts[addend]]


def use_plain_masks(model: ir.Model, signature: Signature, samples: Sequence[Feeds], threads: int) -> ir.Model:
    """Read each mask straight from `attention_mask`, where that is all it is. transformers takes forty nodes for it."""
    editor = Editor(model)
    for choice in dict.fromkeys(made_by(_addend(node), "Where") for node in _masked(model)):
        if choice is None or _inputs_read(operands(choice)[0]) != {MASK} or samples[0][MASK].ndim != 2:
            continue
        condition, *fills = operands(choice)
        try:
            is_plain = _always(_is_the_attention_mask, model, condition, signature, samples, threads)
        except RegistryError as error:  # a model need not take made-up masks
            raise_if_host_fault(error)
            continue
        if is_plain:
            keys = editor.op("Unsqueeze", editor.op("Cast", editor.values[MASK], to=ir.DataType.BOOL), _ints(1, 2))
            plain = editor.op("Where", keys, *(editor.values[name_of(fill)] for fill in fills))
            editor.replace(name_of(choice.outputs[0]), plain)
            plain.shape = None  # it has no axis of queries now
    return editor.finish()


def use_lengths(model: ir.Model) -> ir.Model:
    """Rewrite every masked Attention node. Their masks must be ones that `with_other_masks` lets through."""
    editor = Editor(model)
    shared: dict[tuple[ir.Value, bool], tuple[ir.Value, ir.Value, ir.Value]] = {}
    for node in _masked(editor.model):
        query, key, value, mask = operands(node)
        by_head = "q_num_heads" not in node.attributes
        # The rows to gather differ with the number of heads, so only tensors with merged heads share them.
        place = (key if by_head else mask, by_head)
        if place not in shared:
            shared[place] = _reordering(editor, _addend(node), key, by_head)
        key_rows, value_rows, lengths = shared[place]
        key = editor.op("Gather", editor.op("Flatten", key, axis=-1), key_rows)
        value = editor.op("Gather", editor.op("Flatten", value, axis=-1), value_rows)
        attended = editor.op("Attention", query, key, value, None, None, None, lengths, **node.attributes)
        editor.replace(name_of(node.outputs[0]), attended)
    return editor.finish()


def _masked(model: ir.Model) -> list[ir.Node]:
    return [node for node in nodes_of(model, "Attention") if len(node.inputs) == 4]


def _addend(attention: ir.Node) -> ir.Value:
    """The mask before `fuse_attention` expanded it."""
    mask = operands(attention)[3]
    expand = made_by(mask, "Expand")
    return operands(expand)[0] if expand else mask


def _always(
    holds: Callable[[Feeds, Array], bool],
    model: ir.Model,
    mask: ir.Value,
    signature: Signature,
    samples: Sequence[Feeds],
    threads: int,
) -> bool:
    """Whether it holds of a mask. It is also tried on long inputs and random ones, where windows and segments show."""
    if not _takes_few_values(mask) or any(axis.max > _LONGEST_PROBE for axis in signature.axes.values()):
        return False
    name, read = name_of(mask), _inputs_read(mask)
    greatest = [{axis: limits.max} for axis, limits in signature.axes.items()]
    with probing(model, [name], threads) as run:

        def probe(feeds: Feeds) -> Probe:
            return feeds, run(feeds)[name]

        def probe_at(sizes: Mapping[str, int]) -> Probe:
            return probe(_made_up(signature, samples[0], read, sizes))

        probes = chain(map(probe, samples), map(probe_at, [{}, *greatest]), _past_the_range(signature, probe_at))
        return all(starmap(holds, probes))


def _inputs_read(mask: ir.Value) -> set[str]:
    """The graph's inputs on whose values it depends."""
    read = set()
    for node in reachable(filter(None, [mask.producer()]), lambda node: node.predecessors()):
        read |= {name_of(value) for value in operands(node) if value.is_graph_input()}
    return read


def _past_the_range(signature: Signature, probe_at: Callable[[Mapping[str, int]], Probe]) -> Iterator[Probe]:
    """The masks of more keys than were measured, which callers may send. Other axes are small, to keep it quick."""
    smallest = {axis: limits.min for axis, limits in signature.axes.items()}
    for axis, limits in signature.axes.items():
        if limits.max >= _PAST_A_WINDOW:
            continue
        try:
            fewest, most = (probe_at(smallest | {axis: size})[1].shape[-1:] for size in (limits.min, limits.max))
            if fewest != most:
                yield probe_at(smallest | {axis: _PAST_A_WINDOW})
        except RegistryError as error:  # a model with a table of positions takes no input so long
            raise_if_host_fault(error)


def _takes_few_values(value: ir.Value) -> bool:
    """Whether it is made from truth values, whole numbers and single constants alone, so that no input can blur it."""
    constant, node = stored(value), value.producer()
    if value.dtype is not None and not value.dtype.is_floating_point():
        return True
    if constant is not None:
        return constant.size == 1
    if node is None or node.domain:
        return False
    if node.op_type in _REARRANGING:
        return _takes_few_values(operands(node)[0])
    return node.op_type in _ARITHMETIC and all(map(_takes_few_values, operands(node)))


def _made_up(signature: Signature, sample: Feeds, read: Collection[str], sizes: Mapping[str, int]) -> Feeds:
    """The sample with some axes at other sizes, and with random zeros and ones in the inputs `read`."""
    random, feeds = np.random.default_rng(0), dict(sample)
    for spec in signature.inputs:
        array = feeds[spec.name]
        for place, axis in enumerate(spec.shape):
            if isinstance(axis, str) and axis in sizes:
                array = array.take(np.arange(sizes[axis]), axis=place, mode="wrap")
        feeds[spec.name] = random.integers(0, 2, array.shape).astype(array.dtype) if spec.name in read else array
    return feeds


def _is_the_attention_mask(feeds: Feeds, is_attended: Array) -> bool:
    keys = feeds[MASK][:, None, None] != 0
    fits = is_attended.ndim == keys.ndim and is_attended.shape[::3] == keys.shape[::3]
    return fits and bool((is_attended == keys).all())


def _is_key_mask(addend: Array) -> bool:
    addend = addend.reshape((1,) * (4 - addend.ndim) + addend.shape)
    row = addend[:, :1, :1]
    best = row.max(axis=-1, keepdims=True)
    return bool((addend == row).all() and ((row == best) | (row <= best - _SHUT_OUT)).all())


def _reordering(editor: Editor, addend: ir.Value, key: ir.Value, by_head: bool) -> tuple[ir.Value, ir.Value, ir.Value]:
    """The rows of the flattened keys and of the values to gather, valid ones first, and the number of valid ones.

    Where no key is valid, this follows fp32: a huge fill weighs all keys alike, and an infinite one gives zeros.
    """
    op, axis = editor.op, 2 if by_head else 1
    batch, length = op("Shape", key, end=1), op("Shape", key, start=axis, end=axis + 1)
    spread = op("Expand", addend, op("Concat", batch, _ints(1, 1), length, axis=0))
    row = op("Flatten", op("Slice", spread, _ints(0, 0), _ints(1, 1), _ints(1, 2)), axis=1)  # [batch, keys]
    best = op("ReduceMax", row, _ints(1))
    is_valid = op("GreaterOrEqual", row, best)
    valid = op("Cast", is_valid, to=ir.DataType.FLOAT)
    count = op("ReduceSum", valid, _ints(1))
    valid_before = op("CumSum", valid, np.int64(1), exclusive=1)
    others_before = op("CumSum", op("Sub", np.float32(1), valid), np.int64(1), exclusive=1)
    places = op("Where", is_valid, valid_before, op("Add", count, others_before))
    positions = op("Add", valid_before, others_before)
    order = op("ScatterElements", positions, op("Cast", places, to=ir.DataType.INT64), positions, axis=1)
    one_key = op("Where", op("Less", best, _SWALLOWS_SCORES), np.float32(0), order)  # equal keys weigh the same
    count = op("Where", op("Less", best, np.finfo(np.float32).min), np.float32(0), count)
    lengths = op("Cast", op("Reshape", count, _ints(-1)), to=ir.DataType.INT64)

    leading = op("Shape", key, end=axis)
    rows = op("ReduceProd", op("Shape", key, end=axis + 1), keepdims=0)
    starts = op("Range", np.int64(0), rows, op("Squeeze", length))
    starts = op("Reshape", starts, op("Concat", leading, _ints(1), axis=0))

    def flat(within: ir.Value) -> ir.Value:
        within = op("Cast", within, to=ir.DataType.INT64)
        return op("Add", op("Unsqueeze", within, _ints(1)) if by_head else within, starts)

    return flat(one_key), flat(order), lengths


def _ints(*numbers: int) -> Array:
    return np.array(numbers, np.int64)
