"""The figures that evidence holds, and the limits that several tasks share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from registry.bundle.evidence import Tolerance
from registry.measuring import units

FULL, HALF, REDUCED = "full", "half", "reduced"  # the classes of precision
FP32_REL_L2 = 1e-4


@dataclass(frozen=True)
class Figure:
    label: str  # in a sentence
    title: str = ""  # of its column; a figure with none is left out of the tables
    show: Callable[[float], str] = units.error
    higher_is_better: bool = False
    of_every_row: bool = False  # a worst case, whose limit therefore holds for any few rows
    by_kind: bool = False  # a mean that the few rows of one kind of sample are enough for
    is_correlation: bool = False  # as a cosine is: one minus it grows as the square of a small error


def correlation(label: str, title: str = "", show: Callable[[float], str] = units.cosine, **more: bool) -> Figure:
    return Figure(label, title, show, higher_is_better=True, is_correlation=True, **more)


PARITY_FIGURES: Mapping[str, Figure] = {
    "max_abs": Figure("largest absolute error", of_every_row=True),
    "rel_l2_mean": Figure("mean relative L2", by_kind=True),
    "cosine_mean": correlation("mean cosine", "Mean cosine", by_kind=True),
    "rel_l2_worst": Figure("worst relative L2", "Worst rel. L2", of_every_row=True),
    "cosine_worst": correlation("worst cosine", of_every_row=True),
    "centered_cosine_mean": correlation("mean centered cosine"),
    "centered_cosine_worst": correlation("worst centered cosine"),
}

TENSOR_LIMITS: Mapping[str, Tolerance] = {
    FULL: Tolerance(rel_l2_worst=FP32_REL_L2),
    HALF: Tolerance(rel_l2_worst=0.01, cosine_worst=0.9999),
    REDUCED: Tolerance(rel_l2_worst=0.2, cosine_mean=0.998, cosine_worst=0.985, centered_cosine_mean=0.99),
}

# A logit near zero has a large relative error and no effect, so a model that decides is held to its scores. For two
# classes, the mean error of the probability is also about the share of decisions that is expected to change.
DECISION_LIMITS: Mapping[str, Tolerance] = {
    FULL: TENSOR_LIMITS[FULL],
    HALF: Tolerance(score_error_mean=0.002, score_error_worst=0.05),
    REDUCED: Tolerance(score_error_mean=0.0075, score_error_worst=0.3),
}


def decision_figures(agreement: str, *, is_correlation: bool = False) -> dict[str, Figure]:
    """The figures of a task that decides. `agreement` says what that figure measures."""
    return {
        "agreement": Figure(
            agreement, "Agreement", "{:.4f}".format, higher_is_better=True, is_correlation=is_correlation
        ),
        "score_error_mean": Figure("mean error of a score", "Mean score error", by_kind=True),
        "score_error_worst": Figure("worst error of a score", of_every_row=True),
    }


def changed(limits: Mapping[str, Tolerance], **changes: Tolerance) -> dict[str, Tolerance]:
    """The limits, with the fields that are set in each class's `changes`."""
    return {name: tolerance.updated(changes.get(name, Tolerance())) for name, tolerance in limits.items()}
