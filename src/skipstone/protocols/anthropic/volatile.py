"""Removes the text that Claude Code changes from one request to the next.

It is meant for Anthropic's servers. Left in, it would end the cached prefix where it stands, which
is near the start of a prompt of tens of thousands of tokens.
"""

import re

_BILLING = r"^x-anthropic-billing-header:.*"
_COUNT = r"<total_tokens>[^<>]{1,40} tokens left</total_tokens>"
_REMINDER = rf"(?:<system-reminder>\s*{_COUNT}\s*</system-reminder>|{_COUNT})"
_ANYWHERE = re.compile(rf"(?:{_BILLING}|{_REMINDER})\n?", re.MULTILINE)
_AT_THE_END = re.compile(rf"{_REMINDER}\s*\Z")


def clean_system_text(text: str) -> str:
    cleaned, count = _ANYWHERE.subn("", text)
    return cleaned.strip() if count else text


def clean_user_text(text: str) -> str:
    """Only a reminder at the end is removed: one in the middle belongs to a quoted file."""
    found = _AT_THE_END.search(text)
    return text[: found.start()].rstrip() if found else text
