"""One result from a reply of either route, streamed or not."""

import json
from dataclasses import dataclass
from typing import Any

import msgspec

from skipstone.client.errors import APIError
from skipstone.client.response import Json, ParsedBody, not_openai


@dataclass(frozen=True, kw_only=True)
class Result:
    """A figure is None if the server did not report it and the client could not time it."""

    content: str
    reasoning: str
    tool_calls: list[dict[str, Any]]  # In OpenAI's form, ready to go back in `messages`.
    finish_reason: str | None
    usage: dict[str, Any]  # As the server sent it; empty if it sent none.
    model: str | None
    wall_s: float  # Of the attempt that succeeded, as all the times are.
    ttft_s: float | None
    prefill_tokens_per_s: float | None
    decode_tokens_per_s: float | None
    active_memory_bytes: int | None
    cache_memory_bytes: int | None
    chunk_times_s: list[float]  # When each chunk of output arrived; empty unless streamed.


class _ToolFunction(msgspec.Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _ToolCall(msgspec.Struct):
    index: int | None = None
    id: str | None = None
    function: _ToolFunction | None = None


class _ContentPart(msgspec.Struct):
    text: str = ""


class _ResponseMessage(msgspec.Struct):
    content: str | list[_ContentPart] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _ResponseChoice(msgspec.Struct):
    text: str | None = None
    message: _ResponseMessage | None = None
    delta: _ResponseMessage | None = None
    finish_reason: str | None = None


class _ResponseChunk(msgspec.Struct):
    choices: list[_ResponseChoice] | None = None
    model: str | None = None
    usage: Json | None = None
    mtplx_stats: Json | None = None
    timings: Json | None = None  # llama.cpp's.


class MergedChunks:
    """A reply's chunks, merged. An unstreamed reply counts as one chunk."""

    def __init__(self, body: ParsedBody) -> None:
        self.content: list[tuple[float, str]] = []
        self.reasoning: list[str] = []
        self.calls: list[Json] = []
        self.times: list[float] = []
        self.finish_reason: str | None = None
        self.model: str | None = None
        self.usage: Json = {}
        self.stats: Json = {}
        self.has_choice = False
        self._by_index: dict[int, Json] = {}
        for arrived_at, value in body.objects:
            try:
                chunk = msgspec.convert(value, _ResponseChunk)
            except (msgspec.ValidationError, UnicodeEncodeError) as error:  # Half a character.
                raise not_openai(str(error)) from None
            self.model = chunk.model or self.model
            self.usage = chunk.usage or self.usage
            stats = chunk.mtplx_stats or self.usage.get("mtplx_stats") or chunk.timings
            self.stats = stats if isinstance(stats, dict) else self.stats
            for choice in chunk.choices or ():
                self._add(arrived_at, choice)

    def _add(self, arrived_at: float, choice: _ResponseChoice) -> None:
        self.has_choice = True
        self.finish_reason = choice.finish_reason or self.finish_reason
        message = choice.delta or choice.message or _ResponseMessage(choice.text)
        text = message.content or ""
        text = text if isinstance(text, str) else "".join(part.text for part in text)
        reasoning = message.reasoning_content or message.reasoning  # Some servers send both.
        if text:
            self.content.append((arrived_at, text))
        if reasoning:
            self.reasoning.append(reasoning)
        for part in message.tool_calls or ():
            self._add_call(part, whole=choice.delta is None)
        if text or reasoning or message.tool_calls:
            self.times.append(arrived_at)

    def _add_call(self, part: _ToolCall, whole: bool) -> None:
        # Not every server numbers its calls, but a new one always has a new id.
        call = None if whole else self._by_index.get(part.index or 0)
        if call is None or (part.id and call["id"] and part.id != call["id"]):
            call = {"id": None, "type": "function", "function": {"name": "", "arguments": ""}}
            self._by_index[part.index or 0] = call
            self.calls.append(call)
        call["id"] = call["id"] or part.id
        if function := part.function:
            arguments = function.arguments
            if isinstance(arguments, dict):
                arguments = json.dumps(arguments, ensure_ascii=False, separators=(",", ":"))
            call["function"]["name"] = call["function"]["name"] or function.name or ""
            call["function"]["arguments"] += arguments or ""


def to_result(body: ParsedBody, sent_at: float) -> Result:
    """Build the result. The server's own rates win, as they leave out the queue and the network."""
    output = MergedChunks(body)
    if not (body.complete or output.finish_reason):
        raise APIError("The stream ended before its reply did. The server may have stopped.")
    if not output.has_choice:
        raise not_openai([value for _, value in body.objects[:1]])
    stats, usage = output.stats, output.usage
    times = [at - sent_at for at in output.times] if body.streamed else []
    ttft_s = times[0] if times else first_number(stats, "ttft_s")
    prefilled = first_number(stats, "new_prefill_tokens")
    if prefilled is None and (prefilled := first_number(usage, "prompt_tokens")) is not None:
        prefilled -= cached_tokens(usage)
    prefill_s = first_number(stats, "prefill_elapsed_s", "prompt_eval_time_s") or ttft_s
    # The first token ends the prefill, so it is no part of decoding.
    decoded = (first_number(usage, "completion_tokens") or 1) - 1
    active = first_number(stats, "active_memory_bytes")
    cache = first_number(stats, "cache_memory_bytes")
    return Result(
        content="".join(text for _, text in output.content),
        reasoning="".join(output.reasoning),
        tool_calls=output.calls,
        finish_reason=output.finish_reason,
        usage=usage,
        model=output.model,
        wall_s=body.objects[-1][0] - sent_at,
        ttft_s=ttft_s,
        prefill_tokens_per_s=first_number(stats, "prefill_tok_s", "prompt_per_second")
        or _rate(prefilled, prefill_s),
        decode_tokens_per_s=first_number(stats, "decode_tok_s", "tok_s", "predicted_per_second")
        or _rate(decoded, times[-1] - times[0] if times else None),
        active_memory_bytes=None if active is None else int(active),
        cache_memory_bytes=None if cache is None else int(cache),
        chunk_times_s=times,
    )


def first_number(source: object, *names: str) -> float | None:
    """The first of these fields that holds a usable number."""
    for name in names:
        value = source.get(name) if isinstance(source, dict) else None
        if isinstance(value, int | float) and 0 <= value < 2**63:  # NaN fails this too.
            return value
    return None


def cached_tokens(usage: Json) -> float:
    return first_number(usage.get("prompt_tokens_details"), "cached_tokens") or 0


def _rate(tokens: float | None, seconds: float | None) -> float | None:
    return tokens / seconds if tokens and tokens > 0 and seconds else None
