import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from skipstone.engine.scheduler import SchedulerLimits
from skipstone.loaded import load_model
from skipstone.protocols.openai import completions
from tests.server.fakes import says
from tests.server.harness import CHAT, COMPLETIONS, error_of, user, wait_until
from tests.tiny import write_tiny_model


def send(server, path, **body):
    """A request whose connection the test can drop at any moment."""
    data = json.dumps(body).encode()
    sock = socket.create_connection(server.address)
    head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(data)}\r\n\r\n"
    sock.sendall(head.encode() + data)
    return sock


def hang_up(server, sock, requests=1):
    """Returns once the engine has been told."""
    handle, told = server.model.handle, []
    cancel = handle.cancel
    handle.cancel = lambda request_id: (cancel(request_id), told.append(request_id))
    sock.close()
    wait_until(lambda: len(told) == requests)


def steps_when_idle(server):
    server.backend.release()
    wait_until(lambda: (stats := server.model.stats()).running + stats.waiting == 0)
    assert server.model.stats().pages_used == 0
    return len(server.backend.passes)


@pytest.fixture
def held(serve_fake):
    """Reads a prompt 32 tokens a pass, one request at a time, and only when released."""
    limits = SchedulerLimits(max_running=1, max_rows=32)
    server = serve_fake(max_model_len=8192, limits=limits, script=lambda history: 97)
    server.backend.hold()
    return server


@pytest.mark.parametrize("length", [1000, 2], ids=["during the prompt", "during the reply"])
@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
def test_hanging_up_ends_the_work_at_the_next_step(held, stream, path, length):
    asked = {"messages": user("x" * length)} if path == CHAT else {"prompt": "x" * length}
    sock = send(held, path, **asked, max_tokens=4000, stream=stream)
    held.backend.release(5)
    held.backend.wait_for_pass(6)
    assert held.model.stats().pages_used > 0
    hang_up(held, sock)
    assert steps_when_idle(held) == 6


def test_a_batch_that_hangs_up_while_queued_never_runs(held, stream):
    with send(held, COMPLETIONS, prompt="first", max_tokens=3):
        wait_until(lambda: held.model.stats().running == 1)
        queued = send(held, COMPLETIONS, prompt=["a", "b"], max_tokens=4000, stream=stream)
        wait_until(lambda: held.model.stats().waiting == 2)
        hang_up(held, queued, requests=2)
        assert steps_when_idle(held) == 3


def test_hanging_up_in_the_middle_of_a_body_logs_no_error(serve_fake, caplog):
    server = serve_fake(script=says("ok"))
    with socket.create_connection(server.address) as sock:
        sock.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{"
        )
    assert server.ask("Hi").text == "ok"
    assert [r.message for r in caplog.records if r.levelname != "INFO"] == []


def test_a_small_kv_cache_changes_no_reply_and_refuses_what_can_never_fit(serve, tmp_path, stream):
    folder = write_tiny_model(tmp_path / "model", max_position_embeddings=4096)
    server = serve(load_model(folder, kv_cache_tokens=1024))
    fields = {"max_tokens": 200, "ignore_eos": True, "return_token_ids": True, "seed": 1}
    prompts = [[3 + (at * 7 + start) % 250 for at in range(200)] for start in range(8)]
    alone = [server.ask(prompt, **fields).token_ids for prompt in prompts]

    with ThreadPoolExecutor(8) as pool:
        together = [pool.submit(server.ask, p, **fields, stream=stream) for p in prompts]
        error = server.refusal(COMPLETIONS, {"prompt": [5] * 2000, "stream": stream})
        assert [answer.result().token_ids for answer in together] == alone
    assert "2000" in error["message"]
    assert "1024" in error["message"]


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
def test_others_are_answered_while_a_huge_prompt_is_tokenised(serve_fake, monkeypatch, path):
    server, huge = serve_fake(script=says("ok")), "word " * 400_000
    started, proceed = threading.Event(), threading.Event()
    encode = server.model.tokenizer.encode

    def slow_encode(text, **options):
        if len(text) >= len(huge):
            started.set()
            proceed.wait()
            text = text[:5000]  # Overlong still, and the test is quick.
        return encode(text, **options)

    monkeypatch.setattr(server.model.tokenizer, "encode", slow_encode)
    body = {"messages": user(huge)} if path == CHAT else {"prompt": huge}
    with ThreadPoolExecutor(1) as pool:
        refused = pool.submit(server.refusal, path, body)
        try:
            assert started.wait(60)
            assert server.http.get("/health", timeout=30).json() == {"status": "ok"}
            assert server.ask("Hi", stream=True).text == "ok"
        finally:
            proceed.set()
        assert refused.result()["code"] == "context_length_exceeded"


@pytest.mark.parametrize("prompt", ["!", ["Hi", "!"]], ids=["one", "batch"])
def test_a_failed_pass_is_reported_and_the_server_goes_on(serve_fake, stream, prompt):
    server = serve_fake(script=says("ok"))
    server.backend.poison = ord("!")
    with pytest.raises(openai.APIError, match="poisoned") as caught:
        server.ask_all(prompt, stream=stream)
    assert caught.value.type == "server_error"
    assert server.http.get("/health").status_code == 200
    assert server.ask("Hi").text == "ok"


def test_a_bug_is_an_error_object_that_keeps_its_details_for_the_log(
    serve_fake, monkeypatch, caplog
):
    def fail(*_):
        raise KeyError("private")

    server = serve_fake()
    monkeypatch.setattr(completions._CompletionRenderer, "chunks", fail)
    (event,) = server.events(COMPLETIONS, prompt="Hi")
    assert "private" in caplog.text
    assert event["error"] == server.refusal(COMPLETIONS, {"prompt": "Hi"}, status=500)
    assert "private" not in event["error"]["message"]


def test_a_dead_engine_is_unhealthy_and_refuses_work(serve_fake, stream):
    server = serve_fake()
    server.model.close()
    assert error_of(server.http.get("/health"), 503)["type"] == "server_error"
    server.refusal(COMPLETIONS, {"prompt": "Hi", "stream": stream}, status=503)


def test_the_model_is_listed_with_its_context(smol):
    (entry,) = smol.openai.models.list()
    assert (entry.id, entry.object, entry.max_model_len) == (smol.model.name, "model", 8192)
