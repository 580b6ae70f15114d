import tokenizers

from skipstone.chat.template import ChatTemplate
from skipstone.loaded import LoadedModel
from skipstone.pooling.worker import LoadedPooler
from skipstone.text.tokenizer import Tokenizer
from tests.fake_backend import END, FakeBackend, byte_tokenizer
from tests.fake_pooler import FakePooler

TEMPLATE = "{% for m in messages %}{{ m.content }}|{% endfor %}{{ mood }}"


def says(text):
    """A script: every reply is this text, a byte a token, and then the end token."""
    return [*text.encode(), END]


def with_specials(*texts):
    """The byte tokenizer, with more special tokens."""
    core = tokenizers.Tokenizer.from_str(byte_tokenizer()._core.to_str())
    core.add_special_tokens(list(texts))
    return Tokenizer(core, {"eos_token": "<|end|>"})


def fake_model(
    *,
    name="fake",
    template=TEMPLATE,
    limits=None,
    tokenizer=None,
    generation_config=None,
    **options,
):
    tokenizer = tokenizer or byte_tokenizer()
    options.setdefault("vocab_size", tokenizer.vocab_size)
    backend = FakeBackend(**options)
    model = LoadedModel(
        name,
        backend,
        tokenizer,
        template=template and ChatTemplate({"default": template}, {}),
        generation_config=generation_config,
        limits=limits,
    )
    return model, backend


def fake_pooler(name, task="embed", **options):
    pooler = FakePooler(task, **options)
    return LoadedPooler(name, pooler), pooler
