"""A model under the name that callers use, and the version of it that answers a request."""

import copy
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

from registry.evidence.sequential import AuditState
from registry.loading.load import load
from registry.loading.model import Model
from registry.loading.watch import Live, Status, watch
from registry.storage.reference import is_reference
from registry.tasks.runner import Runner
from registry.tasks.table import task_of
from registry.tasks.task import Task

CanaryState = Literal["waiting", "serving", "withdrawn", "refused"]


@dataclass(frozen=True, eq=False)
class Loaded:
    """One version, ready to answer. A request keeps the one that it met, so it never mixes versions."""

    model: Model
    task: Task
    runner: Runner
    one_thread: Runner | None  # confined to the calling thread, where the task and the device allow that
    headers: list[tuple[bytes, bytes]]


@dataclass(frozen=True)
class AuditStatus:
    state: AuditState
    variant: str
    requests: int = 0  # that were judged
    reason: str | None = None  # why it is failing, or cannot be audited
    moved_to: str | None = None


@dataclass(frozen=True)
class CanaryStatus:
    state: CanaryState  # "waiting": its reference names nothing that can be served, or the holder itself
    version: int | None = None
    requests: int = 0
    reason: str | None = None


class Served:
    """A watched reference, or a folder, which never changes."""

    def __init__(
        self,
        uri: str,
        name: str | None,
        *,
        interval: float,
        allow_new_vectors: bool,
        allow_dimensions: bool = False,
        **options: Any,
    ) -> None:
        self.uri, self.allow_dimensions = uri, allow_dimensions
        self.audits: tuple[AuditStatus, ...] = ()  # of each reduced variant of this version that has served
        self.canary: CanaryStatus | None = None
        self._loaded: Loaded | None = None
        self._moved: tuple[Model, Model] | None = None  # the source's model, and the variant that serves in its place
        self._source: Live | Model
        if is_reference(uri):
            self._source = watch(
                uri, interval=interval, on_change=self._changed, allow_new_vectors=allow_new_vectors, **options
            )
        else:
            self._source = load(uri, **options)
        self.name = name or self.current.model.name

    @property
    def current(self) -> Loaded:
        model, moved, loaded = self._source.current, self._moved, self._loaded
        if moved is not None and moved[0] is model:
            model = moved[1]
        if loaded is None or loaded.model is not model:
            loaded = self._loaded = _prepare(model)
        return loaded

    @property
    def status(self) -> Status:
        if isinstance(self._source, Live):
            return self._source.status
        return Status("current", self._source.version)

    @property
    def is_ok(self) -> bool:
        """A variant that failed its audit is trouble only for as long as it serves."""
        still_failing = any(audit.state == "failing" and audit.moved_to is None for audit in self.audits)
        return self.status.ok and not still_failing

    def health(self, *, trusted: bool) -> dict[str, Any]:
        audits, canary = self.audits, self.canary
        health: dict[str, Any] = asdict(self.status) | {
            "variant": self.current.model.variant,
            "audit": None,
            "canary": None,
        }
        if audits:
            failed = [audit.variant for audit in audits if audit.state == "failing"]
            health["audit"] = asdict(audits[-1]) | {"failed": failed}
        if canary:
            health["canary"] = asdict(canary)
        if not trusted:
            del health["error"]  # it may name the registry's address
            if canary:
                del health["canary"]["reason"]  # it may name the model's labels
        return health

    def move(self, old: Model, new: Model) -> None:
        """Serve another variant in place of `old`, until the version changes. Running requests are not touched."""
        source = self._source.current
        if self.current.model is old:
            self._moved = source, new

    def standing_for(self, loaded: Loaded) -> Self:
        """A stand-in of the same name, which always answers with `loaded`."""
        stand_in = copy.copy(self)
        stand_in._source, stand_in._loaded, stand_in._moved = loaded.model, loaded, None
        return stand_in

    def close(self) -> None:
        if isinstance(self._source, Live):
            self._source.close()

    def _changed(self, status: Status) -> None:
        """Let go of the old version now, though no request may come for hours."""
        if self._moved is not None and self._moved[0] is not self._source.current:
            self._moved = None
        self._loaded = None


def _prepare(model: Model) -> Loaded:
    task, runner = task_of(model.manifest), model.runner
    one_thread = runner.on_one_thread() if task.http.spreads and runner.threads > 1 else None
    headers = [
        (b"x-ortship-version", str(model.version).encode()),
        (b"x-ortship-variant", model.variant.encode("unicode_escape")),
    ]
    return Loaded(model, task, runner, one_thread, headers)
