"""Asking a server to export a prompt's hidden states, with speculators' calling conventions."""

import asyncio
import operator
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeAlias, overload

from skipstone.client.errors import AttemptTimeoutError, InvalidResponseError
from skipstone.client.http import AsyncOpenAIClient, HttpCall, OpenAIClient, check_timeout, encode
from skipstone.client.response import Json, ParsedBody, not_openai
from skipstone.client.retries import MAX_RETRIES, with_retries
from skipstone.errors import ConfigError, RequestError

Exported: TypeAlias = tuple[str, dict[str, Any]]  # The path, and all of `kv_transfer_params`.

_TIMEOUT_S = 120


def extract_output(response: Any, token_ids: Iterable[int]) -> Exported:
    """Check a reply of either route, as a dict or as the `openai` package's object."""
    choices = _field(response, "choices")
    first = choices[0] if isinstance(choices, list) and choices else None
    seen = _field(first, "prompt_token_ids") or _field(response, "prompt_token_ids")
    if not isinstance(seen, list):
        raise InvalidResponseError(
            "The reply has no `prompt_token_ids`. The server must honour `return_token_ids`."
        )
    if seen != (sent := _token_ids(token_ids)):
        pairs = enumerate(zip(seen, sent, strict=False))
        at = next((at for at, (a, b) in pairs if a != b), min(len(seen), len(sent)))
        raise InvalidResponseError(
            f"The server read {len(seen)} tokens where {len(sent)} were expected, and they first "
            f"differ at position {at}. Check that both sides use the same tokenizer and template."
        )
    params = _field(response, "kv_transfer_params")
    path = _field(params, "hidden_states_path")
    if not (isinstance(path, str) and path):
        raise InvalidResponseError(
            "The reply has no `kv_transfer_params.hidden_states_path`. Start the server with "
            "--hidden-states-dir."
        )
    return path, dict(params)


# A mapping is also an iterable, so its overloads come first.
@overload
def generate_hidden_states(
    client: Any,
    model: str,
    item: Mapping[str, Any],
    *,
    timeout: float | None = ...,
    max_retries: int = ...,
) -> Exported: ...
@overload
def generate_hidden_states(
    client: Any,
    model: str,
    item: Iterable[int],
    *,
    timeout: float | None = ...,
    max_retries: int = ...,
) -> str: ...
def generate_hidden_states(
    client: Any,
    model: str,
    item: Any,
    *,
    timeout: float | None = _TIMEOUT_S,
    max_retries: int = MAX_RETRIES,
) -> Any:
    """Export the states of token ids, through an `OpenAIClient` or an `openai.OpenAI`.

    A list of ids gives the file's path. `{"input_ids": ids}` gives it with `kv_transfer_params`,
    and may have `messages` that render to those ids. `timeout` is for each attempt, in seconds.
    """
    call = _ExportCall(model, item, timeout)
    if isinstance(client, OpenAIClient):
        return client._send(call.http, max_retries=max_retries)
    create = with_retries(call.openai_method(client, is_async=False))
    return call.result(create(max_retries=max_retries))


@overload
async def generate_hidden_states_async(
    client: Any,
    model: str,
    item: Mapping[str, Any],
    *,
    timeout: float | None = ...,
    max_retries: int = ...,
) -> Exported: ...
@overload
async def generate_hidden_states_async(
    client: Any,
    model: str,
    item: Iterable[int],
    *,
    timeout: float | None = ...,
    max_retries: int = ...,
) -> str: ...
async def generate_hidden_states_async(
    client: Any,
    model: str,
    item: Any,
    *,
    timeout: float | None = _TIMEOUT_S,
    max_retries: int = MAX_RETRIES,
) -> Any:
    """`generate_hidden_states`, through an `AsyncOpenAIClient` or an `openai.AsyncOpenAI`."""
    call = _ExportCall(model, item, timeout)
    if isinstance(client, AsyncOpenAIClient):
        return await client._send(call.http, max_retries=max_retries)
    create = call.openai_method(client, is_async=True)

    async def attempt() -> Any:
        try:
            async with asyncio.timeout(call.timeout_s):
                return await create()
        except TimeoutError as error:
            raise AttemptTimeoutError.after(call.timeout_s) from error

    return call.result(await with_retries(attempt)(max_retries=max_retries))


class _ExportCall:
    """One export request, prepared both for this package's clients and for openai's."""

    def __init__(self, model: str, item: Any, timeout_s: float | None) -> None:
        self.timeout_s = check_timeout(timeout_s)
        self._is_mapping = isinstance(item, Mapping)
        self._token_ids = _token_ids(item.get("input_ids") if self._is_mapping else item)
        self._messages = item.get("messages") if self._is_mapping else None
        fields: Json = {"model": model, "max_tokens": 1}
        extra: Json = {"return_token_ids": True}
        if self._messages is None:
            route, fields["prompt"] = "completions", self._token_ids
        else:
            route, fields["messages"] = "chat/completions", self._messages
            left_open = bool(item.get("continue_final_message"))
            extra |= {"add_generation_prompt": False, "continue_final_message": left_open}
        self.http = HttpCall(route, encode(fields | extra), self._parse, self.timeout_s)
        self._openai_arguments = {**fields, "extra_body": extra, "timeout": self.timeout_s}

    def openai_method(self, client: Any, is_async: bool) -> Callable[[], Any]:
        if not hasattr(client, "completions") or hasattr(type(client), "__enter__") == is_async:
            prefix = "Async" if is_async else ""
            raise ConfigError(
                f"`client` must be an {prefix}OpenAIClient or an openai.{prefix}OpenAI, not "
                f"{type(client).__name__}."
            )
        client = client.with_options(max_retries=0)  # Its retries would multiply with ours.
        api = client if self._messages is None else client.chat
        return partial(api.completions.create, **self._openai_arguments)

    def _parse(self, body: ParsedBody, _sent_at: float) -> Exported | str:
        if body.streamed:
            raise not_openai("a stream, though none was asked for")
        return self.result(body.objects[0][1])

    def result(self, response: Any) -> Exported | str:
        exported = extract_output(response, self._token_ids)
        return exported if self._is_mapping else exported[0]


def _field(source: object, name: str) -> Any:
    return source.get(name) if isinstance(source, Mapping) else getattr(source, name, None)


def _token_ids(given: Any) -> list[int]:
    try:
        return [operator.index(token) for token in given]  # Arrays and tensors too.
    except TypeError:
        raise RequestError(
            'Give a list of token ids, or {"input_ids": ids}. Tokenize text first.', "input_ids"
        ) from None
