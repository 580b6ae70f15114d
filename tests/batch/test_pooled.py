"""Batch rows for embeddings and scores get what the Python API gives."""

import base64
import json

import numpy as np
import pytest

from skipstone import LLM, SkipstoneError
from skipstone.batch.journal import Journal
from skipstone.pooling.model import PoolingModel
from tests.batch.jobs import rows_of, write_lines
from tests.tiny_pooling import write_decoder_embedder

QUERY, TEXTS = "the apple", ["apple pie", "a cat and a dog", "hello"]
EMBED = {"custom_id": "e", "url": "/v1/embeddings", "body": {"model": "any", "input": TEXTS}}
SCORE = {"url": "/v1/score", "body": {"text_1": QUERY, "text_2": TEXTS}}
CHAT = {"url": "/v1/completions", "body": {"prompt": "a", "max_tokens": 1}}


@pytest.fixture
def batch(cli, tmp_path):
    def run(model, records, *flags):
        source, output = write_lines(tmp_path / "in.jsonl", records), tmp_path / "out.jsonl"
        output.unlink(missing_ok=True)
        run.status, _, run.err = cli("batch", model, source, output, "--threads", 1, *flags)
        return rows_of(output) if output.exists() else None

    return run


def bodies(rows):
    return [row["response"]["body"] for row in rows]


def test_an_embedder_answers_its_rows_and_names_its_routes_to_others(batch, tiny_embedder):
    packed = {**EMBED, "body": {"input": TEXTS[1], "encoding_format": "base64"}}
    too_long = {**EMBED, "body": {"input": "a " * 300}}
    rows = batch(tiny_embedder, [EMBED, packed, SCORE, too_long, CHAT, {"prompt": "a"}])
    floats, one, scores, *refused = bodies(rows)
    with LLM(tiny_embedder, threads=1) as llm:
        vectors = llm.embed(TEXTS)
        assert [each["score"] for each in scores["data"]] == llm.score(QUERY, TEXTS).tolist()
    assert [each["embedding"] for each in floats["data"]] == vectors.tolist()
    assert base64.b64decode(one["data"][0]["embedding"]) == vectors[1].tobytes()
    assert (rows[0]["custom_id"], floats["usage"]["prompt_tokens"]) == ("e", 4 + 7 + 3)
    for body, words in zip(
        refused, ("302 tokens", "/v1/embeddings", "skipstone embed"), strict=True
    ):
        assert words in body["error"]["message"]
    [cut] = batch(tiny_embedder, [too_long], "--extra-body", '{"truncate_prompt_tokens": -1}')
    assert cut["response"]["body"]["usage"]["prompt_tokens"] == 160


def test_a_misspelt_route_gets_the_routes_of_its_kind(batch, tiny_embedder):
    assert batch(tiny_embedder, [{**EMBED, "url": "/v1/embedding"}]) is None
    assert "Use one of /v1/embeddings, " in batch.err


def test_a_reranker_answers_in_each_spelling(batch, tiny_reranker):
    rerank = {"url": "/v1/rerank", "body": {"query": QUERY, "documents": TEXTS, "top_n": 2}}
    tei = {"url": "/rerank", "body": {"query": QUERY, "texts": TEXTS}}
    scores, ranked, bare, refused = bodies(batch(tiny_reranker, [SCORE, rerank, tei, EMBED]))
    with LLM(tiny_reranker, threads=1) as llm:
        expected = llm.score(QUERY, TEXTS)
    assert [each["score"] for each in scores["data"]] == expected.tolist()
    order = np.argsort(-expected).tolist()
    assert [each["index"] for each in ranked["results"]] == order[:2]
    assert [each["index"] for each in bare] == order
    assert "is a reranker" in refused["error"]["message"]


def test_the_rows_choose_what_a_decoder_is_loaded_for(batch, tiny_model, tmp_path):
    embedding, text = bodies(batch(tiny_model, [EMBED, CHAT]))
    assert ("is a chat model" in embedding["error"]["message"], len(text["choices"])) == (True, 1)
    assert batch(tiny_model, [EMBED], "--task", "embed")[0]["error"] is None
    both = write_decoder_embedder(tmp_path / "both")
    assert batch(both, [EMBED])[0]["error"] is None


@pytest.mark.parametrize("flags", [("--temperature", 0), ("--choice", "a"), ("--ray", "local")])
def test_flags_for_generating_are_refused(batch, tiny_embedder, flags):
    assert batch(tiny_embedder, [EMBED], *flags) is None
    assert (batch.status, "Leave out" in batch.err) == (1, True)


def test_it_resumes_to_the_same_bytes_and_a_failed_pass_is_no_rows_error(
    batch, tiny_embedder, monkeypatch
):
    records, add = [EMBED, SCORE] * 5, Journal.add
    whole = json.dumps(batch(tiny_embedder, records))

    def stopping(self, line):
        if self.done == 4:
            raise SkipstoneError("stopped")
        add(self, line)

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "add", stopping)
        assert batch(tiny_embedder, records) is None
        patch.setattr(PoolingModel, "run", lambda *_: 1 / 0)
        assert batch(tiny_embedder, records) is None
        assert "goes on from here" in batch.err
    monkeypatch.setattr("time.time", lambda: 1e9)
    assert json.dumps(batch(tiny_embedder, records)) == whole
    assert "4 of 10 rows are done" in batch.err
