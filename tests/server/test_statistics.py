import logging
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from skipstone.server.settings import ServerSettings
from tests.server.fakes import says
from tests.server.harness import CHAT, COMPLETIONS, user, wait_until

ASKED = {COMPLETIONS: {"prompt": "Hi"}, CHAT: {"messages": user("Hi")}}


def scrape(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {
        (sample.name.removeprefix("vllm:"), *(v for k, v in labels if k != "model_name")): value
        for family in families
        for sample in family.samples
        for labels, value in [(sample.labels.items(), sample.value)]
    }


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "skipstone.server.http.access")
    return caplog


@pytest.mark.parametrize("path", ASKED)
@pytest.mark.parametrize("include_usage", [False, True])
def test_a_stream_has_its_figures_once_on_its_last_chunk(serve_fake, path, include_usage):
    options = {"n": 2, "stream_options": {"include_usage": include_usage}}
    *earlier, last = serve_fake(script=says("ok")).events(path, **ASKED[path], **options)
    assert not any(chunk.get("usage") or chunk.get("mtplx_stats") for chunk in earlier)
    assert (last["usage"]["completion_tokens"], last["choices"] == []) == (6, include_usage)
    assert last["mtplx_stats"]["ttft_s"] > 0


def test_the_figures_agree_with_the_usage_and_each_other(smol):
    body = {"prompt": [7] * 100, "max_tokens": 5, "ignore_eos": True, "cache_salt": "figures"}
    cold, warm = (smol.http.post(COMPLETIONS, json=body).json() for _ in range(2))
    cached = warm["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached > 0
    for reply, new in ((cold, 100), (warm, 100 - cached)):
        stats = reply["mtplx_stats"]
        assert stats["new_prefill_tokens"] == new
        assert stats["prefill_tok_s"] * stats["prefill_elapsed_s"] == pytest.approx(new)
        assert stats["decode_tok_s"] * stats["decode_elapsed_s"] == pytest.approx(4)
        assert stats["ttft_s"] > stats["prompt_eval_time_s"] == stats["prefill_elapsed_s"]
        assert stats["active_memory_bytes"] >= smol.model.info.weight_bytes
    least = cached * smol.model.info.kv_bytes_per_token
    assert warm["mtplx_stats"]["cache_memory_bytes"] >= least


def test_the_metrics_count_what_was_served_under_vllms_names(serve_fake):
    server = serve_fake(script=says("ok"))
    server.ask("x" * 40)
    server.ask("x" * 40, max_tokens=2, stream=True)
    wait_until(lambda: server.model.stats().pages_used == 0)
    expected = {
        ("prompt_tokens_total",): 80,
        ("generation_tokens_total",): 5,
        ("prefix_cache_queries_total",): 80,
        ("prefix_cache_hits_total",): 32,
        ("request_success_total", "stop"): 1,
        ("request_success_total", "length"): 1,
        ("inter_token_latency_seconds_count",): 3,
        ("num_requests_running",): 0,
        ("num_requests_waiting",): 0,
        ("kv_cache_usage_perc",): 0,
        ("spec_decode_num_accepted_tokens_per_pos_total", "0"): 0,
    }
    for name in ("drafts", "draft_tokens", "accepted_tokens"):
        expected[f"spec_decode_num_{name}_total",] = 0
    for name in (
        *("time_to_first_token", "e2e_request_latency", "request_time_per_output_token"),
        *("request_queue_time", "request_prefill_time", "request_decode_time"),
    ):
        expected[f"{name}_seconds_count",] = expected[f"{name}_seconds_bucket", "+Inf"] = 2
    found = scrape(server)
    assert {key: found[key] for key in expected} == expected


def test_the_metrics_show_a_running_request_and_then_its_hanging_up(serve_fake):
    server = serve_fake()
    server.backend.release(2)
    with server.http.stream("POST", COMPLETIONS, json={"prompt": "Hi", "stream": True}):
        server.backend.wait_for_pass(3)
        found = scrape(server)
        assert found["num_requests_running",] == 1
        assert 0 < found["kv_cache_usage_perc",] < 1
    wait_until(lambda: scrape(server)["request_success_total", "abort"] == 1)


def test_a_request_id_is_echoed_or_made_and_names_the_completion(serve_fake, stream):
    server, body = serve_fake(), {"prompt": "Hi", "max_tokens": 1, "stream": stream}
    ids = []
    for sent in ("mine-1", "", "", "has spaces", "x" * 999):
        response = server.http.post(COMPLETIONS, json=body, headers={"x-request-id": sent})
        ids.append(response.headers["x-request-id"])
        assert set(re.findall(r'"id":"(.*?)"', response.text)) == {ids[-1]}
    assert ids[0] == "mine-1"
    assert len({made for made in ids[1:] if re.fullmatch("cmpl-[0-9a-f]{32}", made)}) == 4


def test_a_refusal_has_the_request_id_too(serve_fake):
    server = serve_fake(ServerSettings(api_keys=["k"]))
    for key in ("k", "wrong"):
        response = server.http.get("/absent", headers={"x-request-id": "r", "x-api-key": key})
        assert response.headers["x-request-id"] == "r"


def test_each_request_leaves_one_line_without_the_users_text(serve_fake, log, stream):
    server = serve_fake(script=says("private"))
    server.http.get("/health")
    server.ask("private", stop="private!", stream=stream)
    wait_until(lambda: log.messages)
    server.refusal(COMPLETIONS, {"prompt": "private", "model": "private"}, status=404)
    server.http.get("/private?private")
    server.http.get("/v1/models/private")
    wait_until(lambda: len(log.messages) == 4)
    assert [line.partition(" id=")[0] for line in log.messages] == [
        "POST /v1/completions 200",
        "POST /v1/completions 404",
        "GET (unknown) 404",
        "GET /v1/models/{model} 404",
    ]
    assert "model=fake prompt_tokens=7 completion_tokens=8 " in log.messages[0]
    assert "private" not in log.text


def test_a_servers_seed_repeats_its_series_of_replies(serve_fake):
    first, second = (serve_fake(ServerSettings(seed=5)) for _ in range(2))
    replies = [[server.ask("Hi").text for _ in range(2)] for server in (first, second)]
    assert replies[0] == replies[1]
    assert replies[0][0] != replies[0][1]
    assert first.ask("Hi", seed=1).text == serve_fake().ask("Hi", seed=1).text
