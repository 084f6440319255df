"""A loaded version: one variant with a session for each graph, which threads may share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from registry.bundle.manifest import Manifest
from registry.errors import InputError
from registry.loading.graph import LoadedGraph
from registry.loading.processes import once_per_process
from registry.loading.selection import Choice, LoadOptions
from registry.loading.sessions import Sessions
from registry.storage.bundle import Bundle
from registry.storage.reference import Version
from registry.tasks.preprocessing import replay_preprocessing
from registry.tasks.runner import Runner
from registry.tasks.table import task_of, task_or_tensors
from registry.tasks.tokenizer import Tokenizer, load_tokenizer
from registry.tensors import Feeds, Outputs, Run


class _Graphs(dict[str, LoadedGraph]):
    def __missing__(self, name: str) -> LoadedGraph:
        raise InputError(f"This version has no graph {name!r}. It has: {', '.join(self)}.")


class Model:
    """What `registry.load` returns. `run`, `bind`, `session` and `run_options` are those of its only graph."""

    def __init__(self, bundle: Bundle, choice: Choice, options: LoadOptions, passed_over: tuple[str, ...] = ()) -> None:
        self._bundle, self._choice, self._options = bundle, choice, options
        self.opened_from = bundle, options  # to open another variant of this very version
        self._sessions = Sessions(bundle, choice, options)
        self._tokenizer: Tokenizer | None = None
        manifest, session = bundle.manifest, next(iter(self._sessions.shared.sessions.values()))
        self.name: str = bundle.name
        self.version: int = bundle.version
        self.registered: Version = bundle.registered
        self.variant: str = choice.variant
        self.provider: str = session.provider
        self.threads: int = session.threads
        self.device_type: str = session.device_type
        self.device_id: int = session.device_id
        self.manifest: Manifest = manifest
        self.task: str = manifest.task
        self.root: Path = bundle.served_root
        self.passed_over = passed_over  # why each better variant or device is not the one
        self.stale: bool = bundle.stale  # came from the cache, unconfirmed by the registry
        self.has_evidence: bool = not bundle.foreign
        # The recipe's own files and the task's, each checked against its sha256 by this load.
        self.files: Mapping[str, Path] = {file.path: self.root / file.path for file in manifest.assets}
        self.graphs: Mapping[str, LoadedGraph] = _Graphs(
            {name: LoadedGraph(name, bundle, choice, self._sessions) for name in manifest.graphs}
        )
        self._for_task = {name: graph.for_task() for name, graph in self.graphs.items()}
        if preprocessing := task_or_tensors(manifest).preprocessing:
            replay_preprocessing(preprocessing, self.runner, self.root)

    def predict(self, inputs: Any, **options: Any) -> Any:
        """From the caller's own inputs, such as texts, to the answers of the model's task."""
        return task_of(self.manifest).predict(self.runner, inputs, **options)

    def run(self, feeds: Feeds) -> Outputs:
        """Arrays by input name in, arrays by output name out."""
        return self._only_graph("run").run(feeds)

    def bind(self, constants: Feeds) -> Run:
        """Keep `constants` on the device across calls. The result takes the other inputs, from one thread at a time."""
        return self._only_graph("bind").bind(constants)

    @property
    def session(self) -> Any:
        """The `onnxruntime.InferenceSession`."""
        return self._only_graph("session").session

    @property
    def run_options(self) -> Any:
        return self._only_graph("run_options").run_options

    @property
    def current(self) -> Self:
        """Itself, so that a model and a watch can be used alike."""
        return self

    @property
    def runner(self) -> Runner:
        """The model as its task runs it. The tokenizer loads on first use; threads that race each load a right one."""
        manifest = self.manifest
        if manifest.text and self._tokenizer is None:
            self._tokenizer = load_tokenizer(self._bundle.fetch(manifest.assets), manifest.text)
        on_cpu, accelerator = self.device_type == "cpu", self._sessions.shared.accelerator
        options = manifest.task_options | manifest.variants[self.variant].task_options
        return Runner(self._for_task, self._tokenizer, options, self.threads, on_cpu, accelerator)

    def __repr__(self) -> str:
        facts = [f"{self.variant} on {self.provider}"]
        if self.stale:
            facts.append("stale")
        if not self.has_evidence:
            facts.append("no evidence")
        return f"<Model {self.name!r} version {self.version}: {', '.join(facts)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker opens this very version and variant, wherever the reference has moved to since."""
        return once_per_process(Model, self._bundle, self._choice, self._options, self.passed_over)

    def _only_graph(self, wanted: str) -> LoadedGraph:
        first, *others = self.graphs.values()
        if others:
            raise InputError(
                f"{self._bundle.label} has the graphs {', '.join(self.graphs)}. "
                f"Choose one, as in model.graphs[{first.name!r}].{wanted}."
            )
        return first
