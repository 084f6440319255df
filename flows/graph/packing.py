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
from registry.bundle.golden import Sample
from registry.bundle.signature import Signature
from registry.errors import RegistryError
from registry.faults import raise_if_host_fault
from registry.tensors import MASK, Array, Feeds

PACKED_ATTENTION = "packed_attention"  # names the count of this rewrite, and the branches around each Attention
_LEAST_PADDING = 0.04  # of a call's positions; with less, the copies around attention cost more than packing saves
_MOST_COPIES = 4  # outside attention, where every call pays for them; a model that rotates its heads needs far more
_SHORTEST_PROBE = 4  # positions, so that each way of padding differs from the others
_END = np.iinfo(np.int64).max


def pack_tokens(model: ir.Model, signature: Signature, trace: Feeds, samples: Sequence[Sample], threads: int) -> Fused:
    """The rewritten model and its count of Attention nodes; or the model as it was, where an output would change."""
    if not nodes_of(model, "Attention") or not _pools_its_tokens(signature) or trace[MASK].shape[1] < _SHORTEST_PROBE:
        return model, {}
    try:
        padded, by_token = _probe(model, signature, trace, threads)
    except RegistryError as error:  # a model need not take these masks
        raise_if_host_fault(error)
        return model, {}
    return checked_rewrite(model, lambda plain: _pack(plain, by_token), [*padded, *samples], threads)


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
    """A packed tensor is [1, tokens, channels] in a call that has enough padding, and as it was in any other."""

    def __init__(self, editor: Editor) -> None:
        self.packed: set[ir.Value] = set()
        self.copies: dict[ir.Value, ir.Value] = {}  # a tensor's other form, packed or padded
        self._editor = editor
        self._packs, self._places, self._rows = _layout(editor, editor.values[MASK])

    def run_packed(self, node: ir.Node) -> None:
        padded = set(_token_inputs(node)) - self.packed
        for index, value in enumerate(node.inputs):
            if value in padded:
                node.replace_input_with(index, self._copy(value, self._gather))
        self._mark(node.outputs[0])

    def run_padded(self, node: ir.Node) -> None:
        for index, value in enumerate(node.inputs):
            if value in self.packed:
                node.replace_input_with(index, self._copy(value, self._restore))

    def attend(self, node: ir.Node) -> None:
        """Attention and its copies go into one branch, so that a call that is not packed copies nothing."""
        op = self._editor.op
        has_packed_query = node.inputs[0] in self.packed  # it may be the first token's alone

        def with_padding() -> ir.Value:
            inputs = [self._restore(value) if value in self.packed else value for value in node.inputs]
            attended = op("Attention", *inputs, **node.attributes)
            return self._gather(attended) if has_packed_query else attended

        def as_it_was() -> ir.Value:
            return op("Attention", *node.inputs, **node.attributes)

        result = self._choose(with_padding, as_it_was, PACKED_ATTENTION)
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

    def _gather(self, padded: ir.Value) -> ir.Value:
        return self._editor.op("GatherND", padded, self._places)

    def _restore(self, packed: ir.Value) -> ir.Value:
        return self._editor.op("Gather", self._editor.op("Squeeze", packed, np.array([0])), self._rows)

    def _choose(self, if_packed: Callable[[], ir.Value], otherwise: Callable[[], ir.Value], name: str) -> ir.Value:
        branches = {"then_branch": self._branch(if_packed, name), "else_branch": self._branch(otherwise, name)}
        result = self._editor.op("If", self._packs, **branches)
        result.dtype = ir.DataType.FLOAT
        return result

    def _branch(self, write: Callable[[], ir.Value], name: str) -> ir.Graph:
        """The nodes that `write` adds, moved into a graph of their own."""
        graph = self._editor.model.graph
        before = len(graph)
        result = write()
        result.dtype = ir.DataType.FLOAT
        nodes = list(graph)[before:]
        graph.remove(nodes)
        return ir.Graph([], [result], nodes=nodes, name=name)


def _layout(editor: Editor, mask: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Whether to pack this call; the row and position of each token that is kept; and each position's packed index.

    A row keeps its first position, which a head may read whatever the mask says. Padding comes back as a copy of
    the token before it, so no row ever sees another's values. An empty row keeps all, since it may attend to all.
    """
    op, length_axis = editor.op, np.array([1])
    attended = op("Cast", op("Cast", mask, to=ir.DataType.BOOL), to=ir.DataType.FLOAT)
    packs = op("Less", op("ReduceMean", attended, keepdims=0), np.float32(1 - _LEAST_PADDING))
    kept = op("Equal", attended, op("ReduceMax", attended, length_axis))
    after_first = op("Slice", kept, np.array([1]), np.array([_END]), length_axis)
    kept = op("Pad", op("Cast", after_first, to=ir.DataType.INT64), np.array([0, 1, 0, 0]), np.int64(1))
    places = op("Unsqueeze", op("Transpose", op("NonZero", kept)), np.array([0]))
    counts = op("CumSum", op("Reshape", kept, np.array([-1])), np.int64(0))
    return packs, places, op("Reshape", op("Sub", counts, np.int64(1)), op("Shape", mask))


def wrapped_attention(node: ir.Node) -> ir.Node | None:
    """The Attention node that this one wraps, if it is such a choice between packed and padded."""
    branch = node.attributes["else_branch"].as_graph() if node.op_type == "If" else None
    return branch[0] if branch is not None and branch.name == PACKED_ATTENTION else None
