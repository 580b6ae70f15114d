"""The conversation as token ids, and how much of its replies n-gram lookup could copy."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from skipstone.bench.agent.opening import TOOLS
from skipstone.bench.agent.script import conversation
from skipstone.chat.prompt import PromptBuilder
from skipstone.text.tokenizer import common_prefix_length

COPIED_RUN = 4


class Turn(NamedTuple):
    prompt: list[int]
    reply: list[int]  # The script's, with the template's end of turn.


def render_turns(chat: PromptBuilder) -> list[Turn]:
    messages, turns = conversation(), []
    for at, message in enumerate(messages):
        if message["role"] == "assistant":
            prompt = chat.prompt(messages[:at], tools=TOOLS).token_ids
            whole = chat.prompt(messages[: at + 1], tools=TOOLS, add_generation_prompt=False)
            shared = common_prefix_length(prompt, whole.token_ids)
            turns.append(Turn(prompt, whole.token_ids[shared:]))
    return turns


def copied_share(turns: Iterable[Turn]) -> float:
    """The share of reply tokens that end a run seen before, in a prompt or in a reply."""
    seen: set[tuple[int, ...]] = set()
    copied = total = 0
    for prompt, reply in turns:
        seen.update(_runs(prompt))
        for run in _runs([*prompt[1 - COPIED_RUN :], *reply]):
            copied += run in seen
            total += 1
            seen.add(run)
    return copied / max(1, total)


def _runs(tokens: Sequence[int]) -> Iterable[tuple[int, ...]]:
    return zip(*(tokens[start:] for start in range(COPIED_RUN)), strict=False)
