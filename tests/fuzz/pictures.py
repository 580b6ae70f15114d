"""Targets that read images: their files, and the messages that carry them."""

import warnings
from contextlib import suppress

from skipstone.chat.prompt import PromptBuilder
from skipstone.chat.template import ChatTemplate
from skipstone.errors import RequestError
from skipstone.images.decode import decode, upright_size
from skipstone.images.processors import load_processor
from skipstone.images.reader import ImageReader
from skipstone.protocols.anthropic.history import History
from skipstone.protocols.image_data import image_sizes
from skipstone.protocols.ollama.history import as_messages
from skipstone.text.tokenizer import Tokenizer
from tests.fuzz.mutate import mutate_bytes, mutate_json
from tests.images.files import data_url, exif, in_base64, part, png, saved, text
from tests.tiny_vision import picture, write_vision_model


def image_files(_folder):
    """A file is refused, or gives RGB pixels of the size that its header promised."""
    image = picture(19, 13)
    files = [saved(image, form, exif=exif(6)) for form in ("JPEG", "PNG", "WEBP", "TIFF", "AVIF")]
    for form in ("MPO", "PNG", "WEBP", "GIF", "TIFF"):
        files.append(saved(image, form, save_all=True, append_images=[picture(19, 13, 1)]))
    files += [saved(image.convert(mode)) for mode in ("1", "P", "LA", "RGBA", "I;16")]
    files += [saved(image.convert(mode), "TIFF") for mode in ("CMYK", "F", "I", "LAB")]
    files += [saved(image.convert(mode), "BMP") for mode in ("P", "RGBA")]
    files += [saved(image, "JPEG", progressive=True), saved(image, "TIFF", compression="tiff_lzw")]

    def case(rng):
        data = rng.choice(files)
        head = rng.choice([64, 256, len(data)])  # Most of what can go wrong is in the headers.
        data = mutate_bytes(rng, data[:head]) + data[head:]
        with suppress(RequestError), warnings.catch_warnings(action="ignore"):
            size, found = upright_size(data), decode(data)
            assert (found.size, found.mode) == (size, "RGB")

    return case


def image_messages(folder):
    """A conversation is refused briefly, or has a place in its prompt for each of its images."""
    folder = write_vision_model("qwen3_5", folder / "model")
    reader = ImageReader(load_processor(folder))
    builder = PromptBuilder(ChatTemplate.load(folder), Tokenizer.load(folder), (), reader)
    data = png(0, (8, 8))
    block = {"type": "image", "source": {"type": "base64", "data": in_base64(data)}}
    file = {"type": "file", "file": {"file_data": data_url(data)}}
    given = [
        {"role": "system", "content": [text("<|image_pad|>"), part(data, detail="low")]},
        {"role": "user", "content": [{"image_url": data_url(data)}], "images": [in_base64(data)]},
        {"role": "assistant", "content": [file, {"type": "tool_use", "id": "a", "name": "f"}]},
        {"role": "user", "content": [{"type": "tool_result", "content": [block]}]},
    ]
    protocols = [
        lambda messages: messages,
        lambda messages: History(None, messages).messages,
        lambda messages: [message for _, message in as_messages(messages)],
    ]

    def case(rng):
        messages = mutate_json(rng, given)
        assert all(size >= 0 for size in image_sizes("messages", messages))
        try:
            prompt = builder.prompt(
                rng.choice(protocols)(messages if type(messages) is list else [])
            )
        except RequestError as error:
            assert in_base64(data)[:100] not in str(error)  # noqa: PT017
            return
        tokens = sum(
            tile.num_tokens for each in prompt.images for tile in reader.process(each.image)
        )
        assert tokens == prompt.token_ids.count(reader.processor.placeholder_id)

    return case
