"""Spare the garbage collector the million objects of torch, transformers and MLflow. One walk takes half a second."""

import contextlib
import gc
from collections.abc import Iterator

_NEW_OBJECTS = 50_000  # between collections, where Python's default is 700


@contextlib.contextmanager
def seldom_collected() -> Iterator[None]:
    """For a command, whose imports would otherwise set off a dozen full collections."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_NEW_OBJECTS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@contextlib.contextmanager
def only_new_objects_collected() -> Iterator[None]:
    """For the builders, which collect after each step to free their graphs. A program's own freeze is left as it is."""
    if gc.get_freeze_count() > _NEW_OBJECTS:  # Python freezes a few objects itself
        yield
        return
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
