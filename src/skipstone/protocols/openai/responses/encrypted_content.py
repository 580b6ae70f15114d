"""A reasoning item's `encrypted_content`, which is all that some clients send back of it.

The reply shows the same text openly, so this only encodes it, and it outlives a restart.
"""

import base64

_PREFIX = "base64:"


def encode(text: str) -> str:
    return _PREFIX + base64.b64encode(text.encode()).decode()


def decode(value: object) -> str | None:
    """None for another server's, which only that server can read."""
    if not (isinstance(value, str) and value.startswith(_PREFIX)):
        return None
    try:
        return base64.b64decode(value.removeprefix(_PREFIX)).decode()
    except ValueError:
        return None
