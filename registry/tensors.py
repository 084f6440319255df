"""Arrays by name, and the callables that take and give them."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]
else:
    Array = Any  # A manifest is read without NumPy, so that `ortship --help` stays quick.

Feeds = Mapping[str, Array]
Outputs = dict[str, Array]
Run = Callable[[Feeds], Outputs]

MASK = "attention_mask"  # the input of a text model that holds 0 where there is padding
