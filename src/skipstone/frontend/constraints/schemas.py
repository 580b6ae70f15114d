"""Changes to a JSON Schema that the frontend makes on a request's behalf."""

from collections.abc import Callable
from typing import Any, TypeAlias

Schema: TypeAlias = dict[str, Any]

_SUBSCHEMA_KEYWORDS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
# With one of these, an object's keys may be listed elsewhere than in its own `properties`.
_OPEN_ENDED = (
    *("additionalProperties", "patternProperties", "unevaluatedProperties"),
    *("allOf", "anyOf", "oneOf", "$ref", "then", "else", "dependentSchemas", "dependencies"),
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
