import shlex
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from skipstone.bench.harness.model import BenchSpec, RandomPrompts
from skipstone.bench.harness.results import BenchError
from skipstone.bench.harness.servers import ServerAddress, run_server, split_command
from skipstone.bench.harness.streams import TimedReply
from skipstone.bench.harness.workloads import (
    BatchShape,
    batch_rates,
    count_arrivals,
    decode_rate,
    http_runner,
    send_batch,
)
from skipstone.bench.machine import MachineLimits, Roofline, roofline
from skipstone.text.tokenizer import Tokenizer
from tests.bench.mock_peer import MockPeer

MOCK_PEER = str(Path(__file__).with_name("mock_peer.py"))
LIMITS = MachineLimits(2, "avx2", 1000.0, {"int8": 400.0, "int16": 100.0})
BACKEND = SimpleNamespace(
    info=SimpleNamespace(kv_bytes=lambda tokens, _: 10 * tokens, quantization="q8"),
    cost=SimpleNamespace(
        weight_bytes_per_step=900,
        layer_macs_per_token=30,
        head_macs_per_token=10,
        attention_layers=[(0, 1)],
    ),
)


@pytest.fixture(scope="module")
def prompts(tiny_model):
    return RandomPrompts(Tokenizer.load(tiny_model))


@pytest.fixture
def peer():
    server = MockPeer(log=[])
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def address(peer):
    return ServerAddress.from_url("The peer", peer.url)


def test_a_server_that_refuses_ids_gets_text_of_as_many_tokens(peer, prompts, tiny_model):
    peer.count_tokens = lambda text: len(Tokenizer.load(tiny_model).encode(text))
    run = http_runner(address(peer), prompts)
    assert set(run(BatchShape(1, 200, 4))) == {"prefill", "decode"}
    body = peer.log[-1][1]
    assert peer.count_tokens(body["prompt"]) == 200
    assert not {"ignore_eos", "logit_bias"} & body.keys()


def test_a_server_gets_fresh_prompts_after_a_warm_up(peer, prompts):
    run = http_runner(address(peer), prompts)
    assert [set(run(BatchShape(1, 200, 40))) for _ in range(2)] == [{"prefill", "decode"}] * 2
    bodies = [body for _, body in peer.log]
    assert [len(body["prompt"]) for body in bodies] == [16, 200, 200]
    assert len({tuple(body["prompt"][:16]) for body in bodies}) == 3
    assert all(body["ignore_eos"] and body["temperature"] == 0 for body in bodies)
    assert {body["model"] for body in bodies} == {"mock"}


def test_each_stream_gets_its_own_whole_reply(peer, prompts):
    replies = send_batch(address(peer), prompts, BatchShape(16, 10, 5))
    assert [[text for _, text in reply.chunks] for reply in replies] == [[" word"] * 5] * 16


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"usage": {"completion_tokens": 2}}, "counts 50 and 2"),
        ({"usage": {"prompt_tokens": 32}}, "counts 32 and 5"),
        ({"usage": {"prompt_tokens_details": {"cached_tokens": 32}}}, "from a cache"),
        ({"raw_reply": b'data: {"choices": [{"text": "a"}]}\n\n'}, "stream with usage"),
        ({"raw_reply": b'data: {"error": "out of slots"}\n\n'}, "out of slots"),
        ({"raw_reply": b"data: <html>\n\n"}, "not OpenAI's"),
        ({"raw_reply": b"too long", "status": 400}, "status 400: too long"),
    ],
)
def test_a_server_that_did_other_work_than_asked_gets_no_figure(peer, prompts, fault, message):
    vars(peer).update(fault)
    with pytest.raises(BenchError, match=message):
        send_batch(address(peer), prompts, BatchShape(1, 50, 5))


def test_prefill_time_and_decode_time_are_kept_apart(prompts):
    chunks = [
        (14.0, prompts.reply_word),
        (14.5, prompts.reply_word * 3),
        (15.0, prompts.reply_word),
    ]
    streams = [
        count_arrivals(TimedReply(10.0, chunks, {"completion_tokens": 5}), prompts.reply_word)
    ]
    assert batch_rates("", BatchShape(1, 100, 5), 10.0, streams) == {"prefill": 25, "decode": 4}


def test_chunks_of_unknown_text_share_the_tokens_equally():
    reply = TimedReply(0, [(1, "a"), (2, "b")], {"completion_tokens": 6})
    assert count_arrivals(reply, "word") == [(1, 3), (2, 3)]


def test_streams_count_only_while_all_are_decoding():
    # Each runs at 100 tokens a second while it is alone, and at 2 beside the other.
    early = [(t, 1) for t in (0.98, 0.99, 1.0, 1.5, 2.0, 2.5, 3.0)]
    late = [(t, 1) for t in (1.01, 1.51, 2.01, 2.51, 3.01, 3.02, 3.03)]
    assert decode_rate("", [early, late]) == pytest.approx(4)


def test_streams_that_were_served_in_turn_get_no_figure():
    with pytest.raises(BenchError, match="never had 2 streams"):
        decode_rate("", [[(0, 1), (1, 1)], [(2, 1), (3, 1)]])


def test_the_tighter_bound_sets_the_limit():
    # 900 + 100 bytes take 1 s; the 40 + 10 multiply-adds only 0.2 s.
    bound = roofline(BACKEND, LIMITS, BatchShape(1, 8, 4), "decode")
    assert (bound.tokens_per_s, bound.limited_by) == (1.0, "memory")
    # 900 + 1,000 bytes take 1.9 s; 4,000 and 100 multiply-adds take 10 s and 1 s.
    bound = roofline(BACKEND, LIMITS, BatchShape(100, 0, 2), "decode")
    assert (bound.tokens_per_s, bound.limited_by) == (100 / 11, "compute")
    # 99 rows of the layers and one of the head take 7.45 s; 4,950 causal pairs take 49.5 s.
    bound = roofline(BACKEND, LIMITS, BatchShape(1, 99, 1), "prefill")
    assert bound == Roofline(99, 0.9, pytest.approx(56.95))


def test_a_sliding_layer_attends_only_to_its_window():
    cost = SimpleNamespace(**vars(BACKEND.cost) | {"attention_layers": [(0, 1), (2, 1)]})
    bound = roofline(
        SimpleNamespace(info=BACKEND.info, cost=cost), LIMITS, BatchShape(1, 99, 1), "prefill"
    )
    # The second layer adds one pair for the first token, and two for each of the other 98.
    assert bound.compute_s == pytest.approx(56.95 + 1.97)


def test_a_started_server_and_its_children_end_with_the_block():
    wrapper = f"{shlex.join([sys.executable, MOCK_PEER])} {{port}} & wait"
    family = []

    def fail_while_it_runs():
        with run_server("The peer", ["sh", "-c", wrapper]) as server:
            family.extend([server.process, *server.process.children()])
            raise KeyError(server.address.model_id)

    with pytest.raises(KeyError, match="mock"):
        fail_while_it_runs()
    assert len(family) == 2
    _, alive = psutil.wait_procs(family, timeout=2)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def test_a_started_server_does_not_ask_for_the_users_key(tiny_model, monkeypatch):
    monkeypatch.setenv("SKIPSTONE_API_KEY", "for-another-server")
    with BenchSpec(str(tiny_model), threads=1).serve() as server:
        assert server.address.model_id == str(tiny_model)


def test_a_command_is_never_run_by_a_shell_and_its_failure_is_quoted(tmp_path):
    program = shlex.join([sys.executable, "-c", "import sys; sys.exit(str(sys.argv[1:]))"])
    argv = split_command(f"{program} $HOME ; touch {tmp_path}/made")
    with pytest.raises(BenchError, match=r"status 1 .* \['\$HOME', ';', 'touch'"):
        run_server("The peer", argv).__enter__()
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("command", "message"), [("", "empty"), ("a 'b", "quotes"), ("./no-such-peer", "its path")]
)
def test_a_command_that_cannot_run_is_explained(command, message):
    with pytest.raises(BenchError, match=message):
        run_server("The peer", split_command(command)).__enter__()


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/"])
def test_a_url_may_be_the_root_or_the_base_of_the_api(suffix):
    assert ServerAddress.from_url("", f"http://127.0.0.1:81{suffix}") == ServerAddress(
        "", "127.0.0.1", 81
    )


@pytest.mark.parametrize(
    "url", ["", "127.0.0.1:81", "file:///x", "http://127.0.0.1:x", "http://127.0.0.1/a\r\nb"]
)
def test_a_malformed_url_is_refused(url):
    with pytest.raises(BenchError, match="not a server's URL"):
        ServerAddress.from_url("", url)
