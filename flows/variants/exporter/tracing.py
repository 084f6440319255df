"""Run one of torch's two exporters."""

import contextlib
import logging
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO
from unittest import mock

import onnx_ir as ir
import torch

from flows.graph import onnx_files
from flows.job import Job
from flows.prepare.axes import BATCH, axes_of, named_dims
from flows.prepare.flat import Flat
from flows.prepare.isolation import plain_torch, working_copy
from flows.variants.exporter.guards import Findings, Guarded, attach_guards
from flows.variants.exporter.replacements import standing_in
from flows.variants.exporter.weights import attach_weights, weights_set_aside

_TORCH_LOGGERS = ("torch", "torch.onnx", "torch.export", "torch._dynamo", "torch.fx", "torch._subclasses")
_NOISY = (*_TORCH_LOGGERS, "onnxscript", "onnx_ir")


@contextlib.contextmanager
def trace(job: Job, exporter: str, opset: int, scratch: Path, findings: Findings) -> Iterator[ir.Model]:
    """Yield the graph, and add what tracing fixed to `findings`. The weights last only for the block."""
    flat = working_copy(job.module, share_weights=True)  # type: ignore[arg-type]  # tracing leaves values in caches
    assert isinstance(flat, Flat)
    shared = {
        "opset_version": opset,
        "input_names": [spec.name for spec in job.signature.inputs],
        "output_names": [spec.name for spec in job.signature.outputs],
    }
    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder, quiet():
        path = Path(folder, "model.onnx")
        with plain_torch(), standing_in(sizes_vary=bool(job.signature.axes.keys() - {BATCH})):
            if exporter == "dynamo":
                model = _dynamo(flat, job, shared)
            else:
                model = _torchscript(Guarded(flat, findings), job, shared, path)
        yield model


def _torchscript(guarded: Guarded, job: Job, shared: Mapping[str, Any], path: Path) -> ir.Model:
    specs = (*job.signature.inputs, *job.signature.outputs)
    axes = {spec.name: named_dims(spec) for spec in specs}
    tensors = guarded.flat.tensors(job.trace)
    scripted = any(isinstance(part, torch.jit.ScriptModule) for part in guarded.modules())
    module = torch.jit.trace(guarded, tensors, check_trace=False) if scripted else guarded
    with weights_set_aside() as weights:
        torch.onnx.export(module, tensors, str(path), dynamo=False, dynamic_axes=axes, **shared)
    model = onnx_files.load(path)
    attach_weights(model.graph, weights)
    attach_guards(model, guarded.findings.guarded_at)
    return model


def _dynamo(flat: Flat, job: Job, shared: Mapping[str, Any]) -> ir.Model:
    shapes = tuple(dict.fromkeys(dims, torch.export.Dim.AUTO) for dims in axes_of(job.signature).values())
    tensors = flat.tensors(job.trace)
    # It refuses a branch on a value. By default it would take an assertion, and then leave it out of the graph.
    with torch._dynamo.config.patch(rewrite_assert_with_torch_assert=False):
        program = torch.onnx.export(
            flat, tensors, dynamo=True, dynamic_shapes=(shapes,), optimize=False, verbose=False, **shared
        )
    assert program is not None
    return program.model


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silence the exporters. They print pages of advice, and whole graphs on failure."""
    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, _NOISY):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        stack.enter_context(mock.patch.object(torch._C, "_jit_onnx_log", create=True))
        muted = stack.enter_context(contextlib.closing(_Muted(sys.stderr)))
        stack.enter_context(contextlib.redirect_stderr(muted))  # type: ignore[type-var]
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        yield


class _Muted:
    """A stream that drops what this thread writes until it is closed, and passes on everything else."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.thread: int | None = threading.get_ident()

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self.thread else self.stream.write(text)

    def close(self) -> None:
        self.thread = None  # a log handler made meanwhile keeps this stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)
