"""Run a task's program over torch, and record the calls that it makes: those are each graph's samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from flows.prepare.flat import Flat
from flows.prepare.isolation import working_copy
from flows.prepare.samples import bytes_in
from flows.progress import step
from flows.recipe import Recipe, TaskSetup
from registry.bundle.golden import Case, Golden, Sample
from registry.bundle.signature import Signature
from registry.errors import InputError
from registry.tasks.runner import GraphRunner, Runner
from registry.tasks.table import TASKS
from registry.tasks.task import Task
from registry.tasks.tokenizer import Tokenizer
from registry.tensors import Feeds, Outputs, Run

_CALLS_KEPT = 3  # of each graph in each case: with a growing cache, all of them would take quadratic room
_HEAVY_BYTES = 4 * 2**20
_HEAVY_CASES = 4  # where calls are heavy, only so many cases give them to the search and to the evaluation


class ItemSets(NamedTuple):
    """A task's items, in three sets that share none."""

    calibration: Sequence[Any]
    search: Sequence[Any]
    evaluation: Sequence[Any]


@dataclass(frozen=True)
class _Recorded:
    inputs: Mapping[str, Sequence[Feeds]]  # by graph
    cases: Sequence[Case]


def record(task: Task, runner: Runner, item: Any) -> Golden:
    """The item's case, and every call that answering it made."""
    calls: dict[str, list[Sample]] = {name: [] for name in runner.graphs}

    def recording(name: str, run: Run, feeds: Feeds) -> Outputs:
        # A loop may reuse its own buffers, so those are copied. Outputs that it passes on are too large for that.
        inputs = {key: array.copy() if array.flags.writeable else array for key, array in feeds.items()}
        outputs = run(inputs)
        for array in outputs.values():
            array.flags.writeable = False
        calls[name].append(Sample(inputs, dict(outputs)))
        return outputs

    graphs = {}
    for name, graph in runner.graphs.items():
        graphs[name] = GraphRunner(partial(recording, name, graph.run), graph.signature)
    [answer] = task.answer(replace(runner, graphs=graphs), [item])
    return Golden(calls, [Case(item, answer)])


def torch_runner(graphs: Mapping[str, Recipe], setup: TaskSetup, tokenizer: Tokenizer | None = None) -> Runner:
    """The recipes' modules, as a task's program runs them."""
    unknown = Signature(inputs=(), outputs=())  # it is inferred from the calls
    return Runner({name: GraphRunner(_eager(one), unknown) for name, one in graphs.items()}, tokenizer, setup.options)


def in_turn(items: Sequence[Any]) -> ItemSets:
    if len(items) < 3:
        raise InputError(
            f"Calibration, search and evaluation need an item each, and there are {len(items)}. Give more."
        )
    return ItemSets(items[0::3], items[1::3], items[2::3])


def recorded_recipes(
    graphs: Mapping[str, Recipe],
    setup: TaskSetup,
    runner: Runner,
    items: ItemSets,
    stand_ins: Sequence[Any] = (),
    cut_to: Mapping[str, int] | None = None,
) -> dict[str, Recipe]:
    """Complete a recipe for each graph of a program. Those that are given name their outputs, and have no samples.

    `runner` is their `torch_runner`. Where the items are the user's, built-in `stand_ins` are stored in their place.
    `cut_to` names axes along which a heavy call may be cut short, with the size to keep.
    """
    record_all = partial(_record_all, TASKS[setup.name], runner, graphs, cut_to or {})
    with step(f"Running the checkpoint on {sum(map(len, items))} cases"):
        calibration = record_all(items.calibration, calibrating=True)
        search, evaluation = record_all(items.search), record_all(items.evaluation)

    @cache  # an export with --user-text never asks for them
    def stored() -> _Recorded:
        if not stand_ins:
            return evaluation
        with step(f"Running the checkpoint on {len(stand_ins)} built-in cases, to store in place of yours"):
            return record_all(stand_ins)

    def complete(name: str, evaluated: _Recorded) -> Recipe:
        if not all(part.inputs[name] for part in (calibration, search, evaluated)):
            raise InputError(f"Too few of the cases reach the model's {name}. Give cases like real ones.")
        return replace(
            graphs[name],
            samples=calibration.inputs[name][:1],
            calibration=calibration.inputs[name],
            search=search.inputs[name],
            evaluation=evaluated.inputs[name],
            task=replace(setup, search_cases=search.cases, cases=evaluated.cases),
            provenance=replace(graphs[name].provenance, built_in_samples=not stand_ins),
        )

    def without_user_text(name: str) -> Recipe:
        return complete(name, stored())

    recipes = {}
    for name in graphs:
        recipes[name] = replace(complete(name, evaluation), without_user_text=partial(without_user_text, name))
    return recipes


def _record_all(
    task: Task,
    runner: Runner,
    graphs: Mapping[str, Recipe],
    cut_to: Mapping[str, int],
    items: Sequence[Any],
    calibrating: bool = False,
) -> _Recorded:
    """Keep each graph's last and first call of each case, and one between. The first case's largest stays whole.

    The search and the evaluation also run the cases themselves, so their other calls can be short and few.
    """
    inputs: dict[str, list[Feeds]] = {name: [] for name in graphs}
    cases: list[Case] = []
    for item in items:
        recorded = record(task, runner, item)
        cases += recorded.cases
        for name, calls in recorded.samples.items():
            for feeds in _largest_first(calls):
                cut = _cut(feeds, graphs[name].axes or {}, cut_to)
                is_heavy = bytes_in(feeds) > _HEAVY_BYTES or (not calibrating and bytes_in(cut) < bytes_in(feeds))
                if not is_heavy or not inputs[name]:
                    inputs[name].append(feeds)
                elif calibrating or len(cases) <= _HEAVY_CASES:
                    inputs[name].append(cut)
    return _Recorded(inputs, cases)


def _largest_first(calls: Sequence[Sample]) -> list[Feeds]:
    places = np.linspace(len(calls) - 1, 0, min(len(calls), _CALLS_KEPT)).round()
    return sorted((calls[int(place)].inputs for place in places), key=bytes_in, reverse=True)


def _cut(feeds: Feeds, axes: Mapping[str, Mapping[int, str]], sizes: Mapping[str, int]) -> Feeds:
    cut = {}
    for name, array in feeds.items():
        kept = [slice(sizes.get(axes.get(name, {}).get(dimension, ""))) for dimension in range(array.ndim)]
        cut[name] = array[tuple(kept)].copy()
    return cut


def _eager(recipe: Recipe) -> Run:
    assert isinstance(recipe.module, torch.nn.Module)
    module = working_copy(recipe.module, share_weights=True)
    return lambda feeds: Flat(module, list(feeds), {}, recipe.outputs).run(feeds)
