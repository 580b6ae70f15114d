"""Printing a reply as it is generated, and how fast it came."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from uuid import uuid4

from skipstone.chat.parser import Content, Reasoning, ReplyParser, ReplyShape
from skipstone.cli.terminal import printable
from skipstone.loaded import LoadedModel
from skipstone.types import FinishReason, Markup, Request, SamplingParams, Usage


@dataclass
class Printed:
    text: str = ""
    reasoning: str = ""
    finish_reason: FinishReason | None = None  # None if Ctrl-C stopped it.
    usage: Usage | None = None


def print_reply(
    model: LoadedModel,
    prompt: Sequence[int],
    params: SamplingParams,
    *,
    verbatim: bool = False,
    markup: Markup | None = None,
    shape: ReplyShape | None = None,
    heal: bool = False,
) -> Printed:
    """Reasoning goes to stderr. Ctrl-C cancels the reply, and returns what there was of it."""
    printed, parser = Printed(), ReplyParser(shape or ReplyShape())
    request = Request(id=uuid4().hex, prompt=prompt, params=params, markup=markup, heal=heal)
    try:
        with model.submit(request) as stream:
            for delta in stream:
                printed.finish_reason, printed.usage = delta.finish_reason, delta.usage
                for part in parser.push(delta.text, delta.finish_reason):
                    if isinstance(part, Reasoning):
                        _print_faint(part.text if printed.reasoning else f"Thinking: {part.text}")
                        printed.reasoning += part.text
                    elif isinstance(part, Content):
                        if printed.reasoning and not printed.text:
                            _print_faint("\n\n")
                        printed.text += part.text
                        print(part.text if verbatim else printable(part.text), end="", flush=True)
    except KeyboardInterrupt:
        pass
    return printed


def _print_faint(text: str) -> None:
    styled = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    shown = printable(text)
    print(f"\x1b[2m{shown}\x1b[0m" if styled else shown, end="", file=sys.stderr, flush=True)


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
