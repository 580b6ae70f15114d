"""A custom tool's raw input, from the JSON arguments in which the model writes it."""

import json
import re

from skipstone.chat.tools import CUSTOM_INPUT

_OPENING = re.compile(rf'\s*\{{\s*"{CUSTOM_INPUT}"\s*:\s*"')
# The whole characters that a piece of a JSON string starts with. A surrogate needs its partner.
_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]'
    r"|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})|\\u(?i:(?!d[89a-f])[0-9a-f]{4}))*+"
)


class InputDecoder:
    """Decodes `{"input": "..."}` as its pieces come, wherever they are cut."""

    def __init__(self) -> None:
        self._pending = ""
        self._opened = False

    def push(self, piece: str) -> str:
        self._pending += piece
        if not self._opened:
            if not (opening := _OPENING.match(self._pending)):
                return ""
            self._pending, self._opened = self._pending[opening.end() :], True
        whole = _CHARACTERS.match(self._pending)
        assert whole, "it matches an empty text"
        self._pending = self._pending[whole.end() :]
        text: str = json.loads(f'"{whole[0]}"', strict=False)
        return text
