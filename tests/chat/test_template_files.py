"""Templates in the files that fine-tuners and Mistral leave."""

import pytest

from skipstone.chat.prompt import PromptBuilder
from skipstone.chat.template import ChatTemplate
from skipstone.text.tokenizer import Tokenizer
from tests.chat.families import text_of
from tests.chat.histories import TOOLS
from tests.chat.test_harmony import calling
from tests.chat.test_parser import read
from tests.server.harness import user
from tests.text.saved import write_tekken
from tests.text.test_saved import edit_config
from tests.tiny import CHAT_TEMPLATE, write_tokenizer

TOOL_USE = (
    "Tools: {{ tools | tojson }}{% for m in messages %}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "{% endfor %}"
)
PLAIN = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


def load(folder):
    return PromptBuilder(ChatTemplate.load(folder), Tokenizer.load(folder))


@pytest.mark.parametrize("default_in_file", [True, False])
def test_tool_use_is_chosen_when_there_are_tools(tmp_path, default_in_file):
    write_tokenizer(tmp_path)
    if default_in_file:
        (tmp_path / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    (named := tmp_path / "additional_chat_templates").mkdir()
    (named / "tool_use.jinja").write_text(TOOL_USE)
    (named / "._tool_use.jinja").write_bytes(b"\x00\x05\x16\x07\xff")
    chat = load(tmp_path)
    assert text_of(chat, user("Hi"), tools=TOOLS).startswith('Tools: [{"type": "function"')
    assert text_of(chat, user("Hi"), tools=TOOLS, tool_choice="none") == PLAIN
    (named / "tool_use.jinja").write_text("{% for")
    assert text_of(load(tmp_path), user("Hi")) == PLAIN


@pytest.mark.parametrize("place", ["file", "config", "beside an empty file"])
def test_a_byte_order_mark_and_windows_line_ends_change_nothing(tmp_path, place):
    write_tokenizer(tmp_path)
    saved = "\ufeff" + CHAT_TEMPLATE.replace("\n", "\r\n") + "\r\n"
    edit_config(tmp_path, chat_template="stale" if place == "file" else saved)
    if place != "config":
        (tmp_path / "chat_template.jinja").write_bytes(saved.encode() * (place == "file"))
    assert text_of(load(tmp_path), user("Hi")) == PLAIN


@pytest.mark.parametrize("version", [3, 7, 11, 13])
def test_tekken_s_version_gives_a_template_whose_calls_are_read_back(tmp_path, version):
    chat = load(write_tekken(tmp_path, version))
    messages = [{"role": "system", "content": "Be brief."}, *calling(reasoning="Hm.")]
    prompt, text = chat.prompt(messages, tools=TOOLS), text_of(chat, messages, tools=TOOLS)
    assert all(words in text for words in ("<s>", "Be brief.", "Looks it up.", "Noon"))
    reply = text.partition("[/INST]")[2].partition("</s>")[0]
    assert read(prompt.reply_format, [reply]) == ("Hm." * (version >= 13), "", [("tide", {})])
    assert prompt.markers.end_ids == {2}


def test_a_template_beside_tekken_wins_and_knows_its_tokens(tmp_path):
    source = "{{ bos_token + messages[0].content + eos_token }}"
    (write_tekken(tmp_path) / "chat_template.jinja").write_text(source)
    assert text_of(load(tmp_path), user("Hi")) == "<s>Hi</s>"
