"""Place points on a chart with a logarithmic error axis. `chart.svg.j2` draws the result.

Inline SVG keeps the report one small file with selectable text, and costs an export no plotting library's start-up.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

WIDTH, HEIGHT = 520, 300
LEFT, RIGHT, TOP, BOTTOM = 64, WIDTH - 16, 14, HEIGHT - 46
SMALLEST_ERROR = 1e-8  # below float32's resolution; an exact match is drawn here
_LETTER, _LINE = 6.8, 13  # the room that a label takes

Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class Series:
    """Points that share a label, joined by a line where there are several."""

    label: str
    points: Sequence[tuple[float, float]]  # (x, error)
    colour: str
    hollow: bool = False
    hint: str = ""


@dataclass(frozen=True)
class Placed:
    series: Series
    points: Sequence[tuple[float, float]]
    label_at: tuple[float, float]


@dataclass(frozen=True)
class Chart:
    x_title: str
    y_title: str
    x_ticks: Sequence[tuple[float, str]]
    y_ticks: Sequence[tuple[float, str]]
    placed: Sequence[Placed]


def chart(series: Sequence[Series], x_title: str, y_title: str, *, whole_x: bool = False) -> Chart | None:
    """Lay the series out. Returns None if there is nothing to draw."""
    series = [item for item in series if item.points]
    if not series:
        return None
    every_point = list(chain.from_iterable(item.points for item in series))
    decades = [_decade(y) for _, y in every_point]
    x_ticks = _linear_ticks(max(x for x, _ in every_point), whole_x)
    low, high = math.floor(min(decades) - 0.1), math.ceil(max(decades) + 0.1)
    to_x, to_y = _scale(0, x_ticks[-1], LEFT, RIGHT), _scale(low, high, BOTTOM, TOP)
    points = []
    taken: list[Box] = []
    for item in series:
        line = [(to_x(x), to_y(_decade(y))) for x, y in item.points]
        points.append(line)
        taken += [(x - 5, y - 5, x + 5, y + 5) for x, y in line]
    placed = [
        Placed(item, line, _place(item.label, line[-1], taken)) for item, line in zip(series, points, strict=True)
    ]
    multiples = (1, 2, 5) if high - low <= 2 else (1,)
    errors = []
    for power in range(low, high, (high - low) // 11 + 1):
        errors += [multiple * 10.0**power for multiple in multiples]
    y_labels = []
    for error in (*errors, 10.0**high):
        label = f"{error:g}" if error > 5e-4 else f"{error:.0e}".replace("e-0", "e-")
        y_labels.append((to_y(math.log10(error)), label))
    return Chart(x_title, y_title, [(to_x(x), f"{x:g}") for x in x_ticks], y_labels, placed)


def _decade(error: float) -> float:
    return math.log10(min(max(error, SMALLEST_ERROR), 1e30))


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: round(start + (value - low) / (high - low) * (end - start), 1)


def _linear_ticks(largest: float, whole: bool) -> list[float]:
    """Round ticks up to a little past the largest value. They start at zero, so that distances read as ratios."""
    end = max(largest, 1e-6) * 1.12
    unit = 10.0 ** math.floor(math.log10(end / 6))
    step = next(unit * multiple for multiple in (1, 2, 5, 10) if unit * multiple * 6 >= end * 0.999)
    step = max(step, 1) if whole else step
    return [step * index for index in range(math.ceil(end / step) + 1)]


def _place(label: str, point: tuple[float, float], taken: list[Box]) -> tuple[float, float]:
    """The start of a label's baseline: as near to its point as it can be without covering anything."""
    (x, y), width = point, len(label) * _LETTER
    offsets = [row * _LINE for row in (0, -1, 1, -2, 2, -3, 3)]
    options = [(left, y + 4 + offset) for offset in offsets for left in (x + 8, x - 8 - width)]
    inside = [(left, base) for left, base in options if LEFT <= left <= WIDTH - width and TOP <= base <= BOTTOM]

    def covered(option: tuple[float, float]) -> int:
        left, base = option
        return sum(left < x1 and x0 < left + width and base - 10 < y1 and y0 < base + 2 for x0, y0, x1, y1 in taken)

    left, base = min(inside or options, key=covered)
    taken.append((left, base - 10, left + width, base + 2))
    return round(left, 1), round(base, 1)
