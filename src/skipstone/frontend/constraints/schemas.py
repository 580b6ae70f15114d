"""Changes to a JSON Schema that the frontend makes on a request's behalf."""

from collections.abc import Callable, Collection
from typing import Any, TypeAlias

Schema: TypeAlias = dict[str, Any]

_SUBSCHEMA_KEYWORDS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
# With one of these, an object's keys may be listed elsewhere than in its own `properties`.
_OPEN_ENDED = ("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref")
SOMETIMES_REFUSED = frozenset({"format", "oneOf", "minProperties", "maxProperties"})
_RELAXABLE = SOMETIMES_REFUSED.union(
    {"not", "if", "then", "else", "uniqueItems", "propertyNames", "$dynamicRef"}
    | {"contains", "minContains", "maxContains"}
    | {"dependencies", "dependentRequired", "dependentSchemas"}
    | {"unevaluatedItems", "unevaluatedProperties"}
)


def map_schemas(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """A copy with `change` applied to the schema and to each of its subschemas."""
    if isinstance(schema, list):
        return [map_schemas(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(change(schema))
    for keyword, value in copy.items():
        if keyword in _SUBSCHEMA_KEYWORDS:
            copy[keyword] = map_schemas(value, change)
        elif keyword in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            copy[keyword] = {name: map_schemas(item, change) for name, item in value.items()}
    return copy


def close_object(schema: Schema) -> Schema:
    """Forbid additional properties in an object that lists its own."""
    listed, required = schema.get("properties"), schema.get("required", [])
    if not (isinstance(listed, dict) and isinstance(required, list)):
        return schema
    if any(keyword in schema for keyword in _OPEN_ENDED):
        return schema
    complete = all(isinstance(key, str) and key in listed for key in required)
    return schema | {"additionalProperties": False} if complete else schema


def relax(schema: Schema, kept_keywords: Collection[str] = ()) -> tuple[Schema, list[str]]:
    """The schema without the keywords that llguidance may refuse, and those that it dropped."""
    relaxable = _RELAXABLE.difference(kept_keywords)
    dropped: set[str] = set()

    def relax_one(part: Schema) -> Schema:
        dropped.update(lost := part.keys() & relaxable)
        kept = {key: value for key, value in part.items() if key not in lost}
        if "oneOf" in lost:
            kept.setdefault("anyOf", part["oneOf"])
        return kept

    return map_schemas(schema, relax_one), sorted(dropped)
