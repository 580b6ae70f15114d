"""A request's `keep_alive`, of which only zero has an effect."""

import re
from typing import Annotated

from skipstone.protocols.body import doc

_ZERO_DURATION = re.compile(r"(?:0[0.]*+(?:[nuµm]?s|m|h)?)+")  # As Go writes one: "0", "0m0s".

KeepAlive = Annotated[float | str | None, doc("0 unloads a model that was loaded on demand.")]


def is_zero(keep_alive: KeepAlive) -> bool:
    if isinstance(keep_alive, str):
        return bool(_ZERO_DURATION.fullmatch(keep_alive[:64]))
    return keep_alive == 0
