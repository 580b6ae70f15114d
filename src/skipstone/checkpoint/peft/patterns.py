"""Matches an adapter's regular expressions against its modules' names, within a time limit.

They are in the syntax of Python's `re`, which can backtrack for hours and cannot be interrupted.
So this file runs as a process of its own, and imports only the standard library.
"""

import json
import re
import subprocess
import sys
from collections.abc import Sequence

TIME_LIMIT_S = 10


def first_matches(groups: Sequence[Sequence[str]], names: Sequence[str]) -> list[list[int | None]]:
    """For each group and each name, the index of the first pattern that matches the whole name.

    Raises `ValueError` for a pattern that is invalid or too slow.
    """
    if not any(groups):
        return [[None] * len(names) for _ in groups]
    command = [sys.executable, "-I", "-S", "-W", "ignore", __file__]
    question = json.dumps([groups, names]).encode()
    try:
        done = subprocess.run(command, input=question, capture_output=True, timeout=TIME_LIMIT_S)
    except subprocess.TimeoutExpired:
        raise ValueError(f"matching takes more than {TIME_LIMIT_S} s") from None
    if done.returncode:
        raise ValueError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200])
    found: list[list[int | None]] = json.loads(done.stdout)
    return found


def _match_group(patterns: list[str], names: list[str]) -> list[int | None]:
    compiled = [re.compile(pattern) for pattern in patterns]
    return [next((i for i, p in enumerate(compiled) if p.fullmatch(name)), None) for name in names]


if __name__ == "__main__":
    _groups, _names = json.load(sys.stdin)
    json.dump([_match_group(patterns, _names) for patterns in _groups], sys.stdout)
