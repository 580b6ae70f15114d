"""One subschema's own keywords, from any draft's or generator's spelling into draft 2020-12's."""

import math
from collections.abc import Callable
from typing import Any, TypeGuard

from skipstone.grammar.simplify.result import Schema

TYPES = ("null", "boolean", "number", "integer", "string", "array", "object")
MALFORMED = "malformed"  # Lists the keywords whose values make no sense.
_TYPE_NAMES = {
    **{name: name for name in TYPES},
    **{"none": "null", "bool": "boolean", "float": "number", "double": "number", "int": "integer"},
    **{"str": "string", "list": "array", "tuple": "array", "dict": "object"},
}
_COUNTS = [f"{end}{noun}" for end in ("min", "max") for noun in ("Length", "Items", "Properties")]
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
# No reply is this long, so such a maximum is only the size of some language's integer.
_NO_LIMIT = 2**24


def is_number(value: Any) -> TypeGuard[int | float]:
    return type(value) is int or (type(value) is float and not math.isnan(value))


def is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def allows_all(schema: Any) -> bool:
    return schema is True or (
        isinstance(schema, dict) and _VALID.keys().isdisjoint(schema) and "$ref" not in schema
    )


def type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    kinds = {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
    return kinds.get(type(value), "null")


def _is_list(value: Any) -> bool:
    return isinstance(value, list)


def _is_map(value: Any) -> bool:
    return isinstance(value, dict)


def _anything(value: Any) -> bool:
    return True


# Keywords that are not here, such as `title` and `$schema`, say nothing of which values are valid.
_VALID: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("type", "const", "$dynamicRef", "$recursiveRef"), _anything),
    **dict.fromkeys(("enum", "allOf", "anyOf", "oneOf", "prefixItems", "required"), _is_list),
    **dict.fromkeys(("properties", "patternProperties"), _is_map),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), _is_map),
    **dict.fromkeys(("items", "additionalProperties", "propertyNames", "contains"), is_schema),
    **dict.fromkeys(("not", "if", "unevaluatedItems", "unevaluatedProperties"), is_schema),
    **dict.fromkeys(BOUNDS, is_number),
    **dict.fromkeys(_COUNTS, lambda value: is_number(value) and value >= 0 and not value % 1),
    **dict.fromkeys(("pattern", "format"), lambda value: isinstance(value, str)),
    "multipleOf": lambda value: is_number(value) and 0 < abs(value) < math.inf,
    "uniqueItems": lambda value: isinstance(value, bool),
}


def own_keywords(given: Schema) -> Schema:
    """The keywords that restrict a value, but for `$ref`. Subschemas are left as they are."""
    schema = _respell({k: v for k, v in given.items() if v is not None or k == "const"})
    kept = {k: v for k, v in schema.items() if k in _VALID and not _says_nothing(k, schema)}
    malformed = [keyword for keyword, value in kept.items() if not _VALID[keyword](value)]
    if "type" in kept:
        kept["type"] = _types(kept["type"])
        malformed += [] if kept["type"] else ["type"]
    kept = {key: value for key, value in kept.items() if key not in malformed}
    kept |= {key: int(kept[key]) for key in _COUNTS if key in kept}
    if "required" in kept:
        kept["required"] = [key for key in kept["required"] if isinstance(key, str)]
    return kept | {MALFORMED: malformed} if malformed else kept


def _respell(schema: Schema) -> Schema:
    if isinstance(schema.get("items"), list):  # A tuple, before draft 2020-12.
        schema["prefixItems"], schema["items"] = schema["items"], schema.get("additionalItems", {})
    for bound, exclusive in zip(BOUNDS[:2], BOUNDS[2:], strict=True):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)  # Draft 4 and OpenAPI 3.0.
    if isinstance(schema.get("required"), bool):  # Draft 3 says it in the property.
        del schema["required"]
    if isinstance(listed := schema.get("properties"), dict):
        marked = [k for k, v in listed.items() if isinstance(v, dict) and v.get("required") is True]
        if marked and isinstance(required := schema.get("required", []), list):
            schema["required"] = required + marked
    for keyword in _COUNTS:  # Protocol buffers write 64-bit integers as text.
        if isinstance(count := schema.get(keyword), str) and count.isdecimal() and len(count) < 30:
            schema[keyword] = int(count)
    return schema


def _says_nothing(keyword: str, schema: Schema) -> bool:
    value = schema[keyword]
    match keyword:
        case "type":
            return value in ("any", "ANY", "")
        case "uniqueItems":
            return value is False
        case "if":
            return all(allows_all(schema.get(branch, True)) for branch in ("then", "else"))
        case "contains":
            return schema.get("minContains") == 0 and "maxContains" not in schema
        case "dependencies" | "dependentRequired" | "dependentSchemas":
            return _is_map(value) and all(v == [] or allows_all(v) for v in value.values())
        case "unevaluatedItems" | "unevaluatedProperties":
            return allows_all(value)
        case "maxLength" | "maxItems" | "maxProperties":
            return is_number(value) and value >= _NO_LIMIT
    return False


def _types(named: Any) -> set[str]:
    """Empty if any name is unknown. Gemini's are in capitals, and some tools use Python's."""
    names = named if isinstance(named, list) else [named]
    types = {_TYPE_NAMES.get(str(name).lower(), "") for name in names}
    return set() if "" in types else types | ({"integer"} if "number" in types else set())
