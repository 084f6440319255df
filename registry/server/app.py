"""The ASGI application: admit a request, let its protocol read it, queue the call, and reply."""

import asyncio
import functools
import logging
import time
import traceback
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from registry.errors import InputError, RegistryError
from registry.server import openapi
from registry.server.access import Access
from registry.server.batcher import Answers, Batcher, LongBatcher, QueuedCall
from registry.server.connections import Connection
from registry.server.exchange import Call, HttpError, Request, Route, json_reply, overloaded
from registry.server.limits import BODY_SECONDS, SMALL, Limits
from registry.server.metrics import Metrics
from registry.server.protocols import cohere, open_inference, openai, own, scoring, tei, transcriptions
from registry.server.replies import Replies
from registry.server.reruns import Allowance
from registry.server.router import Router
from registry.server.served import Served
from registry.server.trials import Trials
from registry.tasks.http import TooLargeError

log = logging.getLogger("ortship")

_GONE = 499  # nginx's status for a caller who left


@dataclass(slots=True)
class _Progress:
    """How far a request has come."""

    held_bytes: int = 0
    call: Call | None = None
    cors_headers: list[tuple[bytes, bytes]] = field(default_factory=list)


class App:
    def __init__(self, models: Mapping[str, Served], limits: Limits, access: Access) -> None:
        self.models, self.limits, self.metrics = models, limits, Metrics(models)
        self.trials = Trials(models, Allowance(limits.body, self.idle_seconds), self.metrics)
        self._access, self._replies = access, Replies(limits.unread_bytes)
        self._long_batchers = {name: LongBatcher(limits, 1, self.metrics.of_queue(name)) for name in models}
        self._batchers = {name: self._new_batcher(served) for name, served in models.items()}
        self._reader = ThreadPoolExecutor(1, "ortship-read")  # one at a time, since JSON swells as it is parsed
        self._held_bytes = 0
        metrics = Route("GET", "/metrics", "Metrics for Prometheus.", self._render_metrics)
        # Our own come first, since OpenAI's route for one model would also match NAME:predict.
        routes = [*own.ROUTES, *openai.ROUTES, *cohere.ROUTES, *open_inference.ROUTES, *scoring.ROUTES, metrics]
        routes += [*tei.ROUTES, *transcriptions.ROUTES]
        self._router = Router([*routes, *openapi.routes_describing(routes)])

    def idle_seconds(self) -> float:
        """For how long no model has had work."""
        return min(batcher.idle_seconds for batcher in (*self._batchers.values(), *self._long_batchers.values()))

    def close(self) -> None:
        self.trials.close()
        for served in self.models.values():
            served.close()
        for batcher in (*self._batchers.values(), *self._long_batchers.values()):
            batcher.close()
        self._reader.shutdown()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route, scope["path_params"] = self._router.find(scope["method"], scope["path"])
        response, connection = await self._response(route, scope, receive), scope["state"]["connection"]
        try:
            await self._replies.send(response, connection, send)
        except asyncio.CancelledError:  # the drain is over
            connection.hang_up()

    async def _response(self, route: Route, scope: Scope, receive: Receive) -> Response:
        """Once this returns, nothing of the request is in memory."""
        started, progress = time.perf_counter(), _Progress()
        try:
            response = await self._answer(route, scope, receive, progress)
        except (Exception, asyncio.CancelledError) as caught:
            error = _as_http_error(caught, route, progress.call)
            response = json_reply(route.error(error), error.status, error.headers)
            caught.__traceback__ = None  # its frames hold the body, in a cycle that would outlive the request
        finally:
            self._held_bytes -= progress.held_bytes
        response.raw_headers += progress.cors_headers
        call = progress.call
        if call is not None:
            response.raw_headers += call.loaded.headers
        if route.method != "GET":
            seconds = time.perf_counter() - started
            self.metrics.count_request(call, route.path, response.status_code, seconds)
        return response

    async def _answer(self, route: Route, scope: Scope, receive: Receive, progress: _Progress) -> Response:
        headers, connection = dict(scope["headers"]), scope["state"]["connection"]
        self._access.require_known_host(headers, scope["server"][0])
        progress.cors_headers = self._access.cors_headers(headers)
        if progress.cors_headers and scope["method"] == "OPTIONS":  # a browser asks first, with no key
            return Response(status_code=204)
        trusted = self._access.has_key(headers)
        if not trusted and not route.public:
            message = "This server needs its API key, in the header 'Authorization: Bearer KEY'."
            raise HttpError(401, message, {"www-authenticate": "Bearer"})
        if route.method and scope["method"].replace("HEAD", "GET") != route.method:
            raise HttpError(405, f"This route takes {route.method}.", {"allow": route.method})
        body = b""
        if route.method == "POST":
            if scope["query_string"]:
                raise InputError("This route takes no query string. Put options in the body.")
            body = await self._receive_body(headers, connection, receive, progress)
        request = Request(self.models, self.limits, scope["path_params"], headers, body, trusted)
        if route.method != "POST":
            return await self._replies.build(functools.partial(route.handle, request))
        call = progress.call = await self._read(route, request)
        plan = await self.trials.plan(request, call, scope.get("client"), functools.partial(self._read, route))
        body = request.body = b""  # the call's items take its place in memory
        call, answers, response = await self.trials.answer(plan, functools.partial(self._run, connection))
        progress.call = call  # a canary's, perhaps
        if cut := sum(map(call.task.http.was_cut, answers)):
            response.raw_headers.append((b"x-ortship-truncated", str(cut).encode()))
            self.metrics.truncated.labels(call.name).inc(cut)
        return response

    async def _read(self, route: Route, request: Request) -> Call:
        if len(request.body) <= SMALL:
            call = route.handle(request)
        else:
            call = await asyncio.get_running_loop().run_in_executor(self._reader, route.handle, request)
        assert isinstance(call, Call)
        return call

    async def _receive_body(
        self, headers: Mapping[bytes, bytes], connection: Connection, receive: Receive, progress: _Progress
    ) -> bytes:
        if headers.get(b"content-encoding", b"identity").lower() != b"identity":
            raise HttpError(415, "A compressed body is not supported. Send it with no Content-Encoding.")
        announced = int(headers.get(b"content-length", 0))
        self._require_room(announced, announced)
        if connection.has_whole_request:  # most do, and a timer would slow them
            return await self._receive_chunks(receive, progress)
        try:
            async with asyncio.timeout(BODY_SECONDS):
                return await self._receive_chunks(receive, progress)
        except TimeoutError:
            raise HttpError(408, f"The body did not arrive within {BODY_SECONDS} seconds.") from None

    async def _receive_chunks(self, receive: Receive, progress: _Progress) -> bytes:
        """Bytes count as they arrive, so that a caller who only announces a large body takes no one's room."""
        chunks = []
        while True:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise HttpError(_GONE, "The caller left.")
            size = len(message["body"])
            self._require_room(progress.held_bytes + size, size)
            progress.held_bytes += size
            self._held_bytes += size
            chunks.append(message["body"])
            if not message["more_body"]:
                return b"".join(chunks)

    def _require_room(self, body_size: int, more: int) -> None:
        if body_size > self.limits.body:
            raise TooLargeError(f"The body is over the limit of {self.limits.body:,} bytes. Split the request.")
        # A body leaves room for as much again, so large ones never shut out smaller ones.
        if body_size > SMALL and self._held_bytes + more + body_size > self.limits.held_bytes:
            raise overloaded(f"it holds {self._held_bytes:,} bytes of requests")

    async def _run(self, connection: Connection, call: Call) -> tuple[Answers, Response]:
        """The call keeps its place in the queue until there is room for its reply."""
        batcher, is_long = self._batchers[call.name], call.task.http.is_long
        if is_long:
            loop = asyncio.get_running_loop()
            has_long_item = await loop.run_in_executor(self._reader, lambda: any(map(is_long, call.items)))
            if has_long_item:
                batcher = self._long_batchers[call.name]
        job = batcher.submit(call)
        connection.when_lost(functools.partial(_abandon, job))
        try:
            answers = await (job.future if call.timeout is None else _within(call.timeout, job))
            return answers, await self._replies.build(functools.partial(call.reply, answers))
        finally:
            batcher.release(job)
            connection.when_lost(None)

    def _new_batcher(self, served: Served) -> Batcher:
        loaded = served.current
        threads = loaded.runner.threads if loaded.one_thread else 1
        batcher = Batcher(self.limits, threads, self.metrics.of_queue(served.name))
        self.metrics.track_queued(served.name, lambda: batcher.requests + self._long_batchers[served.name].requests)
        return batcher

    def _render_metrics(self, request: Request) -> Response:
        return Response(generate_latest(self.metrics.registry), headers={"content-type": CONTENT_TYPE_PLAIN_0_0_4})


async def _within(seconds: float, job: QueuedCall) -> Answers:
    try:
        return await asyncio.wait_for(job.future, seconds)
    except TimeoutError:
        raise HttpError(504, f"There was no answer within the request's timeout of {seconds:g} s.") from None


def _abandon(job: QueuedCall) -> None:
    if not job.future.done():
        job.future.set_exception(HttpError(_GONE, "The caller left."))


def _as_http_error(error: BaseException, route: Route, call: Call | None) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, asyncio.CancelledError):
        return HttpError(503, "The server stopped before it could answer. Try again.", {"retry-after": "1"})
    message = str(error)
    if call is not None:  # where the model lies is not the caller's business
        message = message.replace(str(call.loaded.model.root.absolute()), call.name)
    if isinstance(error, InputError):
        return HttpError(413 if isinstance(error, TooLargeError) else 400, message)
    # An error's message may quote the request, so the log gets only its kind and place.
    frame = traceback.extract_tb(error.__traceback__)[-1]
    log.error("%s failed with %s at %s:%s.", route.path, type(error).__name__, frame.filename, frame.lineno)
    if isinstance(error, RegistryError):
        return HttpError(500, message)
    return HttpError(500, f"The server failed with {type(error).__name__}. Its log says where.")
