"""Makes requests of the arguments of `LLM`'s methods."""

from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any, TypeAlias

import numpy as np

from skipstone.errors import RequestError
from skipstone.frontend.request import ChatRequest, CompletionRequest, GenerationOptions
from skipstone.types import Adapter, SamplingParams

_FindAdapter: TypeAlias = Callable[[object], Adapter]

_FIELDS = tuple(field.name for field in fields(SamplingParams))
_TEMPLATE_FIELDS = {"tools", "documents", "add_generation_prompt", "continue_final_message"}
_CHAT_FIELDS = {
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "thinking_token_budget",
    "chat_template_kwargs",
}
_LISTS = (list, tuple, np.ndarray)


def completion_requests(
    prompt: Any, params: Any, keywords: dict[str, Any], find_adapter: _FindAdapter
) -> tuple[list[CompletionRequest], bool]:
    """One for each prompt, and whether the caller gave a list of them."""
    options, many = _options(params, keywords, find_adapter), _holds(prompt, (str, *_LISTS))
    prompts = prompt if many else [prompt]
    return [CompletionRequest(prompts=[p], options=options) for p in prompts], many


def chat_requests(
    messages: Any, params: Any, keywords: dict[str, Any], find_adapter: _FindAdapter
) -> tuple[list[ChatRequest], bool]:
    """One for each conversation, and whether the caller gave a list of them."""
    given = {name: keywords.pop(name, None) for name in _CHAT_FIELDS}
    chat = {name: value for name, value in given.items() if value is not None}
    # transformers' `apply_chat_template` takes these among the template's variables.
    if isinstance(variables := chat.pop("chat_template_kwargs", None) or {}, Mapping):
        # Tools that are given only there are shown to the model, and not enforced.
        chat["constrain_tool_calls"] = "tools" in chat or "tool_choice" in chat
        chat = {name: variables[name] for name in _TEMPLATE_FIELDS & variables.keys()} | chat
        variables = {k: v for k, v in variables.items() if k not in _TEMPLATE_FIELDS}
    chat["chat_template_kwargs"] = variables
    options, many = _options(params, keywords, find_adapter), _holds(messages, _LISTS)
    chats = messages if many else [messages]
    return [ChatRequest(messages=m, options=options, **chat) for m in chats], many


def _options(
    params: Any, keywords: dict[str, Any], find_adapter: _FindAdapter
) -> GenerationOptions:
    source = keywords.pop("adapter", None)
    scheduling = {key: keywords.pop(key) for key in ("cache_salt", "priority") if key in keywords}
    for name in keywords.keys() - _FIELDS:
        raise RequestError(f"There is no option `{name}`. Use: {', '.join(_FIELDS)}.", name)
    if not isinstance(params := SamplingParams() if params is None else params, SamplingParams):
        raise RequestError(f"`params` must be a SamplingParams, not {params!r:.80}.", "params")
    params = replace(params, **keywords)
    adapter = None if source is None else find_adapter(source)
    return GenerationOptions(params=params, adapter=adapter, **scheduling)


def _holds(value: Any, kinds: tuple[type, ...]) -> bool:
    """Whether `value` is a list whose first item is of one of these kinds."""
    return isinstance(value, _LISTS) and len(value) > 0 and isinstance(value[0], kinds)
