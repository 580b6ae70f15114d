"""From a prompt's checked images to the engine's request."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from skipstone.engine.checks import check_token_ids
from skipstone.errors import RequestError
from skipstone.images.placement import PlacedImage, place_images, with_image_texts
from skipstone.images.sources import ImageSource
from skipstone.loaded import LoadedModel
from skipstone.text.tokenizer import PromptTooLongError
from skipstone.types import PromptImage, Request


def expand_markers(
    model: LoadedModel,
    prompt: str | Sequence[int],
    sources: Sequence[ImageSource],
    *,
    add_special_tokens: bool = True,
    limit: int | None = None,
) -> tuple[list[int], list[PlacedImage]]:
    """The tokens of a prompt in which the caller wrote the model's marker for each image."""
    if (reader := model.chat.images) is None:
        field = sources[0].where.partition(".")[0]
        raise RequestError(f"`{field}` cannot be read. {model.no_images_reason}", field)
    tokenizer, marker = model.tokenizer, reader.processor.marker
    encode = partial(tokenizer.encode, add_special_tokens=False)
    marker_id = encode(marker)[-1]
    if isinstance(prompt, str):
        count = prompt.count(marker)
    else:
        count = (prompt := check_token_ids("prompt", prompt, model.vocab_size)).count(marker_id)
    if count != len(sources):
        raise RequestError(
            f"The prompt needs one {marker} for each image, but has {count} for "
            f"{len(sources)}. Write it where the model's chat template would.",
            "prompt",
        )
    images = reader.open(sources)
    if isinstance(prompt, str):
        text = with_image_texts(prompt.split(marker), images)
        ids = tokenizer.encode(text, add_special_tokens=add_special_tokens, limit=limit)
    else:
        each = (encode(image.text) for image in images)
        ids = [id_ for token in prompt for id_ in (next(each) if token == marker_id else [token])]
    framed = [(image, encode(image.text)) for image in images]
    return ids, place_images(ids, framed, reader.processor.placeholder_id)


def check_with_images(
    model: LoadedModel, request: Request, images: Sequence[PlacedImage]
) -> Request:
    """`model.check`. The images are decoded only once all else is known to be in order."""
    try:
        checked = model.check(request)
    except PromptTooLongError as error:
        if images:
            tokens = sum(image.stop - image.start for image in images)
            error.args = (
                f"{error} Images take {tokens} of those tokens. Send fewer, ask for the `detail` "
                '"low", or lower --max-image-tokens (`max_image_tokens`).',
            )
        raise
    if not images:
        return checked
    assert model.chat.images
    tiles: list[PromptImage] = []
    for image, start, _, offsets in images:
        made = model.chat.images.process(image, request.cache_salt)
        tiles += (PromptImage(start + at, tile) for at, tile in zip(offsets, made, strict=True))
    return model.check(replace(request, images=tiles))
