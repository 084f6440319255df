"""What a protocol is made of: routes that turn a request into a reply, or into a call for a model to answer."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import orjson
from pydantic import ValidationError
from starlette.responses import Response

from registry.errors import InputError
from registry.server.limits import Limits
from registry.server.served import Loaded, Served
from registry.tasks.http import Fields, TooLargeError
from registry.tasks.runner import Runner
from registry.tasks.task import Task

F = TypeVar("F", bound=Fields)


class HttpError(Exception):
    """A reply that is not a success. Its message is for the caller alone: it may quote the request."""

    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.headers = status, message, headers


def overloaded(cause: str) -> HttpError:
    return HttpError(429, f"The server is overloaded: {cause}. Try again shortly.", {"retry-after": "1"})


@dataclass(slots=True)
class Call:
    """Work for one version of one model."""

    name: str
    loaded: Loaded
    task: Task  # the model's own, or `tensors` where the protocol runs its bare graphs
    items: list[Any]
    options: Fields
    reply: Callable[[Sequence[Any]], Response]  # takes an answer for each item
    timeout: float | None = None  # seconds, after which the caller wants a refusal
    keywords: dict[str, Any] = field(init=False)  # the options that `answer` takes

    def __post_init__(self) -> None:
        self.keywords = self.options.model_dump()

    def answer(self, runner: Runner, items: Sequence[Any]) -> list[Any]:
        answers = self.task.answer(runner, items, **self.keywords)
        if len(answers) != len(items):
            raise RuntimeError("The task did not give one answer for each item.")
        return answers


@dataclass(slots=True)
class Request:
    models: Mapping[str, Served]
    limits: Limits
    path: Mapping[str, str]  # the path's parameters
    headers: Mapping[bytes, bytes]
    body: bytes
    trusted: bool  # it has the API key, or none is needed

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode("latin-1")

    def model(self, name: str) -> Served:
        if name not in self.models:
            known = f" The models are: {', '.join(self.models)}." if self.trusted else ""
            raise HttpError(404, f"There is no model named {name[:200]!r}.{known}")
        return self.models[name]

    def model_speaking(self, protocol: str, name: str | None) -> tuple[str, Loaded]:
        """The model of that name or, with no name, the only one whose task has this protocol."""
        if name is None:
            able = [name for name, served in self.models.items() if protocol in served.current.task.http.protocols]
            if len(able) != 1:
                raise InputError(f"Name a model in 'model'. Those that serve {protocol}: {', '.join(able) or 'none'}.")
            name = able[0]
        loaded = self.model(name).current
        if protocol not in loaded.task.http.protocols:
            raise InputError(
                f"The task of {name!r} is {loaded.model.task}, which does not serve {protocol}. "
                f"Post to /v1/models/{name}:predict."
            )
        return name, loaded

    def read_items(self, loaded: Loaded, task: Task, inputs: Any) -> list[Any]:
        self.require_few(inputs)
        items = task.http.read(loaded.runner, inputs)
        if not items:
            raise InputError("The request holds no inputs.")
        return items

    def require_few(self, inputs: Any) -> None:
        if isinstance(inputs, list) and len(inputs) > self.limits.items:
            raise TooLargeError(f"The request has {len(inputs)} items, and the limit is {self.limits.items}. Split it.")


def plain_error(error: HttpError) -> dict[str, Any]:
    return {"error": error.message}


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    summary: str
    handle: Callable[[Request], Any]  # gives a Call for a POST, and otherwise a Response
    body: type[Fields] | None = None  # for the OpenAPI document
    error: Callable[[HttpError], dict[str, Any]] = plain_error
    public: bool = False  # needs no API key
    media_type: str = "application/json"  # of the body


def read_fields(kind: type[F], fields: Any, place: str = "") -> F:
    """`place` is the field of the body that holds them, if it is not the body itself."""
    try:
        return _defaults(kind) if fields == {} else kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        where = ".".join(str(part)[:80] for part in (place, *first["loc"]) if part != "")
        cause = first["ctx"]["error"] if first["type"] == "value_error" else first["msg"]
        raise InputError(f"{where or 'The body'}: {cause}.") from None


@functools.cache
def _defaults(kind: type[F]) -> F:
    """Most requests set no option, and can share one frozen object."""
    return kind.model_validate({})


def to_json(document: Any) -> bytes:
    return orjson.dumps(document, default=lambda array: array.tolist(), option=orjson.OPT_SERIALIZE_NUMPY)


def json_reply(document: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(document), status, headers, "application/json")


def require_finite(answers: Any) -> None:
    """JSON has no NaN, and a null in its place would pass for an answer."""
    if not is_finite(answers):
        raise HttpError(422, "The model's answer to these inputs holds NaN or infinity.")


def is_finite(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind != "f" or bool(np.isfinite(value).all())
    if isinstance(value, (list, tuple)):
        return all(map(is_finite, value))
    if isinstance(value, dict):
        return all(map(is_finite, value.values()))
    if isinstance(value, (float, np.floating)):
        return math.isfinite(value)
    return True


def written(task: Task, answers: Sequence[Any], options: Fields) -> Any:
    """The answers to one request, as its reply holds them."""
    document = task.http.write(answers, options)
    require_finite(document)
    return document
