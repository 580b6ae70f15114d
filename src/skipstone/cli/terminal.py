"""Writing untrusted text, such as a model's, to a terminal."""

import sys

# A terminal obeys control characters: they move the cursor, erase, and can set the clipboard.
_CONTROLS = (*range(0x20), *range(0x7F, 0xA0))
_VISIBLE = {code: f"\\x{code:02x}" for code in _CONTROLS if chr(code) not in "\n\t"} | {0x0D: ""}


def printable(text: str) -> str:
    """`text` with its control characters escaped, except for newlines and tabs.

    Each character is treated alone, so a sequence cannot slip through by spanning two chunks.
    """
    return text.translate(_VISIBLE)


def print_error(problem: str) -> None:
    """Print an error as one line."""
    print("error:", " ".join(printable(problem).split("\n")), file=sys.stderr, flush=True)
