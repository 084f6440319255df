"""Which axes are dynamic and over what range, where the recipe does not say. Running the model tells."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, zip_longest

from flows.prepare.axes import BATCH, Axes, AxisSizes, infer_axes, names_of, sizes_of, stated_axes, with_batch
from flows.prepare.derive import study
from flows.prepare.prober import Prober
from flows.prepare.samples import bytes_in
from flows.prepare.subject import Subject
from flows.recipe import Recipe
from registry.bundle.signature import Axis
from registry.errors import InputError
from registry.tensors import Feeds

_USUAL_BATCH = 8
_SWEPT = 32  # sizes of one axis, inside its range
_FARTHEST = 64  # times the end of an inferred range
PROBE_BYTES = 16 * 2**20  # the most that a derived golden sample weighs, unless a stated range asks for more
_NEAR = 16  # times the largest sample


def dynamic_axes(recipe: Recipe, subject: Subject) -> Axes:
    everything = subject.every_sample
    given = subject.axes if recipe.axes is None else recipe.axes
    if given is not None:
        return stated_axes(given, everything)
    axes, smallest = infer_axes(everything), min(everything, key=bytes_in)
    return next((wider for wider in with_batch(axes, smallest) if _is_batched(subject, wider, smallest)), axes)


def _is_batched(subject: Subject, axes: Axes, sample: Feeds) -> bool:
    """Whether the model takes one more row, and an output then has one more."""
    prober, sizes = Prober(subject.reference, study(subject.every_sample, axes)), sizes_of(axes, sample)
    before = prober.run(sample)
    if not prober.make([sample], {**sizes, BATCH: sizes[BATCH] + 1}, new=False):
        return False
    return [array.shape for array in before.values()] != [array.shape for array in prober.seen[-1][1].values()]


def axis_ranges(recipe: Recipe, subject: Subject, prober: Prober) -> dict[str, Axis]:
    everything, known = subject.every_sample, names_of(prober.axes)
    unknown = [axis for axis in recipe.ranges if axis not in known]
    if unknown:
        raise InputError(
            f"ranges names {unknown[0]!r}, but the dynamic axes are: {', '.join(known) or 'none'}. "
            'Name yours in the recipe, as in axes={"x": {1: "length"}}.'
        )
    smallest = min(everything, key=bytes_in)
    base, ranges = sizes_of(prober.axes, smallest), {}
    for axis in base:
        seen = [sizes_of(prober.axes, sample)[axis] for sample in everything]

        def usable(size: int, axis: str = axis, largest: int = max(seen)) -> bool:
            sizes = {**base, axis: size}
            affordable = size <= largest + 1 or prober.stored_bytes(smallest, sizes) <= PROBE_BYTES
            return affordable and prober.make(everything, sizes, new=False) is not None

        stated = recipe.ranges.get(axis)
        ranges[axis] = _inferred_range(axis, seen, usable) if stated is None else _stated_range(axis, stated, seen)
    return ranges


def _stated_range(axis: str, stated: Sequence[int], seen: Sequence[int]) -> Axis:
    whole = isinstance(stated, Sequence) and all(isinstance(size, int) and size >= 0 for size in stated)
    if not whole or len(stated) not in (2, 3) or list(stated) != sorted(stated):
        raise InputError(
            f"The range of {axis!r} must be (min, max) or (min, typical, max), rising from 0 or more, not {stated!r}."
        )
    low, high = stated[0], stated[-1]
    outside = [size for size in seen if not low <= size <= high]
    if outside:
        raise InputError(f"A sample has {axis}={outside[0]}, outside its range of {low} to {high}. Widen the range.")
    return Axis(min=low, opt=stated[1] if len(stated) == 3 else seen[0], max=high)


def _inferred_range(axis: str, seen: Sequence[int], usable: Callable[[int], bool]) -> Axis:
    """From half the smallest sample to twice the largest (a batch from 1 to at least 8), or as far as is usable."""
    low, high, stride = min(seen), max(seen), math.gcd(*seen)
    lows = [1 if axis == BATCH else max(low // 2, 1), low // 2 + 1, low - stride, low - 1]
    highs = [max(2 * high, _USUAL_BATCH if axis == BATCH else 0), 2 * high, high * 3 // 2, high + stride, high + 1]
    lows, highs = [size for size in lows if 0 < size < low], [size for size in highs if high < size <= highs[0]]
    return Axis(
        min=next(filter(usable, sorted(set(lows))), low),
        opt=seen[0],
        max=next(filter(usable, sorted(set(highs), reverse=True)), high),
    )


def between(span: Axis, seen: Sequence[int]) -> list[list[int]]:
    """For the two widest gaps among the known sizes: an odd size near the middle, then one on the samples' stride."""
    known, stride = sorted({span.min, span.max, *seen}), math.gcd(*seen)
    gaps = sorted(pairwise(known), key=lambda gap: gap[0] / gap[1])
    middles = [(low, round(math.sqrt(low * high)), high) for low, high in gaps if high - low > 1]
    by_gap = []
    for low, middle, high in middles[:2]:
        sizes = dict.fromkeys((middle | 1, middle, middle // stride * stride))
        by_gap.append([size for size in sizes if low < size < high])
    return by_gap


def sizes_to_check(ranges: Mapping[str, Axis], base: AxisSizes, open_ended: Sequence[str]) -> list[AxisSizes]:
    """First `base`. Then one axis at a time: ever farther outside a range that was left open, and densely inside."""
    by_axis = []
    for axis, span in ranges.items():
        beyond = [span.max * 2**power for power in range(1, _FARTHEST.bit_length())]
        outside = [size for size in (1, 2, 3, span.max + 1, *beyond) if not span.min <= size <= span.max]
        stride = math.ceil((span.max - span.min + 1) / _SWEPT) | 1  # odd, to meet both parities
        sizes = [*(outside if axis in open_ended else ()), *range(span.min, span.max + 1, stride)]
        by_axis.append([{**base, axis: size} for size in dict.fromkeys(sizes)])
    found = [base] if ranges else []
    for group in zip_longest(*by_axis):
        found += filter(None, group)
    return found


@dataclass(frozen=True)
class SizeSpace:
    """The sizes that the samples have and that the ranges allow."""

    ranges: Mapping[str, Axis]
    seen: Sequence[AxisSizes]
    stated: Collection[str] = ()  # the axes whose range the recipe gives

    @property
    def smallest(self) -> AxisSizes:
        return min(self.seen, key=lambda sizes: (0 in sizes.values(), math.prod(sizes.values())))

    def corner(self, end: str) -> AxisSizes:
        return {axis: getattr(span, end) for axis, span in self.ranges.items()}

    def is_near(self, sizes: AxisSizes) -> bool:
        """Whether the sizes are not far above the samples'. A probe with every axis at its end can cost minutes."""
        return math.prod(sizes.values()) <= _NEAR * max(math.prod(seen.values()) for seen in self.seen)


def measured_ranges(space: SizeSpace, evaluated: Sequence[AxisSizes]) -> dict[str, Axis]:
    """The ranges, cut to the sizes that the evaluation reaches."""
    ranges = {}
    for axis, span in space.ranges.items():
        reached = [sizes[axis] for sizes in evaluated]
        low, high = min(reached), max(reached)
        ranges[axis] = Axis(min=low, opt=min(max(span.opt, low), high), max=high)
    return ranges
