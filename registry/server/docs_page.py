"""The page `/docs`. A browser cannot send the API key for a page, so the page is open and asks for the models."""

import functools
import json
from collections.abc import Callable
from html import escape
from pathlib import Path
from typing import Any

from starlette.responses import HTMLResponse, RedirectResponse, Response

from registry.server.exchange import Request, Route, json_reply
from registry.server.protocols.openai import describe
from registry.server.served import Loaded

_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "frame-ancestors 'none'"
)


def routes_showing(document: Callable[[], dict[str, Any]]) -> list[Route]:
    """`document` gives the OpenAPI document."""

    @functools.cache
    def page() -> str:
        template = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
        return template.replace("<!-- routes -->", _routes(document()))

    def show(request: Request) -> Response:
        return HTMLResponse(page(), headers={"content-security-policy": _POLICY})

    return [
        Route("GET", "/", "Leads to /docs.", lambda request: RedirectResponse("docs"), public=True),
        Route("GET", "/docs", "The models and the routes, as a page.", show, public=True),
        Route("GET", "/docs/models", "The models, each with an example request.", _models),
    ]


def _models(request: Request) -> Response:
    models = []
    for served in request.models.values():
        loaded = served.current
        more = loaded.task.http.example_request(loaded.runner)
        models.append(describe(served) | {"example": _example(loaded), "example_request": more})
    return json_reply(models)


def _example(loaded: Loaded) -> Any:
    """The `inputs` of a request, or None."""
    task, model = loaded.task, loaded.model
    if task.http.example is not None:
        return task.http.example(loaded.runner)
    if task.pyfunc is None:
        return None
    try:
        rows = task.pyfunc.example(model.root, model.manifest) or []
    except (OSError, json.JSONDecodeError):  # the folder was changed after the load
        return None
    items = []
    for row in rows:
        is_one_column = isinstance(row, dict) and len(row) == 1
        items.append(next(iter(row.values())) if is_one_column else row)
    return items or None


def _routes(document: dict[str, Any]) -> str:
    lines = []
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            lines.append(f"<details><summary><code>{method.upper()} {escape(path)}</code>")
            lines.append(f"<span>{escape(operation['summary'])}</span></summary>")
            if "requestBody" in operation:
                [content] = operation["requestBody"]["content"].values()
                lines.append(_fields(document["components"]["schemas"][content["schema"]["$ref"].rpartition("/")[2]]))
            lines.append("<dl>")
            for status, response in operation["responses"].items():
                lines.append(f"<dt>{status}<dd>{escape(response['description'])}")
            lines.append("</dl></details>")
    return "\n".join(lines)


def _fields(schema: dict[str, Any]) -> str:
    rows = []
    for name, field in schema["properties"].items():
        need = "Required. " if name in schema.get("required", ()) else ""
        rows.append(f"<dt><code>{escape(name)}</code><dd>{need}{escape(field.get('description', ''))}")
    return f"<dl>{''.join(rows)}</dl>"
