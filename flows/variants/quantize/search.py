"""Find the fastest plan that meets the limits, and on request ever more exact ones, within a budget of work.

Plans are compared by their estimated cost, and the work is estimated too. So the choice never depends on the clock.
"""

import gc
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from flows.builder_options import SEARCH, QuantizeOptions
from flows.graph import onnx_files
from flows.graph.sessions import LEAN_CONFIG, open_for_timing
from flows.progress import log
from flows.variants.quantize import schemes
from flows.variants.quantize.budget import Budget
from flows.variants.quantize.calibrated import Calibrated, Plan
from flows.variants.quantize.costs import plan_cost, slower_on
from flows.variants.quantize.fidelity import Fidelity, SearchLimits
from flows.variants.quantize.mixes import Mix
from flows.variants.quantize.mixing import Sensitivity, find_cheapest, measure_sensitivity, mixes_from
from flows.variants.quantize.rescaled import Rescaled, every_sample, fidelity_with
from flows.variants.quantize.rewrite import write_group
from flows.variants.quantize.weights import Mode, unrotated
from registry.errors import RegistryError
from registry.faults import raise_if_host_fault
from registry.measuring.timer import time_in_rounds
from registry.tensors import Feeds, Outputs

_LARGE_CANDIDATE_BYTES = 64 * 2**20
_WORTH_A_TRIAL = 1.05  # integer convolutions that gain less do not repay their calibration and their error
_MORE_EXACT = 0.45  # the squared error of the next step of the ladder, as a share of the last step's


@dataclass(frozen=True)
class Trial:
    name: str
    plan: Plan
    size: int
    cost: float  # estimated
    milliseconds: float | None = None  # measured, for the report
    fidelity: Fidelity | None = None
    failure: str = ""  # why there is no fidelity

    @property
    def expected_share(self) -> float:
        return self.fidelity.expected_share if self.fidelity else math.inf


@dataclass(eq=False)
class Search:
    calibrated: Calibrated
    limits: SearchLimits
    rescaled: Rescaled
    typical: Feeds
    write: Callable[[Plan], ir.Model]
    takes_batches: bool  # a call may hold rows whose answers must not depend on each other
    options: QuantizeOptions
    budget: Budget
    path: Path  # of each candidate in turn. It holds the trial that `run` or `more_exact` returned
    trials: list[Trial] = field(default_factory=list)
    sensitivity: Sensitivity = field(default_factory=dict)
    _mixes: list[Mix[Mode]] = field(default_factory=list)
    _base: Trial | None = None  # where the mixes start
    _saved: Plan | None = None

    def run(self) -> Trial:
        """Return the fastest trial with a margin on the limits, or failing that the nearest."""
        for name, plan in self._starts():
            if self._try(name, plan) <= 1:
                break
        base = self._best()
        if base.expected_share > 1 and self._rank(base):
            find_cheapest(self._mixes, base.expected_share, self._try_mix)
        if self._best().expected_share > 1 and self.options.method == SEARCH and "static" in base.plan.modes.values():
            self._try(f"{base.name}, percentile", replace(base.plan, method="percentile"))
        best = self._best()
        self._save(best.plan)
        return best

    def more_exact(self, than: Trial) -> Trial | None:
        """The fastest mix that is predicted to have clearly less error, if there is one and the budget allows it."""
        if self._base is None:
            self._rank(than)
        if not self._mixes:
            return None
        error = next((mix.error for mix in self._mixes if mix.choices == than.plan.modes), self._mixes[0].error)
        finer = [mix for mix in self._mixes if mix.error < error]
        if not finer:
            return None
        mix = next((mix for mix in finer if mix.error <= error * _MORE_EXACT), finer[-1])
        self._try_mix(mix)
        found = next((trial for trial in self.trials if trial.plan.modes == mix.choices and trial.fidelity), None)
        self._save((found or than).plan)
        return found

    def _best(self) -> Trial:
        return min(self.trials, key=lambda trial: (max(trial.expected_share, 1), trial.cost))

    def _starts(self) -> list[tuple[str, Plan]]:
        """The plans to try before any layer is ranked, the fastest first."""
        calibrated, method = self.calibrated, self.options.range_method
        has_cache = any(array.size == 0 for feeds in calibrated.samples for array in feeds.values())
        finest = schemes.uniform_plan(calibrated, "blockwise", False, method)
        if has_cache and not self.takes_batches and not slower_on(calibrated, finest):
            # A lone decode step has too few rows to calibrate on, and on one row the finest scales cost little.
            return [("blockwise, uncalibrated", finest)]
        name, plan = "smoothquant", schemes.named_plan(calibrated, "smoothquant", method)
        dynamic = schemes.uniform_plan(calibrated, "dynamic", True, method).modes
        if not self.takes_batches and "dynamic" in dynamic.values():
            # With a batch of one, each call sets its own scales: that costs next to nothing, and clips no input.
            name, plan = "dynamic, smoothed", replace(plan, modes={**plan.modes, **dynamic})
        for change, label in (
            (schemes.without_small_layers, "small layers in fp32"),
            (schemes.with_rotations, "rotated"),
        ):
            if (changed := change(calibrated, plan)) != plan:
                name, plan = f"{name}, {label}", changed
        starts = [(name, plan)]
        if plain := schemes.without_convolutions(calibrated, plan):
            starts.append((f"{name}, convolutions in fp32", plain))
            if plan_cost(calibrated, plain) < plan_cost(calibrated, plan) * _WORTH_A_TRIAL:
                del starts[0]
        elif self.rescaled and {group.kind for group in plan.modes} - {"table"} == {"dense"}:
            # These scale each row by itself. A corrected bias is a fixed offset, which a quiet input can show.
            mode: Mode = "per-token" if schemes.allows_per_token(calibrated) else "blockwise"
            starts.append((mode, schemes.uniform_plan(calibrated, mode, True, method)))
            starts.append((f"{mode}, uncalibrated", schemes.uniform_plan(calibrated, mode, False, method)))
        return starts

    def _rank(self, base: Trial) -> bool:
        """Order the mixes that start from `base`. Returns whether there are any."""
        if base.fidelity is None or not self.budget.allows(trials=2):
            return False
        calibrated, modes = self.calibrated, base.plan.modes
        log.info("  ranking %d groups of layers by their effect on the outputs", len(modes))
        plans = [base.plan]
        static = [group for group, mode in modes.items() if group.kind == "dense" and unrotated(mode) == "static"]
        if static and self.rescaled and schemes.allows_per_token(calibrated):
            plans.append(Plan(dict.fromkeys(static, "per-token")))  # no formula foresees what a static range clips
        samples = [*self.limits.samples, *every_sample(self.rescaled)]
        seconds = self.budget.take_for_ranking()
        self.sensitivity = measure_sensitivity(calibrated, plans, write_group, samples, base.fidelity, seconds)
        mixes = mixes_from(calibrated, base.plan, self.sensitivity, partial(schemes.finer_modes, calibrated))
        self._base, self._mixes = base, [mix for mix in mixes if not slower_on(calibrated, Plan(mix.choices))]
        return bool(self._mixes)

    def _try_mix(self, mix: Mix[Mode]) -> float:
        assert self._base is not None
        plan = replace(self._base.plan, modes=mix.choices)
        counts = sorted(schemes.count_modes(self.calibrated.groups, plan).items())
        return self._try("mixed: " + ", ".join(f"{count} {mode}" for mode, count in counts), plan)

    def _try(self, name: str, plan: Plan) -> float:
        """Return the plan's expected share of the limits, which is infinite where it could not be measured."""
        for trial in self.trials:
            if trial.plan == plan:
                return trial.expected_share
        if self.trials and (slower_on(self.calibrated, plan) or not self.budget.allows()):
            return math.inf
        self._save(plan)
        size = sum(file.stat().st_size for file in self.path.parent.iterdir())
        trial = Trial(name, plan, size, plan_cost(self.calibrated, plan))
        try:
            trial = self._measure(trial)
        except RegistryError as error:  # other candidates may run
            raise_if_host_fault(error)
            trial = replace(trial, failure=str(error)[:200])
        self.trials.append(trial)
        _report(trial)
        return trial.expected_share

    def _save(self, plan: Plan) -> None:
        if plan == self._saved:
            return
        if self.trials and self.trials[-1].size > _LARGE_CANDIDATE_BYTES:
            gc.collect()  # graphs are cyclic and hold the weights
        for file in self.path.parent.iterdir():
            file.unlink()  # a side file may still be mapped, and so must not be overwritten
        onnx_files.save(self.write(plan), self.path)
        self._saved = plan

    def _measure(self, trial: Trial) -> Trial:
        run, calls = open_for_timing(self.path, self.calibrated.threads, LEAN_CONFIG), 0

        def counted(feeds: Feeds) -> Outputs:
            nonlocal calls
            calls += 1
            return run(feeds)

        fidelity = fidelity_with(self.rescaled, counted, self.limits)
        self.budget.spend_on_trial(trial.plan, calls)
        [times] = time_in_rounds([partial(run, self.typical)], least=1, most=5, seconds=0.1)
        return replace(trial, milliseconds=min(times), fidelity=fidelity)


def _report(trial: Trial) -> None:
    if trial.fidelity is None:
        log.info("  %s: %s", trial.name, trial.failure)
        return
    fidelity = trial.fidelity
    if trial.expected_share <= 1:
        verdict = "meets the limits"
    elif fidelity.share <= 1:
        verdict = f"leaves no margin on {fidelity.tightest}"
    else:
        verdict = f"fails by {fidelity.tightest}"
    figures = f"mean cosine {fidelity.parity.cosine_mean:.5f}, worst relative L2 {fidelity.parity.rel_l2_worst:.3g}"
    if fidelity.agreement:
        figures = ", ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in fidelity.agreement)
    log.info("  %s: %.3g ms, %s; %s", trial.name, trial.milliseconds, figures, verdict)
