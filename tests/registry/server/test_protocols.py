"""One real server with a model of every task, asked by the real clients."""

import http.client
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st

import registry
from registry.tasks.embed import shortened
from registry.tasks.scores import sigmoid
from tests.support.browser import open_page
from tests.support.bundles import WIDTH, WORDS, feeds, write_bundle
from tests.support.needs import require
from tests.support.serving import serving, write_student
from tests.support.task_bundles import EXAMPLES, picture, write_task_bundle
from tests.support.versions import PROJECT, rewrite

KEY = "a-test-key"
TEXTS = ["the cat", "a dog ran far", "", "home"]
PRIVATE = "confidential-words"
MOST_ITEMS = 600


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("models")
    write_bundle(home / "embed", encoder=True)
    rewrite(home / "embed", lambda manifest: manifest["text"].update(prompts={"query": "far "}))
    rewrite(home / "embed", lambda manifest: manifest.update(task_options={"matryoshka": True}))
    write_bundle(home / "step=1")
    write_student(home / "flow")
    for task in EXAMPLES:
        write_task_bundle(home / task, task)
    return home


@pytest.fixture(scope="module")
def http_server(home):
    models = ["embed", "linear=step=1", "step=1", "flow", *EXAMPLES]
    with serving(home, *models, "--threads", 2, "--max-body", 1, "--max-items", MOST_ITEMS, key=KEY) as server:
        yield server
        assert "Traceback" not in server.log and PRIVATE not in server.log + server.get("/metrics").text


@pytest.fixture(scope="module")
def encoder(home):
    return registry.load(home / "embed")


def predict(server, model, inputs, **parameters):
    reply = server.post(f"/v1/models/{model}:predict", {"inputs": inputs, "parameters": parameters})
    assert reply.status_code == 200, reply.text
    return reply.json()["predictions"]


def rounded(answer):
    return json.loads(json.dumps(answer, default=np.ndarray.tolist), parse_float=lambda text: round(float(text), 4))


def test_the_openai_client_gets_vectors_usage_and_errors(http_server, encoder):
    import openai

    client = openai.OpenAI(base_url=f"{http_server.url}/v1", api_key=KEY, max_retries=0)
    for form in ({}, {"encoding_format": "float"}, {"dimensions": WIDTH, "user": "u"}):  # by default it asks for base64
        raw = client.embeddings.with_raw_response.create(model="embed", input=TEXTS, **form)
        assert (raw.headers["x-ortship-version"], raw.headers["x-ortship-variant"]) == ("0", "int8")
        reply = raw.parse()
        np.testing.assert_allclose([item.embedding for item in reply.data], encoder.predict(TEXTS), atol=1e-6)
        assert ([item.index for item in reply.data], reply.usage.total_tokens) == ([0, 1, 2, 3], 7)
    for prompt in ({"prompt_name": "query"}, {"prompt": "far "}):
        reply = client.embeddings.create(model="embed", input="the cat", extra_body=prompt)
        np.testing.assert_allclose(reply.data[0].embedding, encoder.predict("far the cat"), atol=1e-6)
        assert reply.usage.prompt_tokens == 3
    assert {model.id: model.task for model in client.models.list()}["linear"] == "tensors"
    assert client.models.retrieve("embed").parameters == ["prompt_name", "prompt"]
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length"):
        client.embeddings.create(model="embed", input=[[1, 2]])
    with pytest.raises(openai.NotFoundError, match="The models are: embed"):
        client.embeddings.create(model="other", input="a")
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").embeddings.create(model="embed", input="a")


def test_cut_texts_are_counted_in_a_header_and_a_metric(http_server, encoder):
    limit, before = encoder.manifest.text.max_length, http_server.metric("ortship_truncated_texts_total")
    texts = ["cat " * count for count in (1, limit, limit + 1, 5000)]
    assert http_server.post("/v1/embeddings", {"input": texts}).headers["x-ortship-truncated"] == "2"
    assert "x-ortship-truncated" not in http_server.post("/v1/embeddings", {"input": texts[:2]}).headers
    assert http_server.metric("ortship_truncated_texts_total", model="embed") == before + 2


def test_a_long_text_is_cut_only_on_request(http_server, home):
    text = "the cat sat " * 9 + "a dog ran far home " * 9
    assert predict(http_server, "tag", [text]) != predict(http_server, "tag", [text], truncate=True)
    assert http_server.post("/v1/models/classify:predict", {"inputs": [text]}).status_code == 400
    for task, items in (("classify", [text]), ("tag", [text]), ("rerank", [["cat", text]])):
        expected = registry.load(home / task).predict(items, truncate=True)
        assert rounded(predict(http_server, task, items, truncate=True)) == rounded(expected)
    reply = http_server.post("/v1/rerank", {"query": "cat", "documents": [text], "truncate": True})
    assert reply.json()["results"][0]["relevance_score"] == pytest.approx(sigmoid(expected[0]))


@pytest.mark.slow
def test_both_cohere_clients_get_ranked_documents(http_server, home):
    import cohere

    query, documents = "the cat", [document for _, document in EXAMPLES["rerank"]]
    scores = registry.load(home / "rerank").predict(EXAMPLES["rerank"])
    order = np.argsort(-scores).tolist()
    first, second = (kind(api_key=KEY, base_url=http_server.url) for kind in (cohere.Client, cohere.ClientV2))
    results = second.rerank(model="rerank", query=query, documents=documents, top_n=2).results
    assert [result.index for result in results] == order[:2]
    np.testing.assert_allclose([result.relevance_score for result in results], sigmoid(scores[order[:2]]), rtol=1e-6)
    results = first.rerank(query=query, documents=[{"text": text} for text in documents], return_documents=True).results
    assert [result.document.text for result in results] == [documents[index] for index in order]
    with pytest.raises(cohere.BadRequestError, match="rank_fields"):
        first.rerank(model="rerank", query=query, documents=documents, rank_fields=["title"])


@pytest.mark.parametrize("most", [1, 3, 11, 20, 4096])
def test_max_tokens_per_doc_scores_what_a_cut_document_scores(http_server, most):
    documents = ["the cat sat " * 5 + "a dog ran far home " * 5, "a dog ran far", ""]
    cut = [" ".join(document.split()[:most]) for document in documents]
    got = http_server.post("/v2/rerank", {"query": "cat", "documents": documents, "max_tokens_per_doc": most}).json()
    expected = http_server.post("/v2/rerank", {"query": "cat", "documents": cut}).json()
    assert rounded(got["results"]) == rounded(expected["results"])
    assert all(0 <= result["relevance_score"] <= 1 for result in got["results"])
    assert (got["model"], got["usage"]) == ("rerank", {"total_tokens": sum(len(text.split()) + 4 for text in cut)})


def test_a_null_asks_for_nothing(http_server):
    body = {"query": "cat", "documents": ["a cat", "home"]}
    nulls = dict.fromkeys(["model", "top_n", "max_tokens_per_doc", "rank_fields", "max_chunks_per_doc"])
    first, second = (http_server.post("/v1/rerank", fields).json()["results"] for fields in (body, body | nulls))
    assert first == second
    assert predict(http_server, "tag", ["cat"], truncate=None, seed=None) == predict(http_server, "tag", ["cat"])


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def test_dimensions_keeps_the_first_and_a_length_of_one(http_server, encoder):
    vectors = encoder.predict(TEXTS[:2])
    reply = http_server.post("/v1/embeddings", {"input": TEXTS[:2], "dimensions": 3}).json()
    np.testing.assert_allclose([row["embedding"] for row in reply["data"]], vectors[:, :3], atol=1e-6)
    np.testing.assert_allclose(shortened(list(unit(vectors)), 3), unit(vectors[:, :3]), atol=1e-6)


def test_teis_routes(http_server, encoder, home):
    vectors = encoder.predict(TEXTS[:2])
    for path in ("/embed", "/"):
        body = {"inputs": TEXTS[:2], "truncate": True, "truncation_direction": "Right", "prompt_name": None}
        np.testing.assert_allclose(http_server.post(path, body).json(), unit(vectors), atol=1e-6)
    reply = http_server.post("/embed", {"inputs": TEXTS[0], "normalize": False, "dimensions": 2})
    np.testing.assert_allclose(reply.json(), vectors[:1, :2], atol=1e-6)
    logits, texts = registry.load(home / "rerank").predict(EXAMPLES["rerank"]), [pair[1] for pair in EXAMPLES["rerank"]]
    for raw, scores in ((True, logits), (False, sigmoid(logits))):
        reply = http_server.post(
            "/rerank", {"query": "the cat", "texts": texts, "raw_scores": raw, "return_text": True}
        )
        expected = [{"index": int(at), "score": float(scores[at]), "text": texts[at]} for at in np.argsort(-logits)]
        assert rounded(reply.json()) == rounded(expected)


@pytest.mark.slow
def test_hugging_faces_client_gets_vectors(http_server, encoder):
    from huggingface_hub import InferenceClient

    vectors = InferenceClient(http_server.url, api_key=KEY).feature_extraction("the cat", truncate=True)
    np.testing.assert_allclose(vectors, unit(encoder.predict(["the cat"])), atol=1e-6)


def test_instances_may_be_rows_of_tensors_by_name(http_server):
    rows = feeds()["x"].tolist()
    reply = http_server.post(LINEAR, {"instances": [{"x": row} for row in rows]})
    assert reply.json()["predictions"] == predict(http_server, "linear", rows)


def test_open_inference_takes_text(http_server):
    def infer(model, parameters=None, **texts):
        inputs = [
            {"name": name, "shape": np.shape(data), "datatype": "BYTES", "data": data} for name, data in texts.items()
        ]
        [output] = http_server.post(f"/v2/models/{model}/infer", {"inputs": inputs, "parameters": parameters}).json()[
            "outputs"
        ]
        return output["name"], np.reshape(output["data"], output["shape"]).tolist()

    vectors = predict(http_server, "embed", TEXTS, prompt_name="query")
    for texts in (TEXTS, [[text] for text in TEXTS]):
        assert infer("embed", {"prompt_name": "query"}, text=texts) == ("sentence_embedding", vectors)
    pairs = EXAMPLES["rerank"]
    queries, documents = zip(*pairs, strict=True)
    expected = "scores", predict(http_server, "rerank", pairs)
    assert infer("rerank", pairs=pairs) == infer("rerank", query=queries, document=documents) == expected
    _, labels = infer("classify", text=TEXTS)
    assert list(map(json.loads, labels)) == predict(http_server, "classify", TEXTS)


JAVA_PROGRAM = """
import java.net.URI;
import java.net.http.*;

public class Call {
    public static void main(String[] args) throws Exception {
        var request = HttpRequest.newBuilder(URI.create(args[0])).header("Authorization", "Bearer " + args[1])
            .POST(HttpRequest.BodyPublishers.ofString(args[2])).build();
        System.out.print(HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString()).body());
    }
}
"""


@pytest.mark.slow
@pytest.mark.parametrize("client", ["curl", "java"])
def test_clients_that_offer_http2_can_post(http_server, tmp_path, client):
    program, url, body = require(shutil.which(client), client), f"{http_server.url}/embed", '{"inputs": "cat"}'
    (tmp_path / "Call.java").write_text(JAVA_PROGRAM)
    arguments = {
        "curl": ["--http2", "--noproxy", "*", "-H", f"Authorization: Bearer {KEY}", "-d", body, url],
        "java": [tmp_path / "Call.java", url, KEY, body],
    }
    done = subprocess.run([program, *arguments[client]], capture_output=True, text=True, timeout=120)
    assert done.stdout == http_server.post("/embed", data=body).text, done.stderr


def test_each_model_answers_its_example(http_server):
    for model in http_server.get("/docs/models").json():
        assert predict(http_server, model["id"], model["example"])


@pytest.mark.slow
def test_the_docs_page_tries_each_model_on_a_phone(http_server):
    with open_page(width=360, height=740) as page:
        fetched = []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(http_server.url)
        page.get_by_label("API key").fill("wrong €")
        page.keyboard.press("Enter")
        page.get_by_text("That is not this server's key.").wait_for()
        page.get_by_label("API key").fill(KEY)
        page.keyboard.press("Enter")
        page.locator("article").first.wait_for()
        assert page.locator("h3").all_inner_texts() == ["embed", "linear", "step=1", "flow", *EXAMPLES]
        for card in page.locator("article").all():
            card.get_by_role("button").click()
            card.get_by_text("200 in").wait_for()
            assert '"predictions"' in card.locator(".answer").inner_text()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert page.url == f"{http_server.url}/docs" and all(url.startswith(http_server.url) for url in fetched)


@pytest.mark.slow
def test_langchain_haystack_llama_index_kserve_and_triton_at_their_defaults(http_server, home, encoder):
    python, program = Path(sys.prefix) / "clients" / "bin" / "python", PROJECT / "tests" / "support" / "real_clients.py"
    require(python.exists(), "scripts/install_test_clients.sh")
    documents = [document for _, document in EXAMPLES["rerank"]]
    given = {"url": http_server.url, "key": KEY, "query": "the cat", "documents": documents}
    given |= {"ids": [[WORDS.index("the"), WORDS.index("cat")]], "x": feeds()["x"].tolist()}
    done = subprocess.run([python, "-I", program, json.dumps(given)], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)

    for client in ("langchain", "haystack", "llama_index", "kserve", "triton"):
        np.testing.assert_allclose(seen[client]["vectors"], encoder.predict(documents), atol=1e-6, err_msg=client)
    scores = sigmoid(registry.load(home / "rerank").predict(EXAMPLES["rerank"]))
    ranked = rounded([(documents[index], float(scores[index])) for index in np.argsort(-scores)])
    for client in ("langchain", "haystack", "llama_index"):
        assert rounded(seen[client]["cohere"]) == ranked, client
    assert rounded(seen["haystack"]["jina"]) == rounded(seen["llama_index"]["jina"]) == ranked
    for client in ("kserve", "triton"):
        np.testing.assert_allclose(seen[client]["of tokens"], encoder.predict(["the cat"]), atol=1e-6, err_msg=client)
        assert all(seen[client]["ready"]), client

    triton = seen["triton"]
    assert not triton["another version is ready"] and "is FP32, not 'FP64'" in triton["error"]
    assert triton["extensions"] == ["binary_tensor_data", "model_configuration"]
    assert triton["config"]["input"] == [{"name": "x", "data_type": "TYPE_FP32", "dims": [-1, WIDTH]}]
    assert triton["metadata"]["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, WIDTH]}]
    np.testing.assert_allclose(triton["y"], [registry.load(home / "step=1").run(feeds())["y"]] * 2, rtol=1e-6)


@pytest.mark.parametrize(
    ("task", "options"),
    [
        *((task, {}) for task in EXAMPLES),
        ("classify", {"top_k": None}),
        ("classify", {"top_k": 1}),
        ("classify-image", {"top_k": 2}),
    ],
)
def test_predict_gives_what_the_model_gives_in_process(http_server, home, task, options):
    items = [picture(colour) for colour in ("red", "lime", "blue")] if task == "classify-image" else EXAMPLES[task]
    expected = registry.load(home / task).predict(items, **options)
    assert rounded(predict(http_server, task, EXAMPLES[task], **options)) == rounded(expected)


def test_tensors_need_no_name_where_there_is_one_input(http_server, home):
    expected, x = registry.load(home / "step=1").run(feeds())["y"], feeds()["x"].tolist()
    for inputs in ({"x": x}, x):
        np.testing.assert_allclose(predict(http_server, "step=1", inputs)["y"], expected, rtol=1e-6)


def conditioning(frames):
    shapes = {"mu": (1, 80, frames), "spks": (1, 80), "cond": (1, 80, frames)}
    return {name: np.full(shape, 0.5).tolist() for name, shape in shapes.items()}


def test_a_student_is_sampled_with_the_callers_seed_and_steps(http_server, home):
    sampler = registry.Sampler(registry.load(home / "flow"))
    for options in ({}, {"seed": 7, "steps": 2}):
        mel = predict(http_server, "flow", conditioning(5), **options)
        np.testing.assert_allclose(mel, sampler.sample(**conditioning(5), **options), atol=1e-6)


@pytest.mark.parametrize(
    "request_",
    [
        {"body": {"inputs": ["the cat", "home"]}},
        {"body": {"instances": [["the cat"], ["home"]]}},
        {"body": {"inputs": {"text": ["the cat", "home"]}}},
        {"body": {"dataframe_records": [{"text": "the cat"}, {"text": "home"}]}},
        {"body": {"dataframe_records": [{"id": 1, "text": "the cat"}, {"text": "home", "note": "a"}]}},
        {"data": b"review,id\nthe cat,1\nhome,2\n", "headers": {"content-type": "text/csv"}},
        {"body": {"dataframe_split": {"columns": [0], "index": [0, 1], "data": [["the cat"], ["home"]]}}},
        {"data": '\ufefftext\r\n"the cat"\r\nhome\r\n'.encode(), "headers": {"content-type": "text/csv"}},
        {"data": '\ufeff{"inputs": ["the cat", "home"]}'.encode()},
    ],
)
def test_invocations_takes_each_of_mlflows_forms(http_server, encoder, request_):
    reply = http_server.post("/invocations", **request_)
    np.testing.assert_allclose(reply.json()["predictions"], encoder.predict(["the cat", "home"]), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["rerank", "classify-image", "step=1"])
def test_invocations_passes_over_extra_columns(home, tmp_path, model):
    rows = {
        "rerank": {"document": "a cat", "query": "cat"},
        "classify-image": {"image": EXAMPLES["classify-image"][0]},
        "step=1": {"x": [0.5] * WIDTH},
    }
    with serving(tmp_path, home / model, "--threads", 1) as server:
        plain = server.post("/invocations", {"dataframe_records": [rows[model]]})
        extra = server.post("/invocations", {"dataframe_records": [{"id": 7} | rows[model]]})
    assert plain.ok and extra.json() == plain.json()


def test_a_large_request_comes_back_in_order_among_small_ones(http_server, encoder):
    words = ["the", "cat", "dog", "far", "mat"]
    texts = [" ".join(words[(index + step) % 5] for step in range(index % 14)) for index in range(MOST_ITEMS)]
    batches = http_server.metric("ortship_batch_items_count", model="embed")
    with ThreadPoolExecutor(6) as pool:
        whole, *parts = pool.map(lambda part: predict(http_server, "embed", part), [texts, *([t] for t in texts[:20])])
    np.testing.assert_allclose(whole, encoder.predict(texts), atol=1e-6)
    np.testing.assert_allclose(np.concatenate(parts), whole[:20], atol=1e-6)
    assert http_server.metric("ortship_batch_items_count", model="embed") >= batches + 4


def tensor(**changes):
    return {"inputs": [{"name": "x", "shape": [1, WIDTH], "datatype": "FP32", "data": [0.5] * WIDTH} | changes]}


INFER, LINEAR = "/v2/models/linear/infer", "/v1/models/linear:predict"


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/v1/embeddings", b'{"input": "' + PRIVATE.encode(), 400, "not valid JSON"),
        ("/v1/embeddings", '{"input": "é"}'.encode("cp1252"), 400, "UTF-8"),
        ("/v1/embeddings", b"[" * 100_000, 400, "not valid JSON"),
        ("/v1/embeddings", {}, 400, "input: Field required"),
        ("/v1/embeddings", {"input": []}, 400, "no inputs"),
        ("/v1/embeddings", {"input": [PRIVATE, None]}, 400, "item 1"),
        ("/v1/embeddings", {"input": "a", PRIVATE: 1}, 400, "is not supported"),
        ("/v1/embeddings", {"input": "a", "dimensions": WIDTH + 1}, 400, "own 8"),
        ("/embed", {"inputs": "cat " * 99, "truncate": False}, 413, "Text 0 is over"),
        ("/embed", {"inputs": "cat", "truncation_direction": "left"}, 400, "on the right"),
        (LINEAR, {}, 400, "exactly one"),
        (INFER, tensor() | {"parameters": {"priority": 1}}, 400, "is not supported"),
        ("/v2/models/embed/infer", tensor(datatype="BYTES"), 400, "must hold strings"),
        (
            "/v2/models/embed/infer",
            tensor(datatype="BYTES", shape=[500], data=["cat " * 16] * 500) | {"parameters": {"timeout": 1}},
            504,
            "timeout of 1e-06 s",
        ),
        ("/v1/embeddings", {"input": "a", "prompt_name": PRIVATE}, 400, "it has 'query'"),
        ("/v1/embeddings", {"input": "a", "model": "rerank"}, 400, "does not serve embeddings"),
        ("/v1/embeddings", {"input": "a", "model": PRIVATE}, 404, "no model named"),
        ("/v1/embeddings", {"input": ["a"] * (MOST_ITEMS + 1)}, 413, f"limit is {MOST_ITEMS}"),
        ("/v1/embeddings", {"input": "a" * 2**20}, 413, "1,048,576 bytes"),
        ("/v1/embeddings?truncate=no", {"input": "a"}, 400, "no query string"),
        ("/v2/rerank", {"query": "a", "documents": [{"title": "b"}]}, 400, "documents.0"),
        ("/v2/rerank", {"query": "a", "documents": ["b"], "top_n": 0}, 400, "top_n"),
        ("/v2/rerank", {"query": "a" * 10_000, "documents": ["b"] * 500}, 413, "once for each document"),
        ("/v1/models/rerank:predict", {"inputs": ["a", "b"]}, 400, "no pair"),
        ("/v1/models/classify:predict", {"inputs": ["a"], "parameters": {"top_k": "2"}}, 400, "parameters.top_k"),
        ("/v1/models/tag:predict", {"inputs": ["a"], "parameters": {"seed": 1}}, 400, "'seed' is not supported"),
        ("/v1/models/classify-image:predict", {"inputs": [EXAMPLES["classify-image"][0], "YWJj"]}, 400, "Image 1 is"),
        ("/v1/models/flow:predict", {"inputs": conditioning(13)}, 413, "measured up to 12"),
        ("/v1/models/flow:predict", {"inputs": conditioning(2), "parameters": {"steps": 10**6}}, 400, "steps"),
        ("/v1/models/flow:predict", {"inputs": {"mu": [[[1]]]}}, 400, "mu, spks and cond"),
        (LINEAR, {"inputs": [[1, 2], [3]]}, 400, "equal length"),
        (LINEAR, {"inputs": [["1"] * WIDTH]}, 400, "must hold numbers"),
        (LINEAR, {"inputs": [[1e300] * WIDTH]}, 400, "no float32"),
        (LINEAR, {"inputs": [[1, 2]]}, 400, "float32[batch, 8]"),
        (LINEAR, {"inputs": [[3e38] * WIDTH]}, 422, "NaN or infinity"),
        (INFER, tensor(shape=[2, WIDTH]), 400, "8 values"),
        (INFER, tensor(shape=[2**62, 0], data=[]), 400, "0 values"),
        (INFER, tensor(name="z"), 400, "It takes x"),
        (INFER, tensor(data=None, parameters={"binary_data_size": 32}), 400, "ends before"),
        (INFER, tensor(parameters={"shared_memory_region": "r"}), 400, "is not supported"),
        (INFER, tensor() | {"outputs": [{"name": "z"}]}, 400, "It gives y"),
        ("/v2/models/linear/versions/9/infer", tensor(), 404, "Only version 0"),
        ("/invocations", {"inputs": ["a"], "instances": ["a"]}, 400, "exactly one"),
        ("/invocations", {"inputs": ["a"], "params": {"temperature": 1}}, 400, "is not supported"),
        (f"/{PRIVATE}", {}, 404, "/docs lists them"),
        ("/health", {}, 405, "takes GET"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_bad_input_gets_its_cause_in_the_protocols_own_form(http_server, path, body, status, cause):
    reply = http_server.post(path, data=body if isinstance(body, bytes) else json.dumps(body))
    error = reply.json()
    if path.startswith("/v1/embeddings"):
        message = error["error"]["message"]
    elif path in ("/v2/rerank", "/invocations"):
        message = error["message"]
        assert ("error_code" in error) == (path == "/invocations")
    else:
        message = error["error"]
    assert (reply.status_code, cause in message) == (status, True), message


def test_a_string_is_never_a_path_or_a_url(http_server, tmp_path):
    (tmp_path / "red.png").write_bytes(picture("red"))
    for text in (str(tmp_path / "red.png"), (tmp_path / "red.png").as_uri(), f"{http_server.url}/ping"):
        reply = http_server.post("/v1/models/classify-image:predict", {"inputs": [text]})
        assert (reply.status_code, "Image 0 is not" in reply.text) == (400, True)


_KEYS = "input inputs parameters model query documents name shape datatype data x mu outputs dataframe_split columns"
JSON = st.recursive(
    st.sampled_from([None, True, 0, -1, 2**63, 0.5, "", "x", "FP32", "embed"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(_KEYS.split()), inner, max_size=3),
    max_leaves=8,
)


@given(JSON)
def test_no_json_is_a_fault_of_the_server(http_server, value):
    bodies = {f"/v1/models/{name}:predict": {"inputs": value} for name in ("linear", "flow", *EXAMPLES)}
    bodies |= {"/v1/embeddings": {"input": value}, INFER: tensor(data=value), "/invocations": {"inputs": value}}
    connection = http.client.HTTPConnection("127.0.0.1", http_server.port, timeout=60)
    for path, body in bodies.items():
        connection.request("POST", path, json.dumps(body), {"authorization": f"Bearer {KEY}"})
        reply = connection.getresponse()
        assert reply.status in (200, 400), reply.read()
        reply.read()
    connection.close()


def test_a_body_past_the_limit_is_refused_before_it_is_sent_or_as_it_grows(http_server):
    connection = http.client.HTTPConnection("127.0.0.1", http_server.port, timeout=60)
    connection.request("POST", LINEAR, headers={"authorization": f"Bearer {KEY}", "content-length": str(2**40)})
    assert connection.getresponse().status == 413
    connection.close()
    assert http_server.post(LINEAR, data=iter([b" " * 2**16] * 20)).status_code == 413
    assert http_server.post(LINEAR, data=b"{}", headers={"content-encoding": "gzip"}).status_code == 415


def test_only_health_is_open_without_the_key(http_server):
    opened = set()
    for path, operations in http_server.get("/openapi.json").json()["paths"].items():
        [method] = operations
        url = http_server.url + path.format(name="linear", version=0)
        status = requests.request(method, url, headers={"authorization": "Bearer wrong"}, timeout=60).status_code
        assert status in (200, 401)
        if status == 200:
            opened.add(path.rpartition("/")[2])
    assert opened == {"health", "ping", "live", "ready"}
    assert requests.get(f"{http_server.url}/docs/models", timeout=60).status_code == 401
    page = requests.get(http_server.url, timeout=60).text  # a browser cannot send the key, so it names no model
    assert "POST /v2/rerank" in page and "linear" not in page
    assert "error" not in requests.get(f"{http_server.url}/health", timeout=60).json()["models"]["embed"]


def test_metrics_count_requests_queue_time_and_batches(http_server):
    names = ["requests_total", "request_seconds_count", "queue_seconds_count", "batch_items_sum"]
    before = [http_server.metric(f"ortship_{name}", model="tag") for name in names]
    predict(http_server, "tag", ["the cat", PRIVATE])
    after = [http_server.metric(f"ortship_{name}", model="tag") for name in names]
    assert np.subtract(after, before).tolist() == [1, 1, 1, 2]
    assert http_server.metric("ortship_model_state", model="tag", state="current") == 1
    assert http_server.url.startswith("http://127.0.0.1:")
