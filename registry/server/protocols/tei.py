"""`/embed` and `/rerank` of Hugging Face's text-embeddings-inference."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, WithJsonSchema
from starlette.responses import Response

from registry.errors import InputError
from registry.server.exchange import Call, HttpError, Request, Route, json_reply, read_fields, require_finite, written
from registry.server.json_body import read_json
from registry.server.protocols.cohere import read_pairs
from registry.server.protocols.openai import TEXTS_SCHEMA, check_dimensions
from registry.server.served import Loaded
from registry.tasks import embed, rerank, scores
from registry.tasks.http import Fields, TooLargeError

_ERROR_TYPES = {429: "overloaded", 500: "backend", 503: "unhealthy"}


class _TextRequest(Fields):
    model: str | None = Field(None, description="Needed where several models serve this route.")
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = Field(
        None, description="Only the model's own."
    )


class EmbedRequest(_TextRequest):
    inputs: Annotated[Any, WithJsonSchema(TEXTS_SCHEMA)] = Field(description="A text, or a list of texts.")
    normalize: bool = Field(True, description="Scale each vector to length 1. If false, it is as the model gives it.")
    truncate: bool = Field(True, description="If false, a text past the length limit is refused.")
    prompt_name: str | None = Field(None, description="One of the model's prompts, in place of its default.")
    dimensions: int | None = Field(None, description="Keep the first so many, for a Matryoshka model.")


class RankRequest(_TextRequest):
    query: str = Field(description="What to rank the texts for.")
    texts: list[Any] = Field(description="The texts to rank.")
    truncate: bool = Field(False, description="Cut a long pair, in place of scoring the best window.")
    raw_scores: bool = Field(False, description="Give logits, in place of scores from 0 to 1.")
    return_text: bool = Field(False, description="Give each result its text.")


def embed_texts(request: Request) -> Call:
    body = read_fields(EmbedRequest, read_json(request.body))
    name, loaded = _find(request, "embeddings", body)
    task = loaded.task
    check_dimensions(request.model(name), loaded, body.dimensions)
    options = read_fields(task.http.options, {"prompt_name": body.prompt_name})

    def reply(answers: Sequence[Any]) -> Response:
        for index, answer in enumerate(answers):
            if answer.cut and not body.truncate:
                raise TooLargeError(f"Text {index} is over the limit of {answer.tokens} tokens. Set truncate to true.")
        vectors = embed.shortened(written(task, answers, options), body.dimensions)
        return json_reply(embed.normalized(vectors) if body.normalize else vectors)

    return Call(name, loaded, task, request.read_items(loaded, task, body.inputs), options, reply)


def rank_texts(request: Request) -> Call:
    body = read_fields(RankRequest, read_json(request.body))
    name, loaded = _find(request, "rerank", body)
    pairs = read_pairs(request, loaded, body.query, body.texts)

    def reply(answers: Sequence[Any]) -> Response:
        logits = scores.stacked(answers)[:, 0]
        require_finite(logits)
        found, results = logits if body.raw_scores else rerank.relevance(answers), []
        for index in rerank.best_first(answers):
            result = {"index": index, "score": found[index]}
            if body.return_text:
                result["text"] = pairs[index][1]
            results.append(result)
        return json_reply(results)

    return Call(name, loaded, loaded.task, pairs, rerank.Ranking(truncate=body.truncate), reply)


def _find(request: Request, protocol: str, body: _TextRequest) -> tuple[str, Loaded]:
    name, loaded = request.model_speaking(protocol, body.model)
    assert loaded.runner.tokenizer is not None
    own = "left" if loaded.runner.tokenizer.text.options.get("truncate_left") else "right"
    if body.truncation_direction and body.truncation_direction.lower() != own:
        raise InputError(f"truncation_direction: {name!r} cuts texts on the {own}. Leave it out.")
    return name, loaded


def _error(error: HttpError) -> dict[str, Any]:
    return {"error": error.message, "error_type": _ERROR_TYPES.get(error.status, "validation")}


ROUTES = [
    Route("POST", "/embed", "Vectors of texts, in TEI's form.", embed_texts, EmbedRequest, _error),
    Route("POST", "/", "The same, for clients that post to the bare address.", embed_texts, EmbedRequest, _error),
    Route("POST", "/rerank", "Texts ranked for a query, in TEI's form.", rank_texts, RankRequest, _error),
]
