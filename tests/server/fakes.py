from skipstone.chat.template import ChatTemplate
from skipstone.loaded import LoadedModel
from tests.fake_backend import END, FakeBackend, byte_tokenizer

TEMPLATE = "{% for m in messages %}{{ m.content }}|{% endfor %}{{ mood }}"


def says(text):
    """A script: every reply is this text, a byte a token, and then the end token."""
    return [*text.encode(), END]


def fake_model(*, template=TEMPLATE, limits=None, **options):
    backend = FakeBackend(**options)
    model = LoadedModel(
        "fake",
        backend,
        byte_tokenizer(),
        template=template and ChatTemplate({"default": template}, {}),
        limits=limits,
    )
    return model, backend
