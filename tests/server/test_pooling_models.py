"""The routes on tiny real models, against `LLM`: what each protocol's fields mean."""

import shutil
from contextlib import ExitStack

import numpy as np
import pytest

from skipstone import LLM
from skipstone.load_options import LoadOptions
from skipstone.pooling.loading import load_pooler
from skipstone.pooling.worker import LoadedPooler
from skipstone.server.pool.catalog import Catalog
from tests.server.fakes import fake_model
from tests.server.harness import COMPLETIONS, serving, wait_until
from tests.server.test_pool import COMMIT, loaded
from tests.server.test_pooling import post
from tests.tiny_encoders import write_tiny_encoder
from tests.tiny_pooling import MEAN, PROMPTS, TEXTS, write_embedder

OPTIONS = {"threads": 1, "quantization": "none", "max_model_len": 60}
LONG = "a dog and the apple pie " * 20


def load(folder, progress=None):
    return LoadedPooler(folder.name, load_pooler(folder, LoadOptions(**OPTIONS)))


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    """Its embedder does not normalize. `embed` and `score` give what `LLM` does."""
    root = tmp_path_factory.mktemp("models")
    folders = [
        write_embedder(root / "embedder", MEAN, model=PROMPTS),
        write_tiny_encoder(root / "reranker", labels=1),
    ]
    with ExitStack() as stack:
        server = stack.enter_context(serving(load(folders[0]), others=[load(folders[1])]))
        embedder, reranker = (
            stack.enter_context(LLM(f, progress=False, **OPTIONS)) for f in folders
        )
        server.embed = lambda *args, **options: embedder.embed(*args, **options).tolist()
        server.score = lambda *args, **options: reranker.score(*args, **options).tolist()
        server.folders = folders
        yield server


def vectors(app, **body):
    return [each["embedding"] for each in post(app, "/v1/embeddings", body)["data"]]


def test_each_route_normalizes_as_its_own_server_does(app):
    raw, units = app.embed(TEXTS), app.embed(TEXTS, normalize=True)
    assert raw != units
    assert vectors(app, input=TEXTS) == raw
    assert vectors(app, input=TEXTS, use_activation=True) == units
    assert post(app, "/embed", {"inputs": TEXTS}) == units
    assert post(app, "/embed", {"inputs": TEXTS, "normalize": False}) == raw
    assert post(app, "/api/embed", {"input": TEXTS, "dimensions": 10**6})["embeddings"] == units
    assert post(app, "/api/embeddings", {"prompt": TEXTS[0]})["embedding"] == raw[0]


def test_dimensions_and_prompts(app):
    short = app.embed(TEXTS, dimensions=5, normalize=True)
    assert vectors(app, input=TEXTS, dimensions=5, normalize=True) == short
    assert post(app, "/api/embed", {"input": TEXTS, "dimensions": 5})["embeddings"] == short
    assert vectors(app, input="cat", prompt_name="query") == app.embed(["query: cat"])
    assert app.refusal("/v1/embeddings", {"input": "a", "dimensions": 0})["param"] == "dimensions"


def test_token_ids_must_look_like_the_model_s_own(app):
    ids = post(app, "/tokenize", {"prompt": "the cat"})["tokens"]
    assert vectors(app, input=ids) == app.embed(["the cat"])
    assert "lacks the special" in app.refusal("/v1/embeddings", {"input": ids[1:-1]})["message"]
    bare = {"add_special_tokens": False}
    assert vectors(app, input=ids[1:-1], **bare) == vectors(app, input="the cat", **bare)


@pytest.mark.parametrize(
    ("path", "body", "switch"),
    [
        ("/v1/embeddings", {"input": ["a", LONG]}, {"truncate_prompt_tokens": -1}),
        ("/embed", {"inputs": LONG}, {"truncate": True}),
        ("/api/embed", {"input": LONG, "truncate": False}, {"truncate": None}),
        ("/v1/rerank", {"query": "", "documents": [LONG]}, {"truncate_prompt_tokens": 9999}),
        ("/rerank", {"query": "", "texts": [LONG]}, {"truncate": True}),
        ("/v1/score", {"text_1": "", "text_2": LONG}, {"truncate_prompt_tokens": 10}),
    ],
)
def test_a_long_text_is_an_error_with_both_lengths_unless_it_may_be_cut(app, path, body, switch):
    length = post(app, "/tokenize", {"prompt": LONG})["count"] + ("" in body.values())  # [SEP].
    response = app.http.post(path, json=body)
    assert response.status_code == 400
    for words in (f"has {length} tokens", "is 60 tokens", f"`{next(iter(switch))}`"):
        assert words in response.text
    post(app, path, body | switch)


def test_truncation_keeps_the_end_that_is_asked_for(app):
    first, *ids, last = post(app, "/tokenize", {"prompt": LONG})["tokens"]
    for side, kept in (("right", ids[:8]), ("left", ids[-8:])):
        cut = vectors(app, input=LONG, truncate_prompt_tokens=10, truncation_side=side)
        assert cut == vectors(app, input=[first, *kept, last])
    reply = post(app, "/api/embed", {"input": LONG, "options": {"num_ctx": 10}})
    assert reply["prompt_eval_count"] == 10
    error = app.refusal("/v1/score", {"text_1": "a", "text_2": LONG})
    assert (error["code"], error["param"]) == ("context_length_exceeded", "text_2")
    limit = post(app, "/tokenize", {"prompt": "a dog and", "add_special_tokens": False})["count"]
    body = {"query": "the cat " * 3, "documents": [LONG, "a dog and"], "max_tokens_per_doc": limit}
    cut, whole = post(app, "/v2/rerank", body)["results"]
    assert (cut["relevance_score"], cut["document"]) == (whole["relevance_score"], {"text": LONG})


def test_scores_are_probabilities_logits_or_cosines(app):
    logits = app.score("the cat", TEXTS, activation=False)
    body = {"query": "the cat", "texts": TEXTS}
    raw = post(app, "/rerank", body | {"raw_scores": True})
    assert [each["score"] for each in raw] == sorted(logits, reverse=True)
    chances = [each["score"] for each in post(app, "/rerank", body)]
    assert chances == pytest.approx([1 / (1 + np.exp(-each["score"])) for each in raw])
    pairs = {"text_1": "the cat", "text_2": TEXTS}
    reply = post(app, "/score", pairs | {"use_activation": False})
    assert [each["score"] for each in reply["data"]] == logits
    query = app.embed(["the cat"], prompt_name="query", normalize=True)[0]
    cosines = np.dot(app.embed(TEXTS, prompt_name="passage", normalize=True), query)
    reply = post(app, "/score", pairs | {"model": "embedder"})
    assert [each["score"] for each in reply["data"]] == pytest.approx(cosines, abs=1e-6)


def test_they_load_on_demand_and_never_for_the_wrong_route(
    app, serve, tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def store(name, folder):
        root = tmp_path / f"models--o--{name}"
        shutil.copytree(folder, root / "snapshots" / COMMIT)
        (root / "refs").mkdir()
        (root / "refs/main").write_text(COMMIT)
        if not (folder / "modules.json").exists():  # As the Hub's client notes that it has none.
            (root / ".no_exist" / COMMIT).mkdir(parents=True)
            (root / ".no_exist" / COMMIT / "modules.json").touch()

    for name, folder in zip("erc", (*app.folders, tiny_model), strict=True):
        store(name, folder)
    loaders = {"loader": lambda *_, **__: fake_model()[0], "pooling_loader": load}
    server = serve(None, catalog=Catalog(allowed=["o/r"], whole_cache=True, **loaders))
    error = server.refusal(COMPLETIONS, {"prompt": "a", "model": "o/e"})
    assert "Name 'o/c'" in error["message"]
    assert post(server, "/api/show", {"model": "o/e"})["capabilities"] == ["embedding"]
    assert loaded(server) == {"o/r": False, "o/c": False, "o/e": False}
    assert vectors(server, input=TEXTS) == app.embed(TEXTS)
    assert post(server, COMPLETIONS, {"prompt": "a"})["model"] == "o/c"
    assert post(server, "/v1/rerank", {"query": "a", "documents": TEXTS})["model"] == "o/r"
    assert all(loaded(server).values())
    store("d", app.folders[0])  # It would come first now, but the index was made by the other.
    later = serve(None, catalog=Catalog(allowed=["o/r"], whole_cache=True, **loaders))
    assert "'o/d', 'o/e'" in later.refusal("/v1/embeddings", {"input": "a"})["message"]
    assert post(server, "/api/embed", {"input": "a", "keep_alive": 0})["model"] == "o/e"
    wait_until(lambda: not loaded(server)["o/e"])
