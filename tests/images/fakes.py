"""A model with a tiny family's tokenizer, template and processor, on a back end with no weights."""

from skipstone.chat.template import ChatTemplate
from skipstone.images.processors import load_processor
from skipstone.load_options import LoadOptions
from skipstone.loaded import LoadedModel
from skipstone.text.tokenizer import Tokenizer
from tests.fake_backend import FakeBackend
from tests.tiny_vision import picture


def seeing_model(folder, template=None, max_model_len=2048, **options):
    tokenizer = Tokenizer.load(folder)
    model = LoadedModel(
        "fake",
        backend := FakeBackend(tokenizer.vocab_size, max_model_len),
        tokenizer,
        template=ChatTemplate({"default": template}, {}) if template else ChatTemplate.load(folder),
        image_processor=load_processor(folder),
        options=LoadOptions(**options),
    )
    model.backend = backend
    return model


def tiles_of(model, *seeds, low=False):
    """Those of `files.png` for each seed."""
    process = model.image_processor.process
    return [tile for seed in seeds for tile in process(picture(40, 24, seed), low).tiles]


def tiles_in(request):
    return [image.tile for image in request.images]
