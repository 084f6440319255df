"""Figures and a tolerance give the reasons that a variant fails. No reasons means that it passes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from registry.bundle.evidence import Figures, Parity, Tolerance
from registry.bundle.golden import Case, Sample
from registry.bundle.manifest import Manifest, Variant
from registry.devices.providers import provider_entry
from registry.measuring import parity
from registry.tasks.limits import HALF, PARITY_FIGURES, TENSOR_LIMITS, Figure
from registry.tasks.runner import Options
from registry.tasks.table import task_or_tensors
from registry.tasks.task import Task
from registry.tensors import Feeds, Outputs

_MARGIN = 0.75  # the share of a limit past which an error is near it


@dataclass(frozen=True)
class Verdict:
    reasons: list[str]
    parity: Parity | None = None
    agreement: Figures | None = None
    by_kind: dict[str, Figures] = field(default_factory=dict)


@dataclass(frozen=True)
class Gate:
    """A tolerance, with the task whose figures it limits."""

    task: Task
    options: Options
    tolerance: Tolerance

    @classmethod
    def of(cls, manifest: Manifest, variant: Variant, provider: str, graph: str | None = None) -> "Gate":
        """The gate of one graph, or that of the answers.

        An engine that TensorRT builds at load multiplies in TF32, which has fp16's precision and no off switch.
        """
        tolerance = variant.parts[graph].tolerance if graph else variant.tolerance
        gate = cls(task_or_tensors(manifest), manifest.task_options, tolerance)
        return gate._as_loose_as_half() if variant.kind == "onnx" and provider_entry(provider).engines else gate

    @property
    def figures(self) -> dict[str, Figure]:
        return {**PARITY_FIGURES, **self.task.figures}

    @property
    def limits_answers(self) -> bool:
        return bool(self.tolerance.limits.keys() & self.task.figures.keys())

    def for_few_rows(self) -> "Gate":
        """Only the limits that every single row has met. Means, and centering on a mean, hold for the whole set."""
        return self._only([name for name, figure in self.figures.items() if figure.of_every_row])

    def for_one_kind(self) -> "Gate":
        """Only the means. The worst row is judged with the whole set, and a share of decisions needs its many rows."""
        return self._only([name for name, figure in self.figures.items() if figure.by_kind])

    def with_margin(self) -> "Gate":
        """Limits that leave room for another host's kernels. A distance from 1 goes with the square of an error."""
        tighter = {}
        for name, limit in self.tolerance.limits.items():
            is_floor = name in self.figures and self.figures[name].higher_is_better
            tighter[name] = 1 - (1 - limit) * _MARGIN**2 if is_floor else limit * _MARGIN
        return Gate(self.task, self.options, Tolerance(**tighter))

    def judge_calls(
        self, samples: Sequence[Sample], outputs: Sequence[Outputs], found: Parity | None = None
    ) -> Verdict:
        """Judge the samples together, and then each kind on its own, so that a mean cannot hide one."""
        verdict, gate = self.judge_together(samples, outputs, found), self.for_one_kind()
        if not gate.tolerance.limits:
            return verdict
        reasons, by_kind = list(verdict.reasons), {}
        for kind, indices in indices_by_kind(samples).items():
            own = gate.judge_together([samples[index] for index in indices], [outputs[index] for index in indices])
            reasons += [f"{reason} on {kind}" for reason in own.reasons]
            figures = dict(own.parity or ()) | dict(own.agreement or ())
            limited = {name: figures[name] for name in figures if name in gate.tolerance.limits}
            by_kind[kind] = Figures.model_validate(limited)
        return replace(verdict, reasons=reasons, by_kind=by_kind)

    def judge_together(
        self, samples: Sequence[Sample], outputs: Sequence[Outputs], found: Parity | None = None
    ) -> Verdict:
        """Parity, unless it is already `found`, and the answers where one call holds them whole."""
        found = found or parity.compare([sample.outputs for sample in samples], outputs)
        reasons = parity_failures(found, self.tolerance)
        if self.task.answers_in is None or not self.limits_answers:
            return Verdict(reasons, found)
        expected = self.answers_in(samples, [sample.outputs for sample in samples])
        answers = self._judge_answers(expected, self.answers_in(samples, outputs))
        return Verdict(reasons + answers.reasons, found, answers.agreement)

    def answers_in(self, samples: Sequence[Sample], outputs: Sequence[Feeds]) -> list[object]:
        assert self.task.answers_in is not None
        answers = []
        for sample, result in zip(samples, outputs, strict=True):
            judged = {name: result[name] for name in sample.outputs}
            answers += self.task.answers_in(self.options, sample.inputs, judged)
        return answers

    def judge_cases(self, cases: Sequence[Case], answers: Sequence[object]) -> Verdict:
        return self._judge_answers([case.answer for case in cases], answers)

    def judge_metrics(self, metrics: Mapping[str, float], baseline: Mapping[str, float]) -> list[str]:
        limit, reasons = self.tolerance.metric_drop, []
        for name, value in metrics.items():
            if limit is not None and name in baseline and not baseline[name] - value <= limit:
                reasons.append(f"{name} fell from {baseline[name]:.5g} to {value:.5g}, by more than {limit:g}")
        return reasons

    def _only(self, names: Sequence[str]) -> "Gate":
        kept = {name: limit for name, limit in self.tolerance.limits.items() if name in names}
        return Gate(self.task, self.options, Tolerance(**kept))

    def _judge_answers(self, expected: Sequence[object], got: Sequence[object]) -> Verdict:
        found = self.task.compare(expected, got)
        own = {name: value for name, value in found.items() if name in self.task.figures}
        return Verdict(_missed_limits(own, self.tolerance, self.task.figures), agreement=Figures.model_validate(own))

    def _as_loose_as_half(self) -> "Gate":
        own, looser = self.tolerance.limits, {}
        for name, limit in (self.task.limits(self.options).get(HALF, Tolerance()).limits).items():
            if name in own and name in self.task.figures:
                looser[name] = limit
        looser |= TENSOR_LIMITS[HALF].limits
        for name, limit in looser.items():
            loosest = min if self.figures[name].higher_is_better else max
            looser[name] = loosest(limit, own.get(name, limit))
        return Gate(self.task, self.options, self.tolerance.replace(**looser))


def indices_by_kind(samples: Sequence[Sample]) -> dict[str, list[int]]:
    by_kind: dict[str, list[int]] = {}
    for index, sample in enumerate(samples):
        if sample.kind:
            by_kind.setdefault(sample.kind, []).append(index)
    return dict(sorted(by_kind.items()))


def parity_failures(found: Parity, tolerance: Tolerance) -> list[str]:
    return _missed_limits(found.model_dump(), tolerance, PARITY_FIGURES)


def _missed_limits(found: Mapping[str, float], tolerance: Tolerance, described: Mapping[str, Figure]) -> list[str]:
    reasons = []
    for name, limit in tolerance.limits.items():
        if name not in described:
            continue
        figure, value = described[name], found.get(name)
        if value is None:
            reasons.append(f"{figure.label} could not be measured")
        elif figure.higher_is_better and not value >= limit:
            reasons.append(f"{figure.label} {value:.5f} is under {limit:g}")
        elif not figure.higher_is_better and not value <= limit:
            reasons.append(f"{figure.label} {value:.3g} is over {limit:g}")
    return reasons
