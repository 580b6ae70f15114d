"""Printing a reply as it is generated, and how fast it came."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from uuid import uuid4

from skipstone.cli.terminal import printable
from skipstone.loaded import LoadedModel
from skipstone.types import FinishReason, Request, SamplingParams, Usage


@dataclass
class Printed:
    text: str = ""
    finish_reason: FinishReason | None = None  # None if Ctrl-C stopped it.
    usage: Usage | None = None


def print_reply(
    model: LoadedModel, prompt: Sequence[int], params: SamplingParams, *, verbatim: bool = False
) -> Printed:
    """Ctrl-C cancels the reply, and returns what there was of it."""
    printed = Printed()
    try:
        with model.submit(Request(id=uuid4().hex, prompt=prompt, params=params)) as stream:
            for delta in stream:
                printed.text += delta.text
                printed.finish_reason, printed.usage = delta.finish_reason, delta.usage
                sys.stdout.write(delta.text if verbatim else printable(delta.text))
                sys.stdout.flush()
    except KeyboardInterrupt:
        pass
    return printed


def describe(printed: Printed, params: SamplingParams) -> str:
    """Such as `[24 tokens, 51.0 tokens/s; prompt of 37 tokens in 0.09 s]`."""
    if (usage := printed.usage) is None:
        return "[stopped]"
    reply = _tokens(usage.completion_tokens)
    if usage.completion_tokens > 1 and usage.decode_s > 0:
        # The first token came from the prompt's pass.
        reply += f", {(usage.completion_tokens - 1) / usage.decode_s:.1f} tokens/s"
    cached = f" ({usage.cached_tokens:,} cached)" if usage.cached_tokens else ""
    parts = [reply, f"prompt of {_tokens(usage.prompt_tokens)}{cached} in {usage.prefill_s:.2f} s"]
    if printed.finish_reason == "length":
        at_limit = usage.completion_tokens == params.max_tokens
        parts.append("cut at --max-tokens" if at_limit else "the context is full")
    return f"[{'; '.join(parts)}]"


def _tokens(count: int) -> str:
    return "1 token" if count == 1 else f"{count:,} tokens"
