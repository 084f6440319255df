"""Read what an ONNX file refers to, straight from its protobuf encoding: no onnx package, and weights are skipped."""

import contextlib
import mmap
import posixpath
from collections.abc import Iterator
from pathlib import Path

from registry.bundle.manifest import check_bundle_path
from registry.bundle.signature import ANY_RANK, Signature, TensorSpec
from registry.errors import BundleError

Buffer = mmap.mmap | bytes
ByteRange = tuple[int, int]

# From onnx.proto: the fields, by number, through which each message can reach a tensor.
_CHILDREN: dict[str, dict[int, str]] = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {},
}
_MAX_DEPTH = 100
_SMALL_MESSAGE = 2**16
_DTYPES = {1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool"}
_DTYPES |= {10: "float16", 11: "float64", 12: "uint32", 13: "uint64"}


def side_files(root: Path, model: str) -> set[str]:
    """The paths, from the bundle's root, of the files that ONNX Runtime would open beside `model`."""
    with _mapped(root, model) as data:
        references = set(_references(data, (0, len(data)), "model", 0))
    for reference in references:
        try:
            check_bundle_path(reference.removeprefix("./"))
        except ValueError:
            raise BundleError(f"{model} refers to {reference[:200]!r}, which is not a plain path beside it.") from None
    return {posixpath.join(posixpath.dirname(model), reference.removeprefix("./")) for reference in references}


def read_signature(root: Path, model: str) -> Signature:
    with _mapped(root, model) as data:
        graph = _first(data, (0, len(data)), 7)
        weights = {_text(data, _first(data, tensor, 8)) for tensor in _spans(data, graph, 5)}
        inputs = [_spec(data, value) for value in _spans(data, graph, 11)]
        outputs = [_spec(data, value) for value in _spans(data, graph, 12)]
    return Signature(inputs=tuple(spec for spec in inputs if spec.name not in weights), outputs=tuple(outputs))


@contextlib.contextmanager
def _mapped(root: Path, model: str) -> Iterator[Buffer]:
    try:
        if model.lower().endswith(".ort"):
            raise ValueError("ONNX Runtime would read it in its own format")
        with (root / model).open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield data
    except (IndexError, ValueError) as error:
        raise BundleError(f"{model} is not an ONNX file ({error}). Export again.") from None


def _references(data: Buffer, span: ByteRange, message: str, depth: int) -> Iterator[str]:
    if depth > _MAX_DEPTH:
        raise ValueError("it is nested too deeply")
    start, end = span
    if end - start < _SMALL_MESSAGE and all(data.find(key, start, end) < 0 for key in (b"location", b"ep_cache")):
        return
    if message == "tensor":
        for entry in _spans(data, span, 13):
            if "location" in _texts(data, entry, 1):
                yield from _texts(data, entry, 2) or [""]
    if message == "node":
        yield from _engine_files(data, span)
    for number, value in _fields(data, span):
        if isinstance(value, tuple) and number in _CHILDREN[message]:
            yield from _references(data, value, _CHILDREN[message][number], depth + 1)


def _engine_files(data: Buffer, node: ByteRange) -> Iterator[str]:
    """An EPContext node names a compiled engine by path, unless it embeds it."""
    attributes = [(_texts(data, attribute, 1), attribute) for attribute in _spans(data, node, 5)]
    modes = [_integer(data, attribute, 3) for names, attribute in attributes if "embed_mode" in names]
    if not all(mode == 1 for mode in modes):
        for names, attribute in attributes:
            if "ep_cache_context" in names:
                yield from _texts(data, attribute, 4)


def _spec(data: Buffer, value: ByteRange) -> TensorSpec:
    """With no stated shape ONNX Runtime takes any rank. Strings, sequences and maps get the dtype "object"."""
    tensor = _first(data, _first(data, value, 2), 1)
    dimensions = _spans(data, _first(data, tensor, 2), 1)
    shape = tuple(_size(data, dimension) for dimension in dimensions) if _spans(data, tensor, 2) else ANY_RANK
    dtype = _DTYPES.get(_integer(data, tensor, 1) or 0, "object")
    return TensorSpec(name=_text(data, _first(data, value, 1)), dtype=dtype, shape=shape)


def _size(data: Buffer, dimension: ByteRange) -> int | str:
    size = _integer(data, dimension, 1)
    return size if size is not None and size < 2**63 else _text(data, _first(data, dimension, 2)) or "?"


def _spans(data: Buffer, span: ByteRange, field: int) -> list[ByteRange]:
    return [value for number, value in _fields(data, span) if number == field and isinstance(value, tuple)]


def _first(data: Buffer, span: ByteRange, field: int) -> ByteRange:
    return next(iter(_spans(data, span, field)), (0, 0))


def _integer(data: Buffer, span: ByteRange, field: int) -> int | None:
    values = [value for number, value in _fields(data, span) if number == field and isinstance(value, int)]
    return values[-1] if values else None


def _texts(data: Buffer, span: ByteRange, field: int) -> list[str]:
    return [_text(data, value) for value in _spans(data, span, field)]


def _text(data: Buffer, span: ByteRange) -> str:
    return data[span[0] : min(span[1], span[0] + 4096)].decode(errors="replace")


def _fields(data: Buffer, span: ByteRange) -> Iterator[tuple[int, int | ByteRange]]:
    position, end = span
    while position < end:
        key, position = _varint(data, position)
        if key >= 2**32:  # protobuf would wrap it round to another field
            raise ValueError("a field number is out of range")
        value: int | ByteRange
        match key & 7:
            case 0:
                value, position = _varint(data, position)
            case 2:
                length, position = _varint(data, position)
                value, position = (position, position + length), position + length
            case 1 | 5:
                value, position = 0, position + (8 if key & 7 == 1 else 4)
            case _:
                raise ValueError("a field has an unknown encoding")
        if position > end:
            raise ValueError("it is cut short")
        yield key >> 3, value


def _varint(data: Buffer, position: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError("a number is too long or cut short")
