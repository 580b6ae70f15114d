"""A tool's schema as a grammar, for call formats whose strings are not JSON strings.

llguidance compiles a schema only to JSON, so strings and whatever may hold one are written here.
"""

import json
from collections.abc import Iterator
from typing import Any

from skipstone.chat.formats.gemma_calls import Gemma4
from skipstone.chat.formats.tagged_calls import Glm47, TaggedFormat
from skipstone.errors import RequestError
from skipstone.frontend.constraints.lark import ANY, LarkWriter, either, regex, without
from skipstone.frontend.constraints.schemas import Schema
from skipstone.grammar.schema import constraint_error
from skipstone.grammar.source import lark_literal

_TYPES = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list,),
    "object": (dict,),
}
_ENFORCED = {
    "string": {"minLength", "maxLength", "pattern"},
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}
# Keywords that llguidance enforces in JSON and these grammars cannot. It has refused all others.
_REFUSED = {
    "string": {"format"},
    "array": {"prefixItems", "additionalItems"},
    "object": {"patternProperties", "minProperties", "maxProperties"},
}
_NUMERIC = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_COMBINING = {"$ref", "anyOf", "allOf", "oneOf", "enum", "const"}
_RESTRICTING = _NUMERIC.union(_COMBINING, *_ENFORCED.values(), *_REFUSED.values())
_DEFINITIONS = ("$defs", "definitions")
_KEY = "/[A-Za-z0-9_-]+/"
_FIRST_BYTES = {"integer": r"0-9\-", "number": r"0-9\-", "array": r"\[", "object": "{"}


def _unenforced(keyword: str) -> RequestError:
    return constraint_error(
        f"The schema uses `{keyword}` in a way that cannot be enforced in this model's format for "
        "calls. Remove it, and check afterwards."
    )


class _ArgumentsWriter:
    def __init__(self, lark: LarkWriter, root: Schema) -> None:
        self._lark = lark
        self._root = root

    def _options(self, schema: Any) -> Iterator[Schema]:
        """The schema as a union of schemas, each with a single `type` or a `const`."""
        self._lark.charge(8)
        if isinstance(schema, bool):
            yield from self._options({}) if schema else ()
        elif "$ref" in schema:
            yield from self._options(_merge(schema, "$ref", self._target(schema["$ref"])))
        elif len(schema.get("allOf", ())) == 1:
            yield from self._options(_merge(schema, "allOf", schema["allOf"][0]))
        elif "anyOf" in schema:
            for option in schema["anyOf"]:
                yield from self._options(_merge(schema, "anyOf", option))
        else:
            for option in _by_type(schema):
                self._lark.charge(len(str(option)) // 8)
                yield option

    def _target(self, reference: str) -> Any:
        root, *steps = reference.split("/")
        if root != "#" or len(steps) != 2 or steps[0] not in _DEFINITIONS:
            raise _unenforced("$ref")
        if (target := self._root.get(steps[0], {}).get(steps[1])) is None:
            raise _unenforced("$ref")
        return target

    def _json(self, schema: Schema) -> str:
        spelt = json.dumps(schema)
        if '"$ref"' not in spelt:
            return self._lark.json(schema)
        definitions = {key: self._root[key] for key in _DEFINITIONS if key in self._root}
        whole = json.dumps(schema | definitions)
        self._lark.charge(len(whole) // 8)
        # Any other reference would lead elsewhere, now that this part is a root.
        known = sum(whole.count(f'"$ref": "#/{key}/') for key in _DEFINITIONS)
        if known != whole.count('"$ref": "'):
            raise _unenforced("$ref")
        return self._lark.json(schema | definitions)


def _merge(schema: Schema, keyword: str, other: Any) -> Any:
    rest = {key: value for key, value in schema.items() if key != keyword}
    if isinstance(other, bool):
        return other and rest
    shared = rest.keys() & other.keys() & (_RESTRICTING | {"type"})
    both = (rest.keys() & _ENFORCED["object"]) and (other.keys() & _ENFORCED["object"])
    if both or any(rest[key] != other[key] for key in shared):
        raise _unenforced(keyword)
    return rest | other


def _by_type(schema: Schema) -> Iterator[Schema]:
    for keyword in schema.keys() & {"allOf", "oneOf"}:
        raise _unenforced(keyword)
    named = schema.get("type", list(_TYPES))
    types = [named] if isinstance(named, str) else named
    if not (listing := schema.keys() & {"enum", "const"}):
        yield from (schema | {"type": name} for name in types)
        return
    for keyword in sorted(schema.keys() & _RESTRICTING - {max(listing)}):
        raise _unenforced(keyword)
    for value in schema.get("enum", [schema.get("const")]):
        if any(type(value) in _TYPES[name] for name in types):
            yield {"const": value}


def _check(schema: Schema) -> None:
    for keyword in sorted(schema.keys() & _REFUSED[schema["type"]]):
        raise _unenforced(keyword)


def _string(schema: Schema, closing: str) -> str:
    """A terminal's expression for the strings that fit, and that `closing` would not cut short."""
    _check(schema)
    parts = [without(closing)]
    if schema.keys() & {"minLength", "maxLength"}:
        parts.append(regex(f"(?s:.){_repetition(schema, 'Length')}"))
    if pattern := schema.get("pattern"):
        before = "" if pattern.startswith("^") else ANY
        after = "" if pattern.endswith("$") and not pattern.endswith(r"\$") else ANY
        inner = pattern.removeprefix("^")
        parts.append(f"({before} {regex(inner if after else inner[:-1])} {after})")
    return f"({' & '.join(parts)})"


def _repetition(schema: Schema, noun: str, less: int = 0) -> str:
    minimum, maximum = schema.get(f"min{noun}", 0), schema.get(f"max{noun}")
    return f"{{{max(0, int(minimum) - less)},{'' if maximum is None else int(maximum) - less}}}"


def _members(schema: Schema) -> list[tuple[str, Any, bool]] | None:
    """Each key, with its schema and whether it is required; or None if any key will do."""
    _check(schema)
    required, others = schema.get("required", []), schema.get("additionalProperties", True)
    if not (required or schema.get("properties")) and others is not False:
        return None
    keys = dict.fromkeys(required, others) | schema.get("properties", {})
    ordered = dict.fromkeys([*schema.get("properties", {}), *required])
    return [(key, keys[key], key in required) for key in ordered if keys[key] is not False]


class TaggedWriter(_ArgumentsWriter):
    def __init__(self, lark: LarkWriter, root: Schema, call_format: TaggedFormat) -> None:
        super().__init__(lark, root)
        self._call_format = call_format
        # GLM-4.5 shares its format with GLM-4.7, but ends a line before each of these tags.
        self._gap = r'"\n"?' if isinstance(call_format, Glm47) else ""

    def arguments(self) -> str:
        for keyword in sorted(self._root.keys() & _COMBINING):  # The parser could not type them.
            raise _unenforced(keyword)
        if (members := _members(self._root)) is None:
            others = self._root.get("additionalProperties", True)
            if others is not True and others != {}:
                raise _unenforced("additionalProperties")
            return f"({self._member(None, {'type': 'string'})})* {self._gap}"
        parts = [
            f"({self._member(key, schema)}){'' if required else '?'}"
            for key, schema, required in members
        ]
        return " ".join([*parts, self._gap])

    def _member(self, key: str | None, schema: Any) -> str:
        if key is not None and not (key.isprintable() and {"<", ">"}.isdisjoint(key)):
            raise _unenforced("properties")
        (opening, closing), text = self._call_format.tags("\0"), self._lark.text
        before, _, after = opening.partition("\0")
        ended, tag, rest = after.partition("<arg_value>")
        named = f"{text(before)} {_KEY if key is None else lark_literal(key)} {text(ended)}"
        value = self._value(schema, closing)
        return f"{self._gap} {named} {self._gap} {text(tag + rest)} {value}"

    def _value(self, schema: Any, closing: str) -> str:
        lark, marker = self._lark, closing.strip()
        options = list(self._options(schema))
        if any(o.get("type") == "string" for o in options) and not _restricts(schema):
            return lark.until(without(marker), closing)  # However it is typed, it fits.
        # The parser reads text as JSON if it can, where the schema has a type for that.
        json_starts = "".join(_FIRST_BYTES.get(_type_of(option), "") for option in options)
        plain = f" & ~/(?s:\\s*[{json_starts}].*)/" if json_starts else ""
        texts, others = [], []
        for option in options:
            if "const" in option:
                value = option["const"]
                texts.append(lark_literal(value if isinstance(value, str) else json.dumps(value)))
            elif option["type"] == "string":
                texts.append(f"({_string(option, marker)}{plain})")
            elif option["type"] in ("null", "boolean"):
                texts.append('"null"' if option["type"] == "null" else '"true" | "false"')
            else:
                others.append(f"{self._json(option)} {lark.text(closing)}")
        return either([lark.until(either(texts), closing), *others] if texts else others)


def _type_of(option: Schema) -> str:
    if "const" in option:
        return next(name for name, kinds in _TYPES.items() if type(option["const"]) in kinds)
    return str(option["type"])


def _restricts(schema: Any) -> bool:
    return isinstance(schema, dict) and not _RESTRICTING.isdisjoint(schema)


class GemmaWriter(_ArgumentsWriter):
    def __init__(self, lark: LarkWriter, root: Schema, call_format: Gemma4, prefix: str) -> None:
        super().__init__(lark, root)
        self._call_format = call_format
        self._prefix = prefix
        self._rules: dict[str, str] = {}  # Named before they are written, so that they can recur.

    def arguments(self) -> str:
        return self._value(self._root)

    def _value(self, schema: Any) -> str:
        if (name := self._rules.get(key := json.dumps(schema))) is None:
            self._lark.charge(len(key) // 8)
            name = self._rules[key] = f"{self._prefix}_{len(self._rules)}"
            self._lark.define(name, either(map(self._option, self._options(schema))))
        return name

    def _option(self, schema: Schema) -> str:
        lark, quote = self._lark, self._call_format.quote
        if "const" in schema:
            return lark.text(self._call_format.arguments({"": schema["const"]})[2:-1])
        if schema["type"] == "string":
            return f"{lark.text(quote)} {lark.until(_string(schema, quote), quote)}"
        if schema["type"] == "array":
            return self._array(schema)
        if schema["type"] == "object":
            return self._object(schema)
        return lark.json({key: schema[key] for key in sorted(schema.keys() & {"type", *_NUMERIC})})

    def _array(self, schema: Schema) -> str:
        _check(schema)
        if isinstance(items := schema.get("items", True), list):
            raise _unenforced("items")
        if items is False or schema.get("maxItems") == 0:
            return '"[" "]"'
        item = self._value(items)
        more = (
            "" if schema.get("maxItems") == 1 else f'("," {item}){_repetition(schema, "Items", 1)}'
        )
        return f'"[" ({item} {more}){"" if schema.get("minItems") else "?"} "]"'

    def _object(self, schema: Schema) -> str:
        if (members := _members(schema)) is None:
            member = f'{_KEY} ":" {self._value(schema.get("additionalProperties", True))}'
            return f'"{{" ({member} ("," {member})*)? "}}"'
        # From the last key back: the rest of an object that has no member yet, and that has one.
        first, later = '"}"', '"}"'
        for key, value, required in sorted(members, key=lambda m: m[0].lower(), reverse=True):
            if key != key.strip() or not set(key).isdisjoint(":,{}[]<"):
                raise _unenforced("properties")
            member = f"{lark_literal(f'{key}:')} {self._value(value)} {later}"
            first = self._lark.rule(member if required else f"{member} | {first}")
            later = self._lark.rule(f'"," {member}' if required else f'"," {member} | {later}')
        return f'"{{" {first}'
