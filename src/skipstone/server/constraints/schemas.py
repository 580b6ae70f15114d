"""Changes to a JSON Schema that the server makes on a request's behalf."""

from collections.abc import Callable, Collection
from typing import Any

from skipstone.server.http.wire import Json

_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
# With one of these, an object's keys may be listed elsewhere than in its own `properties`.
_OPEN_ENDED = ("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref")
SOMETIMES_REFUSED = frozenset({"format", "oneOf", "minProperties", "maxProperties"})
_DOUBTFUL = SOMETIMES_REFUSED.union(
    {"not", "if", "then", "else", "uniqueItems", "propertyNames", "$dynamicRef"}
    | {"contains", "minContains", "maxContains"}
    | {"dependencies", "dependentRequired", "dependentSchemas"}
    | {"unevaluatedItems", "unevaluatedProperties"}
)


def rewritten(schema: Any, change: Callable[[Json], Json]) -> Any:
    """A copy in which `change` has had its way with every subschema."""
    if isinstance(schema, list):
        return [rewritten(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(change(schema))
    for keyword, value in copy.items():
        if keyword in _HOLD_SCHEMAS:
            copy[keyword] = rewritten(value, change)
        elif keyword in _NAME_SCHEMAS and isinstance(value, dict):
            copy[keyword] = {name: rewritten(item, change) for name, item in value.items()}
    return copy


def closed(schema: Json) -> Json:
    """An object that lists its properties gets no others."""
    listed, required = schema.get("properties"), schema.get("required", [])
    if not (isinstance(listed, dict) and isinstance(required, list)):
        return schema
    if any(keyword in schema for keyword in _OPEN_ENDED):
        return schema
    complete = all(isinstance(key, str) and key in listed for key in required)
    return schema | {"additionalProperties": False} if complete else schema


def loosened(schema: Json, spared: Collection[str] = ()) -> tuple[Json, list[str]]:
    """The schema without the keywords that may be refused, and the names of those that it lost."""
    doubtful = _DOUBTFUL.difference(spared)
    dropped: set[str] = set()

    def loosen(part: Json) -> Json:
        dropped.update(lost := part.keys() & doubtful)
        kept = {key: value for key, value in part.items() if key not in lost}
        if "oneOf" in lost:
            kept.setdefault("anyOf", part["oneOf"])
        return kept

    return rewritten(schema, loosen), sorted(dropped)
