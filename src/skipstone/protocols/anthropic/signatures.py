"""The `signature` of a thinking block. Clients send it back as it is, and nothing verifies it."""

import base64
import hashlib

_CARRIES_TEXT = "text:"


def signature(thinking: str, *, omitted: bool) -> str:
    """A block that omits its text carries it here, so that the next prompt can still have it."""
    if omitted:
        return _CARRIES_TEXT + base64.b64encode(thinking.encode()).decode()
    return hashlib.sha256(thinking.encode()).hexdigest()  # Some clients drop an unsigned block.


def omitted_thinking(signature: object) -> str | None:
    """The text in one of this server's signatures. None for any other."""
    if not (isinstance(signature, str) and signature.startswith(_CARRIES_TEXT)):
        return None
    try:
        return base64.b64decode(signature.removeprefix(_CARRIES_TEXT), validate=True).decode()
    except ValueError:
        return None
