"""A search's budget, in seconds of one nominal core. The work is estimated, so a busy host gets as much of it done."""

from dataclasses import dataclass

from flows.variants.quantize.calibrated import Calibrated, Plan
from flows.variants.quantize.costs import call_seconds, fp32_seconds
from flows.variants.quantize.fidelity import FEWEST_SAMPLES

_SECONDS_TO_WRITE_A_WEIGHT = 2e-8
_SHARE_FOR_SAMPLES = 0.1
_SHARE_FOR_RANKING = 0.3
_TRIALS_FOR_RANKING = 4  # a finer ranking would take more work than it saves
_QUICK_RANKING_SECONDS = 1.0


@dataclass(eq=False)
class Budget:
    calibrated: Calibrated
    seconds: float
    spent: float = 0.0
    ran_out: bool = False
    _last_trial: float = 0.0

    @property
    def samples(self) -> int:
        """How many search samples it affords."""
        return max(int(self.seconds * _SHARE_FOR_SAMPLES / max(fp32_seconds(self.calibrated), 1e-9)), FEWEST_SAMPLES)

    def allows(self, trials: int = 1) -> bool:
        enough = self.spent + trials * self._last_trial <= self.seconds
        self.ran_out |= not enough
        return enough

    def spend_on_trial(self, plan: Plan, calls: int) -> None:
        writing = _SECONDS_TO_WRITE_A_WEIGHT * sum(group.size for group in self.calibrated.groups)
        self._last_trial = writing + calls * call_seconds(self.calibrated, plan)
        self.spent += self._last_trial

    def take_for_ranking(self) -> float:
        """Spend the seconds that ranking the layers may take, and return them."""
        useful = max(_TRIALS_FOR_RANKING * self._last_trial, _QUICK_RANKING_SECONDS)
        seconds = min(self.seconds * _SHARE_FOR_RANKING, useful)
        self.spent += seconds
        return seconds
