"""vLLM's ways to give a prompt."""

from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypeAlias, TypedDict

from skipstone.compat.vllm._refusals import refuse_options
from skipstone.errors import RequestError
from skipstone.text.tokenizer import Tokenizer


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # Only shown in the output.
    cache_salt: NotRequired[str]


PromptType: TypeAlias = str | Sequence[int] | TextPrompt | TokensPrompt


def read_prompt(given: Any, tokenizer: Tokenizer) -> tuple[str | None, Sequence[int], str | None]:
    """A prompt's text, its token ids (not yet checked) and its cache salt."""
    if isinstance(given, str):
        given = {"prompt": given}
    if not isinstance(given, Mapping):
        return None, given, None
    fields = dict(given)
    text, ids, salt = (fields.pop(k, None) for k in ("prompt", "prompt_token_ids", "cache_salt"))
    refuse_options(fields)
    if ids is None and not isinstance(text, str):
        raise RequestError("A prompt needs a string in `prompt`, or `prompt_token_ids`.", "prompt")
    return text, tokenizer.encode(text) if ids is None else ids, salt
