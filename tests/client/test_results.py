"""What a reply folds into, on recordings whose times are chosen."""

import json
import random
from itertools import pairwise

import pytest

from skipstone.client import APIError, InvalidResponseError
from skipstone.client.response import RawResponse, read_body
from skipstone.client.result import to_result
from tests.client.scripted import delta, events

USAGE = {
    "prompt_tokens": 30,
    "completion_tokens": 9,
    "prompt_tokens_details": {"cached_tokens": 10},
}


def call(id, name, arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


CALLS = [call("a", "get_time", "{}"), call("b", "get_tide", '{"port": "Å"}')]
STREAM = events(
    delta(role="assistant", content=""),
    delta(reasoning="Hm\u2028", reasoning_content="Hm\u2028"),
    delta(reasoning="m."),
    delta(content="🦊 data: [DONE]"),
    delta(tool_calls=[{"index": 0, **call("a", "get_time", "{")}]),
    delta(tool_calls=[{"index": 1, **call("b", "get_tide", '{"port"')}]),
    delta(tool_calls=[{"index": 0, "function": {"arguments": "}"}}]),
    delta(tool_calls=[{"index": 1, "function": {"arguments": ': "Å"}'}}]),
    delta("tool_calls"),
    {"choices": [], "usage": USAGE},
)
MESSAGE = {"content": "🦊 data: [DONE]", "reasoning_content": "Hm\u2028m.", "tool_calls": CALLS}
WHOLE = {"choices": [{"message": MESSAGE, "finish_reason": "tool_calls"}], "usage": USAGE}


def result(*pieces):
    """The request is sent at 100 s, and a piece arrives every 2 s."""
    timed = [(102.0 + 2 * at, piece) for at, piece in enumerate(pieces)]
    return to_result(read_body(RawResponse(100.0, 200, pieces=timed)), 100.0)


def said(got):
    return got.content, got.reasoning, got.tool_calls, got.finish_reason, got.usage


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
def test_a_stream_gives_the_whole_replys_result_however_it_is_cut(line_end):
    expected = "🦊 data: [DONE]", "Hm\u2028m.", CALLS, "tool_calls", USAGE
    assert said(result(json.dumps(WHOLE, indent=1).encode())) == expected
    data = b"\xef\xbb\xbf" + STREAM.replace(b"\n\n", b"\n: ping\n\n").replace(b"\n", line_end)
    chance = random.Random(0)
    for cuts in (0, 1, 7, 50, len(data) - 1):
        at = [0, *sorted(chance.sample(range(1, len(data)), cuts)), len(data)]
        assert said(result(*(data[a:b] for a, b in pairwise(at)))) == expected


def test_calls_without_numbers_are_told_apart_by_their_ids():
    whole = [call("a", "get_time", {}), CALLS[1]]
    assert result(events(*(delta(tool_calls=[each]) for each in whole))).tool_calls == CALLS


def test_a_stream_without_statistics_is_timed_by_the_client():
    parts = [delta(role="assistant"), delta(reasoning="a"), delta(content="b"), delta(content="c")]
    got = result(*(events(part, done=False) for part in parts), events({"usage": USAGE}))
    assert (got.ttft_s, got.wall_s, got.chunk_times_s) == (4, 10, [4, 6, 8])
    assert got.prefill_tokens_per_s == (30 - 10) / 4
    assert got.decode_tokens_per_s == (9 - 1) / 4
    assert got.active_memory_bytes is None


@pytest.mark.parametrize("inside_usage", [False, True])
def test_the_servers_statistics_come_first(inside_usage):
    stats = {"ttft_s": 0.5, "new_prefill_tokens": 20, "prefill_elapsed_s": 0.25, "tok_s": 7}
    extra = {"mtplx_stats": stats | {"active_memory_bytes": 11, "cache_memory_bytes": 0}}
    got = result(json.dumps(WHOLE | ({"usage": extra} if inside_usage else extra)).encode())
    assert (got.ttft_s, got.prefill_tokens_per_s, got.decode_tokens_per_s) == (0.5, 80, 7)
    assert (got.active_memory_bytes, got.cache_memory_bytes) == (11, 0)


@pytest.mark.parametrize("junk", [None, "fast", float("nan"), float("inf"), -1])
def test_a_figure_that_nobody_measured_is_none(junk):
    stats = dict.fromkeys(("ttft_s", "decode_tok_s", "active_memory_bytes"), junk)
    got = result(json.dumps(WHOLE | {"mtplx_stats": stats}).encode())
    assert {got.ttft_s, got.decode_tokens_per_s, got.active_memory_bytes} == {None}


def test_a_stream_needs_a_finish_reason_or_done_but_not_both():
    assert result(events(delta("stop", content="a"), done=False)).content == "a"
    assert result(events(delta(content="a"))).content == "a"
    with pytest.raises(APIError, match="ended before"):
        result(events(delta(content="a"), done=False), b'data: {"cho')


@pytest.mark.parametrize(
    "body",
    [b"", b"<html>", b"{", b"{}", b"data: 3\n\n", b"data: [DONE]\n\n", b'{"choices": [3]}'],
)
def test_a_reply_of_another_shape_is_invalid(body):
    with pytest.raises(InvalidResponseError, match="not OpenAI's"):
        result(body)
