"""Limits on the depth and size of a JSON text, checked before anything is built from it."""

from itertools import accumulate

from skipstone.errors import RequestError

MAX_DEPTH = 100
MAX_CONTAINERS = 100_000

_OTHER_BYTES = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # 1 and -1, as signed bytes.


def check_json_limits(text: bytes, param: str | None = None) -> None:
    """Depth would overflow the stack of whatever walks the value, and breadth stall the parser."""
    if text.count(b"[") + text.count(b"{") <= MAX_DEPTH:
        return
    # Without the escapes, every quote opens or closes a string. Two that are then side by side
    # have no bracket between them, so dropping them moves none into or out of a string.
    marks = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_STEPS, _OTHER_BYTES)
    steps = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
    if steps.count(1) > MAX_CONTAINERS:
        raise RequestError(
            f"The JSON has over {MAX_CONTAINERS:,} lists and objects. Split the request.", param
        )
    if max(accumulate(memoryview(steps[: 2 * MAX_CONTAINERS]).cast("b")), default=0) > MAX_DEPTH:
        raise RequestError(f"The JSON nests over {MAX_DEPTH} levels deep. Flatten it.", param)
