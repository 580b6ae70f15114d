"""An argument that cannot be honoured is an error that names it, and never dropped in silence."""

import dataclasses
import difflib
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from skipstone.errors import ConfigError, RequestError


class StrictFields:
    """A dataclass that refuses unknown fields by name, since vLLM's own have many more."""

    __slots__ = ()
    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def __new__(cls, *_: Any, **given: Any) -> Self:
        for name in sorted(given.keys() - cls.__dataclass_fields__.keys()):
            close = difflib.get_close_matches(name, cls.__dataclass_fields__, n=1, cutoff=0.85)
            hint = f", or use `{close[0]}` if that was meant" if close else ""
            raise ConfigError(f"Skipstone's {cls.__name__} has no `{name}`. Leave it out{hint}.")
        return super().__new__(cls)


def one_of(name: str, value: Any, old_name: str, old_value: Any) -> Any:
    """An argument that vLLM has renamed, which must be given under exactly one of its names."""
    if (value is None) == (old_value is None):
        raise RequestError(f"Give `{name}` once, by that name or as `{old_name}`.", name)
    return old_value if value is None else value


def refuse_options(options: Mapping[str, Any]) -> None:
    """Programs often pass `trace_headers=None` and its like, which ask for nothing."""
    for name, value in options.items():
        if value is not None and not (isinstance(value, list | dict) and not value):
            raise RequestError(f"Skipstone does not support `{name}`. Leave it out.", name)
