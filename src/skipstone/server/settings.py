"""What an operator decides about a server, apart from its models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

MAX_BODY_BYTES = 8 * 2**20  # About two million tokens of English.
MAX_QUEUE = 4096


@dataclass(frozen=True, kw_only=True)
class Settings:
    api_keys: Sequence[str] = field(default=(), repr=False)  # With none, anybody is let in.
    # The names that `Host` may give besides loopback's own. "*" is any.
    allowed_hosts: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()  # Pages that may call from a browser. "*" is any.
    max_body_bytes: int = MAX_BODY_BYTES
    max_queue: int = MAX_QUEUE  # Sequences, running or waiting.
    body_timeout_s: float = 60.0  # The longest silence while a body arrives.
    seed: int | None = None  # Starts the series of seeds for requests that have none.
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)  # Under a request's own.
