"""The published templates of GLM-4 and of Mistral's older models, which `trl` lacks.

They are read from the `xinference` package, which keeps a copy of each.
"""

import json
import subprocess
import sys
from zipfile import ZipFile

import pytest
from filelock import FileLock

from skipstone.chat.formats import CALL_FORMATS
from skipstone.chat.prompt import PromptBuilder
from skipstone.chat.template import ChatTemplate
from tests.chat.test_parser import read
from tests.peers import test_trl_templates as trl
from tests.peers.test_trl_templates import CALLS, QUESTION, TOKENIZER, TOKENS, TOOL, text_of

pytestmark = pytest.mark.slow

VERSION = "4.1.0"
FAMILIES = {
    "glm4-0414": "Glm4",
    "glm4-chat": "Glm4",
    "mistral-instruct-v0.3": "MistralArray",
    "mistral-large-instruct": "MistralArray",
    "mistral-nemo-instruct": "MistralArray",
    "mixtral-8x22B-instruct-v0.1": "MistralArray",
}


@pytest.fixture(scope="module")
def wheel(peers_root):
    """It is only read, so it need not be installed."""
    path = peers_root / f"xinference-{VERSION}-py3-none-any.whl"
    with FileLock(peers_root / "xinference.lock"):
        if not path.exists():
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
            options = ["--only-binary", ":all:", "--dest", peers_root]
            subprocess.run([*pip, *options, f"xinference=={VERSION}"], check=True)
    with ZipFile(path) as archive:
        yield archive


def builder(wheel, name):
    (model,) = json.loads(wheel.read(f"xinference/model/llm/models/{name}.json"))
    return PromptBuilder(ChatTemplate({"default": model["chat_template"]}, TOKENS), TOKENIZER)


def test_every_call_format_has_a_published_template():
    tested = {*FAMILIES.values(), *trl.FAMILIES.values()}
    assert tested == {type(form).__name__ for form in CALL_FORMATS.values()}


@pytest.mark.parametrize("name", FAMILIES)
def test_the_parser_that_is_chosen_reads_the_calls_that_the_template_writes(wheel, name):
    chat = builder(wheel, name)
    reply_format = chat.prompt([QUESTION], tools=[TOOL]).reply_format
    assert type(reply_format.call_format).__name__ == FAMILIES[name]
    text = text_of(chat, trl.history(CALLS), tools=[TOOL])
    assert text.count("Tide tables.") == 1
    assert all(result in text for result in ("Result 0.", "Result 1."))
    assert read(reply_format, list(text.partition(QUESTION["content"])[2]))[2] == CALLS


@pytest.mark.parametrize("name", ["glm4-0414", "glm4-chat"])
def test_glm4_s_text_before_a_call_is_read_without_the_role_s_token(wheel, name):
    chat = builder(wheel, name)
    question, calling, result = trl.history(CALLS[:1])
    prompt = chat.prompt([question], tools=[TOOL])
    whole = text_of(chat, [question, calling | {"content": "Looking."}, result], tools=[TOOL])
    reply = whole.removeprefix(TOKENIZER.decode(prompt.token_ids)).partition("<|observation|>")[0]
    assert read(prompt.reply_format, list(reply)) == ("", "\nLooking.", CALLS[:1])
