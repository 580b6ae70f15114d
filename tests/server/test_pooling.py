"""Embedders and rerankers in a server, on fakes: which model answers, and the server's guards."""

import base64
import json
import logging
import socket
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import ml_dtypes
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from skipstone.protocols.pooling import base
from skipstone.server import state
from skipstone.server.app import ROUTES
from skipstone.server.docs.openapi import describe
from skipstone.server.settings import ServerSettings
from tests.fake_pooler import POISON, fake_row
from tests.protocols.ollama.client import client_of
from tests.server.fakes import fake_model, fake_pooler
from tests.server.harness import CHAT, error_of, user, wait_until
from tests.server.test_openapi import sealed

TEXTS = ["Rain fell.", "Ünïcode", "x"]
VECTORS = [fake_row(text.encode()).tolist() for text in TEXTS]
EMBED = {"input": TEXTS}
RERANK = {"query": "q", "documents": TEXTS}
SCORE = {"queries": "q", "documents": TEXTS}
SCORES = [fake_row(f"q {text}".encode(), 1).item() for text in TEXTS]
RANKED = sorted(range(3), key=lambda index: -SCORES[index])
POOLING = {
    "/v1/embeddings": EMBED,
    "/embeddings": EMBED | {"encoding_format": "base64"},
    "/embed": {"inputs": TEXTS},
    "/api/embed": EMBED,
    "/api/embeddings": {"prompt": "x"},
    "/rerank": {"query": "q", "texts": TEXTS, "return_text": True},
    "/v1/rerank": RERANK,
    "/v2/rerank": RERANK | {"unknown": 1},
    "/score": SCORE,
    "/v1/score": SCORE,
}
GENERATING = {
    CHAT: {"messages": user("Hi")},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/responses/input_tokens": {"input": "Hi"},
    "/v1/messages": {"messages": user("Hi"), "max_tokens": 1},
    "/v1/messages/count_tokens": {"messages": user("Hi")},
    "/api/chat": {"messages": user("Hi")},
    "/api/generate": {"prompt": "Hi"},
    "/tokenize": {"messages": user("Hi")},
}


@pytest.fixture
def app(serve):
    """A reranker, a chat model and an embedder."""
    others = [fake_model(script=[256])[0], fake_pooler("embedder")[0]]
    return serve(fake_pooler("reranker", "score")[0], others=others)


@pytest.fixture
def gated(serve):
    model, pooler = fake_pooler("embedder", gated=True)
    server = serve(model)
    server.pooler = pooler
    yield server
    pooler.allow_all()


def post(server, path, body):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def metrics_of(server, model):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {
        sample.name + sample.labels.get("finished_reason", ""): sample.value
        for family in families
        for sample in family.samples
        if sample.labels["model_name"] == model
    }


def test_openai_s_client_gets_the_same_numbers_in_either_encoding(app):
    for encoding in ({}, {"encoding_format": "float"}):
        reply = app.openai.embeddings.create(model="embedder", input=TEXTS, **encoding)
        assert [(each.index, each.embedding) for each in reply.data] == [*enumerate(VECTORS)]
        assert reply.usage.total_tokens == len("".join(TEXTS).encode())
    for ids in ([120], [[120]], "x"):
        assert post(app, "/v1/embeddings", {"input": ids})["data"][0]["embedding"] == VECTORS[2]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("float32", np.float32),
        ("float16", np.float16),
        ("bfloat16", ml_dtypes.bfloat16),
        ("fp8_e4m3", ml_dtypes.float8_e4m3fn),
        ("fp8_e5m2", ml_dtypes.float8_e5m2),
    ],
)
def test_base64_has_the_type_and_byte_order_asked_for(app, name, dtype):
    numbers = [np.array(number, dtype).tobytes() for number in np.float32(VECTORS[2])]
    for order, step in (("little", 1), ("big", -1)):
        body = {"input": "x", "encoding_format": "base64", "embed_dtype": name, "endianness": order}
        encoded = post(app, "/v1/embeddings", body)["data"][0]["embedding"]
        assert base64.b64decode(encoded) == b"".join(number[::step] for number in numbers)


def test_ollama_s_client_embeds_and_is_told_which_models_do(app):
    with client_of(app) as client:
        reply = client.embed("embedder:latest", TEXTS, options={"mirostat": 2})
        assert (reply.model, reply.embeddings) == ("embedder:latest", VECTORS)
        assert reply.prompt_eval_count == len("".join(TEXTS).encode())
        assert client.embeddings("embedder", "x").embedding == VECTORS[2]
        assert client.embed("embedder").embeddings == client.embeddings("embedder").embedding == []
        assert client.generate("embedder").done_reason == "load"
        shown = client.show("embedder")
        assert (shown.capabilities, shown.modelinfo["model.embedding_length"]) == (["embedding"], 8)
        assert client.show("reranker").capabilities == ["rerank"]
    for path in ("/api/tags", "/api/ps"):
        listed = app.http.get(path).json()["models"]
        assert [model.get("capabilities") for model in listed] == [["rerank"], None, ["embedding"]]


def test_reranking_sorts_and_scoring_does_not(app):
    documents = [TEXTS[0], {"text": TEXTS[1], "title": "A"}, TEXTS[2]]
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        body = {"query": "q", "documents": documents, "top_n": 2, "max_tokens_per_doc": None}
        assert post(app, path, body)["results"] == [
            {"index": index, "relevance_score": SCORES[index], "document": {"text": TEXTS[index]}}
            for index in RANKED[:2]
        ]
    bare = post(app, "/v1/rerank", RERANK | {"top_n": 9, "return_documents": False})["results"]
    assert [[*result] for result in bare] == [["index", "relevance_score"]] * 3
    assert post(app, "/v1/rerank", RERANK | {"documents": []})["results"] == []
    tei = post(app, "/rerank", {"query": "q", "texts": TEXTS})
    assert tei == [{"index": index, "score": SCORES[index]} for index in RANKED]
    assert post(app, "/embed", {"inputs": TEXTS}) == VECTORS
    for names in ("text_1 text_2", "data_1 data_2", "queries documents", "queries items"):
        for queries in ("q", ["q"], ["q"] * 3):
            reply = post(app, "/score", dict(zip(names.split(), (queries, TEXTS), strict=True)))
            assert [each["score"] for each in reply["data"]] == SCORES


def test_a_reply_has_the_shape_that_is_described(app):
    document = describe(ROUTES)
    for path, body in POOLING.items():
        content = document["paths"][path]["post"]["responses"]["200"]["content"]
        schema = content["application/json"]["schema"] | {"components": document["components"]}
        jsonschema.validate(post(app, path, body), sealed(schema))
    assert len({route.name for route in ROUTES}) == len(ROUTES)


@pytest.mark.parametrize(
    ("path", "body", "param", "words"),
    [
        ("/v1/embeddings", {"input": []}, "input", "is empty"),
        ("/v1/embeddings", {"input": ["a", 1]}, "input", "beside texts"),
        ("/v1/embeddings", {"input": [[1], [100257]]}, "input", "check_embedding_ctx_length"),
        ("/v1/embeddings", {"input": [""] * 16_385}, "input", "may have 16,384"),
        ("/v1/embeddings", {"messages": user("Hi")}, "messages", "cannot honour"),
        ("/v1/embeddings", EMBED | {"encoding_format": "bytes"}, "encoding_format", "invalid"),
        ("/v1/embeddings", EMBED | {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "-1"),
        ("/v1/rerank", RERANK | {"top_n": -1}, "top_n", "negative"),
        ("/v1/rerank", RERANK | {"documents": [{"image": "a"}]}, "documents", "`text`"),
        ("/v1/rerank", {"query": "q" * 9000, "documents": [""] * 4000}, "documents", "36,000,000"),
        ("/rerank", {"query": "q", "texts": [1]}, "texts", "`texts[0]`"),
        ("/rerank", RERANK | {"texts": TEXTS}, "texts", "another name"),
        ("/v1/score", {"text_1": ["a", "b"], "text_2": TEXTS}, "text_2", "`text_2` has 3"),
        ("/v1/score", {"text_1": [], "text_2": TEXTS}, "text_1", "`text_1` is empty"),
    ],
)
def test_a_refusal_names_the_field_as_it_was_sent(app, path, body, param, words):
    error = app.refusal(path, body)
    assert error["param"] == param
    assert words in error["message"]


def test_a_request_with_no_model_goes_to_the_one_with_its_route(app, serve):
    assert post(app, CHAT, GENERATING[CHAT])["model"] == "fake"
    assert post(app, "/v1/embeddings", EMBED)["model"] == "embedder"
    assert post(app, "/v1/score", SCORE)["model"] == "reranker"
    assert post(app, "/tokenize", {"model": "embedder", "prompt": "x"})["max_model_len"] == 64
    assert post(app, "/detokenize", {"model": "embedder", "tokens": [120]}) == {"prompt": "x"}
    assert app.http.get("/tokenizer_info?model=embedder").json()["chat_template"] is None
    cards = [(card.id, getattr(card, "task", None)) for card in app.openai.models.list()]
    assert cards == [("reranker", "score"), ("fake", None), ("embedder", "embed")]
    assert app.refusal("/v1/embeddings", EMBED | {"model": "other"}, 404)["param"] == "model"
    anyone = serve(fake_model()[0], aliases=["*"], others=[fake_pooler("embedder")[0]])
    for path in ("/v1/embeddings", "/v1/score"):  # With no reranker, an embedder scores.
        assert post(anyone, path, POOLING[path] | {"model": "other"})["model"] == "embedder"


def test_the_wrong_kind_of_model_says_which_routes_it_has(app, serve):
    for path, body in GENERATING.items():
        for name, route in (("embedder", "/v1/embeddings"), ("reranker", "/v1/rerank")):
            response = app.http.post(path, json=body | {"model": name})
            assert response.status_code == 400, path
            assert route in response.text
            assert "Name 'fake'" in response.text
    chat_only = serve(fake_model()[0])
    for path, body in POOLING.items():
        for server, remedy in ((app, "Name '"), (chat_only, "skipstone serve MODEL")):
            response = server.http.post(path, json=body | {"model": "fake"})
            assert response.status_code == 400, path
            assert CHAT in response.text
            assert remedy in response.text
    error = app.refusal("/v1/embeddings", EMBED | {"model": "reranker"})
    assert (error["code"], "/v1/rerank" in error["message"]) == ("wrong_model_task", True)
    assert "has none" in serve(fake_pooler("e")[0]).refusal(CHAT, GENERATING[CHAT])["message"]


def test_the_key_and_the_limit_on_a_body_cover_every_route(serve):
    server = serve(fake_pooler("e")[0], ServerSettings(api_keys=["k"], max_body_bytes=500))
    for path, body in POOLING.items():
        assert server.http.post(path, json=body).status_code == 401
        response = server.http.post(path, json={"a": "a" * 500}, headers={"x-api-key": "k"})
        assert response.status_code == 413
    assert server.http.post("/embed").json()["error_type"] == "Validation"


def test_a_full_queue_is_a_429_until_it_drains(monkeypatch, request):
    monkeypatch.setattr(state, "_MAX_QUEUED_TEXTS", 5)
    server = request.getfixturevalue("gated")
    with ThreadPoolExecutor() as pool:
        first = pool.submit(post, server, "/v1/embeddings", EMBED)
        server.pooler.entered.acquire()
        assert server.refusal("/v1/embeddings", EMBED, 429)["code"] == "queue_full"
        assert metrics_of(server, "embedder")["vllm:num_requests_waiting"] == 1
        server.pooler.allow_all()
        first.result()
    wait_until(lambda: server.http.post("/v1/embeddings", json=EMBED).status_code == 200)


def test_hanging_up_drops_the_rest_of_a_bulk(gated, caplog):
    caplog.set_level(logging.INFO, "skipstone")
    body = json.dumps({"input": ["x" * 60] * 1000}).encode()
    with socket.create_connection(gated.address) as sock:
        head = f"POST /v1/embeddings HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n"
        sock.sendall(head.encode() + body)
        gated.pooler.entered.acquire()
    wait_until(lambda: "texts=1000 prompt_tokens=60000 ended=abort" in caplog.text)
    gated.pooler.allow_all()
    post(gated, "/v1/embeddings", {"input": "next"})
    assert gated.pooler.passes[1:] == [[b"next"]]
    metrics = metrics_of(gated, "embedder")
    assert metrics["vllm:request_success_totalabort"] == 1
    assert metrics["vllm:request_success_totalstop"] == 1
    assert (metrics["vllm:prompt_tokens_total"], metrics["skipstone:pooling_passes_total"]) == (
        4,
        2,
    )


def test_the_largest_request_is_answered_in_order(serve):
    model, pooler = fake_pooler("e", multiply_adds=1)
    pooler.run = lambda texts, _: np.float32([[int(bytes(t.token_ids))] * 8 for t in texts])
    texts = [*map(str, range(base.MAX_TEXTS))]
    vectors = post(serve(model), "/embed", {"inputs": texts})
    assert [vector[0] for vector in vectors] == [*range(base.MAX_TEXTS)]


def test_failures_and_health(serve):
    model, _ = fake_pooler("e")
    server = serve(fake_model()[0], others=[model])
    assert "poisoned" in server.refusal("/v1/embeddings", {"input": [POISON]}, 503)["message"]
    assert server.http.get("/health").status_code == 200
    model.close()
    error_of(server.http.get("/health"), 503)
    server.refusal("/v1/embeddings", EMBED, 503)
