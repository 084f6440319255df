"""When to hand an arena's growth back to the system.

Shrinking after every request makes the next one fault the same pages in again, which steady traffic pays for and
gains nothing from. So the arena shrinks only around a change in the size of requests.
"""

from registry.tensors import Feeds

_OUTLIER = 2  # a request this many times the recent average gives its memory back at once
_SUBSIDED = 4  # a request this many times smaller than the largest since the last shrink gives back that one's
_MEMORY = 16  # requests in the average


class Traffic:
    """Recent request sizes. Threads share it with no lock: a lost update only moves a shrink by one request."""

    def __init__(self) -> None:
        self._average = 0.0
        self._largest = 0

    def calls_for_shrinking(self, size: int) -> bool:
        shrink = size > _OUTLIER * self._average or size * _SUBSIDED < self._largest
        self._average += (size - self._average) / _MEMORY
        # A request's outputs outlive its own shrink and may pin a region, so it still counts as the largest.
        self._largest = size if shrink else max(self._largest, size)
        return shrink


def request_size(feeds: Feeds) -> int:
    return sum([getattr(array, "size", 1) for array in feeds.values()])
