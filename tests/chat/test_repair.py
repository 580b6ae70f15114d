"""Untidy histories, under templates that refuse or drop what they do not expect."""

import copy
import json
import random

import pytest

from skipstone.chat.prompt import PromptBuilder
from skipstone.chat.settings import ChatSettings
from skipstone.chat.template import ChatTemplate
from tests.chat.histories import TOOLS, assert_repairs, draw_history
from tests.chat.strict_templates import LENIENT, STRICT
from tests.fake_backend import byte_tokenizer
from tests.protocols.openai.test_tools import ROOMY
from tests.server.fakes import says
from tests.server.harness import CHAT

TOKENIZER = byte_tokenizer()
TEMPLATES = {"lenient": LENIENT, **STRICT}
every_template = pytest.mark.parametrize("name", TEMPLATES)


def builder(source):
    return PromptBuilder(ChatTemplate({"default": source}, {}), TOKENIZER)


def render(name, messages, **fields):
    before = copy.deepcopy(messages)
    prompt = builder(TEMPLATES.get(name, name)).prompt(messages, **fields)
    assert messages == before
    return TOKENIZER.decode(prompt.token_ids), " ".join(prompt.warnings)


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(id_, name="tide", arguments='{"port": "Hull"}'):
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls, content=None):
    return said("assistant", content, tool_calls=list(calls))


def result(id_, content, **fields):
    return said("tool", content, tool_call_id=id_, **fields)


ASK, REPLY = said("user", "Q"), said("assistant", "A")
BOTH = calling(call("c0"), call("c1", "wind"))
ANSWERED = [ASK, BOTH, result("c0", "Noon"), result("c1", "Gale")]


@every_template
def test_random_histories_are_answered_and_keep_their_text_and_their_prefix(serve_fake, name):
    server = serve_fake(template=TEMPLATES[name], script=says(""), **ROOMY)

    def ask(messages, tools):
        body = {"messages": messages, "tools": tools, "max_tokens": 1, "return_token_ids": True}
        response = server.http.post(CHAT, json=body)
        assert response.status_code == 200, (response.text, messages)
        reply = response.json()
        return bytes(reply["prompt_token_ids"]).decode(), reply.get("warnings", [])

    for seed in range(6):
        tools = TOOLS if seed % 4 == 0 else None
        messages = draw_history(random.Random(f"{name} over HTTP {seed}"))
        assert_repairs(messages, lambda start, tools=tools: ask(start, tools))


@every_template
@pytest.mark.parametrize("count", [15, pytest.param(1000, marks=pytest.mark.slow)])
def test_many_more_random_histories_without_the_server(name, count):
    chat = builder(TEMPLATES[name])

    def build(messages, tools):
        prompt = chat.prompt(messages, tools=tools)
        return bytes(prompt.token_ids).decode(), prompt.warnings

    for seed in range(count):
        tools = TOOLS if seed % 2 else None
        messages = draw_history(random.Random(f"{name}{seed}"))
        assert_repairs(messages, lambda start, tools=tools: build(start, tools))


@every_template
def test_results_belong_to_their_calls_in_any_order(name):
    text, warnings = render(name, [ASK, BOTH, *ANSWERED[:1:-1]], tools=TOOLS)
    assert (text, warnings) == (render(name, ANSWERED, tools=TOOLS)[0], "")
    assert text.index("Noon") < text.index("Gale")


@pytest.mark.parametrize(
    "messages",
    [
        [ASK, BOTH, said("tool", "Gale", name="wind"), said("tool", "Noon")],
        [ASK, BOTH, said("tool", "Gale"), result("c0", "Noon")],
        [ASK, calling(call("x"), call("x", "wind")), result("x", "Noon"), result("x", "Gale")],
        [ASK, calling(call(None), call("", "wind")), said("tool", "Noon"), said("tool", "Gale")],
        [ASK, calling(call(0), call(1, "wind")), result(1, "Gale"), result(0, "Noon")],
    ],
    ids=["by name", "ids first", "one id twice", "no ids", "numbers"],
)
def test_results_are_paired_without_good_ids(messages):
    assert render("no system", messages) == render("no system", ANSWERED)


def test_calls_in_several_messages_share_their_results():
    messages = [ASK, calling(call("c0")), calling(call("c1", "wind")), *ANSWERED[:1:-1]]
    assert render("no system", messages) == render("no system", ANSWERED)
    assert render("lenient", messages)[0].endswith("<tool>Noon</><tool>Gale</><assistant>")


def test_a_missing_result_does_not_shift_the_others():
    text, warnings = render("lenient", [ASK, BOTH, result("c1", "Gale")])
    assert text.endswith("<tool>[no result]</><tool>Gale</><assistant>")
    assert "'tide' has no result" in warnings


def test_an_unanswered_call_gets_a_result_only_if_the_template_needs_one():
    messages = [ASK, calling(call("c0")), said("user", "Stop")]
    assert "[no result]" not in render("lenient", messages)[0]
    assert "<tool>[no result]</><user>Stop" in render("one call", messages)[0]
    # As Gemma 4's, which leaves the assistant's turn open for the result.
    left_open = LENIENT.replace("</>", "{{ '<wait>' if m.tool_calls else '</>' }}")
    assert "<wait><tool>[no result]</><user>Stop" in render(left_open, messages)[0]
    assert render(left_open, messages[:2], add_generation_prompt=False)[0].endswith("<wait>")


def test_a_call_that_was_abandoned_does_not_claim_a_later_result():
    messages = [*ANSWERED[:3], REPLY, calling(call("c2")), result("c2", "Dusk")]
    text, warnings = render("lenient", messages)
    assert (text.endswith("</tool_call></><tool>Dusk</><assistant>"), warnings) == (True, "")


def test_a_result_after_the_reply_keeps_the_turns_alternating():
    messages = [*ANSWERED[:3], REPLY, said("tool", "Gale"), ASK]
    assert "<user>The result of wind is:\nGale\n\nQ</>" in render("counting", messages)[0]


def test_a_late_result_stays_where_it_came_and_names_its_call():
    start = [ASK, calling(call("c0")), ASK, calling(call("c1", "wind")), result("c1", "Gale")]
    text, warnings = render("lenient", [*start, result("c0", "Noon")])
    earlier = render("lenient", start, add_generation_prompt=False)[0]
    assert text == earlier + "<user>The result of tide is:\nNoon</><assistant>"
    assert "does not follow its call" in warnings


@every_template
@pytest.mark.parametrize("arguments", ['{"port": "Lei', '["Lei"]', '{"Lei": NaN}', "Lei"])
def test_damaged_arguments_reach_the_model_with_their_result(name, arguments):
    messages = [ASK, calling(call("c0", arguments=arguments)), result("c0", "Bad JSON")]
    text, warnings = render(name, messages, tools=TOOLS)
    assert json.dumps({"invalid_json": arguments}) in text
    assert "Bad JSON" in text
    assert "`messages[1].tool_calls[0]`" in warnings


def test_arguments_nested_past_the_stack_are_text():
    arguments = '{"a":' * 700 + "1" + "}" * 700
    assert json.dumps(arguments) in render("lenient", [ASK, calling(call("c", "f", arguments))])[0]


TEXT = {"type": "text", "text": "Noon", "cache_control": {"type": "ephemeral"}}
USE = {"type": "tool_use", "id": "c0", "name": "tide", "input": {"port": "Hull"}}
PLAIN = [calling(call("c0")), result("c0", "Noon")]
VERCEL = {"toolCallId": "c0", "toolName": "tide"}
CUSTOM = {"id": "c0", "type": "custom", "custom": {"name": "patch", "input": '{"a'}}


@pytest.mark.parametrize(
    ("given", "plain"),
    [
        (
            [
                said("assistant", [USE]),
                said("user", [{"type": "tool_result", "tool_use_id": "c0", "content": [TEXT]}]),
            ],
            PLAIN,
        ),
        ([calling(call("c0"), content=[USE]), PLAIN[1]], PLAIN),
        (
            [
                said("assistant", [{"type": "tool-call", **VERCEL, "input": {"port": "Hull"}}]),
                said("tool", [{"type": "tool-result", **VERCEL, "output": TEXT}]),
            ],
            PLAIN,
        ),
        (
            [
                said("assistant", None, function_call=call("")["function"]),
                said("function", "Noon", name="tide"),
            ],
            PLAIN,
        ),
        ([calling(call("c0", arguments=json.dumps('{"port": "Hull"}'))), PLAIN[1]], PLAIN),
        ([calling(CUSTOM)], [calling(call("c0", "patch", {"input": '{"a'}))]),
        ([PLAIN[0], result("c0", {"at": 12})], [PLAIN[0], result("c0", '{"at": 12}')]),
        ([PLAIN[0], {"role": "tool", "tool_call_id": "c0"}], [PLAIN[0], result("c0", "")]),
        (
            [said("assistant", [{"type": "thinking", "thinking": "Hm"}, TEXT])],
            [said("assistant", "Noon", reasoning="Hm")],
        ),
        ([said("assistant", None, refusal="No")], [said("assistant", "No")]),
        (
            [said("user", [{"type": "document", "source": {"type": "text", "data": "Log"}}])],
            [said("user", "Log")],
        ),
        ([said("user", [{"type": "resource", "resource": {"text": "a"}}])], [said("user", "a")]),
    ],
)
def test_other_vendors_forms_give_the_same_prompt(given, plain):
    source = LENIENT.replace("{{ m.content }}", "{{ m.reasoning }}|{{ m.content }}")
    assert render(source, [ASK, *given]) == (render(source, [ASK, *plain])[0], "")


@pytest.mark.parametrize(
    ("part", "placeholder"),
    [
        ({"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}, "image"),
        ({"type": "input_audio", "input_audio": {"data": "AAAA"}}, "audio"),
        ({"type": "document", "source": {"type": "base64", "data": "AAAA"}}, "document"),
        ({"type": "hologram"}, "hologram"),
    ],
)
def test_a_placeholder_stands_for_a_part_that_is_not_text(part, placeholder):
    text, warnings = render("lenient", [ASK, PLAIN[0], result("c0", [TEXT, part, part])])
    assert text.endswith("<tool>Noon" + f"\n[{placeholder} omitted]" * 2 + "</><assistant>")
    assert f"'{part['type']}'. See `messages[2].content[1]` and 1 more." in warnings


def test_half_a_surrogate_pair_is_replaced_wherever_it_is():
    messages = [said("user", "a\ud83d \ud83e\udd8a"), calling(call("c", "f", {"\udc00": 1}))]
    text, warnings = render("lenient", messages)
    assert "<user>a\ufffd 🦊</>" in text
    assert '{"\ufffd": 1}' in text
    assert "surrogate" in warnings


@every_template
@pytest.mark.parametrize("role", ["system", "developer"])
def test_every_system_message_reaches_the_model_and_a_late_one_stays_late(name, role):
    start = [said("system", "One"), said(role, "Two"), ASK]
    earlier = render(name, start)[0]
    text = render(name, [*start, REPLY, said(role, "Three"), said("user", "Four")])[0]
    assert text.startswith(earlier)
    assert text.index("One") < text.index("Two") < text.index("Three") < text.index("Four")


def test_a_late_system_message_does_not_remove_the_templates_own():
    source = "{{ 'Be kind.' if 'system' not in messages | map(attribute='role') }}" + LENIENT
    assert render(source, [ASK, REPLY, said("system", "S")])[0].startswith("Be kind.<user>Q")
    assert "<system>T" in render(source, [said("system", "S"), ASK, said("system", "T")])[0]


def test_a_system_message_that_shows_only_in_a_final_question_survives_a_tool_loop():
    """As in Mistral Nemo's template."""
    source = STRICT["counting"].replace(
        "{{ system }}", "{{ system if messages[-1].role == 'user' }}"
    )
    assert "<user>Rule\n\nQ</>" in render(source, [said("system", "Rule"), *ANSWERED])[0]


@pytest.mark.parametrize(
    ("name", "messages", "expected", "warns"),
    [
        ("no system", [said("system", "S"), ASK], "<user>S\n\nQ</>", True),
        ("no system", [ASK, ASK, REPLY, REPLY], "<user>Q\n\nQ</><assistant>A\n\nA</>", False),
        ("no system", [said("Human", "Q"), said("model", "A")], "<user>Q</><assistant>A</>", False),
        ("alternating", [REPLY, ASK], "<user>Continue.</><assistant>A</><user>Q</>", True),
        ("alternating", [said("system", "S")], "<user>S Continue.</>", True),
        ("one system", [REPLY], "<assistant>A</><user>Continue.</>", True),
        ("one system", [said("critic", "C")], "<user>[critic message]\nC</>", True),
        ("ordered", [said("user", ""), said("assistant", None)], "<user>[empty]</>", False),
        ("ordered", [said("system", "S"), REPLY], "<system>S</><assistant>A</>", False),
        ("lenient", [REPLY, said("x", ""), ASK], "<assistant>A</><x></><user>Q</>", False),
    ],
)
def test_roles_are_changed_only_as_far_as_the_template_needs(name, messages, expected, warns):
    text, warnings = render(name, messages)
    assert (text, bool(warnings)) == (expected + "<assistant>", warns)


@every_template
@pytest.mark.parametrize("start", [[], [said("system", "S")], [ASK], [ASK, REPLY]])
@pytest.mark.parametrize("begun", ["It is", ""])
def test_a_repaired_history_can_be_continued(name, start, begun):
    messages = [*start, said("assistant", begun)]
    prompt = builder(TEMPLATES[name]).prompt(messages, continue_final_message=True)
    assert prompt.continued == begun
    assert TOKENIZER.decode(prompt.token_ids).rpartition("<assistant>")[2] in (
        begun,
        f"A\n\n{begun}" if begun else "A",
    )


def test_text_that_the_template_drops_is_reported():
    messages = [ASK, calling(call("c0"), content="Wait") | {"reasoning": "Hm"}, PLAIN[1]]
    warnings = render("counting", messages)[1]
    assert "leaves out the text of a message with tool calls" in warnings
    assert "leaves out the reasoning" in warnings


def test_a_long_history_needs_no_more_probes_or_warnings_than_a_short_one(monkeypatch):
    def cost(count):
        chat, renders = builder(STRICT["no system"]), []
        original = chat.template.render
        monkeypatch.setattr(
            chat.template, "render", lambda *a, **k: renders.append(1) or original(*a, **k)
        )
        messages = [said(f"role{at}", [{"type": f"kind{at}"}]) for at in range(count)]
        warnings = chat.prompt(messages).warnings
        return len(renders), len(warnings)

    assert cost(2000) == cost(50)


def refusing(*levels):
    check = f"{{% if reasoning_effort | default('{levels[-1]}') not in {list(levels)} %}}"
    return check + "{{ raise_exception('no') }}{% endif %}{{ reasoning_effort }}"


IGNORING = "{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}"


@pytest.mark.parametrize(
    ("source", "asked", "given"),
    [
        (refusing("low", "medium", "xhigh"), "high", "xhigh"),
        (refusing("low", "medium", "xhigh"), "minimal", "low"),
        (refusing("low", "medium", "xhigh"), "none", "low"),
        (refusing("low", "medium", "xhigh"), "medium", "medium"),
        (refusing("low", "medium", "xhigh"), "ultra", ""),
        (refusing("none", "high"), "minimal", "high"),
        (IGNORING, "minimal", "low"),
        (IGNORING, "max", "max"),
        ("{{ 'low' if reasoning_effort == 'low' else 'medium'.lower() }}", "medium", "medium"),
        ("{{ reasoning_effort }}", "xhigh", "xhigh"),
    ],
)
def test_an_effort_that_the_template_lacks_becomes_the_nearest(source, asked, given):
    text, warnings = render(source, [ASK], chat_template_kwargs={"reasoning_effort": asked})
    assert (text, bool(warnings)) == (given, given != asked)


def test_the_operators_effort_is_fitted_too():
    chat = builder(refusing("low", "xhigh") + STRICT["no system"])
    chat.configure(ChatSettings(template_kwargs={"reasoning_effort": "high"}))
    assert bytes(chat.prompt([ASK, ASK]).token_ids) == b"xhigh<user>Q\n\nQ</><assistant>"


@pytest.mark.parametrize("field", [{"text": "Noon"}, {"parts": [{"text": "Noon"}]}])
def test_an_assistant_s_text_in_an_unknown_field_is_not_lost_in_silence(field):
    _, warnings = render("lenient", [ASK, {"role": "assistant", **field}, ASK])
    assert f"may not see its {next(iter(field))!r}. See `messages[1]`." in warnings
    assert render("lenient", [ASK, REPLY | field, ASK])[1] == ""
    assert render("lenient", [ASK, said("assistant", "", name="Ada", annotations=[]), ASK])[1] == ""
