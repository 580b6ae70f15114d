"""Synthetic workloads: running one over HTTP or in process, and its prefill and decode rates."""

import asyncio
import json
import time
from collections.abc import Callable, Sequence
from functools import partial
from http import HTTPStatus
from itertools import cycle
from typing import Any, Literal, NamedTuple, TypeAlias

from skipstone.bench.harness.model import RandomPrompts
from skipstone.bench.harness.results import BenchError
from skipstone.bench.harness.servers import ServerAddress
from skipstone.bench.harness.streams import TimedReply, stream_completions
from skipstone.engine.host.stream import Stream
from skipstone.loaded import LoadedModel
from skipstone.types import Adapter, Request, SamplingParams

METHOD = (
    "Requests are streamed, greedy and with ignore_eos; a server gets them at /v1/completions, and "
    "its usage is checked. Prompts are token ids of random words, new for every request, so no "
    "prefix cache helps. A logit bias makes the reply one word repeated, so every token shows in "
    "the stream as soon as it is made. A server that refuses such requests, as transformers' does, "
    "gets the words as text, no bias, and a rare word as its end token.",
    "A prompt's rate is its tokens over the time from sending it to the first token. Decoding "
    "rates leave that time out; with several streams, they are the sum over the time in which all "
    "are decoding.",
)


class BatchShape(NamedTuple):
    """Requests that are sent together."""

    streams: int
    prompt_tokens: int
    new_tokens: int

    @property
    def context(self) -> int:
        return self.prompt_tokens + self.new_tokens


Phase: TypeAlias = Literal["prefill", "decode"]
# Tokens a second. A batch with one new token has no decode phase.
Rates: TypeAlias = dict[Phase, float]
BatchRunner: TypeAlias = Callable[[BatchShape], Rates]
# The times at which a stream's tokens arrived, each with how many arrived then.
Arrivals: TypeAlias = list[tuple[float, float]]

_WARM_UP = BatchShape(1, 16, 4)  # Enough to bring every weight into memory.


def http_runner(address: ServerAddress, prompts: RandomPrompts) -> BatchRunner:
    """Warm a server up, and find out whether it takes token ids or only text."""

    def run(shape: BatchShape, *, as_text: bool) -> Rates:
        replies = send_batch(address, prompts, shape, as_text=as_text)
        streams = [count_arrivals(reply, prompts.reply_word) for reply in replies]
        return batch_rates(address.label, shape, replies[0].sent_at, streams)

    try:
        send_batch(address, prompts, _WARM_UP)
    except BenchError as error:
        if getattr(error.__cause__, "status_code", None) != HTTPStatus.UNPROCESSABLE_ENTITY:
            raise
        send_batch(address, prompts, _WARM_UP, as_text=True)
        return partial(run, as_text=True)
    return partial(run, as_text=False)


def in_process_runner(
    model: LoadedModel, prompts: RandomPrompts, adapters: Sequence[Adapter | None] = (None,)
) -> BatchRunner:
    """Warm a model up. It gets the same requests as a server, and an event loop reads them.

    The streams of a batch take the `adapters` in turn.
    """

    async def read(stream: Stream) -> Arrivals:
        with stream:
            return [(time.perf_counter(), len(delta.token_ids)) async for delta in stream]

    async def run(shape: BatchShape) -> Rates:
        params = SamplingParams(max_tokens=shape.new_tokens, temperature=0, **prompts.sampling)
        batch = [prompts.token_ids(shape.prompt_tokens) for _ in range(shape.streams)]
        requests = [
            Request(id="bench", prompt=prompt, params=params, adapter=adapter)
            for prompt, adapter in zip(batch, cycle(adapters))
        ]
        sent_at = time.perf_counter()
        streams = await asyncio.gather(*[read(model.submit(request)) for request in requests])
        return batch_rates("The engine", shape, sent_at, streams)

    asyncio.run(run(_WARM_UP))
    return lambda shape: asyncio.run(run(shape))


def send_batch(
    address: ServerAddress, prompts: RandomPrompts, shape: BatchShape, *, as_text: bool = False
) -> list[TimedReply]:
    """Send the batch, and check that the server did all of its work.

    With `as_text`, the requests keep to what `transformers serve` takes.
    """
    body: dict[str, Any] = {"max_tokens": shape.new_tokens, "temperature": 0}
    if as_text:
        body["generation_config"] = json.dumps({"eos_token_id": prompts.reply_id})
    else:
        body |= prompts.sampling
    new_prompt = prompts.text if as_text else prompts.token_ids
    bodies = [{**body, "prompt": new_prompt(shape.prompt_tokens)} for _ in range(shape.streams)]
    replies = stream_completions(address, bodies)
    for reply in replies:
        counts = reply.usage.get("prompt_tokens"), reply.usage.get("completion_tokens")
        if counts != (shape.prompt_tokens, shape.new_tokens) or not reply.chunks:
            raise BenchError(
                f"{address.label} was sent {shape.prompt_tokens} tokens and asked for "
                f"{shape.new_tokens}, but its usage counts {counts[0]} and {counts[1]}, in "
                f"{len(reply.chunks)} chunks. It must stream with usage, honour ignore_eos, and "
                "have a context that holds the request."
            )
        # Two random prompts may share their first word or two by chance, but no more.
        cached = (reply.usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        if cached > max(4, shape.prompt_tokens // 100):
            raise BenchError(
                f"{address.label} took {cached} tokens of a new prompt from a cache. Turn off its "
                "reuse of cached chunks."
            )
    return replies


def batch_rates(
    label: str, shape: BatchShape, sent_at: float, streams: Sequence[Arrivals]
) -> Rates:
    prefill_s = max(stream[0][0] for stream in streams) - sent_at
    rates: Rates = {"prefill": shape.streams * shape.prompt_tokens / prefill_s}
    if shape.new_tokens > 1:
        rates["decode"] = decode_rate(label, streams)
    return rates


def count_arrivals(reply: TimedReply, word: str) -> Arrivals:
    """A server may put several tokens in one chunk, so count them by their text."""
    tokens = reply.usage["completion_tokens"]
    counted: Arrivals = [(at, text.count(word)) for at, text in reply.chunks]
    if sum(count for _, count in counted) == tokens:
        return counted
    # The server ignored the logit bias. Chunks of equal size are the best guess that is left.
    return [(at, tokens / len(reply.chunks)) for at, _ in reply.chunks]


def decode_rate(label: str, streams: Sequence[Arrivals]) -> float:
    """The sum of the streams' rates, from the last one's first token to the first one's last."""
    start = max(stream[0][0] for stream in streams)
    stop = min(stream[-1][0] for stream in streams)
    total = 0.0
    for stream in streams:
        inside = [(at, count) for at, count in stream if start <= at <= stop]
        if not inside or inside[0][0] == inside[-1][0]:
            raise BenchError(
                f"{label} never had {len(streams)} streams decoding at once. It needs that many "
                "slots, and must send tokens as it makes them."
            )
        # Each stream is timed between tokens of its own, so no step is counted in part.
        first_at, last_at = inside[0][0], inside[-1][0]
        total += sum(count for at, count in inside if at > first_at) / (last_at - first_at)
    return total
