"""CPU sessions for a graph that is being built: to run it, to look at its inner tensors, and to time it."""

import contextlib
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

import onnx_ir as ir
import onnxruntime as ort

from flows.graph import onnx_files
from flows.graph.editor import Editor
from registry.bundle.evidence import CPU
from registry.devices.session import open_session, session_options
from registry.devices.target import Target
from registry.errors import HostError
from registry.measuring.timer import TIMING_CONFIG
from registry.tensors import Feeds, Run

_DISABLED = "optimization.disable_specified_optimizers"
# Left to itself, ONNX Runtime would quantize an fp32 convolution that lies between two integer ones.
# It also applies two fusions that can be slower than their parts on x86: SkipLayerNormalization by eight times.
LEAN_CONFIG: Mapping[str, str] = {_DISABLED: "WeightBiasQuantization;SkipLayerNormFusion;BiasGeluFusion"}
NO_PREPACKING: Mapping[str, str] = {"session.disable_prepacking": "1"}  # packing holds the weights a second time
_EVENT = re.compile(r'"dur" ?: ?(\d+).*?"name" ?: ?"(.*)_kernel_time".*"op_name" ?: ?"(\w+)"')
_INTEGER = {"MatMulIntegerToFloat", "DynamicQuantizeMatMul", "MatMulInteger", "QLinearMatMul", "QGemm", "MatMulNBits"}
_KINDS = {
    "integer_matmuls": _INTEGER,
    "float_matmuls": {"MatMul", "FusedMatMul", "Gemm", "FusedGemm"},
    "integer_convolutions": {"QLinearConv", "ConvInteger"},
    "float_convolutions": {"Conv", "FusedConv"},
    "integer_sums_and_pools": {"QLinearAdd", "QLinearGlobalAveragePool", "NhwcMaxPool"},
    "float_attentions": {"Attention", "MultiHeadAttention"},
}


@contextlib.contextmanager
def running(model: ir.Model, threads: int | None, config: Mapping[str, str]) -> Iterator[Run]:
    """Run a model that has no file yet. The session is freed when the block ends."""
    with onnx_files.openable(model) as (source, folder):
        sessions = [open_session(source, threads=threads, config=config, side_folder=folder)]
        try:
            yield lambda feeds: sessions[0].run(feeds)
        finally:
            sessions.clear()  # the caller's name for the callable outlives this block


def probing(model: ir.Model, names: Iterable[str], threads: int | None) -> contextlib.AbstractContextManager[Run]:
    """Like `running`, but the outputs are the inner tensors that are named."""
    editor = Editor(model)
    outputs = editor.model.graph.outputs
    outputs.clear()
    outputs.extend(editor.values[name] for name in dict.fromkeys(names))
    return running(editor.finish(), threads, NO_PREPACKING)


def inner_tensors(
    model: ir.Model, names: Collection[str], samples: Iterable[Feeds], threads: int | None
) -> Iterator[Feeds]:
    """The named tensors for each sample in turn. With no names, nothing runs."""
    if names:
        with probing(model, names, threads) as run:
            yield from map(run, samples)


def open_for_timing(model: Path, threads: int | None, config: Mapping[str, str]) -> Run:
    return open_session(model, threads=threads, config={**config, **TIMING_CONFIG}, shrink_arena=False).run


def count_kernels(model: Path, config: Mapping[str, str], feeds: Feeds, threads: int) -> dict[str, int]:
    kernels = [kernel for kernel, _ in profile_kernels(model, config, feeds, threads)]
    counts = {kind: sum(kernel in names for kernel in kernels) for kind, names in _KINDS.items()}
    return {kind: count for kind, count in counts.items() if count or kind == "integer_matmuls"}


def profile_kernels(
    model: Path, config: Mapping[str, str], feeds: Feeds, threads: int, runs: int = 1
) -> list[tuple[str, int]]:
    """The operator of every node that ran, with its best time in microseconds."""
    options = session_options(Target(), threads, config, arena=True)
    with tempfile.TemporaryDirectory(prefix="ortship-") as folder:
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "run"))
        session = ort.InferenceSession(str(model), options, providers=[CPU])
        for _ in range(runs):
            session.run(None, feeds)
        record = Path(session.end_profiling()).read_text(encoding="utf-8", errors="replace")
    if not record.rstrip().endswith("]"):  # ONNX Runtime does not check its writes
        raise HostError("This host failed: a profile could not be written whole")
    # The record quotes node names without escaping them, so it is not always JSON. It has one event a line.
    slowest_first = sorted(_EVENT.findall(record), key=lambda event: -int(event[0]))
    best = {node: (kernel, int(time)) for time, node, kernel in slowest_first}
    return list(best.values())
