import copy
import shutil

import pytest

from skipstone.chat.prompt import encode_chat
from skipstone.chat.template import ChatTemplate
from skipstone.errors import RequestError
from skipstone.text.tokenizer import Tokenizer
from tests.chat.bos import add_bos


def user(content):
    return {"role": "user", "content": content}


@pytest.fixture(scope="module")
def encode(smol_135m):
    template, tokenizer = ChatTemplate.load(smol_135m), Tokenizer.load(smol_135m)
    return lambda messages, **options: encode_chat(template, tokenizer, messages, **options)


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
    ids = encode_chat(ChatTemplate.load(folder), tokenizer, [user("Hello")])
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
        "{% for m in messages %}{{ m.role == 'developer' }} {{ m.reasoning_content }} "
        "{{ 'name' in m }}{% endfor %} {{ template }}"
    )
    tokenizer = Tokenizer.load(tiny_model)
    message = {"role": "developer", "content": "", "reasoning": "hm", "name": None}
    ids = encode_chat(ChatTemplate({"default": source}, {}), tokenizer, [message], template="x")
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
        ([user(3)], "messages[0].content", "must be text"),
        ([user([{"type": "image_url", "image_url": {}}])], "messages[0].content[0]", "image_url"),
        ([user([{"type": "text", "text": None}])], "messages[0].content[0]", "must look like"),
        ([{"role": "assistant", "tool_calls": [{}]}], "messages[0].tool_calls", "would drop"),
    ],
)
def test_a_bad_message_is_named(encode, messages, param, words):
    with pytest.raises(RequestError, match=words) as caught:
        encode(messages)
    assert caught.value.param == param


def test_a_model_without_a_template_says_so(tiny_model):
    with pytest.raises(RequestError, match="no chat template"):
        encode_chat(None, Tokenizer.load(tiny_model), [user("Hello")])
