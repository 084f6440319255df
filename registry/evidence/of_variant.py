"""The evidence of a whole variant: that of each graph, and that of the task's answers through them all."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from registry.bundle.evidence import Evidence, Latency, Parity
from registry.bundle.golden import Case
from registry.bundle.manifest import Variant
from registry.devices.session import OutsideProfileError, Session
from registry.errors import GateError, RegistryError
from registry.evidence.evaluation import Evaluation
from registry.evidence.gates import Gate
from registry.evidence.of_graph import measure_graph
from registry.faults import raise_if_host_fault
from registry.tasks.limits import PARITY_FIGURES
from registry.tasks.runner import GraphRunner, Runner
from registry.tasks.task import OpenVariant

EACH_GRAPH = "one call of each graph"


def measure_variant(root: Path, variant: Variant, sessions: Mapping[str, Session], evaluation: Evaluation) -> Evidence:
    manifest, first = evaluation.manifest, next(iter(sessions.values()))
    by_graph = {}
    for graph, session in sessions.items():
        gate = Gate.of(manifest, variant, session.provider, graph)
        by_graph[graph] = measure_graph(graph, session.run, session.provider, session.host, evaluation, gate)
    evidence = combined(by_graph)
    if evidence.parity is None:
        return evidence
    gate = Gate.of(manifest, variant, first.provider)
    opened = open_variant(root, variant.replace(evidence=(evidence,)), sessions, evaluation, gate)
    try:
        if manifest.cases:
            evidence = _with_answers(evidence, opened, gate)
        metrics = evaluation.score_task(opened.runner)
    except RegistryError as error:
        raise_if_host_fault(error)
        return with_reasons(evidence, [str(error)[:400]])
    evidence = evidence.replace(metrics=evidence.metrics | metrics)
    return with_reasons(evidence, gate.judge_metrics(metrics, evaluation.baseline))


def open_variant(
    root: Path, variant: Variant, sessions: Mapping[str, Session], evaluation: Evaluation, gate: Gate
) -> OpenVariant:
    graphs = {}
    for name, session in sessions.items():
        signature = session.target.narrowed(evaluation.manifest.graphs[name].signature)
        graphs[name] = GraphRunner(
            session.run,
            signature,
            bind=session.bind,
            only_values=variant.parts[name].only_values,
            batch_dependent=variant.is_batch_dependent(name),
            packs_tokens=variant.parts[name].packs_tokens,
        )
    runner = Runner(graphs, evaluation.tokenizer, evaluation.manifest.task_options | variant.task_options)
    return OpenVariant(root, variant, gate.tolerance, sessions, runner, evaluation.golden.cases)


def answer_cases(gate: Gate, runner: Runner, cases: Sequence[Case]) -> tuple[list[Case], list[Any], float]:
    """The cases that lie within an engine's profile, the answers to them, and the slowest's milliseconds."""
    answered, answers, slowest = [], [], 0.0
    for case in cases:
        start = time.perf_counter()
        try:
            answers += gate.task.answer(runner, [case.item])
        except OutsideProfileError:
            continue
        answered.append(case)
        slowest = max(slowest, (time.perf_counter() - start) * 1000)
    return answered, answers, slowest


def combined(by_graph: Mapping[str, Evidence]) -> Evidence:
    """The only graph's evidence, or the worst figures and the summed times of several."""
    first, *others = by_graph.values()
    if not others:
        return first
    reasons: list[str] = []
    metrics: dict[str, float] = {}
    for graph, evidence in by_graph.items():
        reasons += [f"{graph}: {reason}" for reason in evidence.reasons]
        metrics |= evidence.metrics
    whole = Evidence(
        provider=first.provider,
        status=first.status if first.status == "unverified" else "passed",
        parity=_worst([evidence.parity for evidence in by_graph.values()]),
        latency=_summed([evidence.latency for evidence in by_graph.values()]),
        metrics=metrics,
        graphs=dict(by_graph),
        host=first.host,
        measured_at=first.measured_at,
    )
    return with_reasons(whole, reasons)


def with_reasons(evidence: Evidence, reasons: Sequence[str]) -> Evidence:
    return evidence.replace(status="failed", reasons=(*evidence.reasons, *reasons)) if reasons else evidence


def _with_answers(evidence: Evidence, opened: OpenVariant, gate: Gate) -> Evidence:
    cases, answers, slowest = answer_cases(gate, opened.runner, opened.cases)
    if not cases:
        raise GateError("there is no golden case that it takes, so its answers were not compared")
    verdict = gate.judge_cases(cases, answers)
    evidence = with_reasons(evidence, verdict.reasons).replace(agreement=verdict.agreement, answer_ms=slowest)
    own = gate.task.own_evidence.measure(replace(opened, cases=cases), answers, evidence.status == "passed")
    return evidence.replace(**own)


def _worst(found: Sequence[Parity | None]) -> Parity | None:
    if None in found:
        return None
    worst = {}
    for name, figure in PARITY_FIGURES.items():
        values = [getattr(parity, name) for parity in found]
        worst[name] = min(values) if figure.higher_is_better else max(values)
    return Parity(**worst)


def _summed(found: Sequence[Latency | None]) -> Latency | None:
    latencies = [latency for latency in found if latency]
    if len(latencies) < len(found):
        return None
    return Latency(
        shape=EACH_GRAPH,
        p50_ms=sum(latency.p50_ms for latency in latencies),
        p95_ms=sum(latency.p95_ms for latency in latencies),
        runs=min(latency.runs for latency in latencies),
        unreliable=max(latency.unreliable for latency in latencies),
    )
