"""Judge a variant's live answers beside those of `onnx`, by the task's `compare` and the variant's own limits."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from registry.evidence.gates import Gate
from registry.evidence.sequential import AuditState, SequentialTest, error_in
from registry.loading.model import Model
from registry.measuring import parity
from registry.measuring.parity import IncomparableError
from registry.server.exchange import Call
from registry.server.reruns import are_finite
from registry.tasks import tensors
from registry.tasks.task import Task

_POOLED = 40  # requests


@dataclass(frozen=True)
class _Compared:
    """Both sides' answers to one request. The request itself is not kept."""

    task: Task
    keywords: dict[str, Any]
    expected: Sequence[Any]
    got: Sequence[Any]
    size: int  # bytes
    is_broken: bool  # the variant failed, or gave NaN or infinity, and onnx did not
    figures: dict[str, float] = field(default_factory=dict)


class Judge:
    def __init__(self, model: Model, memory: int) -> None:
        """`memory` is how many bytes of the latest answers it may keep."""
        self._gate = Gate.of(model.manifest, model.manifest.variants[model.variant], model.provider)
        self._test = SequentialTest(_limits(model, self._gate), self._gate.figures)
        self._latest: deque[_Compared] = deque(maxlen=_POOLED)
        self._memory = memory
        self._missed = ""  # the limit that the latest set missed

    @property
    def state(self) -> AuditState:
        return self._test.state

    @property
    def reason(self) -> str | None:
        return self._missed if self.state == "failing" else None

    @property
    def requests(self) -> int:
        return self._test.requests

    def add(self, call: Call, expected: Sequence[Any], got: Sequence[Any], sources: tuple[int, ...], size: int) -> None:
        """`got` is empty where the variant failed the call. `size` is the bytes of one side's answers."""
        is_bare = call.task is tensors.TASK
        if not is_bare and not are_finite(call, expected):
            return
        is_broken = not (got and are_finite(call, got)) and are_finite(call, expected)
        got = got or expected
        task, rows = call.task, len(got)
        if is_bare:
            rows = max(len(np.atleast_1d(array)) for array in got[0].values()) or 1
            task, expected, got = self._from_tensors(call, expected, got)
        compared = _Compared(task, call.keywords, expected, got, 2 * size, is_broken)
        found = self._compare([compared])
        if found is None and self._compare([replace(compared, got=expected, is_broken=False)]) is None:
            return  # The reference is no good for this input.
        self._latest.append(replace(compared, figures=found or {}))
        while len(self._latest) > 1 and sum(kept.size for kept in self._latest) > self._memory:
            self._latest.popleft()
        self._test.add(found, rows, sources, self._in_a_set)

    def _from_tensors(self, call: Call, expected: Sequence[Any], got: Sequence[Any]) -> tuple[Task, Any, Any]:
        """Where a protocol ran the bare graph, its outputs may hold the answers that the limits are about."""
        task, options = self._gate.task, self._gate.options
        if task.answers_in is None or not self._gate.limits_answers:
            return tensors.TASK, expected, got
        [feeds] = call.items
        return task, task.answers_in(options, feeds, expected[0]), task.answers_in(options, feeds, got[0])

    def _compare(self, requests: Sequence[_Compared]) -> dict[str, float] | None:
        """The figures of these requests as one set. Returns None where their answers have no distance."""
        expected: list[Any] = []
        got: list[Any] = []
        for compared in requests:
            if compared.is_broken:
                return None
            expected += compared.expected
            got += compared.got
        task = requests[0].task
        try:
            if task is self._gate.task:
                return task.compare(expected, got)
            return parity.compare(expected, got).model_dump()
        except IncomparableError:
            return None

    def _in_a_set(self, name: str) -> float:
        """Compare the latest requests as one set, as the export did. See `SequentialTest.add`."""
        alike = [compared for compared in self._latest if _is_alike(compared, self._latest[-1])]
        found, figure = self._compare(alike), self._gate.figures[name]
        if found is None:
            self._missed = "it fails where onnx answers, or its answers hold NaN or infinity, or have another shape"
            return 1.0
        if name not in found or self._test.is_kept(name, found[name]):
            return 0.0
        side = "under" if figure.higher_is_better else "over"
        self._missed = f"{figure.label} {found[name]:.5g} is {side} {self._test.limits[name]:g}"
        errors = [error_in(figure, compared.figures[name]) for compared in alike if name in compared.figures]
        if figure.of_every_row or not sum(errors) > 0:
            return 1.0
        return error_in(figure, found[name]) * len(errors) / sum(errors)


def _is_alike(first: _Compared, second: _Compared) -> bool:
    if first.task is not second.task or first.keywords != second.keywords:
        return False
    # A call of bare graphs may run any few of them.
    return first.task is not tensors.TASK or first.expected[0].keys() == second.expected[0].keys()


def _limits(model: Model, gate: Gate) -> dict[str, float]:
    """The variant's limits. Where its graphs have different ones, a request may have run any, so the loosest holds."""
    manifest, limits = model.manifest, {}
    variant = manifest.variants[model.variant]
    of_graphs = [Gate.of(manifest, variant, model.provider, graph).tolerance.limits for graph in manifest.graphs]
    for name, limit in gate.tolerance.limits.items():
        if name in gate.task.figures and gate.task is not tensors.TASK:
            limits[name] = limit
        elif name in gate.figures and all(name in own for own in of_graphs):
            loosest = min if gate.figures[name].higher_is_better else max
            limits[name] = loosest(own[name] for own in of_graphs)
    return limits
