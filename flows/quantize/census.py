"""Count the matrix products that really run as integers, from ONNX Runtime's own record of a run."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path

import onnxruntime as ort

from registry.manifest import CPU
from registry.providers import Target
from registry.session import session_options
from registry.tensors import Feeds

_INTEGER = {"MatMulIntegerToFloat", "DynamicQuantizeMatMul", "MatMulInteger", "QLinearMatMul", "QGemm", "MatMulNBits"}
_KINDS = {
    "integer_matmuls": _INTEGER,
    "float_matmuls": {"MatMul", "FusedMatMul", "Gemm", "FusedGemm"},
    "integer_convolutions": {"QLinearConv", "ConvInteger"},
    "float_convolutions": {"Conv", "FusedConv"},
    "float_attentions": {"Attention", "MultiHeadAttention"},
}


def count_kernels(model: Path, config: Mapping[str, str], feeds: Feeds, threads: int) -> dict[str, int]:
    options = session_options(Target(), threads, config, arena=True)
    with tempfile.TemporaryDirectory(prefix="ortship-") as folder:
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "run"))
        session = ort.InferenceSession(str(model), options, providers=[CPU])
        session.run(None, feeds)
        events = json.loads(Path(session.end_profiling()).read_text(encoding="utf-8"), strict=False)
    kernels = [event["args"]["op_name"] for event in events if event["name"].endswith("_kernel_time")]
    counts = {kind: sum(kernel in names for kernel in kernels) for kind, names in _KINDS.items()}
    return {kind: count for kind, count in counts.items() if count or kind == "integer_matmuls"}
