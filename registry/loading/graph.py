"""One graph of a loaded version: what `model.graphs[NAME]` is."""

from typing import Any

import numpy as np

from registry.bundle.seeds import with_seeds
from registry.errors import InputError
from registry.loading.inputs import InputChecker, served_coverage
from registry.loading.selection import Choice
from registry.loading.sessions import Sessions
from registry.storage.bundle import Bundle
from registry.tasks.runner import GraphRunner
from registry.tensors import Feeds, Outputs, Run


class LoadedGraph:
    def __init__(self, name: str, bundle: Bundle, choice: Choice, sessions: Sessions) -> None:
        manifest = bundle.manifest
        self.name, self.signature = name, manifest.graphs[name].signature
        self._variant, self._target = manifest.variants[choice.variant], choice.placement.targets[name]
        self._sessions = sessions
        self._checker = InputChecker(
            self.signature,
            served_coverage(manifest, choice.variant, name),
            manifest.prefix(name, " of ") + (bundle.label if bundle.cached else "this version"),  # never a path
            only_values=self._variant.parts[name].only_values,
            shared_axes=not bundle.foreign,  # other tools reuse one axis name for sizes that differ
        )

    def run(self, feeds: Feeds) -> Outputs:
        """Arrays by input name in, arrays by output name out. A seed that is left out is drawn afresh."""
        feeds = with_seeds(feeds, self.signature.seeds)
        if not self._checker.check(feeds):
            return self._checker.run_in_parts(self.run, feeds)
        return self._sessions.shared.sessions[self.name].run(feeds)

    def bind(self, constants: Feeds) -> Run:
        """Keep `constants` on the device across calls. The result takes the other inputs, from one thread at a time."""
        seeds = self.signature.seeds
        constants = with_seeds(constants, (name for name in seeds if name in constants))
        self._checker.check_some(constants)
        bound = self._sessions.shared.sessions[self.name].bind(constants)
        kept = {name: np.copy(array) for name, array in constants.items()}  # for a batch that runs in parts

        def run(feeds: Feeds) -> Outputs:
            if bound_already := kept.keys() & feeds.keys():
                raise InputError(f"Input {min(bound_already)!r} is bound already. To change it, call bind() again.")
            feeds = with_seeds(feeds, (name for name in seeds if name not in kept))
            return bound(feeds) if self._checker.check({**kept, **feeds}) else self.run({**kept, **feeds})

        return run

    @property
    def session(self) -> Any:
        """The `onnxruntime.InferenceSession`."""
        return self._sessions.shared.sessions[self.name].ort

    @property
    def run_options(self) -> Any:
        return self._sessions.shared.sessions[self.name].run_options

    def for_task(self) -> GraphRunner:
        return GraphRunner(
            self.run,
            self._target.narrowed(self.signature),
            run_on_one_thread=self._run_on_one_thread if self._sessions.has_one_thread_form else None,
            bind=self.bind,
            check=lambda feeds: self._checker.check(with_seeds(feeds, self.signature.seeds)),
            only_values=self._variant.parts[self.name].only_values,
            batch_dependent=self._variant.is_batch_dependent(self.name),
            packs_tokens=self._variant.parts[self.name].packs_tokens,
        )

    def __repr__(self) -> str:
        inputs = ", ".join(spec.name for spec in self.signature.inputs)
        outputs = ", ".join(spec.name for spec in self.signature.outputs)
        return f"<Graph {self.name!r}: {inputs} -> {outputs}>"

    def _run_on_one_thread(self, feeds: Feeds) -> Outputs:
        feeds = with_seeds(feeds, self.signature.seeds)
        if not self._checker.check(feeds):
            return self._checker.run_in_parts(self._run_on_one_thread, feeds)
        return self._sessions.one_thread.sessions[self.name].run(feeds)
