"""Build the symmetric QDQ variant that TensorRT turns into an int8 engine."""

from pathlib import Path
from types import SimpleNamespace

from flows.job import Built, Job
from flows.quantize.options import QuantizeOptions


def build_qdq(onnx: Path, folder: Path, job: Job, options: QuantizeOptions) -> Built:
    from onnxruntime.quantization import quantize_static

    folder.mkdir(parents=True, exist_ok=True)
    model, samples, kinds = folder / "model.onnx", iter(job.calibration), ["MatMul", "Gemm", "Conv"]
    extra = {
        "ActivationSymmetric": True,
        "QuantizeBias": False,
        "MatMulConstBOnly": True,
        "OpTypesToExcludeOutputQuantization": kinds,
    }
    reader = SimpleNamespace(get_next=lambda: next(samples, None))
    quantize_static(onnx, model, reader, op_types_to_quantize=kinds, per_channel=True, extra_options=extra)
    return Built(model, {"recipe": "qdq"})
