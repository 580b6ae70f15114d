"""What speculation is measured on: a prompt file's groups, passages to copy, and schemas."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from skipstone.bench.harness.rounds import group_by
from skipstone.bench.schemas.cases import read_cases
from skipstone.datafiles.prompts import Message, Prompt

COPY, SCHEMA, SCHEMA_WITH_VALUES = "copy", "schema", "schema+values"
_MIN_CATEGORY_SHARE = 0.05  # A category with less of the file joins the group "chat".
_PASSAGE_CHARS = 700
_MIN_COPIED_SHARE = 0.8
_LOOP_WORDS, _LOOP_SHARE = 6, 0.3


@dataclass(frozen=True)
class PromptTask:
    prompt: list[Message] | list[int]
    passage: str | None = None  # What the reply should copy.
    schema: dict[str, Any] | None = None


def category_tasks(prompts: Sequence[Prompt]) -> dict[str, list[PromptTask]]:
    """The prompts, grouped by their records' `category`, as Spec-Bench is reported."""
    categories = group_by(prompts, lambda prompt: str(prompt.record.get("category", "prompts")))
    groups: dict[str, list[tuple[int, PromptTask]]] = defaultdict(list)
    for name, members in categories.items():
        tasks = [PromptTask(prompt.question() or prompt.token_ids or []) for prompt in members]
        is_rare = len(tasks) < _MIN_CATEGORY_SHARE * len(prompts)
        groups["chat" if is_rare else name] += enumerate(tasks)
    # The pooled categories alternate, so that the first few prompts are not all of one.
    return {name: [t for _, t in sorted(g, key=lambda pair: pair[0])] for name, g in groups.items()}


def copy_tasks(prompts: Sequence[Prompt]) -> list[PromptTask]:
    """A passage from the middle of each long prompt, with a misspelling in every 25 words."""
    tasks = []
    for prompt in prompts:
        line = max((prompt.text or "").splitlines(), key=len, default="")
        sentences = line[: 2 * _PASSAGE_CHARS].split(". ")[1:-1]
        while len(". ".join(sentences)) > _PASSAGE_CHARS:
            sentences.pop()
        if len(words := ". ".join(sentences).split()) < 80:
            continue
        for start in range(10, len(words), 25):
            for at, word in enumerate(words[start:], start):
                if len(word) > 5 and word.isalpha():
                    words[at] = word[:2] + word[3] + word[2] + word[4:]
                    break
        passage = " ".join(words) + "."
        instruction = "Repeat the text above word for word, correcting its spelling mistakes."
        tasks.append(PromptTask(_user_turn(f"{passage}\n\n{instruction}"), passage=passage))
    return tasks


def schema_tasks(file: Path) -> dict[str, list[PromptTask]]:
    """Prompts for each record's `schema`: alone, and with the values of its first valid test."""
    groups = defaultdict(list)
    for case in read_cases(file):
        schema = case.schema
        ask = f"Answer in JSON that follows this schema:\n{json.dumps(schema)}"
        groups[SCHEMA].append(PromptTask(_user_turn(f"{ask}\nMake up an example."), schema=schema))
        if valid := [json.loads(text) for is_valid, text in case.instances if is_valid]:
            facts = " ".join(
                f"The {name} is {value}." for name, value in _leaves("value", valid[0])
            )
            groups[SCHEMA_WITH_VALUES].append(
                PromptTask(_user_turn(f"{ask}\n{facts}"), schema=schema)
            )
    return groups


def is_loop(reply: str) -> bool:
    """Whether much of a reply repeats itself, which would flatter n-gram lookup."""
    words = reply.split()
    runs = [tuple(words[at : at + _LOOP_WORDS]) for at in range(len(words) - _LOOP_WORDS + 1)]
    # A loop without spaces is one long word.
    stuck = any(len(word) > 60 and word[-30:] in word[:-1] for word in words)
    return stuck or len(set(runs)) < (1 - _LOOP_SHARE) * len(runs)


def copied_share(passage: str, reply: str) -> float:
    """The share of the reply's words that it took from the passage, in order."""
    words = reply.split()
    blocks = SequenceMatcher(None, passage.split(), words, autojunk=False).get_matching_blocks()
    return sum(block.size for block in blocks) / max(1, len(words))


def is_copy(passage: str, reply: str) -> bool:
    return len(reply) > len(passage) / 2 and copied_share(passage, reply) >= _MIN_COPIED_SHARE


def _user_turn(text: str) -> list[Message]:
    return [{"role": "user", "content": text}]


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        pairs = value.items() if isinstance(value, dict) else ((name, item) for item in value)
        for key, item in pairs:
            yield from _leaves(key, item)
    else:
        yield name, value
