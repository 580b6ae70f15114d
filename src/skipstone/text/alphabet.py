"""How byte-level BPE writes bytes as characters."""

from functools import cache


@cache
def byte_decoder() -> dict[str, int]:
    """GPT-2's table: a printable byte stands for itself, and the rest count up from U+0100."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    hidden = [byte for byte in range(256) if byte not in visible]
    return {chr(b): b for b in visible} | {chr(0x100 + at): b for at, b in enumerate(hidden)}
