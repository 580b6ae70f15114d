"""vLLM's ways to give a prompt."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypeAlias, TypedDict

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


class LoRARequest:
    """Programs import it whether or not they use it. A request that carries one is refused."""

    def __init__(self, *_: object, **__: object) -> None:
        pass


class Prompt(NamedTuple):
    text: str | None
    token_ids: Sequence[int]  # Unchecked.
    cache_salt: str | None = None


def read_prompt(given: Any, tokenizer: Tokenizer) -> Prompt:
    if isinstance(given, str):
        given = {"prompt": given}
    if not isinstance(given, Mapping):
        return Prompt(None, given)
    fields = dict(given)
    text, ids, salt = (fields.pop(k, None) for k in ("prompt", "prompt_token_ids", "cache_salt"))
    refuse_options(fields)
    if ids is None and not isinstance(text, str):
        raise RequestError("A prompt needs a string in `prompt`, or `prompt_token_ids`.", "prompt")
    return Prompt(text, tokenizer.encode(text) if ids is None else ids, salt)


def either(name: str, value: Any, old_name: str, old_value: Any) -> Any:
    """An argument that vLLM has renamed."""
    if (value is None) == (old_value is None):
        raise RequestError(f"Give `{name}` once, by that name or as `{old_name}`.", name)
    return old_value if value is None else value
