"""The audit: a share of the requests that a reduced variant answers runs again through the same version's `onnx`."""

import logging
import pickle
import random
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from registry.devices.hardware import describe_host
from registry.errors import RegistryError
from registry.evidence.audit import AuditEvidence
from registry.evidence.evaluation import now
from registry.evidence.from_servers import FORMAT
from registry.loading.model import Model
from registry.loading.more_exact import is_reduced, open_more_exact, open_reference
from registry.server.exchange import Call
from registry.server.judge import Judge
from registry.server.metrics import Metrics
from registry.server.reports import Report, Reporter
from registry.server.reruns import Allowance, Reruns, SampledCall
from registry.server.served import AuditStatus, Served
from registry.storage.reference import MANIFEST_TAG

log = logging.getLogger("ortship")

_MOST_ITEMS = 16  # of one request, so that a bulk request costs and counts little more than a small one
_QUIET_SECONDS = 600  # between two reports of one state
_RETRY_SECONDS = 60  # after a variant did not open


class _Findings:
    """What the audit of one variant has found. It outlives the model, until it has been reported."""

    def __init__(self, model: Model) -> None:
        self.status = AuditStatus("inconclusive", model.variant)
        self.report = Report(model.registered, self._evidence, _QUIET_SECONDS)
        self._pin, self._provider = model.registered.tags.get(MANIFEST_TAG), model.provider
        self._threads = model.threads

    def _evidence(self) -> AuditEvidence:
        status = self.status
        return AuditEvidence(
            format=FORMAT,
            manifest_sha256=self._pin,
            variant=status.variant,
            provider=self._provider,
            state=status.state,
            requests=status.requests,
            reason=status.reason or "",
            moved_to=status.moved_to,
            cpu=describe_host(self._threads).cpu,
            measured_at=now(),
        )


class _Subject:
    """The variant that is being audited."""

    def __init__(self, model: Model, memory: int) -> None:
        self.model, self.judge, self.findings = model, Judge(model, memory), _Findings(model)
        self.reference: Model | None = None
        self.retry_at = 0.0


class Audit:
    """A variant that fails is never served again while its version stays, so no caller can flip it back and forth."""

    def __init__(self, served: Served, share: float, allowance: Allowance, metrics: Metrics) -> None:
        self._served, self._share, self._memory = served, share, allowance.memory
        self._reporter = Reporter(served.uri, "audit")
        self._subject: _Subject | None = None
        self._moved_to: Model | None = None
        self._follow()
        run_share = 1 / served.current.model.threads  # the reference runs on one thread
        self._reruns = Reruns(
            f"The audit of {served.name}",
            replace(allowance, busy_share=share, run_share=run_share),
            self._examine,
            lambda outcome: metrics.audited.labels(served.name, outcome).inc(),
            self._tend,
        )
        self._reruns.start()

    def is_sampled(self, call: Call) -> bool:
        return random.random() < self._share and is_reduced(call.loaded.model)

    def offer(self, call: Call, answers: Sequence[Any], size: int, sources: tuple[int, ...]) -> None:
        """The very answers that the caller got are judged, with whatever the other rows of their batch did to them.

        There are none where the variant failed the call.
        """
        if len(answers) > _MOST_ITEMS:
            chosen = random.sample(range(len(answers)), _MOST_ITEMS)
            call = replace(call, items=[call.items[index] for index in chosen])
            answers = [answers[index] for index in chosen]
        self._reruns.offer(SampledCall(call, size + _size_of(answers), answers, sources))

    def close(self) -> None:
        self._reruns.close()
        self._reporter.send(everything=True)

    def _follow(self) -> None:
        """Start anew when another version or another variant serves."""
        model, subject = self._served.current.model, self._subject
        if subject is not None and subject.model is model:
            return
        if model is not self._moved_to:
            self._served.audits, self._moved_to = (), None
        self._subject = None
        if is_reduced(model):
            self._subject = _Subject(model, self._memory)
            self._reporter.reports.append(self._subject.findings.report)
            self._served.audits += (self._subject.findings.status,)

    def _tend(self) -> None:
        self._follow()
        subject = self._subject
        if subject is not None and time.monotonic() >= subject.retry_at:
            if subject.judge.state == "failing":
                self._move(subject)
            elif subject.reference is None:
                self._open_reference(subject)
        self._reporter.send()

    def _open_reference(self, subject: _Subject) -> None:
        try:
            subject.reference = open_reference(subject.model)
        except (RegistryError, OSError) as error:
            if not subject.retry_at:
                log.warning("%s is not audited, since its onnx variant did not open: %s", self._served.name, error)
            subject.retry_at = time.monotonic() + _RETRY_SECONDS
            self._update(subject, reason="the onnx variant did not open")
        else:
            subject.retry_at = 0.0
            self._update(subject, reason=None)

    def _examine(self, sampled: SampledCall) -> str:
        call, subject = sampled.call, self._subject
        if subject is None or subject.reference is None or subject.model is not call.loaded.model:
            return "skipped"
        [reference] = self._reruns.run(call, [subject.reference.runner])
        if reference.error is not None:
            return "skipped"
        judge, before = subject.judge, subject.findings.status
        judge.add(call, reference.answers, sampled.answers, sampled.sources, _size_of(reference.answers))
        if judge.requests == before.requests:
            return "skipped"
        self._update(subject, state=judge.state, requests=judge.requests, reason=judge.reason)
        subject.findings.report.changed(urgent=judge.state != before.state)
        if judge.state == "failing":
            subject.reference = None
            log.warning("%s: %s fails its audit: %s.", self._served.name, subject.model.variant, judge.reason)
        return "judged"

    def _move(self, subject: _Subject) -> None:
        name, old = self._served.name, subject.model
        try:
            new = open_more_exact(old)
        except (RegistryError, OSError) as error:
            subject.retry_at = time.monotonic() + _RETRY_SECONDS
            log.warning("%s: %s goes on serving, since no more exact variant opened: %s", name, old.variant, error)
            return
        self._moved_to = new
        self._served.move(old, new)
        self._update(subject, moved_to=new.variant)
        subject.findings.report.changed(urgent=True)
        log.warning("%s: moved from %s to %s of version %d.", name, old.variant, new.variant, new.version)

    def _update(self, subject: _Subject, **changes: Any) -> None:
        subject.findings.status = replace(subject.findings.status, **changes)
        if subject is self._subject:
            self._served.audits = (*self._served.audits[:-1], subject.findings.status)


def _size_of(answers: Sequence[Any]) -> int:
    """In bytes. Arrays are measured where they lie, and not copied."""
    buffers: list[pickle.PickleBuffer] = []
    size = len(pickle.dumps(answers, protocol=5, buffer_callback=buffers.append))
    return size + sum(buffer.raw().nbytes for buffer in buffers)
