"""A simple schema as a grammar for the formats that put each argument between tags."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from skipstone.chat.formats.tagged_calls import Glm47, TaggedFormat
from skipstone.frontend.constraints.bare import BareStrings
from skipstone.frontend.constraints.lark import LarkWriter, either
from skipstone.frontend.constraints.members import Member, Members, Punctuation
from skipstone.frontend.constraints.values import JsonWriter, bare_string
from skipstone.grammar.simplify.keywords import type_of
from skipstone.grammar.simplify.result import Loss, Schema, Simple, Simplified
from skipstone.grammar.source import lark_literal

_ANY_KEY = r"/[^\s<>]([^\n<>]*[^\s<>])?/"
# The texts that the parser may read as a value of each type, and not as a string.
_READ_AS = {
    **dict.fromkeys(("integer", "number"), r"\-?[0-9](?s:.*)"),
    "array": r"\[(?s:.*)",
    "object": r"\{(?s:.*)",
    "boolean": r"([tT]rue|[fF]alse)\s*",
    "null": r"(null|None)\s*",
}
_WORDS = {"null": ["null"], "boolean": ["true", "false"]}


def argument_types(whole: Simplified) -> Schema:
    """A schema from which the parser can type each argument, though the root be a union."""
    options: dict[str, list[Simple]] = {}
    for root in _roots(whole):
        for key, schema in root["properties"].items():
            options.setdefault(key, []).append(schema)
    return {"properties": {key: _types(whole, {"anyOf": each}) for key, each in options.items()}}


def _roots(whole: Simplified) -> Iterator[Schema]:
    """The objects that the arguments may be, each with its `properties`."""
    for option in whole.options(whole.root):
        if "enum" not in option:
            yield option
        for listed in option.get("enum", ()):
            properties = {key: {"enum": [value]} for key, value in listed.items()}
            yield {"properties": properties, "required": [*listed], "additionalProperties": False}


def _types(whole: Simplified, schema: Simple) -> Schema:
    options = list(whole.options(schema))
    if not all(options):
        return {}
    named = {type_of(value) for option in options for value in option.get("enum", ())}
    named.update(option["type"] for option in options if "type" in option)
    floats = any(isinstance(v, float) for option in options for v in option.get("enum", ()))
    return {"type": sorted(named | ({"number"} if floats else set()))}


class TaggedWriter:
    def __init__(
        self, lark: LarkWriter, whole: Simplified, call_format: TaggedFormat, *, any_order: bool
    ) -> None:
        self._lark = lark
        self._whole = whole
        self._any_order = any_order
        self._json = JsonWriter(lark, whole, any_order=any_order)
        self.losses = self._json.losses
        self._typed = argument_types(whole)["properties"]
        opening, self._closing = call_format.tags("\0")
        self._before_key, _, self._after_key = opening.partition("\0")
        followers = (self._before_key, call_format.closing.partition("\n")[0])
        self._strings = BareStrings(lark, self._closing, followers)
        # GLM-4.5 shares its format with GLM-4.7, but ends a line before each of its tags.
        self._gaps = ("", "\n") if isinstance(call_format, Glm47) else ("",)

    def arguments(self, closing: str) -> str:
        gap = self._strings.gap
        texts = (self._before_key, gap + self._before_key, closing, gap + closing)
        marks = Punctuation(*map(self._after_gap, texts))
        return either(self._object(root, marks) for root in _roots(self._whole))

    def _after_gap(self, text: str) -> str:
        return self._lark.rule(" | ".join(self._lark.text(gap + text) for gap in self._gaps))

    def _object(self, schema: Schema, marks: Punctuation) -> str:
        listed, required = [], set(schema["required"])
        for key, value in schema["properties"].items():
            if not (key and key.isprintable()) or self._after_key.partition("\n")[0][:2] in key:
                self.losses.append(Loss("properties", key))
            elif self._json.is_possible(value):
                types = self._typed[key].get("type", _READ_AS)
                expression = self._member(lark_literal(key), value, types, key)
                listed.append(Member(expression, key in required))
        # As free text, a key that another option of a union lists would hide that option.
        schema = schema | {"properties": self._typed}
        others = [
            self._member(keys, value, _READ_AS, "*")
            for keys, value in self._json.others(schema, "", _ANY_KEY)
        ]
        members = Members(listed, self._lark.rule(" | ".join(others)) if others else None, schema)
        return members.write(self._lark, marks, any_order=self._any_order)

    def _member(self, key: str, schema: Simple, types: Any, place: str) -> str:
        ended, tag, rest = self._after_key.partition("<arg_value>")
        opened = self._after_gap(tag + rest) if tag else ""
        value = self._lark.rule(self._value(list(self._whole.options(schema)), types, place))
        return f"{key} {self._lark.text(ended)} {opened} {value}"

    def _value(self, options: Sequence[Schema], types: Any, place: str) -> str:
        """`types` are those that the parser tries before it takes the text for a string."""
        if not all(options):
            return self._strings.free()  # However it is typed, it fits.
        lark, strings = self._lark, self._strings
        kinds = [o["type"] for o in options if _takes_any(o)]
        kinds += ["integer"] if "number" in kinds else []
        if "string" in kinds and "integer" in kinds and "number" not in types:
            kinds.append("number")
        # A string must not start like a value that the parser would find, unless any such fits.
        safe = set(kinds) if "string" in kinds else {"null", "boolean"}.intersection(kinds)
        misread = dict.fromkeys(_READ_AS[k] for k in types if k in _READ_AS and k not in safe)
        plain = [f"~/\\s*({'|'.join(misread)})/"] if misread else []
        words, found = [], []
        for option in options:
            if "enum" in option:
                words += [_unquoted(value) for value in option["enum"]]
            elif option["type"] == "string":
                found.append(bare_string(lark, strings, option, self._json.lose_at(place), plain))
            elif option["type"] in _WORDS:
                words += _WORDS[option["type"]]
            elif option["type"] not in safe:
                closing = lark.text(self._closing.rstrip())
                found.append(f"{self._json.option(option, place)} {closing}")
        return " | ".join([*found, strings.listed(words)] if words else found)


def _takes_any(option: Schema) -> bool:
    return option.keys() == {"type"}


def _unquoted(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
