"""Build the int8 variant."""

from pathlib import Path

from flows.job import Built, Job
from flows.quantize.options import QuantizeOptions
from registry.manifest import Rollout, Tolerance


def build_int8(
    onnx: Path,
    folder: Path,
    job: Job,
    tolerance: Tolerance,
    options: QuantizeOptions,
    *,
    threads: int,
    rollout: Rollout | None = None,
) -> Built:
    from onnxruntime.quantization import quantize_dynamic

    folder.mkdir(parents=True, exist_ok=True)
    model = folder / "model.onnx"
    quantize_dynamic(onnx, model, op_types_to_quantize=["MatMul"], per_channel=True)
    return Built(model, {"recipe": "dynamic"}, session_config={"session.x64quantprecision": "1"})
