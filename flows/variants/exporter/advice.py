"""Say why an export failed and what to do about it. Advice for another cause can lead to a wrong model."""

import contextlib
import re
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch.overrides import TorchFunctionMode

from flows.failures import explain, is_users_file
from flows.job import Job
from flows.prepare.axes import axes_of, sizes_of
from flows.prepare.rules import rounding_effect
from flows.variants.exporter import check
from flows.variants.exporter.check import Mismatch
from registry.errors import ExportError, InputError
from registry.tensors import Run

_SMALL = 1e-3  # relative L2: rounding and approximated operators reach this, and another computation is far above it
_MAGNIFIED = 0.05  # the most that is put down to rounding in a model that magnifies it
_OPERATOR = re.compile(r"\b(?:aten|prims|torchvision)(?:::|\.)(\w+)|\b(STFT)\b")
_GRAPH_TEXT = re.compile(
    r"\s*(\[Caused by the value|Failed to translate node|:? ?%\w+ ?:|Please (feel free|file|open)).*"
)

_ON_SIZES = (
    "The graph is right at the traced sizes and wrong at others: tracing keeps one side of a Python branch on a size, "
    "and the value of int(), len() or range(). Write that code with tensor operations or, if callers keep to one side, "
    "state `ranges` in the recipe that do"
)
_FOR_ONE_SIZE = (
    "The graph is right at the traced sizes and wrong at others, so the exporter wrote some step for those sizes "
    "alone. Write it with operators that follow the size or, if callers keep to sizes that work, state `ranges` in "
    "the recipe that do"
)
_ON_VALUES = (
    "The graph is wrong for other values of the same sizes: tracing keeps one side of a Python branch on a value, and "
    "the result of .item(), .tolist() or range(). Write that line with tensor operations, "
    "such as torch.where, or move it out of the module"
)
_MISTRANSLATED = (
    "An operator was translated wrongly, or behaves otherwise in ONNX on that input, as integer division of negative "
    "numbers does. Write that step with other operators, or try a later opset"
)
_AT_A_TIE = (
    "The module's own answer changes there when its input is rounded otherwise, as at a tie in argmax or topk or at a "
    "threshold. Return the scores and decide outside the model, or give samples with no ties"
)
_NO_OPERATOR = "Move that step out of the module, to run before or after the model, or write it with other operators"
_FOR_BUILT_IN = (
    "This model cannot be exported by name as it is. Try a later --opset, leave out any --exporter or, for text, give "
    "a lower --max-length. Otherwise it needs code of your own, with `ortship export-module`"
)
_WAYS_OUT = {
    "_pack_padded_sequence": "For a packed sequence, pass the lengths as a tensor and let torchscript export it",
    "double": "ONNX Runtime lacks many operators in float64, so compute in float32",
    "view_as_complex": "For complex numbers, keep the real and imaginary parts as two real tensors",
}


def is_rounding(job: Job, mismatch: Mismatch) -> bool:
    error = mismatch.rel_l2
    return error is not None and (error <= _SMALL or (error <= _MAGNIFIED and _is_unsteady(job, mismatch)))


def on_mismatch(run: Run, job: Job, mismatch: Mismatch, fixed_at: Sequence[str]) -> str:
    """What to do about a graph that differs from the module. `fixed_at` is where a tensor became a Python value."""
    if mismatch.rel_l2 is not None and is_rounding(job, mismatch):
        enough = "none" if "cosine" in mismatch.limit else f"{mismatch.enough:.1g}"
        return (
            "A difference this small is most likely rounding: the two runtimes add up in another order. "
            f"If you can accept it, pass --tolerance onnx.{mismatch.limit}={enough} (in Python, tolerances=)"
        )
    if job.is_built_in:
        return _FOR_BUILT_IN
    if mismatch.guarded:
        return _ON_VALUES + _on_packing(job, fixed_at)
    if _is_unsteady(job, mismatch):
        return _AT_A_TIE
    if check.differs(run, job, job.trace):
        return _MISTRANSLATED
    axes = axes_of(job.signature)
    same_sizes = sizes_of(axes, mismatch.feeds) == sizes_of(axes, job.trace)
    if same_sizes or check.differs_at_traced_sizes(run, job):
        return _ON_VALUES + _on_packing(job, fixed_at) if fixed_at else _MISTRANSLATED
    return _ON_SIZES + _on_packing(job, fixed_at) if fixed_at else _FOR_ONE_SIZE


def _on_packing(job: Job, fixed_at: Sequence[str]) -> str:
    line = _calls(job).get("_pack_padded_sequence")
    return f". Give pack_padded_sequence its lengths as a tensor, not as a list ({line})" if line in fixed_at else ""


def describe_error(job: Job, error: BaseException) -> str:
    """An exporter's error in one line, with none of torch's graph, and with the line that calls the operator."""
    causes = [error]
    while causes[-1].__cause__ is not None:
        causes.append(causes[-1].__cause__)
    if isinstance(causes[-1], ExportError):
        return str(causes[-1])
    text = _GRAPH_TEXT.sub("", explain(causes[-1])).rstrip(". ")
    named = [match for cause in causes[::-1] if (match := _OPERATOR.search(str(cause).partition("\n")[0]))]
    if not named:
        return text
    operator = (named[0][1] or named[0][2]).lower().strip("_")
    calls = _calls(job)
    called = sorted((name for name in calls if _are_akin(name.strip("_"), operator)), key=lambda name: name != operator)
    return f"{text}; {called[0]} is called at {calls[called[0]]}" if called else text


def later_opset(problems: Sequence[str]) -> int | None:
    """The opset in which torchscript says that an operator was added."""
    found = re.search(r"operator was added in version (\d+)", " ".join(problems))
    return int(found[1]) if found else None


def on_no_graph(job: Job) -> str:
    """What to do where no exporter wrote a graph that opens."""
    if job.is_built_in:
        return _FOR_BUILT_IN
    calls = _calls(job)
    return ". ".join([_NO_OPERATOR, *(f"{way} ({calls[name]})" for name, way in _WAYS_OUT.items() if name in calls)])


def on_other_paths(job: Job) -> str:
    return "" if job.is_built_in else " To serve it, write that code with tensor operations, such as torch.where."


def _is_unsteady(job: Job, mismatch: Mismatch) -> bool:
    if mismatch.rel_l2 is None:
        return False
    return mismatch.rel_l2 <= 10 * rounding_effect(job.reference, mismatch.feeds, job.reference(mismatch.feeds))


def _are_akin(function: str, operator: str) -> bool:
    """An exporter may name what a function is made of, such as linalg_eigh for linalg_eigvalsh."""
    return function == operator or (len(operator) > 8 and function[:8] == operator[:8])


def _calls(job: Job) -> dict[str, str]:
    """Each torch function that the module calls, with the user's line that first does."""
    with _CallLines() as calls, contextlib.suppress(InputError):
        job.reference(job.trace)
    return calls.lines


class _CallLines(TorchFunctionMode):
    def __init__(self) -> None:
        self.lines: dict[str, str] = {}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name not in self.lines:
            stack = traceback.extract_stack()
            entered = max((index for index, frame in enumerate(stack) if frame.name == "leaves"), default=len(stack))
            frames = [frame for frame in stack[entered:] if is_users_file(frame.filename)]
            if frames:
                self.lines[name] = f"{Path(frames[-1].filename).name}, line {frames[-1].lineno}"
        return func(*args, **(kwargs or {}))
