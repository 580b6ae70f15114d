"""A simple schema as a grammar for JSON, or for Gemma's values, which have JSON's shapes.

llguidance compiles a schema only to JSON, and only with its keys in order. So objects and arrays
are written here, and it is left the scalars.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from skipstone.chat.formats.gemma_calls import Gemma4, is_bare_key
from skipstone.frontend.constraints.bare import BareStrings, restrictions, search
from skipstone.frontend.constraints.custom import RecursiveGrammar
from skipstone.frontend.constraints.lark import LarkWriter, either
from skipstone.frontend.constraints.members import Member, Members, Punctuation
from skipstone.grammar.patterns import json_escaped
from skipstone.grammar.simplify.result import Loss, Schema, Simple, Simplified, member_place
from skipstone.grammar.source import lark_literal

_ANY_VALUE: list[Schema] = [
    *({"type": name} for name in ("null", "boolean", "number", "string")),
    {"type": "array", "items": {}},
    {"type": "object", "properties": {}, "required": [], "additionalProperties": {}},
]
# llguidance's own has an exponent of any size. One that overflows a float would not be parsed.
_NUMBER = (
    r"/-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE](-[0-9]+|\+?[01]?[0-9]{1,2}))?"
    r"|-?[0-9](\.[0-9]+)?[eE]\+?(2[0-9]{2}|30[0-7])/"
)
_JSON_TEXT = r'/([^"\\\x00-\x1f\x7f]|\\["\\bfnrt]|\\u00[01][0-9a-fA-F])*/'
GRAMMAR = "x-grammar"  # A string's keyword, for a `RecursiveGrammar` that it must match.


class ValueWriter(ABC):
    """Each method returns a Lark expression. What it cannot enforce is added to `losses`."""

    comma: str
    colon: str

    def __init__(self, lark: LarkWriter, whole: Simplified, *, any_order: bool) -> None:
        self.losses: list[Loss] = []
        self._lark = lark
        self._whole = whole
        self._any_order = any_order
        self._rules: dict[str, str] = {}  # Named before they are written, so that they can recur.

    def arguments(self, closing: str) -> str:
        return f"{self.value(self._whole.root, '')} {self._lark.text(closing)}"

    def value(self, schema: Simple, place: str) -> str:
        if schema and "$ref" not in schema:
            return self._lark.rule(self._union(schema, place))
        key = schema["$ref"] if schema else ""
        if (name := self._rules.get(key)) is None:
            name = self._rules[key] = self._lark.new_name()
            self._lark.define(name, self._union(schema, place))
        return name

    def others(
        self, schema: Schema, place: str, any_key: str, quote: str = ""
    ) -> Iterator[tuple[str, Simple]]:
        """For each kind of key that an object does not list: a terminal, and the values' schema."""

        def terminal(*expressions: str) -> str:
            mark = lark_literal(quote) if quote else ""
            return self._lark.terminal(f"{mark} ({' & '.join(expressions)}) {mark}")

        spelt = (
            json.dumps(k, ensure_ascii=False)[1:-1] if quote else k for k in schema["properties"]
        )
        rest = [
            any_key,
            *([f"~{either(map(lark_literal, spelt))}"] if schema["properties"] else []),
        ]
        unlisted, additional = list(rest), schema["additionalProperties"]
        for pattern, value in schema.get("patternProperties", {}).items():
            if not (keys := search(pattern)):
                self.losses.append(Loss("patternProperties", place))
                additional = {}
                continue
            rest.append(f"~{keys}")
            if self.is_possible(value):
                yield terminal(*unlisted, keys), value
        if self.is_possible(additional):
            yield terminal(*rest), additional

    def is_possible(self, schema: Simple) -> bool:
        return any(True for _ in self._whole.options(schema))

    def lose_at(self, place: str) -> Callable[[str], None]:
        return lambda keyword: self.losses.append(Loss(keyword, place))

    def option(self, schema: Schema, place: str) -> str:
        if not schema:
            return either(self.option(each, place) for each in _ANY_VALUE)
        if "enum" in schema:
            return self._listed(schema["enum"])
        match schema["type"]:
            case "string":
                return self._string(schema, place)
            case "array":
                return self._array(schema, place)
            case "object":
                return self._object(schema, place)
            case "number" if len(schema) == 1:
                return self._lark.terminal(_NUMBER)
        return self._lark.json(schema)

    @abstractmethod
    def _listed(self, values: Sequence[Any]) -> str: ...

    @abstractmethod
    def _string(self, schema: Schema, place: str) -> str: ...

    @abstractmethod
    def _key(self, key: str) -> str: ...

    @abstractmethod
    def _other_keys(self, schema: Schema, place: str) -> Iterator[tuple[str, Simple]]: ...

    def _listed_keys(self, schema: Schema) -> list[str]:
        return list(schema["properties"])

    def _union(self, schema: Simple, place: str) -> str:
        return " | ".join(self.option(each, place) for each in self._whole.options(schema))

    def _array(self, schema: Schema, place: str) -> str:
        fewest, most = schema.get("minItems", 0), schema.get("maxItems")
        first = [self.value(item, f"{place}[]") for item in schema.get("prefixItems", ())[:most]]
        rest = ""
        if self.is_possible(schema["items"]) and most != len(first):
            item = self.value(schema["items"], f"{place}[]")
            first = first or [item]
            if most != len(first):
                limit = "" if most is None else most - len(first)
                rest = f"({self.comma} {item}){{{max(0, fewest - len(first))},{limit}}}"
        for index, item in reversed(list(enumerate(first))):
            rule = self._lark.rule(f"{self.comma if index else ''} {item} {rest}")
            rest = rule if index < fewest else f"{rule}?"
        return f'"[" {rest} "]"'

    def _object(self, schema: Schema, place: str) -> str:
        required = set(schema["required"])
        listed = [
            Member(
                f"{self._key(key)} {self.colon} {self.value(value, member_place(place, key))}",
                key in required,
            )
            for key in self._listed_keys(schema)
            if self.is_possible(value := schema["properties"][key])
        ]
        others = [
            f"{keys} {self.colon} {self.value(value, member_place(place, '*'))}"
            for keys, value in self._other_keys(schema, place)
        ]
        members = Members(listed, self._lark.rule(" | ".join(others)) if others else None, schema)
        marks = Punctuation(first="", later=self.comma, empty='"}"', end='"}"')
        return f'"{{" {members.write(self._lark, marks, any_order=self._any_order)}'


class JsonWriter(ValueWriter):
    """Its lexemes end where llguidance's own do, so that the two can be options of one union."""

    comma, colon = '", "', '": "'

    def _listed(self, values: Sequence[Any]) -> str:
        # llguidance would round a large integer.
        whole = [json.dumps(v) for v in values if type(v) is int and abs(v) > 2**53]
        rest = [v for v in values if not (type(v) is int and abs(v) > 2**53)]
        return either(
            [*map(lark_literal, whole), *([self._lark.json({"enum": rest})] * bool(rest))]
        )

    def _string(self, schema: Schema, place: str) -> str:
        if GRAMMAR not in schema:
            return self._lark.json(schema)
        grammar: RecursiveGrammar = schema[GRAMMAR]
        body = grammar.write(self._lark, json_escaped, _JSON_TEXT)
        return f'"\\"" {body} "\\""'

    def _key(self, key: str) -> str:
        return lark_literal(json.dumps(key, ensure_ascii=False))

    def _other_keys(self, schema: Schema, place: str) -> Iterator[tuple[str, Simple]]:
        # A pattern is matched against the key as it is spelt, so such a key has no escapes.
        any_key = r'/[^"\\\x00-\x1f\x7f]*/' if "patternProperties" in schema else _JSON_TEXT
        return self.others(schema, place, any_key, quote='"')


class GemmaWriter(ValueWriter):
    comma, colon = '","', '":"'
    _ANY_KEY = r"/[^\s:,{}\[\]<\x22\x27]([^\n:,{}\[\]<]*[^\s:,{}\[\]<])?/"

    def __init__(
        self, lark: LarkWriter, whole: Simplified, call_format: Gemma4, *, any_order: bool
    ) -> None:
        super().__init__(lark, whole, any_order=any_order)
        self._quote = lark.text(call_format.quote)
        self._strings = BareStrings(lark, call_format.quote, (",", "}", "]"))

    def _listed(self, values: Sequence[Any]) -> str:
        options = []
        if texts := [value for value in values if isinstance(value, str)]:
            options.append(f"{self._quote} {self._strings.listed(texts)}")
        if words := [json.dumps(v) for v in values if not isinstance(v, str | list | dict)]:
            options.append(self._lark.terminal(either(map(lark_literal, words))))
        for value in values:
            if isinstance(value, list):
                items = f" {self.comma} ".join(self._listed([item]) for item in value)
                options.append(f'"[" {items} "]"')
            elif isinstance(value, dict):
                members = (
                    f"{self._key(k)} {self.colon} {self._listed([v])}" for k, v in value.items()
                )
                options.append(f'"{{" {f" {self.comma} ".join(members)} "}}"')
        return either(options)

    def _string(self, schema: Schema, place: str) -> str:
        return (
            f"{self._quote} {bare_string(self._lark, self._strings, schema, self.lose_at(place))}"
        )

    def _key(self, key: str) -> str:
        if is_bare_key(key):
            return lark_literal(key)
        return f"{self._quote} {self._lark.terminal(lark_literal(key))} {self._quote}"

    def _other_keys(self, schema: Schema, place: str) -> Iterator[tuple[str, Simple]]:
        return self.others(schema, place, self._ANY_KEY)

    def _listed_keys(self, schema: Schema) -> list[str]:
        return sorted(schema["properties"], key=str.lower)  # As its template prints them.


def bare_string(
    lark: LarkWriter,
    strings: BareStrings,
    schema: Schema,
    lose: Callable[[str], None],
    also: Sequence[str] = (),
) -> str:
    """A string and its closing. `also` restricts how it starts."""
    if GRAMMAR in schema:
        grammar: RecursiveGrammar = schema[GRAMMAR]
        return f"{grammar.write(lark, str, strings.piece())} {strings.after_pieces()}"
    expressions = [*restrictions(schema, lose), *also]
    if schema.keys() <= {"type", "minLength"}:
        return strings.free(expressions)
    return strings.matching(expressions)
