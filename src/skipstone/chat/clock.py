"""The time that a chat template prints, held still for the length of a conversation.

Templates such as gpt-oss's put the date at the top of the prompt. If it changed at midnight, every
conversation in progress would miss the prefix cache and be computed again from its first token.
"""

import threading
from collections import OrderedDict
from datetime import datetime, timedelta

from skipstone.chat.history import Message

_MAX_AGE = timedelta(hours=12)
_MAX_CONVERSATIONS = 4096


class ConversationClock:
    """Knows a conversation by its messages before the assistant's first. Thread-safe."""

    def __init__(self) -> None:
        self._starts: OrderedDict[int, datetime] = OrderedDict()  # Least recently used first.
        self._lock = threading.Lock()

    def time_of(self, turns: list[Message]) -> datetime:
        """When the conversation began; or now, if it is new, unknown or old."""
        now = datetime.now()
        first_reply = next((at for at, t in enumerate(turns) if t["role"] == "assistant"), None)
        key = hash(tuple(turn["content"] for turn in turns[:first_reply]))
        with self._lock:
            start = self._starts.pop(key, now)
            if first_reply is None or abs(now - start) > _MAX_AGE:
                start = now
            self._starts[key] = start
            if len(self._starts) > _MAX_CONVERSATIONS:
                self._starts.popitem(last=False)
        return start
