"""Export over HTTP, and the client's functions for it."""

import asyncio
import errno
import fcntl
import json
import os
import re
import socket
import threading
from pathlib import Path

import numpy as np
import openai
import pytest
from safetensors.numpy import load_file

from skipstone import LLM, ConfigError, RequestError
from skipstone.client import (
    AsyncOpenAIClient,
    InvalidResponseError,
    OpenAIClient,
    extract_output,
    generate_hidden_states,
    generate_hidden_states_async,
)
from skipstone.export.folder import ExportFolder
from skipstone.frontend.export import Export, Exporter
from skipstone.loaded import load_model
from skipstone.server.settings import ServerSettings
from tests.client.scripted import silence
from tests.server.harness import CHAT, COMPLETIONS, error_of, user, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")

PROMPT = [(7 * at) % 290 + 3 for at in range(100)]
ASK = {"prompt": PROMPT, "max_tokens": 1, "return_token_ids": True}
FILE_BYTES = 100 * 4 * 96 * 4


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, prefix_cache=False, progress=False) as llm:
        yield llm


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "states"


@pytest.fixture
def start(serve, tiny_model, folder):
    def start(budget_bytes=10**9):
        exporter = Exporter(ExportFolder(folder, budget_bytes))
        return serve(load_model(tiny_model), ServerSettings(exporter=exporter))

    return start


def post(server, path=COMPLETIONS, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def tensors(reply):
    return load_file(reply["kv_transfer_params"]["hidden_states_path"])


def test_every_token_has_its_cold_row_after_a_cache_hit(start, llm):
    server, opt_out = start(), {"kv_transfer_params": {"export_hidden_states": False}}
    post(server, prompt=PROMPT[:80], **opt_out)
    warm = post(server, prompt=PROMPT, **opt_out)
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] >= 64
    saved = tensors(post(server, **ASK))
    assert saved["token_ids"].tolist() == PROMPT
    assert saved["hidden_states"].shape == (100, 4, 96)
    assert np.array_equal(saved["hidden_states"], llm.hidden_states(PROMPT))


def test_the_server_names_each_file_and_leaves_its_lock_free(start, folder, tmp_path):
    server, options = start(), {"hidden_states_path": str(tmp_path / "mine.safetensors")}
    body, headers = ASK | {"kv_transfer_params": options}, {"x-request-id": "../mine"}
    replies = [server.http.post(COMPLETIONS, json=body, headers=headers).json() for _ in range(2)]
    paths = {extract_output(reply, PROMPT)[0] for reply in replies}
    assert len(paths) == 2
    assert list(tmp_path.rglob("*mine*")) == []
    assert set(map(str, folder.iterdir())) == paths | {f"{path}.lock" for path in paths}
    with Path(f"{paths.pop()}.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_an_ordinary_stream_is_unchanged_but_for_the_path_on_its_last_chunk(start, llm):
    body = {"messages": user("Hello"), "max_tokens": 6, "temperature": 0}
    *chunks, last = start().events(CHAT, **body)
    expected = llm.chat(user("Hello"), max_tokens=6, temperature=0)
    assert "".join(c["choices"][0]["delta"].get("content") or "" for c in chunks) == expected.text
    assert not any("kv_transfer_params" in chunk for chunk in chunks)
    assert tuple(tensors(last)["token_ids"]) == expected.prompt_token_ids


@pytest.mark.parametrize("choosing", [{}, {"best_of": 3}, {"best_of": 2, "use_beam_search": True}])
def test_output_tokens_but_the_last_get_rows_if_asked(start, llm, choosing):
    options = {"max_tokens": 9, "ignore_eos": True, **choosing}
    reply = post(start(), **ASK | options, kv_transfer_params={"include_output_tokens": True})
    token_ids = PROMPT + reply["choices"][0]["token_ids"][:-1]
    assert (len(token_ids), tensors(reply)["token_ids"].tolist()) == (108, token_ids)
    assert np.array_equal(tensors(reply)["hidden_states"], llm.hidden_states(token_ids))


@pytest.mark.parametrize(
    "fields", [{"kv_transfer_params": {"export_hidden_states": False}}, {"prompt": ["a", "b"]}]
)
def test_opting_out_and_batches_leave_no_file(start, folder, fields):
    assert "kv_transfer_params" not in post(start(), **ASK | fields)
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"prompt": ["a", "b"]}, {"export_hidden_states": True}),
        ({"n": 2}, {"include_output_tokens": True}),
        ({}, {"include_output_tokens": "yes"}),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(start, fields, options):
    error = start().refusal(COMPLETIONS, ASK | fields | {"kv_transfer_params": options})
    assert error["param"] == "kv_transfer_params"


def test_a_server_that_does_not_export_says_how_to_start_one(serve_fake):
    server = serve_fake()
    post(server, prompt="a", kv_transfer_params={"export_hidden_states": False})
    body = {"prompt": "a", "kv_transfer_params": {"include_output_tokens": True}}
    assert "--hidden-states-dir" in server.refusal(COMPLETIONS, body)["message"]
    with pytest.raises(InvalidResponseError, match="--hidden-states-dir"):
        generate_hidden_states(server.openai, "fake", [1, 2])


def test_a_spent_budget_refuses_collectors_and_serves_the_rest(start):
    server = start(budget_bytes=int(1.5 * FILE_BYTES))
    path, _ = extract_output(post(server, **ASK), PROMPT)
    refused = server.http.post(COMPLETIONS, json=ASK)
    assert error_of(refused, 507)["code"] == "insufficient_storage"
    assert "Retry-After" in refused.headers
    assert "kv_transfer_params" not in post(server, prompt=PROMPT)
    assert "whole budget" in server.refusal(COMPLETIONS, ASK | {"prompt": PROMPT * 2})["message"]
    Path(path).unlink()
    assert len(tensors(post(server, **ASK))["token_ids"]) == 100


def test_a_full_disk_fails_only_that_request(start, folder, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    server = start(budget_bytes=int(1.5 * FILE_BYTES))
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert "No space left" in server.refusal(COMPLETIONS, ASK, 507)["message"]
        assert "No space left" in server.events(COMPLETIONS, **ASK)[-1]["error"]["message"]
        assert "kv_transfer_params" not in post(server, prompt=PROMPT)
    assert list(folder.iterdir()) == []
    assert len(tensors(post(server, **ASK))["token_ids"]) == 100


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_while_the_file_is_written_leaves_none(start, folder, monkeypatch, stream):
    server, writing, resume = start(), threading.Event(), threading.Event()
    monkeypatch.setattr(os, "fsync", lambda _: (writing.set(), resume.wait(30)))
    close, closing, closed = Export.finish, threading.Event(), threading.Event()

    async def watched(export, *error):
        closing.set()
        await close(export, *error)
        closed.set()

    monkeypatch.setattr(Export, "finish", watched)
    with send(server, ASK | {"stream": stream}):
        assert writing.wait(30)
        assert list(folder.iterdir()) != []
    assert closing.wait(30)
    resume.set()
    assert closed.wait(30)
    assert list(folder.iterdir()) == []


def test_hanging_up_during_the_prompt_returns_the_room(serve_fake, folder):
    exporter = Exporter(ExportFolder(folder, 6000))  # Room for one file.
    server, body = serve_fake(ServerSettings(exporter=exporter)), ASK | {"prompt": [1] * 100}
    server.backend.hold()
    with send(server, body):
        server.backend.wait_for_pass(1)
        server.refusal(COMPLETIONS, body, 507)
    wait_until(lambda: exporter.folder._reserved_bytes == 0)
    server.backend.release()
    post(server, **body)
    assert len(list(folder.glob("*.safetensors"))) == 1


def finished(server):
    """The metrics' count of choices, by their finish reason."""
    found = re.findall(r'finished_reason="(\w+)".* ([1-9]\d*)\.0', server.http.get("/metrics").text)
    return {reason: int(count) for reason, count in found}


def test_a_refused_export_is_no_generation_but_a_failed_save_is_one(serve_fake, folder):
    server = serve_fake(ServerSettings(exporter=Exporter(ExportFolder(folder, 2000))))
    body = {"prompt": [1], "max_tokens": 150, "kv_transfer_params": {"include_output_tokens": True}}
    server.refusal(COMPLETIONS, body | {"prompt": [1] * 100})
    assert finished(server) == {}
    server.refusal(COMPLETIONS, body)
    assert finished(server) == {"length": 1}


def send(server, body):
    connection, data = socket.create_connection(server.address), json.dumps(body)
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}"
    connection.sendall(f"{head}\r\n\r\n{data}".encode())
    return connection


def test_render_gives_the_prompt_that_chat_reads(start):
    server, tool = start(), {"type": "function", "function": {"name": "f"}}
    answered = [*user("Hello"), {"role": "assistant", "content": "pie"}]
    seen = []
    for fields in (
        {},
        {"add_generation_prompt": False},
        {"add_generation_prompt": False, "continue_final_message": True},
        {"tools": [tool], "truncate_prompt_tokens": 200},
        {"truncate_prompt_tokens": 5, "truncation_side": "right"},
        {"truncate_prompt_tokens": 5, "truncation_side": "left"},
    ):
        seen.append(post(server, f"{CHAT}/render", messages=answered, **fields)["token_ids"])
        chat = post(server, CHAT, messages=answered, max_tokens=1, return_token_ids=True, **fields)
        assert seen[-1] == chat["prompt_token_ids"]
    assert len(set(map(tuple, seen))) == 6
    assert seen[-2:] == [seen[0][:5], seen[0][-5:]]
    assert len(post(server, f"{CHAT}/render", messages=user("x" * 900))["token_ids"]) > 900


@pytest.fixture(params=[OpenAIClient, AsyncOpenAIClient, openai.OpenAI, openai.AsyncOpenAI])
def generate(request):
    """`generate_hidden_states` or its twin, through each kind of client."""

    def call(url, *args, **options):
        client = request.param(base_url=f"{str(url).rstrip('/')}/v1", api_key="EMPTY")

        async def run():
            async with client:
                return await generate_hidden_states_async(client, *args, **options)

        if request.param.__name__.startswith("Async"):
            return asyncio.run(run())
        with client:
            return generate_hidden_states(client, *args, **options)

    return call


def test_the_client_takes_ids_an_item_or_messages(start, llm, generate):
    server = start()
    url, model = server.http.base_url, server.model.name
    path = generate(url, model, np.array(PROMPT))
    assert np.array_equal(load_file(path)["hidden_states"], llm.hidden_states(PROMPT))
    ids = llm.tokenize("<|im_start|>user\nHello<|im_end|>\n")
    for item in ({"input_ids": ids}, {"input_ids": ids, "messages": user("Hello")}):
        path, params = generate(url, model, item)
        assert (load_file(path)["token_ids"].tolist(), params) == (
            ids,
            {"hidden_states_path": path},
        )


GOOD = {
    "choices": [{"prompt_token_ids": [1, 2]}],
    "kv_transfer_params": {"hidden_states_path": "p"},
}
AS_JSON = {"Content-Type": "application/json"}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"choices": []}, "no `prompt_token_ids`"),
        ({"choices": [{"prompt_token_ids": [0, 1, 2]}]}, "3 tokens where 2 .* position 0"),
        ({"kv_transfer_params": {}}, "hidden_states_path"),
    ],
)
def test_a_wrong_reply_is_never_retried(scripted, waits, generate, fault, message):
    scripted.answers = [(200, GOOD | fault, AS_JSON)]
    with pytest.raises(InvalidResponseError, match=message):
        generate(scripted.url, "m", [1, 2])
    assert (len(scripted.seen), waits) == (1, [])


def test_only_one_layer_retries(scripted, waits, generate):
    scripted.answers = [(507, b""), (503, b""), (500, b""), (200, GOOD, AS_JSON)]
    assert generate(scripted.url, "m", [1, 2]) == "p"
    assert waits == [2, 4, 8]
    assert scripted.seen[0][2] == {"model": "m", **ASK, "prompt": [1, 2]}


def test_each_attempt_has_a_timeout(scripted, waits, generate):
    scripted.answers = [silence]
    with pytest.raises((TimeoutError, openai.APITimeoutError)):
        generate(scripted.url, "m", [1, 2], timeout=0.05, max_retries=1)
    assert waits == [2]


def test_the_wrong_client_or_text_is_explained(scripted):
    with pytest.raises(ConfigError, match="not AsyncOpenAI"):
        generate_hidden_states(openai.AsyncOpenAI(base_url=scripted.url, api_key="a"), "m", [1])
    with OpenAIClient(scripted.url) as client, pytest.raises(RequestError, match="Tokenize"):
        generate_hidden_states(client, "m", "Hello")
