"""Errors that name a field as the client spelt it."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from skipstone.errors import RequestError


@contextmanager
def rename_fields(names: Mapping[str, str]) -> Iterator[None]:
    """Rewrite a RequestError whose field, or list item such as `messages[2]`, is in `names`."""
    try:
        yield
    except RequestError as error:
        old = (error.param or "").partition(".")[0]
        if (new := names.get(old)) is None:
            raise
        # In other protocols, a tool call is not a member of a list inside its message.
        mention = rf"`{re.escape(old)}(\.tool_calls\[\d+\])?(?=[`.])"
        error.args, error.param = (re.sub(mention, f"`{new}", str(error)),), new
        raise
