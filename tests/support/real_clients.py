"""Call a server with other projects' clients, at their default settings, and print what each got as JSON.

It runs in the environment that scripts/install_test_clients.sh makes, which has no ortship.
Its one argument is JSON with the server's `url` and `key`, a `query`, `documents`, their `ids`, and a tensor `x`.
"""

import asyncio
import json
import os
import sys

import numpy as np

GIVEN = json.loads(sys.argv[1])
URL, KEY, QUERY, DOCUMENTS = GIVEN["url"], GIVEN["key"], GIVEN["query"], GIVEN["documents"]
TOKENS = {"input_ids": np.int64(GIVEN["ids"]), "attention_mask": np.ones_like(GIVEN["ids"], np.int64)}
HEADERS = {"authorization": f"Bearer {KEY}"}

os.environ.update(OPENAI_API_KEY=KEY, COHERE_API_KEY=KEY, JINA_API_KEY=KEY, OPENAI_BASE_URL=f"{URL}/v1", CO_API_URL=URL)
os.environ.update(HAYSTACK_TELEMETRY_ENABLED="false", LANGSMITH_TRACING="false", DO_NOT_TRACK="1", NO_PROXY="*")


def langchain():
    from langchain_cohere import CohereRerank
    from langchain_openai import OpenAIEmbeddings

    embedder = OpenAIEmbeddings(model="embed", base_url=f"{URL}/v1", check_embedding_ctx_length=False)
    results = CohereRerank(model="rerank", base_url=URL).rerank(DOCUMENTS, QUERY)
    return {
        "vectors": embedder.embed_documents(DOCUMENTS),
        "cohere": [(DOCUMENTS[result["index"]], result["relevance_score"]) for result in results],
    }


def haystack():
    from haystack import Document
    from haystack.components.embedders import OpenAIDocumentEmbedder
    from haystack_integrations.components.rankers.cohere import CohereRanker
    from haystack_integrations.components.rankers.jina import JinaRanker

    def ranked_by(ranker):
        return [(found.content, found.score) for found in ranker.run(QUERY, documents)["documents"]]

    documents = [Document(content=text) for text in DOCUMENTS]
    embedder = OpenAIDocumentEmbedder(model="embed", api_base_url=f"{URL}/v1")
    return {
        "vectors": [found.embedding for found in embedder.run(documents)["documents"]],
        "cohere": ranked_by(CohereRanker(model="rerank", api_base_url=URL)),
        "jina": ranked_by(JinaRanker(model="rerank", base_url=f"{URL}/v1/rerank")),
    }


def llama_index():
    from llama_index.core.schema import NodeWithScore, TextNode
    from llama_index.embeddings.openai import OpenAIEmbedding
    from llama_index.postprocessor.cohere_rerank import CohereRerank
    from llama_index.postprocessor.jinaai_rerank import JinaRerank

    def ranked_by(ranker):
        nodes = [NodeWithScore(node=TextNode(text=text)) for text in DOCUMENTS]
        return [(found.text, found.score) for found in ranker.postprocess_nodes(nodes, query_str=QUERY)]

    options = {"model": "rerank", "api_key": KEY, "top_n": len(DOCUMENTS)}
    return {
        "vectors": OpenAIEmbedding(model_name="embed", api_base=f"{URL}/v1").get_text_embedding_batch(DOCUMENTS),
        "cohere": ranked_by(CohereRerank(base_url=URL, **options)),
        "jina": ranked_by(JinaRerank(base_url=f"{URL}/v1", **options)),
    }


async def kserve():
    from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig

    first, second = (InferenceRESTClient(RESTConfig(protocol=protocol)) for protocol in ("v1", "v2"))
    inputs = [InferInput(name, list(array.shape), "INT64", array.ravel().tolist()) for name, array in TOKENS.items()]
    of_texts = await first.infer(URL, {"instances": DOCUMENTS}, model_name="embed", headers=dict(HEADERS))
    of_tokens = await second.infer(URL, InferRequest("embed", inputs), model_name="embed", headers=dict(HEADERS))
    return {
        "ready": [await client.is_model_ready(URL, "embed", headers=HEADERS) for client in (first, second)],
        "vectors": of_texts["predictions"],
        "of tokens": of_tokens.outputs[0].as_numpy().tolist(),
    }


def triton():
    import tritonclient.http as http

    def infer(model, arrays, output, binary=True):
        inputs = []
        for name, array in arrays.items():
            inputs.append(http.InferInput(name, array.shape, http.np_to_triton_dtype(array.dtype)))
            inputs[-1].set_data_from_numpy(array, binary_data=binary)
        outputs = None if binary else [http.InferRequestedOutput(output, binary_data=False)]
        result = client.infer(model, inputs, outputs=outputs, request_id="r1", timeout=60 * 10**6, headers={**HEADERS})
        assert result.get_response()["id"] == "r1" and ("data" in result.get_output(output)) != binary
        return result.as_numpy(output).tolist()

    client, x = http.InferenceServerClient(URL.removeprefix("http://")), np.float32(GIVEN["x"])
    seen = {
        "ready": [client.is_server_live(), client.is_server_ready(), client.is_model_ready("linear", "0")],
        "another version is ready": client.is_model_ready("linear", "7"),
        "metadata": client.get_model_metadata("linear", headers=HEADERS),
        "config": client.get_model_config("linear", headers=HEADERS),
        "extensions": client.get_server_metadata(headers=HEADERS)["extensions"],
        "y": [infer("linear", {"x": x}, "y", binary) for binary in (True, False)],
        "vectors": infer("embed", {"text": np.array(DOCUMENTS, object)}, "sentence_embedding"),
        "of tokens": infer("embed", TOKENS, "sentence_embedding"),
    }
    try:
        infer("linear", {"x": x.astype(np.float64)}, "y")
    except http.InferenceServerException as error:
        seen["error"] = str(error)
    return seen


if __name__ == "__main__":
    seen = {client.__name__: client() for client in (langchain, haystack, llama_index, triton)}
    print(json.dumps(seen | {"kserve": asyncio.run(kserve())}))
