"""The user's data as token ids: prompts, conversations with replies, and traffic logs."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

from skipstone.datafiles.prompts import Message, Prompt, read_prompts
from skipstone.datafiles.text import DataFileError
from skipstone.datafiles.traffic import FORMAT_VERSION, VERSION_KEY
from skipstone.errors import RequestError
from skipstone.train.examples import example_key
from skipstone.train.target import Target

_log = logging.getLogger("skipstone")

# A step's attention grows with the square of this. Longer prompts are left out, and replies cut.
MAX_TOKENS = 4096


@dataclass(frozen=True)
class Seed:
    """What an example is made from. The target writes the reply unless it is here already."""

    token_ids: list[int]
    reply_start: int
    states_file: Path | None = None  # Holds the target's states, so that it need not run.
    key: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", example_key(self.token_ids))

    @property
    def has_reply(self) -> bool:
        return self.reply_start < len(self.token_ids)


def read_seeds(file: Path, target: Target, field: str | None, regenerate: bool) -> list[Seed]:
    longest = min(MAX_TOKENS, target.plan.context)
    seeds, prompts = [], _own(read_prompts(file, field), file, target)
    for prompt in prompts:
        try:
            ids, start = _encode(prompt, target, regenerate)
        except RequestError as error:
            raise DataFileError.at(file, prompt.line, str(error)) from None
        if not all(type(token) is int and 0 <= token < target.vocab_size for token in ids):
            problem = f"a token id is not among this model's {target.vocab_size:,}."
            raise DataFileError.at(file, prompt.line, f"{problem} Give data of this model's.")
        if 0 < start < longest - 1:
            seeds.append(Seed(ids[:longest], start))
    if skipped := len(prompts) - len(seeds):
        _log.warning("%d prompts of %s fill %d tokens, and are left out.", skipped, file, longest)
    return seeds


def _own(prompts: list[Prompt], file: Path, target: Target) -> list[Prompt]:
    """Of a traffic log that several models wrote, the lines of this one."""
    logged = [prompt for prompt in prompts if VERSION_KEY in prompt.record]
    for prompt in logged:
        if prompt.record[VERSION_KEY] != FORMAT_VERSION:
            raise DataFileError.at(file, prompt.line, "its version is unknown. Upgrade Skipstone.")
    # A lone name proves nothing, since a model can be served under any.
    if len(names := {str(prompt.record.get("model")) for prompt in logged}) < 2:
        return prompts
    if target.name not in names:
        raise DataFileError(
            f"{file} is the traffic of several models, {sorted(names)!r:.200}. Name the model as "
            "it does, or keep one model's lines."
        )
    return [prompt for prompt in prompts if prompt.record.get("model", target.name) == target.name]


def _encode(prompt: Prompt, target: Target, regenerate: bool) -> tuple[list[int], int]:
    """The tokens, and where the first reply starts."""
    if prompt.token_ids is not None:
        reply = prompt.record.get("output_ids")  # As in a traffic log.
        known = reply if isinstance(reply, list) and not regenerate else []
        return prompt.token_ids + known, len(prompt.token_ids)
    if prompt.text is not None and target.chat.template is None:
        ids = target.tokenizer.encode(prompt.text)
        return ids, len(ids)

    def render(messages: list[Message] | None, asking: bool) -> list[int]:
        tools = prompt.record.get("tools")
        return target.chat.prompt(messages, tools=tools, add_generation_prompt=asking).token_ids

    messages = prompt.messages or []
    if regenerate or not messages or messages[-1]["role"] != "assistant":
        ids = render(prompt.question(), asking=True)
        return ids, len(ids)
    ids = render(messages, asking=False)
    # The template goes on after the end token, where the model would have stopped.
    end = max((at + 1 for at, token in enumerate(ids) if token in target.eos_token_ids), default=0)
    roles = [message["role"] for message in messages]
    asked = next(at for at, role in enumerate(roles) if role != "assistant")
    start = shared_prefix(ids, render(messages[: roles.index("assistant", asked)], asking=True))
    return ids[:end] if end > max(start, len(ids) - 4) else ids, start


def shared_prefix(a: list[int], b: list[int]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((at for at, (x, y) in pairs if x != y), min(len(a), len(b)))
