"""What a task tells the server: how JSON becomes its items, what they cost, and how its answers are written."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, model_validator

from registry.errors import InputError
from registry.tasks.runner import Runner


class TooLargeError(InputError):
    """A request is past a stated limit."""


class Fields(BaseModel):
    """A JSON object from a caller. Nothing is converted, and a field that we would not honour is an error.

    A null asks for nothing, unless the field gives None a meaning.
    """

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", defer_build=True, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, fields: Any) -> Any:
        """Stop at the first, and say what is known. pydantic would list every one, however many."""
        if not isinstance(fields, dict):
            raise ValueError("must be a JSON object")
        known, given = _takes_none(cls), {}
        for name, value in fields.items():
            if value is None and not known.get(name):
                continue
            if name not in known:
                raise ValueError(f"{name[:80]!r} is not supported (supported: {', '.join(known) or 'nothing'})")
            given[name] = value
        return given


@functools.cache
def _takes_none(kind: type[Fields]) -> dict[str, bool]:
    """For each field, whether None is one of its values."""
    return {name: type(None) in get_args(field.annotation) for name, field in kind.model_fields.items()}


@dataclass(frozen=True)
class HttpForm:
    """A task behind `ortship serve`. Items of many requests go to the task's `answer` together.

    inputs: what a request holds, in words.
    read: a request's JSON as a list of items. It must never take a string for a path or a URL.
    write: the answers to one request's items, as its reply holds them.
    options: what a request may set. `answer` takes them as keywords, but for those that are marked `exclude`.
    mlflow_row: one written answer as the task's pyfunc gives it.
    cost: the share of a batch that an item fills.
    repeats: how many times a request's options make the model read each item.
    spreads: batches are small, so that each thread can take its own.
    is_long: whether an item takes so long that it must queue apart. It is asked off the event loop.
    was_cut: whether an item was cut at the length limit, where the task does that unasked.
    count_labels: how many of the answers give each label, for the metrics.
    protocols: the APIs made for this task, beside those that every model answers.
    output: the name of the answers' tensor, where Open Inference is given text.
    example: the inputs of a request for `/docs`. By default, those of the pyfunc's example.
    example_request: fields of that request, such as `parameters`, which go over those inputs.
    """

    inputs: str
    read: Callable[[Runner, Any], list[Any]]
    write: Callable[[Sequence[Any], Any], Any] = lambda answers, options: list(answers)
    options: type[Fields] = Fields
    mlflow_row: Callable[[Any], Any] | None = None
    cost: Callable[[Runner, Any], float] = lambda runner, item: 1.0
    repeats: Callable[[Any], int] = lambda options: 1
    spreads: bool = False
    is_long: Callable[[Any], bool] | None = None
    was_cut: Callable[[Any], bool] = lambda answer: False
    count_labels: Callable[[Sequence[Any]], Mapping[str, int]] = lambda answers: {}
    protocols: tuple[str, ...] = ()
    output: str = "predictions"
    example: Callable[[Runner], Any] | None = None
    example_request: Callable[[Runner], dict[str, Any]] = lambda runner: {}


def as_list(inputs: Any) -> list[Any]:
    """A lone string or object is a list of one, and is answered as that."""
    return inputs if isinstance(inputs, list) else [inputs]
