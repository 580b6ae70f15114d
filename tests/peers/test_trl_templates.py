"""Real chat templates, read from the `trl` package. transformers renders them for comparison."""

import json
import re

import pytest

from skipstone.chat.formats.base import Call
from skipstone.chat.prompt import PromptBuilder
from skipstone.chat.template import ChatTemplate
from tests.chat.test_parser import read
from tests.fake_backend import byte_tokenizer
from tests.peers.programs import package_files

pytestmark = pytest.mark.slow

TOKENIZER = byte_tokenizer()
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
TYPES = {"port": "string", "code": "string", "days": "integer", "deep": "boolean"}
PROPERTIES = {key: {"type": kind, "description": key} for key, kind in TYPES.items()}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["port"]}
TOOL = {
    "type": "function",
    "function": {"name": "get_tide", "description": "Tide tables.", "parameters": SCHEMA},
}
STOP = {"type": "object", "properties": {"port": PROPERTIES["port"]}, "required": ["port"]}
ROUTE = {
    "stops": {"type": "array", "description": "In order.", "items": STOP},
    "speed": {"type": "string", "enum": ["slow", "fast"], "default": "slow"},
    "home": STOP,
    "tags": {"type": "array", "items": {"type": "string"}},
    "crew": {"type": "integer", "default": 2, "nullable": True},
}
NESTED_TOOL = {
    "type": "function",
    "function": {
        "name": "plan",
        "description": "Plans a trip.\nIt is slow.",
        "parameters": {"type": "object", "properties": ROUTE, "required": ["stops"]},
    },
}
CALLS = [
    Call("get_tide", {"port": 'St "Ives" é', "code": "12", "days": 2, "deep": True}),
    Call("get_tide", {"port": "Whitby"}),
]
QUESTION = {"role": "user", "content": "When is high water?"}
# By the start of the template's name. The first match counts, and the rest get the fallback.
FAMILIES = {
    ("diffusion_gemma", "gemma4"): "Gemma4",
    ("glm", "laguna"): "Glm47",
    ("gptoss",): "Harmony",
    ("llama3_1.", "llama3_2"): "Llama3",
    ("mistral_large", "mistral_medium"): "Mistral",
    ("nemotron", "qwen3_5", "qwen3_6", "qwen3_8", "qwen3_coder"): "QwenXml",
    ("qwen2_5.", "qwen2_5_base", "qwen2_5_v2", "qwen3"): "Hermes",
}


@pytest.fixture(scope="module")
def templates(peers_root):
    folder = package_files(peers_root, "trl", "1.20.0") / "chat_templates"
    paths = [path for path in folder.glob("*.jinja") if "training" not in path.name]
    assert len(paths) > 100
    return {
        path.name: (source, PromptBuilder(ChatTemplate({"default": source}, TOKENS), TOKENIZER))
        for path in sorted(paths)
        for source in [path.read_text(encoding="utf-8")]
    }


def family(name):
    return next((found for starts, found in FAMILIES.items() if name.startswith(starts)), None)


def text_of(chat, messages, **fields):
    return TOKENIZER.decode(chat.prompt(messages, **fields).token_ids)


def history(calls, arguments=json.dumps):
    ids = [f"call0000{at}" for at in range(len(calls))]
    made = [
        {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments(values)}}
        for id_, (name, values) in zip(ids, calls, strict=True)
    ]
    results = [
        {"role": "tool", "tool_call_id": id_, "name": "get_tide", "content": f"Result {at}."}
        for at, id_ in enumerate(ids)
    ]
    return [QUESTION, {"role": "assistant", "content": "", "tool_calls": made}, *results]


def test_every_template_shows_the_tools_the_calls_and_the_results(templates):
    question, calls, *results = history(CALLS)
    rule = {"role": "developer", "content": [{"type": "text", "text": "Answer in French."}]}
    for name, (_, chat) in templates.items():
        ruled = name not in ("gemma.jinja", "mistral_v3.jinja")  # They refuse a system message.
        messages = [*[rule] * ruled, question, calls | {"content": None}, *results]
        text = text_of(chat, messages, tools=[TOOL])
        for words in ("Tide tables.", "high water", "Ives", "Whitby", "Result 0.", "Result 1."):
            assert words in text, (name, words)
        assert ("Answer in French." in text) == ruled, name
        assert "None" not in text.partition("high water")[2], name


def test_a_template_with_its_own_format_gives_the_text_of_transformers(templates):
    from transformers.utils.chat_template_utils import render_jinja_template

    for name, (source, chat) in templates.items():
        if family(name):
            (expected,), _ = render_jinja_template(
                [history(CALLS[:1], dict)],
                tools=[TOOL],
                chat_template=source,
                add_generation_prompt=True,
                **TOKENS,
            )
            assert text_of(chat, history(CALLS[:1]), tools=[TOOL]) == expected, name


def test_the_parser_that_is_chosen_reads_the_calls_that_the_template_writes(templates):
    for name, (_, chat) in templates.items():
        reply_format = chat.prompt([QUESTION], tools=[TOOL]).reply_format
        reply_format = reply_format._replace(reasoning=None, starts_in_reasoning=False)
        assert type(reply_format.call_format).__name__ == (family(name) or "Hermes"), name
        calls = CALLS[:1] if family(name) == "Llama3" else CALLS
        text = text_of(chat, history(calls), tools=[TOOL]).partition(QUESTION["content"])[2]
        if reply_format.call_format.bare:
            text = text[text.index("{") :]
        if family(name) == "Harmony":  # Each call is a reply of its own.
            text = "<|end|>".join(re.findall(r" to=functions.*?(?=<\|call\|>)", text))
        assert read(reply_format, list(text))[2] == calls, name


def test_the_parser_reads_the_reasoning_that_the_template_writes(templates):
    answer = {"role": "assistant", "content": "At noon.", "reasoning": "Check the moon."}
    fields = {"chat_template_kwargs": {"enable_thinking": True}}
    checked = []
    for name, (_, chat) in templates.items():
        prompt = text_of(chat, [QUESTION], **fields)
        whole = text_of(chat, [QUESTION, answer], add_generation_prompt=False, **fields)
        reply_format = chat.prompt([QUESTION], **fields).reply_format
        if reply_format.reasoning and whole.startswith(prompt) and "moon" in whole:
            reasoning, content, _ = read(reply_format, list(whole.removeprefix(prompt)))
            assert (reasoning, content[:8]) == ("Check the moon.", "At noon."), name
            checked.append(name)
    assert {"qwen3.jinja", "qwen3_6.jinja", "glm4_7.jinja", "gemma4_v10.jinja"} <= set(checked)
