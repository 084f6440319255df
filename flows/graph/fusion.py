"""Fuse attention, rotations, activations and norms, where that leaves the outputs as they were."""

from collections.abc import Callable, Sequence

import onnx_ir as ir
from onnx import helper
from onnxscript import version_converter

from flows.graph.activations import fuse_activations
from flows.graph.attention import ATTENTION_OPSET, fuse_attention
from flows.graph.editor import opset_of
from flows.graph.key_masks import use_plain_masks
from flows.graph.norms import fuse_norms
from flows.graph.rotary import fuse_rotations
from flows.graph.sessions import LEAN_CONFIG, NO_PREPACKING, running
from flows.progress import log
from registry.bundle.golden import Sample
from registry.bundle.signature import Signature
from registry.errors import ExportError
from registry.faults import raise_if_host_fault
from registry.measuring.parity import compare
from registry.tensors import Feeds

_SAME_OUTPUTS = 1e-3  # relative L2: far above a reordered sum, far below a wrong rewrite
FIRST_CONVERTIBLE_OPSET = 18

Fused = tuple[ir.Model, dict[str, int]]  # a model, and how often each rewrite applied


def fuse(model: ir.Model, signature: Signature, trace: Feeds, samples: Sequence[Sample], threads: int) -> Fused:
    """Fuse a graph for the CPU, before it is quantized."""

    def rewrite(plain: ir.Model) -> Fused:
        counts = {}
        fused, counts["attention"] = fuse_attention(with_newer_opset(plain, ATTENTION_OPSET), trace, threads)
        fused = use_plain_masks(fused, signature, [trace], threads)
        if opset_of(fused) >= ATTENTION_OPSET:  # RotaryEmbedding needs opset 23 too
            fused, counts["rotation"] = fuse_rotations(fused, trace, threads)
        fused, counts["activation"] = fuse_activations(fused)
        fused, counts["norm"] = fuse_norms(fused, residuals=False)  # their operator is slow on a CPU
        return fused, counts

    return checked_rewrite("fusion", model, rewrite, samples, threads)


def checked_rewrite(
    name: str, model: ir.Model, rewrite: Callable[[ir.Model], Fused], samples: Sequence[Sample], threads: int
) -> Fused:
    """The rewritten model; or the model as it was, where the rewrite fails or changes the outputs."""
    try:
        rewritten, counts = rewrite(model)
        if rewritten is model:
            return model, {}
        with running(rewritten, threads, {**LEAN_CONFIG, **NO_PREPACKING}) as run:
            parity = compare([sample.outputs for sample in samples], [run(sample.inputs) for sample in samples])
        if parity.rel_l2_worst > _SAME_OUTPUTS:
            raise ExportError(f"it moved the outputs by {parity.rel_l2_worst:.2g}")
    except Exception as error:  # a rewrite of an unforeseen graph can raise anything, and the plain one still serves
        raise_if_host_fault(error)
        log.info("  it goes without %s, which does not suit this model: %s", name, str(error)[:200])
        return model, {}
    return rewritten, {kind: count for kind, count in counts.items() if count}


def with_newer_opset(model: ir.Model, opset: int) -> ir.Model:
    if FIRST_CONVERTIBLE_OPSET <= opset_of(model) < opset:
        model = model.clone()
        version_converter.convert_version(model, opset, fallback=False)
        model.ir_version = max(model.ir_version, helper.find_min_ir_version_for([helper.make_opsetid("", opset)]))
    return model
