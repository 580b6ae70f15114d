"""The workloads of a comparison, and how one run of each becomes tokens a second."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from skipstone.bench.harness.model import Words
from skipstone.bench.harness.results import BenchError
from skipstone.bench.harness.servers import Address
from skipstone.bench.harness.streams import TimedReply, stream_completions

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


@dataclass(frozen=True)
class Load:
    """Requests that are sent together."""

    streams: int
    prompt_tokens: int
    new_tokens: int

    @property
    def context(self) -> int:
        return self.prompt_tokens + self.new_tokens


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    load: Load  # Workloads with the same load are read from the same requests.
    phase: str  # "prompt" or "decode".


_LONG = Load(1, 4096, 33)
WORKLOADS = (
    Workload("decode", "One stream", Load(1, 16, 65), "decode"),
    Workload("prompt-512", "Prompt of 512", Load(1, 512, 1), "prompt"),
    Workload("streams-16", "16 streams", Load(16, 16, 49), "decode"),
    Workload("prompt-4096", "Prompt of 4,096", _LONG, "prompt"),
    Workload("decode-4096", "One stream at 4,096", _LONG, "decode"),
    Workload("streams-8", "8 streams", Load(8, 16, 49), "decode"),
)

# Tokens a second, by phase. A load of one new token has no "decode".
Rates = dict[str, float]
# The times at which a stream's tokens arrived, each with how many arrived then.
Arrivals = list[tuple[float, float]]


def run_load(
    address: Address, model_id: str, load: Load, words: Words, *, plain: bool = False
) -> list[TimedReply]:
    """Send the load, and make sure that the server did all of its work.

    `plain` requests keep to what `transformers serve` takes.
    """
    body = {"model": model_id, "max_tokens": load.new_tokens, "temperature": 0}
    if plain:
        body["generation_config"] = json.dumps({"eos_token_id": words.forced_id})
    else:
        body |= {"ignore_eos": True, "logit_bias": {str(words.forced_id): 100}}
    prompts = [
        (words.text if plain else words.prompt)(load.prompt_tokens) for _ in range(load.streams)
    ]
    replies = stream_completions(address, [{**body, "prompt": prompt} for prompt in prompts])
    for reply in replies:
        counts = reply.usage.get("prompt_tokens"), reply.usage.get("completion_tokens")
        if counts != (load.prompt_tokens, load.new_tokens) or not reply.chunks:
            raise BenchError(
                f"{address.label} was sent {load.prompt_tokens} tokens and asked for "
                f"{load.new_tokens}, but its usage counts {counts[0]} and {counts[1]}, in "
                f"{len(reply.chunks)} chunks. It must stream with usage, honour ignore_eos, and "
                "have a context that holds the request."
            )
        # Two random prompts may share their first word or two by chance, but no more.
        cached = (reply.usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        if cached > max(4, load.prompt_tokens // 100):
            raise BenchError(
                f"{address.label} took {cached} tokens of a new prompt from a cache. Turn off its "
                "reuse of cached chunks."
            )
    return replies


def rates(label: str, load: Load, sent_at: float, streams: Sequence[Arrivals]) -> Rates:
    read_s = max(stream[0][0] for stream in streams) - sent_at
    found = {"prompt": load.streams * load.prompt_tokens / read_s}
    if load.new_tokens > 1:
        found["decode"] = decode_rate(label, streams)
    return found


def arrivals(reply: TimedReply, word: str) -> Arrivals:
    """A server may put several tokens in one chunk, so count them by their text."""
    tokens = reply.usage["completion_tokens"]
    counted: Arrivals = [(time, text.count(word)) for time, text in reply.chunks]
    if sum(count for _, count in counted) == tokens:
        return counted
    # The server ignored the bias. Chunks of equal size are the best guess that is left.
    return [(time, tokens / len(reply.chunks)) for time, _ in reply.chunks]


def decode_rate(label: str, streams: Sequence[Arrivals]) -> float:
    """The sum of the streams' rates, from the last one's first token to the first one's last."""
    start = max(stream[0][0] for stream in streams)
    stop = min(stream[-1][0] for stream in streams)
    total = 0.0
    for stream in streams:
        inside = [(time, count) for time, count in stream if start <= time <= stop]
        if not inside or inside[0][0] == inside[-1][0]:
            raise BenchError(
                f"{label} never had {len(streams)} streams decoding at once. It needs that many "
                "slots, and must send tokens as it makes them."
            )
        # Each stream is timed between tokens of its own, so no step is counted in part.
        first_at, last_at = inside[0][0], inside[-1][0]
        total += sum(count for time, count in inside if time > first_at) / (last_at - first_at)
    return total
