"""A JSON Schema as plain data of a bounded size, whatever form it came in."""

import json
from collections.abc import Mapping
from typing import Any

from skipstone.errors import RequestError

MAX_BYTES = 512 * 1024
MAX_DEPTH = 64


def refuse(message: str) -> RequestError:
    return RequestError(message, "constraint")


def too_large() -> RequestError:
    return refuse(f"The constraint is larger than {MAX_BYTES // 1024} KiB. Make it smaller.")


def plain_schema(given: Any) -> dict[str, Any]:
    if hasattr(given, "model_json_schema"):  # A pydantic model, or an instance of one.
        given = given.model_json_schema()
    elif hasattr(given, "json_schema"):  # A pydantic TypeAdapter.
        given = given.json_schema()
    elif isinstance(given, str):
        given = _parse(given)
    if isinstance(given, bool):
        if not given:
            raise refuse("The schema `false` allows no value. Send one that allows some.")
        given = {}
    if not isinstance(given, Mapping):
        raise refuse(
            "A JSON constraint must be a schema, as a mapping or as text, or a pydantic model; "
            f"not {type(given).__name__}."
        )
    schema: dict[str, Any] = _Copier().copy(given, 1)
    return schema


def _parse(text: str) -> Any:
    if len(text) > MAX_BYTES:
        raise too_large()
    try:
        return json.loads(text)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise refuse(f"The schema is not valid JSON: {error}.") from None


def _too_deep() -> RequestError:
    return refuse(f"The schema is nested more than {MAX_DEPTH} deep. Flatten it with `$defs`.")


class _Copier:
    """It counts as it goes, since a few objects that share parts can spell gigabytes."""

    def __init__(self) -> None:
        self._left = MAX_BYTES

    def copy(self, value: Any, depth: int) -> Any:
        self._left -= 1 + (len(value) if isinstance(value, str) else 0)
        if self._left < 0:
            raise too_large()
        if not isinstance(value, Mapping | list | tuple):
            return value
        if depth > MAX_DEPTH:
            raise _too_deep()
        if isinstance(value, Mapping):
            return {
                self.copy(key, depth): self.copy(item, depth + 1) for key, item in value.items()
            }
        return [self.copy(item, depth + 1) for item in value]
