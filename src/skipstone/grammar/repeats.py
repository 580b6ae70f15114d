"""Refuses a regex whose counted repeats multiply into more text than any context holds.

llguidance spells out all the text that a grammar forces, however long, before it returns.
"""

import re

from skipstone.errors import RequestError

MAX_REPEATED = 100_000
_PART = re.compile(
    r"\\[pPxuU]\{\w*\}|\\.|\[(?:\\.|[^\]\\])*+\]?|\{\s*(\d+)[\d\s,]*+\}|.", re.DOTALL
)


def check_repeats(pattern: str) -> None:
    longest = [0]  # For each open group, the most that any of its parts must repeat.
    last = 1
    for part in _PART.finditer(pattern):
        if part[0] == "(":
            longest.append(0)
            continue
        if part[0] == ")" and len(longest) > 1:
            last = longest.pop() or 1
        elif part[1]:
            last *= max(1, int(part[1][:12]))
        elif part[0] not in "?*+":
            last = 1
        longest[-1] = max(longest[-1], last)
        if last > MAX_REPEATED:
            raise RequestError(
                f"The regex {pattern[:60]!r} demands more than {MAX_REPEATED:,} repeats. Lower "
                "its counts.",
                "constraint",
            )
