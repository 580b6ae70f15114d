"""`serve` with several models, which are tiny and real."""

import json
import logging
import shlex
from types import SimpleNamespace

import pytest

from skipstone import machine
from skipstone.backends.memory import DEFAULT_KV_BYTES, WORKING_BYTES
from skipstone.errors import OutOfMemoryError
from skipstone.protocols.pooling.tasks import task_of
from skipstone.server import app
from skipstone.server.http import runner
from skipstone.server.pool.memory import MemoryNeed, divide_memory
from tests.cli.test_serve import launched
from tests.tiny_encoders import write_tiny_encoder
from tests.tiny_pooling import write_embedder

GB = 10**9


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    reranker = write_tiny_encoder(root / "reranker", labels=1)
    return {"CHAT": tiny_model, "EMBEDDER": write_embedder(root / "embedder"), "RERANKER": reranker}


@pytest.fixture
def start(cli, folders, monkeypatch):
    """Gives what a command line would have served, or its error."""
    seen = SimpleNamespace()
    monkeypatch.setattr(app, "create_app", lambda pool, _: setattr(seen, "pool", pool))
    monkeypatch.setattr(runner.HttpServer, "run", lambda *_: None)
    for name in ("gc.freeze", "gc.set_threshold", "logging.basicConfig"):
        monkeypatch.setattr(name, lambda *_, **__: None)

    def run(line):
        words = [folders.get(word, word) for word in shlex.split(line)]
        seen.status, seen.out, seen.err = cli("serve", "--port", 0, "--threads", 1, *words)
        return seen

    yield run
    logging.getLogger("skipstone").setLevel(logging.NOTSET)


def test_every_printed_request_works(folders):
    with launched("-m", "skipstone", "serve", *map(str, folders.values())) as (
        process,
        head,
        client,
    ):
        banner = head + "".join(process.stdout.readline() for _ in range(7))
        for folder, command in zip(folders.values(), banner.split("  curl ")[1:], strict=True):
            url, *_, body = shlex.split(command.replace("\\\n", ""))
            body = json.loads(body) | {"max_tokens": 1}
            assert client.post(url, json=body).json()["model"] == str(folder)
            assert f"{folder}, at /v1/{url.partition('/v1/')[2]}." in banner
        process.terminate()
        assert process.wait(60) == 0
        assert "Traceback" not in process.stderr.read()


def test_the_flags_describe_the_first_model_s_kind(start):
    def facts(line):
        models = start(f"{line} --quantization none --max-model-len 40").pool.residents
        return [(m.info.quantization, m.max_model_len == 40, m.info.threads) for m in models]

    asked, usual = ("none", True, 1), ("q8", False, 1)
    assert facts("CHAT EMBEDDER RERANKER") == [asked, usual, usual]
    assert facts("EMBEDDER CHAT RERANKER") == [asked, usual, asked]
    own = """--model-options RERANKER '{"quantization": "none", "max-model-len": 40}'"""
    assert facts(f"CHAT EMBEDDER RERANKER {own}") == [asked, usual, asked]
    chat = start("EMBEDDER CHAT --kv-cache-tokens 64").pool.resident
    assert chat.max_model_len == 64


def test_each_model_has_its_own_names_and_all_share_the_cores(start):
    own = """--model-options EMBEDDER '{"served_model_name": ["e", "e2"]}'"""
    pool = start(f"CHAT EMBEDDER --served-model-name c {own}").pool
    assert {name: pooled.name for name, pooled in pool._models.items()} == {
        "c": "c",
        "e": "e",
        "e2": "e",
    }
    chat, embedder = pool.residents
    assert chat.handle._turn._cores is embedder._turn._cores


@pytest.mark.parametrize(
    ("line", "tasks"),
    [
        ("EMBEDDER", ["embed"]),
        ("RERANKER --runner pooling", ["score"]),
        ("CHAT RERANKER --runner pooling", ["embed", "score"]),
        ("CHAT --runner pooling --convert embed", ["embed"]),
        ("CHAT --task embed", ["embed"]),
        ("CHAT EMBEDDER --runner generate", ["generate", "embed"]),
    ],
)
def test_vllm_s_spellings_of_the_task(start, line, tasks):
    assert [*map(task_of, start(line).pool.residents)] == tasks


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("CHAT CHAT", "given twice"),
        ("CHAT --model-options EMBEDDER {}", "no MODEL"),
        ("CHAT --model-options CHAT []", "not a JSON object"),
        ("""CHAT --model-options CHAT '{"quantisation": "q4"}'""", "no 'quantisation'"),
        ("""CHAT --model-options CHAT '{"threads": "2"}'""", "positive integer"),
        ("""CHAT --model-options CHAT '{"served_model_name": 1}'""", "list of names"),
        (
            """CHAT EMBEDDER --served-model-name a --model-options EMBEDDER """
            """'{"served_model_name": "a"}'""",
            "both 'a'",
        ),
        ("CHAT --runner pooling --task generate", "differ"),
        ("--task embed", "needs the MODEL"),
        ("--runner pooling", "needs the MODEL"),
        ("CHAT EMBEDDER --replicas 2", "only MODEL"),
        ("EMBEDDER --speculate CHAT", "is an embedder"),
        ("EMBEDDER --allowed-lora-dirs .", "need a chat model"),
    ],
)
def test_a_mistake_names_its_cause(start, line, words):
    seen = start(line)
    assert (seen.status, words in seen.err) == (1, True), seen.err


def test_a_model_after_a_flag_is_told_where_it_belongs(start):
    assert "side by side" in start("CHAT --max-queue 8 EMBEDDER").err
    assert "side by side" not in start("CHAT --no-such-flag 8").err


def test_hidden_states_need_a_chat_model(start, tmp_path):
    assert "need a chat model" in start(f"EMBEDDER RERANKER --hidden-states-dir {tmp_path}").err
    assert start(f"EMBEDDER CHAT --hidden-states-dir {tmp_path}").status == 0


def test_models_that_cannot_fit_together_are_refused_with_their_sizes(start, monkeypatch):
    monkeypatch.setattr(machine, "available_memory_bytes", lambda: int(1.5 * WORKING_BYTES))
    assert "embedder 20" in start("CHAT EMBEDDER").err
    monkeypatch.setattr(machine, "available_memory_bytes", lambda: 2 * WORKING_BYTES + 10**7)
    chat = start("CHAT EMBEDDER").pool.resident
    stats = chat.stats()
    assert 10**6 < chat.info.kv_bytes(stats.pages_free * stats.page_size, 0) < 10**7


def test_spare_memory_is_divided_among_the_kv_caches():
    chat, encoder = MemoryNeed("chat", GB, GB), MemoryNeed("encoder", GB)
    assert divide_memory([chat, encoder], 3 * GB + 2 * DEFAULT_KV_BYTES) == [None, None]
    assert divide_memory([chat, encoder], 6 * GB) == [2 * GB, None]
    assert divide_memory([chat, chat], 4 * GB) == [0.8 * GB] * 2  # The context is cut.
    demanding = MemoryNeed("chat", 2 * GB, GB, demanded=True)
    decoder = MemoryNeed("embedder", GB, GB, generates=False)
    assert divide_memory([demanding, decoder], 4 * GB) == [GB, 0.4 * GB]
    assert divide_memory([chat, decoder], 10 * GB) == [2 * GB, None]
    with pytest.raises(OutOfMemoryError, match=r"chat 1\S* GB, encoder 1"):
        divide_memory([chat, encoder], GB)
