"""vLLM's ways to give a prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NotRequired, TypeAlias, TypedDict

import numpy as np

from skipstone.compat.vllm._refusals import refuse_options
from skipstone.errors import RequestError
from skipstone.frontend.images import expand_markers
from skipstone.images.placement import PlacedImage
from skipstone.images.sources import ImageSource
from skipstone.loaded import LoadedModel


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[Mapping[str, Any]]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # Only shown in the output.
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[Mapping[str, Any]]


PromptType: TypeAlias = str | Sequence[int] | TextPrompt | TokensPrompt


@dataclass(frozen=True)
class TokenizedPrompt:
    text: str | None
    token_ids: Sequence[int]  # Not yet checked.
    cache_salt: str | None = None
    images: Sequence[PlacedImage] = ()


def read_prompt(given: Any, model: LoadedModel) -> TokenizedPrompt:
    if isinstance(given, TokenizedPrompt):
        return given
    if isinstance(given, str):
        given = {"prompt": given}
    if not isinstance(given, Mapping):
        return TokenizedPrompt(None, given)
    fields = dict(given)
    text, ids, salt = (fields.pop(k, None) for k in ("prompt", "prompt_token_ids", "cache_salt"))
    sources = _image_sources(fields.pop("multi_modal_data", None) or {})
    refuse_options(fields)
    if ids is None and not isinstance(text, str):
        raise RequestError("A prompt needs a string in `prompt`, or `prompt_token_ids`.", "prompt")
    if not sources:
        return TokenizedPrompt(text, model.tokenizer.encode(text) if ids is None else ids, salt)
    ids, images = expand_markers(model, text if ids is None else ids, sources)
    return TokenizedPrompt(text, ids, salt, images)


def _image_sources(data: object) -> list[ImageSource]:
    if not isinstance(data, Mapping) or data.keys() - {"image"}:
        raise RequestError(
            'Skipstone reads only images from `multi_modal_data`. Give it as {"image": image}.',
            "multi_modal_data",
        )
    given = data.get("image")
    images = given if isinstance(given, list | tuple) else [] if given is None else [given]
    return [
        ImageSource(_from_array(image), f"multi_modal_data.image[{at}]")
        for at, image in enumerate(images)
    ]


def _from_array(image: object) -> object:
    """vLLM also takes pixels as an array of bytes, [height, width, channels]."""
    if (
        isinstance(image, np.ndarray)
        and image.dtype == np.uint8
        and image.shape[2:] in ((3,), (4,))
    ):
        from PIL import Image

        return Image.fromarray(image)
    return image
