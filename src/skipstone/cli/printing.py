"""Printing a reply as it is generated, and how fast it came."""

import os
import sys
from contextlib import closing, suppress
from dataclasses import dataclass

from skipstone.cli.terminal import printable
from skipstone.frontend.events import Content, Reasoning
from skipstone.frontend.generation import Generation
from skipstone.types import FinishReason, SamplingParams, Usage


@dataclass
class PrintedReply:
    text: str = ""
    reasoning: str = ""
    finish_reason: FinishReason | None = None  # None if Ctrl-C stopped it.
    usage: Usage | None = None


def print_reply(generation: Generation, *, verbatim: bool = False) -> PrintedReply:
    """Reasoning goes to stderr. Ctrl-C cancels the reply, and returns what there was of it."""
    printed = PrintedReply()
    with suppress(KeyboardInterrupt), closing(generation.run_blocking()) as updates:
        for update in updates:
            printed.finish_reason, printed.usage = update.delta.finish_reason, update.delta.usage
            for event in update.events:
                if isinstance(event, Reasoning):
                    _print_faint(event.text if printed.reasoning else f"Thinking: {event.text}")
                    printed.reasoning += event.text
                elif isinstance(event, Content):
                    if printed.reasoning and not printed.text:
                        _print_faint("\n\n")
                    printed.text += event.text
                    print(event.text if verbatim else printable(event.text), end="", flush=True)
    return printed


def _print_faint(text: str) -> None:
    styled = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    shown = printable(text)
    print(f"\x1b[2m{shown}\x1b[0m" if styled else shown, end="", file=sys.stderr, flush=True)


def describe(printed: PrintedReply, params: SamplingParams) -> str:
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
