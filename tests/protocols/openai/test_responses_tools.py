"""The kinds of tool in the Responses API, and their items in a history."""

import json
from random import Random

import pytest

from skipstone.chat.losses import Losses
from skipstone.chat.messages import normalize_messages
from skipstone.protocols.openai.responses import history
from skipstone.protocols.openai.responses.custom_input import InputDecoder
from tests.protocols.openai.test_responses import RESPONSES, WEB, prompted, respond, typed_events_of
from tests.protocols.openai.test_tools import TIDE
from tests.server.fakes import says
from tests.server.harness import CHAT, user

ROOMY = {"max_model_len": 4096}
SQL = {"type": "custom", "name": "run_sql", "description": "Runs a query."}
FUNCTION = {"type": "function", "strict": False, **TIDE}
SEA = {"type": "namespace", "name": "sea", "description": "Charts.", "tools": [FUNCTION, SQL]}
QUERY = 'SELECT "é\\🌊"\nFROM tides'


def call(name, **arguments):
    written = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{written}\n</tool_call>"


def test_a_custom_tool_s_input_is_raw_text_and_returns_as_it_was_written(serve_fake):
    written = call("run_sql", input=QUERY)
    server = serve_fake(script=says(written), **ROOMY)
    events = typed_events_of(server, input="Hi", tools=[SQL])
    *deltas, done = [e for e in events if e["type"].startswith("response.custom_tool_call_input")]
    (item,) = events[-1]["response"]["output"]
    assert "".join(event["delta"] for event in deltas) == done["input"] == item["input"] == QUERY
    assert (item["type"], item["name"]) == ("custom_tool_call", "run_sql")
    assert respond(server, True, input="Hi", tools=[SQL]).output[0].input == QUERY
    for output in ("3 rows", [{"type": "input_text", "text": "3 rows"}]):
        result = {"type": "custom_tool_call_output", "call_id": item["call_id"], "output": output}
        prompt, _ = prompted(server, input=[*user("Hi"), item, result], tools=[SQL])
        assert f"|{written}|The result of run_sql is:\n3 rows" in prompt


def test_a_custom_tool_has_the_prompt_that_it_has_in_chat(serve_fake):
    server, grammar = serve_fake(**ROOMY), {"syntax": "regex", "definition": "[0-9]{4}"}
    flat = SQL | {"format": {"type": "grammar", **grammar}}
    nested = {"type": "custom", "custom": SQL | {"format": {"type": "grammar", "grammar": grammar}}}
    prompt, _ = prompted(server, input="Hi", tools=[flat])
    assert "[0-9]{4}" in prompt
    assert prompt == prompted(server, CHAT, messages=user("Hi"), tools=[nested])[0]


def test_an_input_decodes_the_same_wherever_its_json_is_cut():
    rng = Random(0)
    for _ in range(300):
        text = "".join(rng.choices('au"\\/\n\t\x00é\u2028🌊d8{}', k=rng.randrange(12)))
        rest = json.dumps({"input": text, "more": "x"}, ensure_ascii=rng.random() < 0.5)
        decoder, pieces = InputDecoder(), []
        while rest:
            size = rng.randint(1, 5)
            pieces.append(decoder.push(rest[:size]))
            rest = rest[size:]
        assert "".join(pieces) == text


def test_a_call_in_a_namespace_has_the_client_s_names(serve_fake, stream):
    written = call("sea__get_tide", port="Hull") + "\n" + call("sea__run_sql", input="1")
    server, tools = serve_fake(script=says(written), **ROOMY), [FUNCTION, SEA]
    output = respond(server, stream, input="Hi", tools=tools).output
    assert [(item.type, item.namespace, item.name) for item in output] == [
        ("function_call", "sea", "get_tide"),
        ("custom_tool_call", "sea", "run_sql"),
    ]
    prompt, _ = prompted(server, input=[*user("Hi"), *(i.to_dict() for i in output)], tools=tools)
    assert written in prompt
    assert prompt.count("Charts.") == 1


@pytest.mark.parametrize(
    ("choice", "called"),
    [
        ("none", None),
        ({"type": "function", "name": "get_tide"}, "get_tide"),
        ({"type": "custom", "name": "run_sql", "namespace": "sea"}, "run_sql"),
        ({"type": "allowed_tools", "mode": "required", "tools": [WEB, SQL]}, "run_sql"),
        ({"type": "allowed_tools", "mode": "auto", "tools": [WEB]}, None),
        ({"type": "shell"}, "shell_call"),
    ],
)
def test_tool_choice_decides_what_is_called(serve_fake, choice, called):
    # The script calls the tool that should be forced, but only after prose that the grammar bars.
    arguments = {"run_sql": {"input": "1"}, "shell_call": {"commands": []}}.get(called)
    name = "shell" if called == "shell_call" else f"sea__{called or 'get_tide'}"
    script = says("X" + call(name, **arguments or {"port": "Hull"})[1:])
    server, tools = serve_fake(script=script, **ROOMY), [WEB, SEA, {"type": "shell"}]
    prompt, reply = prompted(server, input="Hi", tools=tools, tool_choice=choice, max_tokens=200)
    (item,) = reply["output"]
    assert item.get("name", item["type"]) == (called or "message")
    assert ("sea__" in prompt) == bool(called)


@pytest.mark.parametrize(
    ("tool", "field", "arguments", "result", "shown"),
    [
        (
            {"type": "shell"},
            "action",
            {"commands": ["ls"]},
            {"type": "shell_call_output", "output": [{"stdout": "a.txt", "stderr": ""}]},
            "a.txt",
        ),
        (
            {"type": "apply_patch"},
            "operation",
            {"type": "create_file", "path": "a", "diff": "+1\n"},
            {"type": "apply_patch_call_output", "status": "failed"},
            "is:\nfailed",
        ),
        (
            {"type": "tool_search", "execution": "client", "parameters": TIDE["parameters"]},
            "arguments",
            {"port": "Hull"},
            {"type": "tool_search_output", "tools": [SEA]},
            "Runs a query.",
        ),
    ],
)
def test_the_api_s_own_tools_work_if_the_client_runs_them(
    serve_fake, tool, field, arguments, result, shown
):
    written = call(tool["type"], **arguments)
    server = serve_fake(script=says(written), **ROOMY)
    (item,) = typed_events_of(server, input="Hi", tools=[tool])[-1]["response"]["output"]
    assert (item["type"], item[field]) == (f"{tool['type']}_call", arguments)
    items = [*user("Hi"), item, result | {"call_id": item["call_id"]}]
    prompt, reply = prompted(server, input=items, tools=[tool])
    assert written in prompt
    assert shown in prompt
    assert "warnings" not in reply


def test_hosted_tools_and_unknown_items_are_left_out_with_a_warning(serve_fake):
    server = serve_fake(**ROOMY)
    items = [
        *user("Hi"),
        {"type": "web_search_call", "id": "ws_1", "action": {"type": "search", "query": "tide"}},
        {"type": "mcp_call", "id": "m_1", "name": "ask", "arguments": "{}", "output": "Spring."},
        {"type": "file_search_call", "id": "f_1", "queries": ["a"], "results": [{"text": "Neap."}]},
        {"type": "compaction", "encrypted_content": "gAAAA"},
        {"type": ["invented"]},
    ]
    hosted = [WEB, {"type": "shell", "environment": {"type": "container_auto"}}]
    prompt, reply = prompted(server, input=items, tools=[*hosted, FUNCTION])
    assert prompt == prompted(server, input=[items[0], *items[2:4]], tools=[FUNCTION])[0]
    assert "Spring." in prompt
    assert "Neap." in prompt
    offered, dropped = reply["warnings"]
    assert "`web_search`, `shell`" in offered
    assert "`web_search_call`, `compaction`" in dropped


@pytest.mark.parametrize(
    ("tool", "argument", "field"), [(FUNCTION, "port", "arguments"), (SQL, "input", "input")]
)
def test_a_call_streams_in_pieces_and_a_cut_one_is_incomplete(serve_fake, tool, argument, field):
    server = serve_fake(script=says(call(tool["name"], **{argument: "ab" * 200})), **ROOMY)
    *events, last = typed_events_of(server, input="Hi", tools=[tool], max_output_tokens=300)
    pieces = [event["delta"] for event in events if event["type"].endswith(f"{field}.delta")]
    (item,) = last["response"]["output"]
    assert len(pieces) > 10
    assert "ab" * 100 in "".join(pieces) == item[field]
    assert (last["type"], item["status"]) == ("response.incomplete", "incomplete")
    # A client would run half of a custom tool's input, but cannot parse half of the JSON.
    assert (events[-1]["type"] == "response.output_item.done") == (tool is FUNCTION)
    prompt, _ = prompted(server, previous_response_id=last["response"]["id"], input="Go on.")
    assert "ab" * 100 in prompt


def test_a_result_s_image_is_left_out_with_a_warning_that_names_its_item(serve_fake):
    parts = [{"type": "input_text", "text": "A chart."}, {"type": "input_image", "image_url": "a"}]
    items = [
        *user("Hi"),
        {"role": "assistant", "content": "Looking."},
        {"type": "function_call", "call_id": "c", "name": "view", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": parts},
    ]
    prompt, reply = prompted(serve_fake(**ROOMY), input=items)
    assert "A chart." in prompt
    (warning,) = reply["warnings"]
    assert "input[3]" in warning


def test_a_damaged_request_is_answered_or_refused_but_never_crashes(serve_fake):
    rng, server = Random(0), serve_fake(**ROOMY)
    text = [{"type": "input_text", "text": "a"}]
    request = {
        "input": [
            {"role": "developer", "content": text},
            {"type": "additional_tools", "tools": [SEA]},
            *user(text),
            {"type": "reasoning", "summary": text, "encrypted_content": "base64:YQ=="},
            {"role": "assistant", "content": text},
            {"type": "custom_tool_call", "call_id": "a", "name": "b", "input": "c"},
            {"type": "custom_tool_call_output", "call_id": "a", "output": text},
            {"type": "tool_search_call", "call_id": "d", "arguments": {"query": "e"}},
            {"type": "tool_search_output", "call_id": "d", "tools": [SEA]},
            {"type": "mcp_call", "id": "f", "name": "g", "arguments": "{}", "output": "h"},
        ],
        "tools": [SQL | {"format": {"type": "text"}}, SEA, {"type": "shell", "environment": None}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [SEA, SQL]},
    }

    def damaged(value):
        if not (value and isinstance(value, dict | list)) or rng.random() < 0.15:
            return rng.choice((None, 7, "", "x", [], [None], {}, {"type": []}, True))
        copy = value.copy()
        place = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        copy[place] = damaged(value[place])
        return copy

    statuses = set()
    for _ in range(100):
        field = rng.choice(("input", "input", "tools", "tool_choice"))
        body = request | {field: damaged(request[field]), "max_tokens": 1}
        reply = server.http.post(RESPONSES, json=body)
        assert reply.status_code in (200, 400), body[field]
        if reply.is_success:
            assert server.http.get(f"{RESPONSES}/{reply.json()['id']}/input_items").is_success
        statuses.add(reply.status_code)
    assert statuses == {200, 400}


def test_a_stored_local_shell_output_still_names_its_call(serve_fake):
    server = serve_fake(script=says("Done"), **ROOMY)
    calls = [{"type": "local_shell_call", "call_id": id_, "action": {}} for id_ in "ab"]
    outputs = [{"type": "local_shell_call_output", "id": id_, "output": id_ * 3} for id_ in "ba"]
    first = respond(server, False, input=[*user("Hi"), *calls, *outputs])
    prompt, reply = prompted(server, input="More", previous_response_id=first.id)
    assert prompt.index("aaa") < prompt.index("bbb")
    assert "warnings" not in reply


@pytest.mark.parametrize("role", ["assistant", "system"])
def test_a_long_run_of_one_role_is_not_read_again_for_each_message(monkeypatch, role):
    read, plain_text = [], history._plain_text
    monkeypatch.setattr(history, "_plain_text", lambda text: read.append(text) or plain_text(text))
    texts = [f"Line {number}" for number in range(500)]
    items = [("input", {"role": role, "content": text}) for text in texts]
    ((_, message),) = history.History(None, items).messages
    assert message == {"role": role, "content": "\n\n".join(texts)}
    assert sum(map(len, read)) < len(message["content"])


def test_a_call_without_a_name_is_repaired_as_in_a_chat(serve_fake):
    server = serve_fake(script=says("Done"), **ROOMY)
    call = {"type": "function_call", "call_id": "a", "arguments": '{"port": "Oban"}'}
    output = {"type": "function_call_output", "call_id": "a", "output": "06:10"}
    prompt, reply = prompted(server, input=[*user("Hi"), call, output])
    assert prompt.index("unknown") < prompt.index("Oban") < prompt.index("06:10")
    assert "has no name" in reply["warnings"][0]


@pytest.mark.parametrize("field", ["content", "summary"])
def test_an_unknown_part_does_not_cost_a_reasoning_item_its_text(field):
    parts = [{"type": "reasoning_text", "text": "Spring tide"}, {"type": "sketch", "data": "?"}]
    ((_, message),) = history.History(
        None, [("input", {"type": "reasoning", field: parts})]
    ).messages
    losses = Losses()
    assert "Spring tide" in normalize_messages([message], losses)[0]["reasoning"]
    assert "sketch" in losses.warnings()[0]
