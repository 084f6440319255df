"""OpenAI's embeddings and list of models."""

import base64
from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import Field, WithJsonSchema
from starlette.responses import Response

from registry.errors import InputError
from registry.server.exchange import Call, HttpError, Request, Route, json_reply, read_fields, written
from registry.server.json_body import read_json
from registry.server.served import Loaded, Served
from registry.tasks import embed
from registry.tasks.http import Fields

TEXTS_SCHEMA = {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]}
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


class EmbeddingRequest(Fields):
    input: Annotated[Any, WithJsonSchema(TEXTS_SCHEMA)] = Field(description="A text, or a list of texts.")
    model: str | None = Field(None, description="Needed where several models give embeddings.")
    encoding_format: Literal["float", "base64"] | None = Field(None, description="float, or base64 of float32.")
    dimensions: int | None = Field(None, description="Keep the first so many, for a Matryoshka model.")
    prompt_name: str | None = Field(None, description="One of the model's prompts, in place of its default.")
    prompt: str | None = Field(None, description="Text to put before each input instead.")
    user: str | None = Field(None, description="Changes no answer, and is not kept.")


def embeddings(request: Request) -> Call:
    body = read_fields(EmbeddingRequest, read_json(request.body))
    name, loaded = request.model_speaking("embeddings", body.model)
    if isinstance(body.input, list) and body.input and isinstance(body.input[0], int | list):
        raise InputError(
            "input must be text: token ids belong to another tokenizer. "
            "In LangChain, pass check_embedding_ctx_length=False."
        )
    check_dimensions(request.model(name), loaded, body.dimensions)
    task = loaded.task
    options = read_fields(task.http.options, body.model_dump(include={"prompt_name", "prompt"}, exclude_none=True))

    def reply(answers: Sequence[Any]) -> Response:
        vectors: Sequence[Any] = embed.shortened(written(task, answers, options), body.dimensions)
        if body.encoding_format == "base64":
            vectors = [base64.b64encode(vector.astype("<f4", copy=False).tobytes()).decode() for vector in vectors]
        data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
        tokens = sum(answer.tokens for answer in answers)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return json_reply({"object": "list", "data": data, "model": name, "usage": usage})

    return Call(name, loaded, task, request.read_items(loaded, task, body.input), options, reply)


def check_dimensions(served: Served, loaded: Loaded, dimensions: int | None) -> None:
    """Only a Matryoshka model was trained to be shortened, and a caller cannot see what another one loses."""
    if dimensions is None:
        return
    width = int(loaded.runner.signature.outputs[0].shape[-1])
    if not 1 <= dimensions <= width:
        raise InputError(f"dimensions must be from 1 to the model's own {width}.")
    if dimensions < width and not (loaded.runner.options.get("matryoshka") or served.allow_dimensions):
        raise InputError(
            f"dimensions: {served.name!r} is not known as a Matryoshka model, so vectors shorter than its {width} may "
            "search worse. Leave it out, or start the server with --allow-dimensions."
        )


def list_models(request: Request) -> Response:
    return json_reply({"object": "list", "data": [describe(served) for served in request.models.values()]})


def one_model(request: Request) -> Response:
    return json_reply(describe(request.model(request.path["name"])))


def describe(served: Served) -> dict[str, Any]:
    loaded = served.current
    model, form = loaded.model, loaded.task.http
    return {
        "id": served.name,
        "name": served.name,  # KServe's clients read this and the next
        "ready": True,
        "object": "model",
        "created": int(datetime.fromisoformat(model.manifest.created_at).timestamp()),
        "owned_by": "ortship",
        "version": model.version,
        "variant": model.variant,
        "task": model.task,
        "inputs": form.inputs,
        "parameters": list(form.options.model_fields),
    }


def openai_error(error: HttpError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": error.message, "type": kind, "param": None, "code": None}}


ROUTES = [
    Route("POST", "/v1/embeddings", "Vectors of texts, in OpenAI's form.", embeddings, EmbeddingRequest, openai_error),
    Route("GET", "/v1/models", "The models, each with its task and what it takes.", list_models, error=openai_error),
    Route("GET", "/v1/models/{name}", "One model.", one_model, error=openai_error),
]
