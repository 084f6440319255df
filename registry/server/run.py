"""Load the models, listen, and drain on a signal."""

import contextlib
import functools
import gc
import ipaddress
import logging
import os
import signal
import socket
from collections.abc import Mapping, Sequence
from typing import Any

import uvicorn

from registry.errors import InputError
from registry.server.access import access_for
from registry.server.app import App
from registry.server.connections import Connection, within_file_limit
from registry.server.limits import DRAIN_SECONDS, Limits
from registry.server.served import Served
from registry.server.trial_options import TrialOptions

log = logging.getLogger("ortship")

_LAME_DUCK_SECONDS = 1  # after a signal, busy connections are told to close with a reply and not cut between two


def serve(
    sources: Sequence[tuple[str | None, str]],
    *,
    host: str,
    port: int,
    limits: Limits,
    allow_host: Sequence[str],
    allow_origin: Sequence[str],
    trials: TrialOptions,
    **options: Any,
) -> None:
    """Serve each (name, URI) until SIGTERM or SIGINT. `options` are those of `Served`."""
    api_key = _api_key()
    # Listening first finds a taken port at once, and lets an early caller wait for the models.
    with _listen(host, port) as listener, contextlib.ExitStack() as cleanup:
        address, port = listener.getsockname()[:2]
        access = access_for(address, api_key, allow_host, allow_origin)
        app = App(_load(sources, options), limits, access)
        cleanup.callback(app.close)
        app.trials.start(trials, options)
        if api_key is None and not ipaddress.ip_address(address).is_loopback:
            log.warning("Anyone who can reach %s may call the models. Set ORTSHIP_API_KEY to ask for a key.", address)
        log.info("Listening on http://%s:%d", f"[{address}]" if ":" in address else address, port)
        _run(app, listener)
    log.info("Stopped.")


def _api_key() -> str | None:
    key = os.environ.get("ORTSHIP_API_KEY")
    if key is not None and not key.strip():
        raise InputError("ORTSHIP_API_KEY is empty. Give it a key, or unset it to serve without one.")
    return key and key.strip()  # a secret from a file often ends in a newline


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error}. Choose another host or port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _load(sources: Sequence[tuple[str | None, str]], options: Mapping[str, Any]) -> dict[str, Served]:
    models: dict[str, Served] = {}
    for name, uri in sources:
        served = Served(uri, name, **options)
        if served.name in models:
            raise InputError(f"Two models are named {served.name!r}. Give one another name, as in other={uri}")
        models[served.name] = served
        model = served.current.model
        log.info("%s: version %d, %s, %s on %s.", served.name, model.version, model.task, model.variant, model.provider)
    return models


def _run(app: App, listener: socket.socket) -> None:
    protocol: Any = functools.partial(Connection, within_file_limit(app.limits.connections(len(app.models))))
    config = uvicorn.Config(
        app,
        interface="asgi3",
        http=protocol,
        lifespan="off",
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_lame_duck=_LAME_DUCK_SECONDS,
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again once it has drained, which would end the process before a shadow's last report.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    gc.freeze()  # each full collection would otherwise walk all of MLflow's objects while requests wait
    server.run([listener])
