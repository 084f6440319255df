"""Pack the tokens of a padded batch into one row, so that the dense layers skip the padding.

The graph does this itself, from its attention mask, so its inputs and outputs stay as they were. Attention and
pooling mix positions, so they get the padding back. A call with little padding runs as it did before.
"""

import itertools
from collections.abc import Callable, Collection, Sequence

import numpy as np
import onnx_ir as ir

from flows.graph.editor import Editor, name_of, nodes_of, operands, stored
from flows.graph.first_token import by_row, same_for_all_rows
from flows.graph.fusion import Fused, checked_rewrite
from flows.graph.sessions import probing
from flows.graph.token_layout import Rows, TokenLayout
from registry.bundle.golden import Sample
from registry.bundle.signature import Signature
from registry.errors import RegistryError
from registry.faults import raise_if_host_fault
from registry.tensors import MASK, Array, Feeds

PACKED_ATTENTION = "packed_attention"  # names the count of this rewrite, and the branches around each Attention
_MOST_COPIES = 4  # outside attention, where every call pays for them; a model that rotates its heads needs far more
_SHORTEST_PROBE = 4  # positions, so that each way of padding differs from the others


def pack_tokens(model: ir.Model, signature: Signature, trace: Feeds, samples: Sequence[Sample], threads: int) -> Fused:
    """The rewritten model and its count of Attention nodes; or the model as it was, where an output would change."""
    if not nodes_of(model, "Attention") or not _pools_its_tokens(signature) or trace[MASK].shape[1] < _SHORTEST_PROBE:
        return model, {}
    try:
        padded, by_token = _probe(model, signature, trace, threads)
    except RegistryError as error:  # a model need not take these masks
        raise_if_host_fault(error)
        return model, {}
    return checked_rewrite("token packing", model, lambda plain: _pack(plain, by_token), [*padded, *samples], threads)


def _probe(model: ir.Model, signature: Signature, trace: Feeds, threads: int) -> tuple[list[Sample], set[str]]:
    """The model's outputs under each way of padding, and the layers' inputs that are [batch, length, channels]."""
    outputs = [spec.name for spec in signature.outputs]
    candidates = _layer_inputs(model)
    padded = []
    with probing(model, [*outputs, *candidates], threads) as run:
        for mask in _paddings(trace[MASK]):
            feeds = {**trace, MASK: mask}
            tensors = run(feeds)
            padded.append(Sample(feeds, {name: tensors[name] for name in outputs}))
    return padded, {name for name in candidates if tensors[name].shape[:-1] == trace[MASK].shape}


def _pools_its_tokens(signature: Signature) -> bool:
    """An output for each position would change where there is padding."""
    for spec in signature.inputs:
        if spec.name == MASK and spec.dtype.startswith("int") and len(spec.shape) == 2:
            length = spec.shape[1]
            return isinstance(length, str) and all(length not in output.shape for output in signature.outputs)
    return False


def _layer_inputs(model: ir.Model) -> list[str]:
    """What dense layers and sums read, less the weights."""
    values = [operands(node)[0] for node in nodes_of(model, "MatMul") if by_row(node)]
    for node in nodes_of(model, "Add"):
        values += operands(node)
    return [name_of(value) for value in values if stored(value) is None]


def _paddings(mask: Array) -> list[Array]:
    """Masks of this shape. Among their rows are padding on the right and on the left, gaps, and an empty row."""
    rows, length = mask.shape
    positions = np.arange(length)
    kinds = [positions < length // 2, positions >= length // 2, positions % 3 != 1, positions < 1, positions < 0]
    turns = itertools.cycle(kinds)
    masks = []
    for _ in range(0, len(kinds), rows):
        masks.append(np.array(list(itertools.islice(turns, rows)), mask.dtype))
    return masks


def _pack(model: ir.Model, by_token: Collection[str]) -> Fused:
    editor = Editor(model)
    nodes = list(editor.model.graph)
    packer = _Packer(editor)
    attentions = 0
    for node in nodes:
        if node.op_type == "Attention" and len(node.outputs) == 1 and node.inputs[2] in packer.packed:
            packer.attend(node)
            attentions += 1
        elif node.op_type == "Shape" and node.inputs[0] in packer.packed and node.attributes.get_int("end") == 2:
            node.replace_input_with(0, editor.values[MASK])  # it has the same rows and length
        elif _can_run_packed(node, packer.packed, by_token):
            packer.run_packed(node)
        else:
            packer.run_padded(node)
    if not attentions or len(packer.copies) > _MOST_COPIES:
        return model, {}
    return editor.finish(), {PACKED_ATTENTION: attentions}


def _token_inputs(node: ir.Node) -> list[ir.Value]:
    """What a node reads row by row."""
    return [operands(node)[index] for index in by_row(node) if not same_for_all_rows(operands(node)[index])]


def _can_run_packed(node: ir.Node, packed: Collection[ir.Value], by_token: Collection[str]) -> bool:
    """Packing starts at a dense layer, and takes in a residual. A product with the mask needs the padding back."""
    if node.op_type == "Attention" or len(node.outputs) > 1:
        return False
    inputs = _token_inputs(node)
    padded = [value for value in inputs if value not in packed]
    if not padded:
        return bool(inputs)
    takes_padded = node.op_type == "MatMul" or (node.op_type == "Add" and len(padded) < len(inputs))
    return takes_padded and all(name_of(value) in by_token for value in padded)


class _Packer:
    """A tensor that is marked as packed is so only in a call that the layout packs, and as it was in any other."""

    def __init__(self, editor: Editor) -> None:
        self.packed: set[ir.Value] = set()
        self.copies: dict[ir.Value, ir.Value] = {}  # a tensor's other form, packed or padded
        self._editor, self._layout = editor, TokenLayout(editor, editor.values[MASK])

    def run_packed(self, node: ir.Node) -> None:
        padded = set(_token_inputs(node)) - self.packed
        for index, value in enumerate(node.inputs):
            if value in padded:
                node.replace_input_with(index, self._copy(value, self._layout.whole.packed))
        self._mark(node.outputs[0])

    def run_padded(self, node: ir.Node) -> None:
        for index, value in enumerate(node.inputs):
            if value in self.packed:
                node.replace_input_with(index, self._copy(value, self._layout.whole.padded))

    def attend(self, node: ir.Node) -> None:
        """Attention and its copies go into one branch, so that a call that is not packed copies nothing."""
        op, (query, key, value, *mask) = self._editor.op, operands(node)
        has_packed_query = query in self.packed  # it may be the first token's alone

        def within(rows: Rows) -> ir.Value:
            inputs = [rows.padded(x) if x in self.packed else rows.part_of(x, 1) for x in (query, key, value)]
            attended = op("Attention", *inputs, *(rows.part_of(addend, 2, 3) for addend in mask), **node.attributes)
            return rows.packed(attended) if has_packed_query else attended

        def in_parts() -> ir.Value:
            return op("Concat", *map(within, self._layout.parts), axis=1 if has_packed_query else 0)

        result = self._choose(in_parts, lambda: op("Attention", *node.inputs, **node.attributes), PACKED_ATTENTION)
        self._editor.replace(name_of(node.outputs[0]), result)
        if has_packed_query:
            self._mark(result)

    def _mark(self, value: ir.Value) -> None:
        self.packed.add(value)
        if value.shape:
            value.shape = ir.Shape(["packed_rows", "packed_length", value.shape[-1]])

    def _copy(self, value: ir.Value, change: Callable[[ir.Value], ir.Value]) -> ir.Value:
        if value not in self.copies:
            self.copies[value] = self._choose(lambda: change(value), lambda: self._editor.op("Identity", value), "copy")
        return self.copies[value]

    def _choose(self, if_packed: Callable[[], ir.Value], otherwise: Callable[[], ir.Value], name: str) -> ir.Value:
        return self._layout.choose(lambda: [if_packed()], lambda: [otherwise()], name, ir.DataType.FLOAT)[0]


def wrapped_attention(node: ir.Node) -> ir.Node | None:
    """The Attention node that this one wraps, if it is such a choice between packed and padded."""
    branch = node.attributes["else_branch"].as_graph() if node.op_type == "If" else None
    return branch[0] if branch is not None and branch.name == PACKED_ATTENTION else None
