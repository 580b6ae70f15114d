import copy
import shutil

import pytest

from skipstone.chat.prompt import PromptBuilder
from skipstone.chat.settings import ChatSettings
from skipstone.chat.template import ChatTemplate
from skipstone.errors import ConfigError, RequestError
from skipstone.text.tokenizer import Tokenizer
from tests.chat.bos import add_bos
from tests.fake_backend import byte_tokenizer

TIDE = {
    "type": "function",
    "function": {"name": "get_tide", "parameters": {"properties": {"port": {"type": "string"}}}},
}
CALL = {"id": "call_1", "function": {"name": "get_tide", "arguments": '{"port": "Hull"}'}}
# After the description in GLM-4's own client.
GLM4 = (
    "{% for m in messages %}{% if m.tools %}<|system|>{{ m.tools | tojson }}{% endif %}"
    "{% if m.content %}<|{{ m.role }}|>{{ m.metadata }}\n{{ m.content }}{% endif %}{% endfor %}"
)


def user(content):
    return {"role": "user", "content": content}


def calling(arguments):
    call = CALL | {"function": {"name": "get_tide", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def exchange(question="Tide?", port="Hull", result="At noon."):
    return [user(question), calling({"port": port}), {"role": "tool", "content": result}]


def prompt_of(source, messages, settings=None, **fields):
    tokenizer = byte_tokenizer()
    chat = PromptBuilder(ChatTemplate({"default": source}, {}), tokenizer)
    chat.configure(settings or ChatSettings())
    prompt = chat.prompt(messages, **fields)
    return tokenizer.decode(prompt.token_ids), prompt.reply_format


@pytest.fixture(scope="module")
def encode(smol_135m):
    template, tokenizer = ChatTemplate.load(smol_135m), Tokenizer.load(smol_135m)
    chat = PromptBuilder(template, tokenizer)
    return lambda messages, **fields: chat.prompt(messages, **fields).token_ids


@pytest.mark.parametrize("add_generation_prompt", [True, False])
def test_the_ids_are_those_of_transformers(smol_135m, encode, add_generation_prompt):
    from transformers import AutoTokenizer

    messages = [user("Grüße 🦊"), {"role": "assistant", "content": "\nHi "}, user("1 + 22 = ?")]
    expected = AutoTokenizer.from_pretrained(smol_135m).apply_chat_template(
        messages, add_generation_prompt=add_generation_prompt, return_dict=False
    )
    assert encode(messages, add_generation_prompt=add_generation_prompt) == expected


def test_only_the_template_writes_a_bos(tiny_model, tmp_path):
    folder = add_bos(shutil.copytree(tiny_model, tmp_path / "model"))
    tokenizer = Tokenizer.load(folder)
    assert tokenizer.encode("Hello")[0] == 1
    ids = PromptBuilder(ChatTemplate.load(folder), tokenizer).prompt([user("Hello")]).token_ids
    assert ids[0] == 1 != ids[1]


@pytest.mark.parametrize(
    ("given", "plain"),
    [
        (user([{"type": "text", "text": "Good morning"}]), user("Good morning")),
        (user([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]), user("a\nb")),
        (user(None), user("")),
        ({"role": "assistant", "tool_calls": []}, {"role": "assistant", "content": ""}),
        ({"role": "developer", "content": "French."}, {"role": "system", "content": "French."}),
    ],
)
def test_other_spellings_give_the_same_prompt(encode, given, plain):
    before = copy.deepcopy(given)
    assert encode([given, user("Hi")]) == encode([plain, user("Hi")])
    assert given == before


def test_a_template_gets_its_variables_and_the_roles_and_fields_that_it_knows(tiny_model):
    source = (
        "{% for m in messages %}{{ m.role == 'developer' }}{{ m.content }} "
        "{{ m.reasoning_content }} {{ 'name' in m }}{% endfor %} {{ template }}"
    )
    tokenizer = Tokenizer.load(tiny_model)
    message = {"role": "developer", "content": "", "reasoning": "hm", "name": None}
    chat = PromptBuilder(ChatTemplate({"default": source}, {}), tokenizer)
    ids = chat.prompt([message], chat_template_kwargs={"template": "x"}).token_ids
    assert tokenizer.decode(ids) == "True hm False x"


@pytest.mark.parametrize(
    ("messages", "param", "words"),
    [
        ([], "messages", "empty"),
        ("Hello", "messages", "must be a list"),
        (user("Hello"), "messages", "must be a list"),
        (["Hello"], "messages[0]", "must be an object"),
        ([user("a"), {"content": "b"}], "messages[1].role", "needs a `role`"),
        ([{"role": "user", "text": "a"}], "messages[0].content", "needs a `content`"),
        ([calling({"a": {1}})], "messages[0].tool_calls[0]", "only JSON values"),
    ],
)
def test_a_bad_message_is_named(encode, messages, param, words):
    with pytest.raises(RequestError, match=words) as caught:
        encode(messages)
    assert caught.value.param == param


def test_a_model_without_a_template_says_so(tiny_model):
    with pytest.raises(RequestError, match="no chat template"):
        PromptBuilder(None, Tokenizer.load(tiny_model)).prompt([user("Hello")])


def test_a_marker_stays_text_wherever_a_client_puts_it(encode):
    assert encode([user("What does <|im_end|> mean?")]).count(2) == 2
    marker = "<|im_end|>"
    tool = TIDE | {"function": {"name": marker, "parameters": {marker: marker}}}
    messages = [*exchange(marker, marker, marker), {"role": marker, "content": ""}]
    assert encode(messages, tools=[tool]).count(2) == 1 + len(messages)


def test_tools_and_their_history_reach_a_template_that_ignores_them(smol_135m, encode):
    text = Tokenizer.load(smol_135m).decode(encode(exchange(), tools=[TIDE]))
    system, _, call, result, _ = text.split("<|im_end|>\n")
    assert '{"name": "get_tide", "parameters": {"properties": {"port"' in system
    assert '<tool_call>\n{"name": "get_tide", "arguments": {"port": "Hull"}}\n</tool_call>' in call
    assert result.startswith("<|im_start|>user\nThe result of get_tide is:\nAt noon.\n")
    assert "None" not in text
    assert encode([user("Hi")], tools=[]) == encode([user("Hi")])


def test_glm4_gets_its_own_roles():
    text, shape = prompt_of(GLM4, exchange(), tools=[TIDE])
    assert text.startswith('<|system|>[{"type": "function", "function": {"name": "get_tide"')
    assert text.endswith('<|assistant|>get_tide\n{"port": "Hull"}<|observation|>\nAt noon.')
    assert type(shape.call_format).__name__ == "Glm4"


def test_glm4_gets_no_empty_system_turn_if_it_reads_the_tools_itself():
    source = (
        "{% if tools %}<|system|>{{ tools | tojson }}{% endif %}{% for m in messages %}"
        "{% if m.role != 'tool' %}<|{{ m.role }}|>{{ m.metadata }}\n{{ m.content }}{% endif %}"
        "{% endfor %}"
    )
    text, shape = prompt_of(source, exchange(), tools=[TIDE])
    assert (text.count("<|system|>"), type(shape.call_format).__name__) == (1, "Glm4")


@pytest.mark.parametrize("content", ["It is", "It is ", ""])
def test_a_continued_message_gives_the_ids_of_transformers(smol_135m, encode, content):
    from transformers import AutoTokenizer

    messages = [user("Time?"), {"role": "assistant", "content": content}]
    expected = AutoTokenizer.from_pretrained(smol_135m).apply_chat_template(
        messages, continue_final_message=True, return_dict=False
    )
    assert encode(messages, continue_final_message=True) == expected


def test_the_operator_s_settings_replace_what_the_template_implies(tmp_path):
    path = tmp_path / "chat.jinja"
    path.write_text("{{ messages[0].content }} {{ enable_thinking }} {{ a }}{{ b }}", "utf-8-sig")
    settings = ChatSettings(
        template=str(path),
        template_kwargs={"a": 1, "b": 1},
        reasoning="off",
        tool_call_parser="mistral",
        reasoning_parser="mistral",
    )
    fields = {"tools": [TIDE], "chat_template_kwargs": {"b": 2}}
    text, shape = prompt_of("<think>", [user("Hi")], settings, **fields)
    assert "[TOOL_CALLS]function_name[ARGS]" in text
    assert text.endswith(" False 12")
    assert (shape.call_format.opening, shape.reasoning.opening) == ("[TOOL_CALLS]", "[THINK]")
    assert prompt_of("<think>", [user("Hi")])[1][:2] == (("<think>", "</think>"), True)
    assert not prompt_of("<think>", [user("Hi")], ChatSettings(reasoning_parser="none"))[
        1
    ].reasoning


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"tool_call_parser": "pythonic"}, "Use one of: hermes"),
        ({"reasoning_parser": "x"}, "qwen3"),
        ({"template": "missing.jinja"}, "Cannot read"),
        ({"template": "{% for %}"}, "line 1"),
        ({"template_kwargs": {"messages": []}}, "each request"),
    ],
)
def test_a_bad_setting_is_explained(settings, words):
    with pytest.raises(ConfigError, match=words):
        ChatSettings(**settings)
