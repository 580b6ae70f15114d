"""A JSON Schema as plain data of a bounded size, whatever form it came in."""

import json
from collections.abc import Mapping
from typing import Any

from skipstone.errors import RequestError
from skipstone.grammar.lengths import resolve_ref

MAX_BYTES = 512 * 1024
MAX_DEPTH = 64
# The keys under which APIs wrap a schema, in a response format or a tool; and their siblings.
_WRAPPER_KEYS = ("schema", "json_schema", "parameters", "input_schema")
_METADATA_KEYS = ("name", "description", "strict")


def constraint_error(message: str) -> RequestError:
    return RequestError(message, "constraint")


def too_large() -> RequestError:
    return constraint_error(
        f"The constraint is larger than {MAX_BYTES // 1024} KiB. Make it smaller."
    )


def plain_schema(given: Any, *, check_references: bool = True) -> dict[str, Any]:
    if hasattr(given, "model_json_schema"):  # A pydantic model, or an instance of one.
        given = given.model_json_schema()
    elif hasattr(given, "json_schema"):  # A pydantic TypeAdapter.
        given = given.json_schema()
    elif isinstance(given, str):
        given = _parse(given)
    if isinstance(given, bool):
        if not given:
            raise constraint_error("The schema `false` allows no value. Send one that allows some.")
        given = {}
    if not isinstance(given, Mapping):
        raise constraint_error(
            "A JSON constraint must be a schema, as a mapping or as text, or a pydantic model; "
            f"not {type(given).__name__}."
        )
    copier = _BoundedCopier()
    schema: dict[str, Any] = copier.copy(given, 1)
    _check_unwrapped(schema)
    if check_references:
        _check_references(schema, copier.references)
    return schema


def _check_unwrapped(schema: dict[str, Any]) -> None:
    """Unknown keywords mean nothing, so a schema still in its wrapper would allow any value."""
    for wrapper in _WRAPPER_KEYS:
        if isinstance(schema.get(wrapper), dict) and schema.keys() <= {wrapper, *_METADATA_KEYS}:
            raise constraint_error(
                f"This holds a schema under `{wrapper}`, and itself allows any value. Give the "
                "inner schema."
            )


def _check_references(schema: dict[str, Any], references: set[str]) -> None:
    """llguidance would accept a cycle of `$ref`s, and fail only when a reply reached it."""
    acyclic: set[str] = set()
    for start in sorted(references):
        chain: set[str] = set()
        reference: object = start
        while isinstance(reference, str) and reference not in acyclic:
            if reference in chain:
                raise constraint_error(
                    f"The `$ref` to {reference[:200]!r} leads only to itself. Define it."
                )
            chain.add(reference)
            target = resolve_ref(schema, reference)
            reference = target.get("$ref") if isinstance(target, dict) else None
        acyclic |= chain


def _parse(text: str) -> Any:
    if len(text) > MAX_BYTES:
        raise too_large()
    try:
        return json.loads(text)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise constraint_error(f"The schema is not valid JSON: {error}.") from None


def _too_deep() -> RequestError:
    return constraint_error(
        f"The schema is nested more than {MAX_DEPTH} deep. Flatten it with `$defs`."
    )


class _BoundedCopier:
    """A deep copy that counts bytes, since a few objects that share parts can come to gigabytes."""

    def __init__(self) -> None:
        self._left = MAX_BYTES
        self.references: set[str] = set()

    def copy(self, value: Any, depth: int) -> Any:
        self._left -= 1 + (len(value) if isinstance(value, str) else 0)
        if self._left < 0:
            raise too_large()
        if not isinstance(value, Mapping | list | tuple):
            return value
        if depth > MAX_DEPTH:
            raise _too_deep()
        if isinstance(value, Mapping):
            if isinstance(reference := value.get("$ref"), str):
                self.references.add(reference)
            return {
                self.copy(key, depth): self.copy(item, depth + 1) for key, item in value.items()
            }
        return [self.copy(item, depth + 1) for item in value]
