"""A decoder whose files say that it embeds keeps its generating routes, resident or on demand."""

from contextlib import closing, contextmanager

import pytest

from skipstone import LLM
from skipstone.cli import parse
from skipstone.cli.serve_models import open_models
from skipstone.protocols.pooling.tasks import task_of
from tests.server import harness
from tests.server.harness import COMPLETIONS, serving, wait_until
from tests.server.test_pooling import metrics_of, post
from tests.tiny_pooling import LAST, write_decoder_embedder

COMPLETE = {"prompt": "the cat", "max_tokens": 3, "temperature": 0, "logprobs": 2}


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return str(write_decoder_embedder(tmp_path_factory.mktemp("decoder")))


def models_of(*words):
    return open_models(parse(["serve", *map(str, words), "--threads", "1"]))


@pytest.fixture
def start(monkeypatch):
    @contextmanager
    def run(*words):
        pool = models_of(*words)
        monkeypatch.setattr(harness, "ModelPool", lambda _: pool)
        with serving(None) as server:
            server.tasks = lambda: [*map(task_of, pool.loaded)]
            yield server

    return run


@pytest.mark.parametrize("flags", [[], ["--allowed-models"]], ids=["resident", "on demand"])
def test_it_answers_both_kinds_of_route(start, decoder, flags):
    with start(decoder, "--task", "generate") as server:
        expected = post(server, COMPLETIONS, COMPLETE)["choices"]
        assert server.refusal("/v1/embeddings", {"input": "a"})["code"] == "wrong_model_task"
    with LLM(decoder, threads=1, progress=False) as llm:
        vector = llm.embed(["the cat"])[0].tolist()
    with start(*flags, decoder) as server:
        assert (
            post(server, "/v1/embeddings", {"input": "the cat"})["data"][0]["embedding"] == vector
        )
        assert server.tasks() == ["embed"]
        for name in (None, decoder):
            reply = post(server, COMPLETIONS, COMPLETE | {"model": name})
            assert (reply["model"], reply["choices"]) == (decoder, expected)
        assert server.tasks() == ["embed", "generate"]
        assert {"completion", "embedding"} <= {*post(server, "/api/show", {})["capabilities"]}
        assert len(server.http.get("/api/ps").json()["models"]) == 1
        assert [card.generates for card in server.openai.models.list()] == [True]
        assert server.http.get("/metrics").text.count("\nvllm:num_requests_running{") == 1
        assert metrics_of(server, decoder)["vllm:request_success_totallength"] == 2
        post(server, "/api/generate", {"model": decoder, "keep_alive": 0})
        wait_until(lambda: len(server.tasks()) == (0 if flags else 2))


def test_on_demand_only_the_side_that_is_asked_for_loads(start, decoder):
    with start("--allowed-models", decoder) as server:
        post(server, COMPLETIONS, COMPLETE)
        assert server.tasks() == ["generate"]
        assert [card.status["value"] for card in server.openai.models.list()] == ["loaded"]


def test_a_chat_model_beside_it_is_the_default(start, decoder, tiny_model):
    with start(decoder, tiny_model) as server:
        assert post(server, COMPLETIONS, COMPLETE)["model"] == str(tiny_model)
        assert post(server, COMPLETIONS, COMPLETE | {"model": decoder})["model"] == decoder


def test_a_task_or_a_missing_head_leaves_it_only_embedding(start, decoder, tmp_path):
    for words in ([decoder, "--task", "embed"], [write_decoder_embedder(tmp_path, tied=False)]):
        with start(*words) as server:
            assert server.refusal(COMPLETIONS, COMPLETE)["code"] == "wrong_model_task"


def test_it_generates_if_it_cannot_embed_or_its_flags_need_an_engine(start, decoder, tmp_path):
    odd = write_decoder_embedder(tmp_path, LAST, ("Unheard", {}))
    for words in ([odd], ["--allowed-models", odd]):
        with start(*words) as server:
            post(server, COMPLETIONS, COMPLETE)
    for flags in (["--enable-lora"], ["--speculate", decoder]):
        with closing(models_of(decoder, *flags)) as pool:
            assert pool.resident
