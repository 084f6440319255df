"""Answer a stream of inputs, a batch at a time."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from pydantic import ValidationError

from registry.errors import InputError
from registry.inputs.stream import Input
from registry.loading.model import Model
from registry.tasks.http import Fields
from registry.tasks.table import task_of
from registry.tasks.task import Task

_ITEMS_AT_ONCE = {"pictures": 64, "audio": 8, "tensors": 1}
_TEXTS_AT_ONCE = 1024  # enough to sort into batches of like length
_CHARACTERS_AT_ONCE = 2**20


def predictions(model: Model, inputs: Iterable[Input], given: Mapping[str, str]) -> Iterator[tuple[Any, Any]]:
    """Each item with its answer as JSON holds it. `given` are the task's options, as they were typed."""
    task = task_of(model.manifest)
    options = _options(task, given)
    for batch in _batches(inputs, _ITEMS_AT_ONCE.get(task.takes, _TEXTS_AT_ONCE)):
        answers = iter(_answers(model, [one for one in batch if one.item is not None], options))
        for one in batch:
            yield one.item, None if one.item is None else _plain(next(answers))


def _options(task: Task, given: Mapping[str, str]) -> Fields:
    known = task.http.options.model_fields
    values = {}
    for name, text in given.items():
        if name not in known:
            raise InputError(f"This model has no option {name!r}. It has: {', '.join(known) or 'none'}.")
        try:
            written = text.lower() if text.isalpha() else text  # as in True
            values[name] = text if known[name].annotation in (str, str | None) else json.loads(written)
        except ValueError:
            values[name] = text
    try:
        return task.http.options.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"--option {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None


def _batches(inputs: Iterable[Input], most: int) -> Iterator[list[Input]]:
    batch: list[Input] = []
    characters = 0
    for one in inputs:
        batch.append(one)
        characters += len(str(one.item))
        if len(batch) == most or characters > _CHARACTERS_AT_ONCE:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _answers(model: Model, batch: Sequence[Input], options: Fields) -> list[Any]:
    """A batch that is refused is halved, until the error can name the place of the input that caused it."""
    try:
        return _run(model, [one.item for one in batch], options) if batch else []
    except InputError as error:
        if len(batch) == 1:
            raise InputError(f"{batch[0].place}: {error}") from None
    half = len(batch) // 2
    return _answers(model, batch[:half], options) + _answers(model, batch[half:], options)


def _run(model: Model, items: list[Any], options: Fields) -> list[Any]:
    task = task_of(model.manifest)
    if task.takes != "tensors":
        return list(model.predict(items, **{name: getattr(options, name) for name in options.model_fields_set}))
    [record] = items
    answers = task.answer(model.runner, task.http.read(model.runner, record), **options.model_dump())
    return [task.http.write(answers, options)]


def _plain(answer: Any) -> Any:
    """JSON has no NaN and no infinity, so those become None."""
    if isinstance(answer, np.ndarray | np.generic | float):
        array = np.asarray(answer)
        return (np.where(np.isfinite(array), array, np.array(None)) if array.dtype.kind == "f" else array).tolist()
    if isinstance(answer, Mapping):
        return {name: _plain(part) for name, part in answer.items()}
    if isinstance(answer, list | tuple):
        return [_plain(part) for part in answer]
    return answer
