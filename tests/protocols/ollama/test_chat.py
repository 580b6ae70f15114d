"""`/api/chat` and `/api/generate`, read by the `ollama` package."""

import json

import ollama
import pytest

from skipstone.server.settings import ServerSettings
from tests.protocols.ollama.client import CHAT, GENERATE, chat, client_of, sent
from tests.protocols.openai.test_tools import PORT, ROOMY, THINKER, TIDE, TOOLS, TWO_CALLS
from tests.server.fakes import says, with_specials
from tests.server.harness import user

FIM = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")


def calls_of(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls]


def test_a_reply_has_thinking_text_calls_and_statistics(serve_fake, stream):
    script = says(f"Hm.</think>Wait.\n{TWO_CALLS}")
    server = serve_fake(template=THINKER, script=script, **ROOMY)
    reply = chat(server, stream, user("Hi"), tools=TOOLS, logprobs=True, top_logprobs=2)
    assert (reply.message.thinking, reply.message.content) == ("Hm.", "Wait.")
    assert calls_of(reply.message) == [("get_time", {}), ("get_tide", {"port": "Hull"})]
    assert (reply.done_reason, reply.eval_count) == ("stop", len(script))
    assert reply.prompt_eval_count == len(sent(server, CHAT, messages=user("Hi"), tools=TOOLS)[1])
    phases = reply.load_duration + reply.prompt_eval_duration + reply.eval_duration
    assert 10_000 < phases <= reply.total_duration + 3  # In nanoseconds, each rounded.
    assert "".join(entry.token for entry in reply.logprobs).startswith("Hm.</think>Wait.")
    assert {len(entry.top_logprobs) for entry in reply.logprobs} == {2}


@pytest.mark.slow
def test_a_call_that_the_limit_cuts_is_left_out(serve_fake, stream):
    server, limit = serve_fake(script=says(TWO_CALLS), **ROOMY), len(TWO_CALLS) - 18
    reply = chat(server, stream, user("Hi"), tools=TOOLS, options={"num_predict": limit})
    assert (reply.done_reason, calls_of(reply.message)) == ("length", [("get_time", {})])
    warnings = sent(server, CHAT, messages=user("Hi"), tools=TOOLS, options={"num_predict": limit})[
        2
    ]
    assert "did not finish" in warnings[0]


def test_results_find_their_calls_by_name_or_id_in_any_order(serve_fake):
    server = serve_fake(**ROOMY)
    asked = [("get_tide", "Hull"), ("get_time", "Wick"), ("get_tide", "Leith")]
    calls = [{"function": {"name": name, "arguments": {"port": port}}} for name, port in asked]

    def prompt(calls, results):
        turns = [{"role": "tool", "content": content, **link} for content, link in results]
        messages = [*user("Hi"), {"role": "assistant", "tool_calls": calls}, *turns]
        return sent(server, CHAT, messages=messages)[1:]

    in_order = prompt(calls, [("A", {}), ("B", {}), ("C", {})])
    tide, time = {"tool_name": "get_tide"}, {"tool_name": "get_time"}
    assert prompt(calls, [("B", time), ("A", tide), ("C", tide)]) == in_order
    with_ids = [call | {"id": id_} for call, id_ in zip(calls, "abc", strict=True)]
    assert prompt(with_ids, [(id_.upper(), {"tool_call_id": id_}) for id_ in "cab"]) == in_order


@pytest.mark.slow
@pytest.mark.parametrize(
    ("think", "ending"), [(None, "<think>"), (True, "<think>"), (False, ""), ("low", "low<think>")]
)
def test_think_reaches_the_template(serve_fake, think, ending):
    server = serve_fake(template=THINKER)
    assert sent(server, CHAT, messages=user("Hi"), think=think)[1] == f"Hi|{ending}"
    assert sent(server, GENERATE, prompt="Hi", think=think)[1] == f"Hi|{ending}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("turns", "prompt"),
    [
        ([{"role": "assistant", "content": "b", "thinking": "Hm."}, *user("c")], "Hm.b|c|"),
        ([{"role": "thinking", "content": "Hm."}, {"role": "Assistant", "content": "b"}], "Hm.b"),
        ([{"role": "assistant", "content": ""}], ""),
    ],
)
def test_thinking_returns_and_a_last_answer_is_continued(serve_fake, turns, prompt):
    server = serve_fake(template=THINKER)
    assert sent(server, CHAT, messages=[*user("a"), *turns], think=False)[1] == f"a|{prompt}"


@pytest.mark.slow
def test_an_image_is_named_in_a_warning_and_its_text_is_kept(serve_fake):
    _, prompt, warnings = sent(serve_fake(), GENERATE, prompt="What is this?", images=["AAAA"])
    assert ("What is this?" in prompt, "AAAA" in prompt) == (True, False)
    assert "image" in warnings[0]


@pytest.mark.slow
def test_a_format_constrains_the_reply(serve_fake):
    server = serve_fake(script=says("No"))
    schema = PORT | {"properties": {"port": {"const": "Hull"}}, "additionalProperties": False}
    assert (
        json.loads(chat(server, True, user("Hi"), format=schema).message.content)["port"] == "Hull"
    )
    for form, start in (("json", "{"), ("", "N")):
        reply = chat(server, False, user("Hi"), format=form, options={"num_predict": 1})
        assert reply.message.content == start


def test_options_reach_the_engine(serve_fake):
    same = {"temperature": 0.5, "top_k": 7, "top_p": 0.25, "min_p": 0.125, "seed": 3}
    same |= {"presence_penalty": 1.0, "frequency_penalty": -1.0}
    options = {**same, "repeat_penalty": 1.5, "num_predict": -1, "stop": ["x"], "num_ctx": 256}
    options |= {"num_gpu": 0, "use_mmap": True, "mirostat": 0, "tfs_z": 1.0, "typical_p": None}
    request, _, warnings = sent(serve_fake(script=says("")), GENERATE, prompt="Hi", options=options)
    params = request.params
    assert {name: getattr(params, name) for name in same} == same
    assert (params.repetition_penalty, params.max_tokens, params.stop) == (1.5, 509, ("x",))
    assert not warnings


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"options": {"mirostat": 2}}, "`mirostat`"),
        ({"options": {"typical_p": 0.5, "other": 1}}, "`other`, `typical_p`"),
        ({"options": {"num_ctx": 8192}}, "`num_ctx`"),
        ({"options": {"repeat_penalty": 1.1, "repeat_last_n": 64}}, "`repeat_last_n`"),
        ({"context": [1, 2]}, "`context`"),
        ({"raw": True, "system": "Be brief."}, "`system`"),
        ({"keep_alive": 0}, "`keep_alive`"),
    ],
)
def test_what_is_not_honoured_is_named_in_a_warning(serve_fake, fields, named):
    (warning,) = sent(serve_fake(), GENERATE, prompt="Hi", **fields)[2]
    assert named in warning


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({"system": "Be brief."}, "Be brief.|Hi|"),
        ({"raw": True}, "Hi"),
        ({"template": "{{ .Prompt }}"}, "Hi"),
        ({"suffix": "!"}, "<|fim_prefix|>Hi<|fim_suffix|>!<|fim_middle|>"),
    ],
)
def test_generate_builds_each_kind_of_prompt(serve_fake, stream, fields, prompt):
    server = serve_fake(tokenizer=with_specials(*FIM), script=says("ok"))
    assert sent(server, GENERATE, prompt="Hi", **fields)[1] == prompt
    with client_of(server) as client:
        reply = client.generate("fake", "Hi", stream=stream, **fields)
        assert "".join(line.response for line in (reply if stream else [reply])) == "ok"


@pytest.mark.slow
def test_a_model_without_a_template_continues_the_prompt(serve_fake):
    assert sent(serve_fake(template=None), GENERATE, prompt="Hi")[1] == "Hi"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        (CHAT, {"messages": ["Hi"]}, "`messages[0]`"),
        (CHAT, {"messages": user("x" * 600)}, "maximum context length"),
        (CHAT, {"messages": user("Hi"), "format": "yaml"}, "`format`"),
        (GENERATE, {"prompt": "Hi", "options": {"top_k": "many"}}, "top_k"),
        (GENERATE, {"prompt": "Hi", "options": {"repeat_penalty": -1}}, "`options.repeat_penalty`"),
        (GENERATE, {"prompt": "Hi", "suffix": "!"}, "does not support insert"),
        (GENERATE, {"prompt": "Hi", "template": "Q: {{ .Prompt }}"}, "`template`"),
    ],
)
def test_a_bad_field_is_named(serve_fake, path, body, named):
    response = serve_fake().http.post(path, json=body)
    assert (response.status_code, response.json().keys()) == (400, {"error"})
    assert named in response.json()["error"]


def test_refusals_and_failed_streams_raise_in_the_client(serve_fake):
    server = serve_fake(ServerSettings(api_keys=["right"]))
    server.backend.poison = ord("!")

    def failure(key, model):
        client = client_of(server, authorization=f"Bearer {key}")
        with client, pytest.raises(ollama.ResponseError) as caught:
            list(client.generate(model, "!", stream=True))
        assert isinstance(caught.value.error, str)
        return caught.value.status_code

    assert [failure("wrong", "fake"), failure("right", "other")] == [401, 404]
    assert failure("right", "fake") == -1  # The package's status for an error in a stream.


def test_a_reply_streams_by_default_with_heartbeats_that_the_client_reads(serve_fake):
    server = serve_fake(ServerSettings(heartbeat_s=0.001), script=says("ok"))
    response = server.http.post(CHAT, json={"messages": user("Hi")})
    assert response.headers["content-type"].startswith("application/x-ndjson")
    server.backend.hold()
    with client_of(server) as client:
        lines = client.chat("fake", user("Hi"), stream=True)
        first = next(lines)
        server.backend.release()
        assert (first.message.content, first.done) == ("", False)
        assert "".join(line.message.content for line in lines) == "ok"


def test_a_real_model_goes_round_a_tool_loop(smol, stream):
    ports = PORT | {"properties": {"port": {"enum": ["Hull", "Leith"]}}}
    fields = {"tools": [{"type": "function", "function": TIDE | {"parameters": ports}}]}
    fields["options"] = {"temperature": 0, "num_predict": 40}
    # This API cannot demand a call, and so small a model makes one only after examples.
    messages = []
    for port, time in (("Leith", "09:15"), ("Hull", "10:20")):
        call = {"function": {"name": "get_tide", "arguments": {"port": port}}}
        messages += [
            *user(f"When is high tide in {port}?"),
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_name": "get_tide", "content": time},
            {"role": "assistant", "content": f"At {time}."},
        ]
    for port in ("Hull", "Leith"):
        messages += user(f"When is high tide in {port}?")
        asked = chat(smol, stream, messages, **fields).message
        assert calls_of(asked) == [("get_tide", {"port": port})]
        messages += [asked, {"role": "tool", "tool_name": "get_tide", "content": "14:32"}]
        messages.append(answer := chat(smol, stream, messages, **fields).message)
        assert ("14:32" in answer.content, calls_of(answer)) == (True, [])
