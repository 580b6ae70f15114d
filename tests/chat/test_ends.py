"""A chat stops at its template's end of turn, although no config names it."""

import json
from functools import partial

import pytest

from tests.chat.families import HARMONY, HARMONY_TOKENS, builder, serve_family, tokenizer_with
from tests.frontend.test_constraints import as_format, having
from tests.server.harness import user
from tests.tiny import CHAT_TEMPLATE

CHATML = ["<|im_start|>", "<|im_end|>"]
RUNS_ON = "12<|im_end|>\n<|im_start|>user\nMore.<eos>"


@pytest.fixture(params=["special", "added", "text"])
def server(request, serve_fake):
    markers = [] if request.param == "text" else CHATML
    server = serve_family(serve_fake, CHAT_TEMPLATE, markers, special=request.param == "special")
    server.replies, server.kind = [RUNS_ON], request.param
    return server


def test_a_chat_stops_there_and_a_completion_does_not(server, stream):
    answer = server.ask(messages=user("Hi"), stream=stream)
    assert (answer.text, answer.finish_reason, answer.stop_reason) == ("12", "stop", None)
    assert server.ask("Hi", stream=stream, max_tokens=99).text.endswith("user\nMore.")
    assert "More." in server.ask(messages=user("Hi"), ignore_eos=True, max_tokens=45).text


@pytest.mark.parametrize("server", ["special", "added"], indirect=True)
def test_a_grammar_allows_that_end_only_where_it_is_complete(server):
    answer = server.ask(messages=user("Hi"), guided_regex="[0-9]+", max_tokens=9)
    assert (answer.text, answer.finish_reason) == ("12", "stop")
    server.replies = ['{"a": "b<|im_end|>']
    schema = having(a={"type": "string", "maxLength": 12})
    answer = server.ask(messages=user("Hi"), response_format=as_format(schema))
    assert json.loads(answer.text)["a"].startswith("b")
    answer = server.ask(messages=user("Hi"), min_tokens=12, max_tokens=12)
    assert answer.finish_reason == "length"


@pytest.mark.parametrize(
    ("turn", "ending", "expected"),
    [
        ("{{ m.content }} <|end|>\n", "<|user|>", {"<|end|>"}),
        ("<|{{ m.role }}|>\n{{ m.content }}", "", {"<|user|>"}),
        ("<think>{{ m.content }}</think>", "", set()),
        ("{{ m.reasoning }}<|end|>{{ m.content }}<|end|>", "", set()),
        ("{{ m.role }}: {{ m.content }}\n", "", set()),
    ],
)
def test_which_token_ends_a_turn(turn, ending, expected):
    tokenizer = tokenizer_with(["<|end|>", "<|user|>", "<|assistant|>", "</think>", "\n"])
    ends = builder(f"{{% for m in messages %}}{turn}{{% endfor %}}{ending}", tokenizer).ends
    assert ({tokenizer.added_tokens[id_] for id_ in ends.ids}, ends.text) == (expected, "")


def test_the_end_of_gpt_oss_s_reasoning_ends_no_chat_although_a_config_lists_it(serve_fake):
    config = {"eos_token_id": tokenizer_with(HARMONY_TOKENS).encode("<|end|><|return|>")}
    server = serve_family(partial(serve_fake, generation_config=config), HARMONY, HARMONY_TOKENS)
    answer = "<|start|>assistant<|channel|>final<|message|>12<|return|>"
    server.replies = [f"<|channel|>analysis<|message|>Hm.<|end|>{answer}"]
    assert server.ask(messages=user("Hi")).text == "12"
    assert server.ask("Hi", max_tokens=99).text == "analysisHm."
