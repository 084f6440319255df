"""What a task's program is given."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

from registry.bundle.manifest import MAIN
from registry.bundle.signature import Signature, joined
from registry.errors import InputError
from registry.tensors import Feeds, Outputs, Run

if TYPE_CHECKING:
    from registry.tasks.tokenizer import Tokenizer

Options = Mapping[str, Any]  # the manifest's task_options


@dataclass(frozen=True)
class GraphRunner:
    """One graph, over ONNX Runtime or over torch."""

    run: Run
    signature: Signature
    run_on_one_thread: Run | None = None  # for callers that keep every thread busy themselves
    bind: Callable[[Feeds], Run] | None = None  # keeps some inputs on the device across calls
    check: Callable[[Feeds], object] = lambda feeds: None  # raises for inputs that `run` would refuse
    only_values: Mapping[str, Sequence[float]] = field(default_factory=dict)  # by input, where it takes no others
    batch_dependent: bool = False  # a row's output depends on the other rows of its batch
    packs_tokens: bool = False  # padding costs it time only in attention


@dataclass(frozen=True)
class Runner:
    """One variant, ready to run. A loaded model makes one and so does an export, which thus measures what is served."""

    graphs: Mapping[str, GraphRunner]
    tokenizer: Tokenizer | None = None
    options: Options = field(default_factory=dict)
    threads: int = 1
    on_cpu: bool = True
    accelerator: Any = None  # what the task's `accelerate` opened

    @classmethod
    def of_graph(cls, run: Run, signature: Signature, tokenizer: Tokenizer | None = None, **more: Any) -> Runner:
        return cls({MAIN: GraphRunner(run, signature)}, tokenizer, **more)

    @property
    def graph(self) -> GraphRunner:
        """For a task that has one."""
        [graph] = self.graphs.values()
        return graph

    @property
    def signature(self) -> Signature:
        return joined({name: graph.signature for name, graph in self.graphs.items()})

    def run(self, feeds: Feeds) -> Outputs:
        """Run the only graph, or each that `feeds` has inputs for under the names GRAPH.INPUT."""
        if len(self.graphs) == 1:
            return self.graph.run(feeds)
        by_graph: dict[str, dict[str, Any]] = {}
        for full_name, array in feeds.items() if isinstance(feeds, Mapping) else ():
            graph, _, name = str(full_name).partition(".")
            by_graph.setdefault(graph, {})[name] = array
        if not by_graph or by_graph.keys() - self.graphs.keys():
            names = ", ".join(spec.name for spec in self.signature.inputs)
            raise InputError(f"This version has several graphs, so each input is named after its own: {names}.")
        outputs: Outputs = {}
        for graph, own in by_graph.items():
            outputs |= {f"{graph}.{name}": array for name, array in self.graphs[graph].run(own).items()}
        return outputs

    def on_one_thread(self) -> Runner | None:
        """The same variant, confined to the thread that calls it. Returns None where the device has no such form."""
        graphs = {}
        for name, graph in self.graphs.items():
            if graph.run_on_one_thread is None:
                return None
            graphs[name] = replace(graph, run=graph.run_on_one_thread, run_on_one_thread=None, bind=None)
        return replace(self, graphs=graphs, threads=1)


class HasCurrent(Protocol):
    """What `registry.load` returns, or what `registry.watch` yields."""

    @property
    def current(self) -> Any: ...


def current_of(served: Any, helper: str) -> Any:
    if not hasattr(served, "current"):
        raise InputError(f"{helper} takes a loaded model, not a {type(served).__name__}: {helper}(registry.load(uri))")
    return served.current
