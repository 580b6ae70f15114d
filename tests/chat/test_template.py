import json
import shutil
import subprocess
import sys

import pytest

from skipstone.chat.template import ChatTemplate
from skipstone.errors import ModelError, RequestError

CONVERSATIONS = [
    [{"role": "user", "content": "Hello"}],
    [
        {"role": "system", "content": " Be <brief> & {{ kind }}. "},
        {"role": "user", "content": "Grüße, 語?\n"},
        {"role": "assistant", "content": "<think>hm</think>Hallo"},
        {"role": "user", "content": ""},
    ],
]
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "<Höhe>", "a": 1}}]

# Each uses a part of the dialect that real templates rely on and plain Jinja lacks or does apart.
DIALECT = {
    "block whitespace": "{% for m in messages %}\n  {% if m.role %}\n{{ m.content }}\n"
    "  {% endif %}\n{% endfor %}\n{% if add_generation_prompt %}>{% endif %}\n",
    "special tokens": "{{ bos_token }}{{ eos_token }}{{ pad_token }}{{ add_bos_token }}|",
    "loop controls": "{% for m in messages %}{% if loop.index == 1 %}{% continue %}{% endif %}"
    "{% if loop.index == 3 %}{% break %}{% endif %}{{ m.content }}{% endfor %}",
    "json": "{{ tools | tojson }}{{ messages | tojson(indent=2) }}"
    "{{ messages | tojson(ensure_ascii=True, sort_keys=True, separators=(',', ':')) }}",
    "generation": "{% set a = 1 %}{% for m in messages %}{% generation %}{% set a = 2 %}"
    "{{ m.content }}{{ loop.index }}{% endgeneration %}{{ a }}{% endfor %}",
    "namespace": "{% set ns = namespace(n=0) %}{% for m in messages %}{% set ns.n = ns.n + 1 %}"
    "{% endfor %}{{ ns.n }}{{ dict(a=1) }}",
    "date": "{{ strftime_now('%Y') }}",
    "variables": "{{ enable_thinking }}{{ documents is none }}{{ unheard_of is defined }}",
}


def write_config(folder, **fields):
    (folder / "tokenizer_config.json").write_text(json.dumps(fields))
    return folder


def assert_renders_as_transformers(folder, **variables):
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained(folder)
    template = ChatTemplate.load(folder)
    for messages in CONVERSATIONS:
        for add in (True, False):
            expected = reference.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=add, **variables
            )
            assert template.render(messages, add_generation_prompt=add, **variables) == expected


@pytest.fixture
def folder(tmp_path):
    """A tokenizer of three words, with no template yet."""
    from tokenizers import Tokenizer, models

    words = models.WordLevel({"<s>": 0, "</s>": 1, "?": 2}, unk_token="?")
    Tokenizer(words).save(str(tmp_path / "tokenizer.json"))
    return tmp_path


BASE = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "add_bos_token": False,
    "bos_token": {"__type": "AddedToken", "content": "<s>"},
    "eos_token": "</s>",
    "pad_token": None,
}


def test_a_real_template_renders_as_in_transformers(smol_135m):
    assert_renders_as_transformers(smol_135m)


@pytest.mark.parametrize("source", DIALECT.values(), ids=DIALECT)
def test_the_dialect_renders_as_in_transformers(folder, source):
    write_config(folder, **BASE, chat_template=source)
    assert_renders_as_transformers(folder, tools=TOOLS, enable_thinking=False)


def test_a_jinja_file_wins_over_the_config(folder):
    write_config(folder, **BASE, chat_template="config")
    (folder / "chat_template.jinja").write_text("fïle {{ eos_token }}\n", encoding="utf-8")
    assert_renders_as_transformers(folder)
    assert ChatTemplate.load(folder).render(CONVERSATIONS[0]) == "fïle </s>"


@pytest.mark.parametrize("layout", ["list", "files"])
def test_named_templates_are_chosen_by_whether_there_are_tools(folder, layout):
    sources = {"tool_use": "tools", "default": "plain", "rag": "other"}
    if layout == "list":
        named = [{"name": name, "template": source} for name, source in sources.items()]
        write_config(folder, **BASE, chat_template=named)
    else:
        write_config(folder, **BASE)
        more = folder / "additional_chat_templates"
        more.mkdir()
        for name, source in sources.items():
            (more / f"{name}.jinja").write_text(source)
        shutil.move(more / "default.jinja", folder / "chat_template.jinja")
    assert_renders_as_transformers(folder)
    assert_renders_as_transformers(folder, tools=TOOLS)


def test_special_tokens_come_from_the_older_map_too(folder):
    write_config(folder, tokenizer_class=BASE["tokenizer_class"], chat_template="{{ eos_token }}")
    (folder / "special_tokens_map.json").write_text('{"eos_token": {"content": "</s>"}}')
    assert_renders_as_transformers(folder)
    assert ChatTemplate.load(folder).render(CONVERSATIONS[0]) == "</s>"


def test_a_model_without_a_template_has_none(tmp_path):
    assert ChatTemplate.load(tmp_path) is None
    assert ChatTemplate.load(write_config(tmp_path, chat_template=None)) is None


@pytest.mark.parametrize("text", ["{", "[]", '{"chat_template": 3}', '{"chat_template": [{}]}'])
def test_a_damaged_config_is_named(tmp_path, text):
    (tmp_path / "tokenizer_config.json").write_text(text)
    with pytest.raises(ModelError, match=r"tokenizer_config\.json.*[Dd]ownload"):
        ChatTemplate.load(tmp_path)


@pytest.mark.parametrize(
    ("sources", "message"), [({"default": "\n{% for %}"}, "line 2"), ({"rag": ""}, "no default")]
)
def test_an_unusable_template_is_the_models_fault(sources, message):
    with pytest.raises(ModelError, match=message):
        ChatTemplate(sources, {}).render(CONVERSATIONS[0])


def test_a_templates_own_refusal_reaches_the_caller():
    template = ChatTemplate({"default": "{{ raise_exception('Roles must alternate') }}"}, {})
    with pytest.raises(RequestError, match="Roles must alternate") as caught:
        template.render(CONVERSATIONS[0])
    assert caught.value.param == "messages"


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__name__ }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{{ messages.clear() }}",
        "{{ dict.update(messages[0], role='x') }}",
        "{{ namespace(__html__=1) }}",
        "{% include 'tokenizer_config.json' %}",
    ],
)
def test_a_template_stays_in_its_sandbox(source):
    messages = [{"role": "user", "content": "Hello"}]
    with pytest.raises(RequestError):
        ChatTemplate({"default": source}, {}).render(messages)
    assert messages == [{"role": "user", "content": "Hello"}]


def test_loading_does_not_import_jinja(tmp_path):
    script = (
        "import sys; from skipstone.chat.template import ChatTemplate\n"
        "template = ChatTemplate.load(sys.argv[1]); print('jinja2' in sys.modules)\n"
        "template.compile(); print('jinja2' in sys.modules)"
    )
    command = [sys.executable, "-c", script, write_config(tmp_path, chat_template="x")]
    assert subprocess.check_output(command, text=True).split() == ["False", "True"]
