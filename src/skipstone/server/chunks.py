"""What OpenAI's chunked replies share, and how a stream of chunks folds into one reply."""

from collections.abc import Sequence

from skipstone.server.http.wire import Json
from skipstone.types import Usage


def usage_json(usages: Sequence[Usage]) -> Json:
    prompt = sum(usage.prompt_tokens for usage in usages)
    completion = sum(usage.completion_tokens for usage in usages)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in usages)},
    }


class Fold:
    """Adds up chunks as a client would, so a reply cannot differ from its stream."""

    def __init__(self) -> None:
        self.fields: Json = {}  # All but `choices`.
        self._choices: dict[int, Json] = {}

    @property
    def choices(self) -> list[Json]:
        return [self._choices[index] for index in sorted(self._choices)]

    def add(self, chunk: Json) -> None:
        """Takes the chunk over: its lists may grow later."""
        for choice in chunk.pop("choices"):
            _accumulate(self._choices.setdefault(choice["index"], {}), choice)
        self.fields.update(chunk)


def _accumulate(total: Json, part: Json) -> None:
    """Text and lists are joined. Anything else keeps its first value that is not null."""
    for key, value in part.items():
        held = total.get(key)
        if held is None:
            total[key] = value
        elif isinstance(value, dict):
            _accumulate(held, value)
        elif isinstance(value, str | list):
            total[key] += value
