import numpy as np
import onnx_ir as ir
import pytest

from flows.graph import onnx_files
from flows.graph.sessions import running
from registry.devices.session import open_session
from registry.errors import InputError

WEIGHT = np.arange(32 * 32, dtype=np.float32).reshape(32, 32)


def product():
    x, weight = ir.val("x", ir.DataType.FLOAT, [32, 32]), ir.val("w", const_value=ir.tensor(WEIGHT, name="w"))
    node = ir.node("MatMul", [x, weight], outputs=[ir.val("y", ir.DataType.FLOAT, [32, 32])])
    return ir.Model(
        ir.Graph([x], node.outputs, nodes=[node], initializers=[weight], opset_imports={"": 18}), ir_version=8
    )


def test_a_side_file_is_written_only_when_large_and_never_grows(tmp_path, monkeypatch):
    path, side_file = tmp_path / "model.onnx", tmp_path / "model.onnx.data"
    with monkeypatch.context() as patch:
        patch.setattr(onnx_files, "SIDE_FILE_BYTES", 1000)
        onnx_files.save(product(), path)
        onnx_files.save(onnx_files.load(path), path)
    assert side_file.stat().st_size == WEIGHT.nbytes
    onnx_files.save(onnx_files.load(path), path)
    assert not side_file.exists()
    assert np.array_equal(open_session(path).run({"x": np.eye(32, dtype=np.float32)})["y"], WEIGHT)


def test_weights_in_a_side_file_are_run_from_where_they_are(tmp_path):
    onnx_files.save(product(), tmp_path / "model.onnx", weights_apart=True)
    model = onnx_files.load(tmp_path / "model.onnx")
    with onnx_files.openable(model) as (_, folder):
        assert folder == tmp_path
    with running(model, 1, {}) as run:
        assert np.array_equal(run({"x": np.eye(32, dtype=np.float32)})["y"], WEIGHT)


@pytest.mark.parametrize(
    "data", [b"", b"version https://git-lfs", ir.to_proto(product()).SerializeToString()[:900]], ids=len
)
def test_what_is_not_onnx_is_refused(tmp_path, data):
    (tmp_path / "model.onnx").write_bytes(data)
    with pytest.raises(InputError, match="not an ONNX model"):
        onnx_files.load(tmp_path / "model.onnx")
