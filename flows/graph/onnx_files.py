"""Read and write ONNX files for every step that rewrites a graph. Needs no torch."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir
from google.protobuf.message import DecodeError

from registry.errors import InputError

# Protobuf stops at 2 GiB, and long before that a mapped side file needs far less memory than a parsed one.
SIDE_FILE_BYTES = 512 * 2**20
_QUICKER_APART_BYTES = 16 * 2**20  # a side file is written and opened in a quarter of the time
_KEPT_INLINE_BYTES = 1024  # shape inference reads small tensors, and cannot read them from a side file


def load(path: Path) -> ir.Model:
    """Weights in a side file are mapped on demand, so that file must outlive the model."""
    try:
        model = ir.load(path, format="protobuf")
    except (DecodeError, ir.serde.SerdeError) as error:
        raise InputError(f"{path} is not an ONNX model, or is truncated ({error}). Save or copy it again.") from None
    if not model.graph.outputs:
        raise InputError(f"{path} is not an ONNX model: it holds no graph. Save or copy it again.")
    return model


def save(model: ir.Model, path: Path, *, weights_apart: bool = False) -> None:
    """Write one self-contained file, with its weights in `<name>.data` only where they are large or that is asked."""
    path.parent.mkdir(parents=True, exist_ok=True)
    side_file = _side_file(path)
    if weights_apart or weight_bytes(model) > SIDE_FILE_BYTES:
        ir.save(
            model,
            path,
            format="protobuf",
            external_data=side_file.name,
            size_threshold_bytes=_KEPT_INLINE_BYTES,
            alignment=65536,  # lets every operating system map the large tensors
            convert_attributes=True,
        )
    else:
        ir.save(ir.external_data.load_to_model(model), path, format="protobuf")
        side_file.unlink(missing_ok=True)


def save_for_now(model: ir.Model, path: Path) -> None:
    """Write a file that is not shipped, in whichever form is quicker."""
    save(model, path, weights_apart=weight_bytes(model) > _QUICKER_APART_BYTES)


@contextlib.contextmanager
def openable(model: ir.Model) -> Iterator[tuple[Path | bytes, Path]]:
    """Yield the model for ONNX Runtime, and the folder of its side file. Weights that are in one are not copied."""
    folders, held = set(), 0
    for tensor in tensors(model):
        if isinstance(tensor, ir.ExternalTensor):
            folders.add(Path(tensor.base_dir).absolute())
        elif tensor.dtype != ir.DataType.STRING:
            held += tensor.nbytes
    if len(folders) == 1 and held <= _QUICKER_APART_BYTES:
        yield ir.to_proto(model).SerializeToString(), folders.pop()
        return
    with tempfile.TemporaryDirectory(prefix="ortship-", ignore_cleanup_errors=True) as folder:
        save_for_now(model, Path(folder, "model.onnx"))
        yield Path(folder, "model.onnx"), Path(folder)


def weight_bytes(model: ir.Model) -> int:
    return sum(tensor.nbytes for tensor in tensors(model) if tensor.dtype != ir.DataType.STRING)


def tensors(model: ir.Model) -> list[ir.TensorProtocol]:
    """Every stored tensor: initializers and constants, subgraphs included."""
    found = []
    for graph in model.graphs():
        found += [value.const_value for value in graph.initializers.values() if value.const_value is not None]
    for node in model.graph.all_nodes():
        found += [item.value for item in node.attributes.values() if item.type == ir.AttributeType.TENSOR]
    return found


def has_side_file(path: Path) -> bool:
    return _side_file(path).exists()


def _side_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")
