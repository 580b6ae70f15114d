"""The messages that a model puts before every chat, as an Ollama model's Modelfile gives them."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from skipstone.chat.history import Message
from skipstone.chat.losses import Losses
from skipstone.chat.messages import normalize_messages
from skipstone.checkpoint.files import OPENING_MESSAGES_KEY
from skipstone.errors import ModelError, RequestError


def opening_messages(generation_config: Mapping[str, Any]) -> list[Message]:
    messages = generation_config.get(OPENING_MESSAGES_KEY)
    try:
        return normalize_messages(messages, Losses()) if messages else []
    except RequestError as error:
        raise ModelError(f"The model's own opening messages are invalid. {error}") from None


def with_opening(turns: list[Message], opening: Sequence[Message]) -> list[Message]:
    """A chat's own system message replaces the model's."""
    own = list(takewhile(_is_system, turns))
    replaced = len(list(takewhile(_is_system, opening))) if own else 0
    return [*own, *map(dict, opening[replaced:]), *turns[len(own) :]]


def _is_system(message: Message) -> bool:
    return message["role"] in ("system", "developer")
