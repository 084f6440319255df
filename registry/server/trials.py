"""What a server tries on live traffic: the audit of each model, its canary and its shadow."""

import functools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from starlette.responses import Response

from registry.errors import InputError
from registry.faults import is_host_fault
from registry.server.audit import Audit
from registry.server.canary import Canary, Pairing
from registry.server.candidate import NOT_FINITE
from registry.server.exchange import Call, HttpError, Request
from registry.server.metrics import Metrics
from registry.server.reruns import Allowance
from registry.server.served import Served
from registry.server.shadow import Shadow
from registry.server.trial_options import TrialOptions

CALLER_HEADER = b"x-ortship-caller"
_NOT_FINITE_STATUS = 422


@dataclass(slots=True)
class Plan:
    """What is tried on one request."""

    call: Call  # the holder's
    size: int  # the bytes of its body
    sources: tuple[int, ...] = ()  # where it is audited: hashes of its caller and of its body
    pairing: Pairing | None = None  # where it goes to a canary
    instead: Call | None = None  # the canary's
    failure: str | None = None  # the kind of the canary's error


class Trials:
    def __init__(self, models: Mapping[str, Served], allowance: Allowance, metrics: Metrics) -> None:
        self._models, self._allowance, self._metrics = models, allowance, metrics
        self._audits: dict[str, Audit] = {}
        self._canaries: dict[str, Canary] = {}
        self._shadows: dict[str, Shadow] = {}

    def start(self, wanted: TrialOptions, options: Mapping[str, Any]) -> None:
        """`options` are those of `Served`."""
        models, allowance, metrics = self._models, self._allowance, self._metrics
        for role, names in (("canary", wanted.canaries), ("shadow", wanted.shadows)):
            if unknown := names.keys() - models.keys():
                raise InputError(f"A {role} is given for {min(unknown)!r}, but the models are: {', '.join(models)}.")
        for name, uri in wanted.canaries.items():
            self._canaries[name] = Canary(models[name], uri, wanted.canary_share, allowance, metrics, options)
        for name, uri in wanted.shadows.items():
            self._shadows[name] = Shadow(name, uri, wanted.shadow_share, allowance, metrics, options)
        if wanted.audit_share > 0:
            for name, served in models.items():
                self._audits[name] = Audit(served, wanted.audit_share, allowance, metrics)

    def close(self) -> None:
        for audit in self._audits.values():
            audit.close()
        for canary in self._canaries.values():
            canary.close()
        for shadow in self._shadows.values():
            shadow.close()

    async def plan(
        self, request: Request, call: Call, client: Sequence[Any] | None, read: Callable[[Request], Awaitable[Call]]
    ) -> Plan:
        """Decide what to try on the holder's call, while the request's body is still at hand.

        client: the caller's address and port.
        read: makes a call of a request, as it made `call`.
        """
        plan = Plan(call, len(request.body))
        caller = request.headers.get(CALLER_HEADER)
        if call.name in self._audits and self._audits[call.name].is_sampled(call):
            address = request.headers.get(b"x-forwarded-for") or (client and client[0])
            plan.sources = hash(caller or address), hash(request.body)
        if call.name in self._canaries and "version" not in request.path:  # a caller who names a version gets it
            plan.pairing = self._canaries[call.name].choose(call, caller)
        if plan.pairing:
            stand_in = request.models[call.name].standing_for(plan.pairing.candidate)
            try:
                plan.instead = await read(replace(request, models={**request.models, call.name: stand_in}))
                plan.instead.items = call.items  # they are the same, and may be large
            except Exception as error:
                plan.failure = _failure_in(error)
        return plan

    async def answer(
        self, plan: Plan, run: Callable[[Call], Awaitable[tuple[list[Any], Response]]]
    ) -> tuple[Call, list[Any], Response]:
        """Returns the call that was answered, which is the holder's or the canary's, its answers and its reply."""
        call = plan.call
        if plan.pairing and plan.instead:
            try:
                answers, response = await run(plan.instead)
            except Exception as error:
                if isinstance(error, HttpError) and error.status != _NOT_FINITE_STATUS:
                    raise  # The server is overloaded, or the caller waits no longer.
                plan.failure = _failure_in(error)
            else:
                self._canaries[call.name].answered(plan.pairing, call, plan.size)
                self._metrics.count_labels(plan.instead, answers)
                return plan.instead, answers, response
        if plan.sources:
            answers, response = await self._run_audited(plan, run)
        else:
            answers, response = await run(call)
        if plan.pairing and plan.failure:
            self._canaries[call.name].failed(plan.pairing, call, plan.failure)
        if call.name in self._shadows:
            self._shadows[call.name].offer(call, plan.size)
        self._metrics.count_labels(call, answers)
        return call, answers, response

    async def _run_audited(
        self, plan: Plan, run: Callable[[Call], Awaitable[tuple[list[Any], Response]]]
    ) -> tuple[list[Any], Response]:
        """A task may raise where its variant breaks down, as at NaN logits. That counts if onnx answers."""
        try:
            return await run(replace(plan.call, reply=functools.partial(self._audited_reply, plan)))
        except (HttpError, InputError):
            raise
        except Exception as error:
            if plan.sources and not is_host_fault(error):
                self._audits[plan.call.name].offer(plan.call, (), plan.size, plan.sources)
            raise

    def _audited_reply(self, plan: Plan, answers: Sequence[Any]) -> Response:
        """The audit comes first, since answers that hold NaN make no reply."""
        if plan.sources:
            self._audits[plan.call.name].offer(plan.call, answers, plan.size, plan.sources)
            plan.sources = ()  # a reply that had to wait for room is made twice
        return plan.call.reply(answers)


def _failure_in(error: Exception) -> str | None:
    """The kind of a canary's error. Returns None where the host is at fault."""
    error.__traceback__ = None  # its frames hold the body, in a cycle that would outlive the request
    if isinstance(error, HttpError) and error.status == _NOT_FINITE_STATUS:
        return NOT_FINITE
    return None if is_host_fault(error) else type(error).__name__
