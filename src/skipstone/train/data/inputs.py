"""The user's data as token ids: prompts, conversations with replies, and traffic logs."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from skipstone.datafiles.prompts import Message, Prompt, read_prompts
from skipstone.datafiles.text import DataFileError
from skipstone.datafiles.traffic import FORMAT_VERSION, VERSION_KEY
from skipstone.errors import RequestError
from skipstone.text.tokenizer import common_prefix_length
from skipstone.train.examples import example_key
from skipstone.train.target import TargetModel

_log = logging.getLogger("skipstone")

# Attention's cost is quadratic in this. Longer prompts are left out, and replies cut.
MAX_TOKENS = 4096


@dataclass(frozen=True)
class ExampleInput:
    """A tokenized prompt, and its reply if the data has one. Otherwise the target generates it."""

    token_ids: list[int]
    reply_start: int
    states_file: Path | None = None  # Holds the target's states, so that it need not run.

    @cached_property
    def key(self) -> str:
        return example_key(self.token_ids)

    @property
    def has_reply(self) -> bool:
        return self.reply_start < len(self.token_ids)


def read_inputs(
    file: Path, target: TargetModel, field: str | None, regenerate: bool
) -> list[ExampleInput]:
    longest = min(MAX_TOKENS, target.plan.context)
    inputs, prompts = [], _for_target(read_prompts(file, field), file, target)
    for prompt in prompts:
        try:
            ids, start = _encode(prompt, target, regenerate)
        except RequestError as error:
            raise DataFileError.at(file, prompt.line, str(error)) from None
        if not all(type(token) is int and 0 <= token < target.vocab_size for token in ids):
            problem = f"a token id is not among this model's {target.vocab_size:,}."
            raise DataFileError.at(file, prompt.line, f"{problem} Give data of this model's.")
        if 0 < start < longest - 1:
            inputs.append(ExampleInput(ids[:longest], start))
    if skipped := len(prompts) - len(inputs):
        _log.warning("%d prompts of %s fill %d tokens, and are left out.", skipped, file, longest)
    return inputs


def _for_target(prompts: list[Prompt], file: Path, target: TargetModel) -> list[Prompt]:
    """If the file is a traffic log of several models, keep only the target's lines."""
    logged = [prompt for prompt in prompts if VERSION_KEY in prompt.record]
    for prompt in logged:
        if prompt.record[VERSION_KEY] != FORMAT_VERSION:
            raise DataFileError.at(file, prompt.line, "its version is unknown. Upgrade Skipstone.")
    # A log with one name is accepted whatever it is, since a model can be served under any name.
    if len(names := {str(prompt.record.get("model")) for prompt in logged}) < 2:
        return prompts
    if target.name not in names:
        raise DataFileError(
            f"{file} is the traffic of several models, {sorted(names)!r:.200}. Name the model as "
            "it does, or keep one model's lines."
        )
    return [prompt for prompt in prompts if prompt.record.get("model", target.name) == target.name]


def _encode(prompt: Prompt, target: TargetModel, regenerate: bool) -> tuple[list[int], int]:
    """The tokens, and where the first reply starts."""
    if prompt.token_ids is not None:
        reply = prompt.record.get("output_ids")  # As in a traffic log.
        known = reply if isinstance(reply, list) and not regenerate else []
        return prompt.token_ids + known, len(prompt.token_ids)
    if prompt.text is not None and target.chat.template is None:
        ids = target.tokenizer.encode(prompt.text)
        return ids, len(ids)

    def render(messages: list[Message] | None, for_reply: bool) -> list[int]:
        tools = prompt.record.get("tools")
        return target.chat.prompt(messages, tools=tools, add_generation_prompt=for_reply).token_ids

    messages = prompt.messages or []
    if regenerate or not messages or messages[-1]["role"] != "assistant":
        ids = render(prompt.question(), for_reply=True)
        return ids, len(ids)
    ids = render(messages, for_reply=False)
    # The template goes on after the end token, where the model would have stopped.
    end = max((at + 1 for at, token in enumerate(ids) if token in target.eos_token_ids), default=0)
    roles = [message["role"] for message in messages]
    first_question = next(at for at, role in enumerate(roles) if role != "assistant")
    before_reply = messages[: roles.index("assistant", first_question)]
    start = common_prefix_length(ids, render(before_reply, for_reply=True))
    return ids[:end] if end > max(start, len(ids) - 4) else ids, start
