"""Objects and arrays: the one simple schema for the values that fit each of several parts."""

from collections.abc import Sequence
from typing import Any, Protocol

from skipstone.grammar.lengths import MAX_ALTERNATIVES
from skipstone.grammar.patterns import from_ecmascript
from skipstone.grammar.probe import matches, schema_problem
from skipstone.grammar.simplify.result import Schema, Simple, member_place
from skipstone.grammar.simplify.scalars import enforceable, fits, tightest

OBJECT_KEYWORDS = (
    *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
    *("minProperties", "maxProperties"),
)
ARRAY_KEYWORDS = ("items", "prefixItems", "minItems", "maxItems")
UNENFORCED = {
    "object": ("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
    "array": ("uniqueItems", "contains", "unevaluatedItems"),
}
_STRING = {"type": "string"}


class Builder(Protocol):
    def build(self, schemas: Sequence[Any], place: str) -> Simple:
        """The values that fit all the schemas."""

    def build_needed(self, schemas: Sequence[Any], place: str) -> Simple:
        """Likewise, for a value that cannot be left out."""

    def options(self, schema: Simple) -> list[Schema]: ...

    def lose(self, keyword: str, place: str) -> None: ...

    def count(self, steps: int) -> None:
        """Raise a RequestError if the schema has now taken too many."""


def array(builder: Builder, parts: Sequence[Schema], place: str) -> Simple:
    def at(index: int) -> list[Any]:
        return [
            first[index] if index < len(first := part.get("prefixItems", ())) else part.get("items")
            for part in parts
        ]

    counts = [(k, {k: count}) for k, count in tightest(parts, "minItems", "maxItems").items()]
    schema = enforceable({"type": "array"}, counts, lambda keyword: builder.lose(keyword, place))
    if schema is False:
        return False
    needed, items = schema.get("minItems", 0), []
    for index in range(max((len(part.get("prefixItems", ())) for part in parts), default=0) + 1):
        build = builder.build_needed if index < needed else builder.build
        items.append(build(at(index), f"{place}[]"))
        if items[-1] is False:
            if index < needed:
                return False
            break
    return schema | ({"prefixItems": items[:-1]} if items[1:] else {}) | {"items": items[-1]}


def object_(builder: Builder, parts: Sequence[Schema], place: str) -> Simple:
    parts = [_with_plain_patterns(builder, part, place) for part in parts]
    required = dict.fromkeys(key for part in parts for key in part.get("required", ()))
    keys = dict.fromkeys(key for part in parts for key in part.get("properties", ())) | required
    patterns = dict.fromkeys(p for part in parts for p in part.get("patternProperties", ()))
    if len(patterns) > 1 and schema_problem({"patternProperties": dict.fromkeys(patterns, True)}):
        parts, patterns = [_without_patterns(builder, part, place) for part in parts], {}

    closed, names = False, _names(builder, parts, place)
    if names is not None and all("enum" in option for option in names):
        keys |= dict.fromkeys(key for option in names for key in option["enum"])
        closed, patterns = True, {}
    too_wide = len(keys) - len(required) > MAX_ALTERNATIVES
    # Each key is matched against each part's patterns.
    builder.count(
        len(required if too_wide else keys) * sum(len(p["patternProperties"]) for p in parts)
    )
    if too_wide:
        builder.lose("properties", place)
        kept = {key: _for_key(parts, key) for key in required}
        parts = [{"properties": {key: {"allOf": each} for key, each in kept.items()}}]
        keys, patterns, closed, names = required, {}, False, None

    properties = {}
    for key in keys:
        build = builder.build_needed if key in required else builder.build
        schemas = _for_key(parts, key)
        if names is not None and not any(_is_named(key, option) for option in names):
            schemas.append(False)
        properties[key] = build(schemas, member_place(place, key))
        if properties[key] is False and key in required:
            return False

    others = member_place(place, "*")
    by_pattern = {p: builder.build(_for_pattern(parts, p), others) for p in patterns}
    rest = not closed and builder.build([p.get("additionalProperties") for p in parts], others)
    if names is not None and not closed:
        if not patterns and (pattern := _name_pattern(names)):
            by_pattern, rest = {pattern: rest}, False
        elif rest is not False or patterns:
            builder.lose("propertyNames", place)
    schema = {"type": "object", "properties": properties, "required": list(required)}
    schema |= {"patternProperties": by_pattern} if by_pattern else {}
    return _with_counts(builder, schema | {"additionalProperties": rest}, parts, place)


def _with_plain_patterns(builder: Builder, part: Schema, place: str) -> Schema:
    given = part.get("patternProperties", {})
    patterns = {from_ecmascript(pattern): schema for pattern, schema in given.items()}
    if any(schema_problem({"patternProperties": {pattern: True}}) for pattern in patterns):
        return _without_patterns(builder, part, place)
    return part | {"patternProperties": patterns}


def _without_patterns(builder: Builder, part: Schema, place: str) -> Schema:
    """Keys that had to match a pattern become additional ones, so those must be free."""
    if not part.get("patternProperties"):
        return part
    builder.lose("patternProperties", place)
    return part | {"patternProperties": {}, "additionalProperties": True}


def _for_key(parts: Sequence[Schema], key: str) -> list[Any]:
    schemas = []
    for part in parts:
        own = [
            s for pattern, s in part.get("patternProperties", {}).items() if matches(pattern, key)
        ]
        if key in part.get("properties", ()):
            own.insert(0, part["properties"][key])
        schemas += own or [part.get("additionalProperties")]
    return schemas


def _for_pattern(parts: Sequence[Schema], pattern: str) -> list[Any]:
    return [
        part["patternProperties"].get(pattern, part.get("additionalProperties")) for part in parts
    ]


def _names(builder: Builder, parts: Sequence[Schema], place: str) -> list[Schema] | None:
    """The options of `propertyNames`, or None if it allows every string."""
    if not (schemas := [part["propertyNames"] for part in parts if "propertyNames" in part]):
        return None
    options = builder.options(builder.build([_STRING, *schemas], member_place(place, "(keys)")))
    return None if _STRING in options else options


def _is_named(key: str, names: Schema) -> bool:
    return key in names["enum"] if "enum" in names else fits(key, names)


def _name_pattern(names: Sequence[Schema]) -> str | None:
    match names:
        case [{"allOf": [{"pattern": str(pattern)}]} as only] if len(only) == 2:
            return pattern
        case [only] if only.keys() <= {"type", "minLength", "maxLength"}:
            return f"^(?s:.){{{only.get('minLength', 0)},{only.get('maxLength', '')}}}$"
    return None


def _with_counts(builder: Builder, schema: Schema, parts: Sequence[Schema], place: str) -> Simple:
    counts, required = tightest(parts, "minProperties", "maxProperties"), len(schema["required"])
    listed = sum(value is not False for value in schema["properties"].values())
    others = [schema["additionalProperties"], *schema.get("patternProperties", {}).values()]
    closed = all(value is False for value in others)
    least, most = counts.get("minProperties", 0), counts.get("maxProperties")
    if (most is not None and most < max(least, required)) or (closed and least > listed):
        return False
    if least > required:
        # A grammar cannot stop an unlisted key from coming twice, so it can count only one.
        if least == required + 1 and (listed == required or (closed and not required)):
            schema["minProperties"] = least
        else:
            builder.lose("minProperties", place)
    if most is not None and not (closed and most >= listed):
        if listed == required:
            schema["maxProperties"] = most
        else:
            builder.lose("maxProperties", place)
    return schema
