"""Writing untrusted text, such as a model's, to a terminal."""

import re
import sys
from collections.abc import Collection, Sequence

# A terminal obeys control characters: they move the cursor, erase, and can set the clipboard.
_CONTROLS = (*range(0x20), *range(0x7F, 0xA0))
_VISIBLE = {code: f"\\x{code:02x}" for code in _CONTROLS if chr(code) not in "\n\t"} | {0x0D: ""}


def printable(text: str) -> str:
    """`text` with its control characters escaped, except for newlines and tabs.

    Each character is treated alone, so a sequence cannot slip through by spanning two chunks.
    """
    return text.translate(_VISIBLE)


def print_table(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> None:
    """One line for each row, whatever its cells hold. The columns `right` are aligned right."""
    cells = [[re.sub(r"[\n\t]", " ", printable(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        pads = (str.rjust if index in right else str.ljust for index in range(len(row)))
        padded = (pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True))
        print("  ".join(padded).rstrip(), flush=True)


def print_error(problem: str) -> None:
    """Print an error as one line."""
    print("error:", " ".join(printable(problem).split("\n")), file=sys.stderr, flush=True)
