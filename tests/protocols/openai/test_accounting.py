"""Captures, traces and guidance's figures, over HTTP."""

import math

import pytest

from tests.protocols.openai.test_responses import respond
from tests.server.fakes import says
from tests.server.harness import CHAT, COMPLETIONS, user

FORM = r"""
start: "Be " mood (" " digit){2}
mood[capture, stop="."]: /[a-z]+/
digit[capture="__LIST_APPEND:digits"]: /[0-9]/
"""
CAPTURED = [("mood", "ok", False), ("digits", "1", True), ("digits", "2", True)]
ROUTES = {COMPLETIONS: {"prompt": [72, 105, 124]}, CHAT: {"messages": user("Hi")}}


def script(history):
    return {"Be ": 111, "Be o": 107, "Be ok": 46, "Be ok ": 49, "Be ok 1 ": 50}.get(
        bytes(history[3:]).decode()
    )


def ask(server, path, stream, **fields):
    """The choice's captures and trace, and the reply's last chunk."""
    body = ROUTES[path] | fields
    chunks = server.events(path, **body) if stream else [server.http.post(path, json=body).json()]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    joined = ([e for choice in choices for e in choice.get(k, ())] for k in ("captures", "trace"))
    return *joined, chunks[-1]


def spelt(captures):
    return [(capture["name"], capture["text"], capture["append"]) for capture in captures]


@pytest.mark.parametrize("path", ROUTES)
def test_a_trace_explains_each_token_and_the_usage_counts_them(serve_fake, stream, path):
    server = serve_fake(script=script)
    captures, trace, last = ask(server, path, stream, guided_grammar=FORM, trace=2)
    assert spelt(captures) == CAPTURED
    by_origin = {}
    for line in trace:
        by_origin[line["origin"]] = by_origin.get(line["origin"], "") + line["token"]
        assert bytes(line["bytes"]).decode() == line["token"] == chr(line["token_id"])
    assert by_origin == {"input": "Hi|", "forced": "Be   ", "generated": "ok12", "backtracked": "."}
    mood = [line["prob"] for line in trace if line["token"] in "ok"]
    assert captures[0]["logprob"] == pytest.approx(math.log(math.prod(mood)))
    assert [other["masked"] for other in trace[3]["top"]] == [True, True]

    usage = last["token_usage"]
    assert usage["output_tokens"] == last["usage"]["completion_tokens"] + 1 == 10
    assert usage["forward_passes"] == len(server.backend.passes) == 10 - usage["ff_tokens"]
    assert usage["token_savings"] == usage["ff_tokens"] / 10 > 0
    assert len(usage["mask_times_ms"]) == len(usage["mask_overheads_ms"]) == 5


def test_a_response_has_them_too(serve_fake, stream):
    fields = {"guided_grammar": FORM, "trace": 0}
    response = respond(serve_fake(script=script), stream, input="Hi", extra_body=fields)
    assert (response.output_text, spelt(response.captures)) == ("Be ok 1 2", CAPTURED)
    assert len(response.trace) == 3 + response.token_usage["output_tokens"]


def test_a_free_batch_adds_up_and_has_nothing_forced(serve_fake, stream):
    server = serve_fake(script=says("ab"))
    captures, trace, last = ask(server, COMPLETIONS, stream, prompt=["a", "bc"])
    names = ("input_tokens", "forward_passes", "ff_tokens", "round_trips", "mask_times_ms")
    assert [last["token_usage"][name] for name in names] == [3, 6, None, 2, []]
    assert captures == trace == []


def test_each_chunk_s_logprobs_spell_its_content_even_if_it_was_forced(serve_fake):
    fields = {"guided_grammar": FORM, "logprobs": True, "top_logprobs": 5}
    events = serve_fake(script=script).events(CHAT, **ROUTES[CHAT], **fields)
    choices = [event["choices"][0] for event in events[1:-1]]
    assert "".join(choice["delta"]["content"] for choice in choices) == "Be ok 1 2"
    for choice in choices:
        entries = choice["logprobs"]["content"]
        assert "".join(entry["token"] for entry in entries) == choice["delta"]["content"]
        assert all(entry["logprob"] < 0 and len(entry["top_logprobs"]) == 5 for entry in entries)
