"""Errors and warnings that name a field as the client spelt it."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from skipstone.errors import RequestError

# In other protocols, a tool call is not a member of a list inside its message, so that part goes.
_MENTION = re.compile(r"`(\w+(?:\[\d+\])?)(?:\.tool_calls\[\d+\])?(?=[`.[])")
_AFTER_FIELD = re.compile(r"\.|(?<=\])\[")


@contextmanager
def rename_fields(names: Mapping[str, str]) -> Iterator[None]:
    """Rewrite a RequestError whose field, or list item such as `messages[2]`, is in `names`."""
    try:
        yield
    except RequestError as error:
        old = _AFTER_FIELD.split(error.param or "")[0]
        if (new := names.get(old)) is None:
            raise
        error.args, error.param = (rename_mentions(str(error), {old: new}),), new
        raise


def rename_mentions(message: str, names: Mapping[str, str]) -> str:
    """Rewrite each of `names` that a message quotes in backticks."""
    return _MENTION.sub(lambda old: f"`{names[old[1]]}" if old[1] in names else old[0], message)
