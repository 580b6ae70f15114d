"""Translates a `Constraint` into llguidance's grammar format."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from skipstone.engine.checks import MAX_STOP_CHARS
from skipstone.grammar.lengths import LARK_LITERAL, check_lark, check_regex, check_schema
from skipstone.grammar.schema import MAX_BYTES, constraint_error, plain_schema, too_large
from skipstone.types import Constraint

_KINDS = ("json", "regex", "choice", "grammar")
# Strings, comments and regexes are matched first, so that nothing inside them counts.
_LARK_PART = re.compile(
    LARK_LITERAL
    + r"""
    | \btemperature\s*=\s*(?P<temperature>[\d.]+(?:[eE][-+]?\d+)?)
    | (?P<attribute>[\[,]\s*(?:stop|suffix|max_tokens|capture|stop_capture)\b)
    """,
    re.VERBOSE | re.DOTALL,
)
_LARK_START = re.compile(r"^[ \t]*(?:%llguidance\b|[?!]?start[ \t]*[:\[])", re.MULTILINE)
# llguidance reports a temperature of 0 as none at all. The sampler takes this one as greedy too.
_GREEDY = "0.0000001"


class GrammarSource(NamedTuple):
    text: str  # One grammar, as a JSON object.
    interpreted: bool  # Whether it has attributes that only llguidance's interpreter honours.

    def document(self, prefix: str = "") -> str:
        """What llguidance compiles: the grammar, after a literal `prefix`."""
        if not prefix:
            return f'{{"grammars": [{self.text}]}}'
        outer = json.dumps({"lark_grammar": f"start: {lark_literal(prefix)} @reply"})
        return f'{{"grammars": [{outer}, {{"name": "reply", {self.text[1:]}]}}'


def grammar_source(constraint: Constraint) -> GrammarSource:
    kinds = [kind for kind in _KINDS if getattr(constraint, kind) is not None]
    if len(kinds) != 1:
        raise constraint_error(
            "A constraint needs exactly one of `json`, `regex`, `choice` and `grammar`, but has "
            f"{' and '.join(kinds) or 'none'}."
        )
    trigger, space = constraint.trigger, constraint.whitespace_pattern
    if trigger is not None and not 0 < len(_text("trigger", trigger)) <= MAX_STOP_CHARS:
        raise constraint_error(f"`trigger` must have from 1 to {MAX_STOP_CHARS} characters.")
    if space is not None and constraint.json is None:
        raise constraint_error("`whitespace_pattern` applies to `json` only. Leave it out.")
    interpreted = False
    grammar: dict[str, Any]
    if constraint.json is not None:
        grammar = {"json_schema": json_schema(constraint.json, space)}
    elif constraint.regex is not None:
        grammar = {"lark_grammar": _regex(_text("regex", constraint.regex))}
    elif constraint.choice is not None:
        grammar = {"lark_grammar": _choice(constraint.choice)}
    else:
        lark, interpreted = _lark(_text("grammar", constraint.grammar))
        grammar = {"lark_grammar": lark}
    try:
        text = json.dumps(grammar, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        size = len(text.encode())
    except (TypeError, ValueError) as error:
        raise constraint_error(
            f"The constraint holds something that JSON cannot: {error}."
        ) from None
    if size > MAX_BYTES:
        raise too_large()
    return GrammarSource(text, interpreted)


def _text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise constraint_error(f"`{name}` must be text, not {type(value).__name__}.")
    if len(value) > MAX_BYTES:
        raise too_large()
    try:
        value.encode()
    except UnicodeEncodeError:
        raise constraint_error(
            f"`{name}` has half of a surrogate pair. Send valid Unicode."
        ) from None
    return value


def lark_literal(text: str) -> str:
    """`text` as a Lark string literal."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def json_schema(given: Any, space: str | None = None) -> dict[str, Any]:
    """A schema for llguidance, alone or in a Lark grammar's `%json`."""
    # With only one way to write it, punctuation is forced, and no reply can loop on whitespace.
    options: dict[str, Any] = {"item_separator": ", ", "key_separator": ": "}
    if space is not None:
        check_regex(_text("whitespace_pattern", space))
        options = {"whitespace_pattern": space} if space else {}
    schema = plain_schema(given)
    check_schema(schema)
    # These replace any that the schema brings, which could switch keywords off.
    return schema | {"x-guidance": options | {"whitespace_flexible": False}}


def _regex(pattern: str) -> str:
    check_regex(pattern)
    # As in JSON Schema, and as people expect of a date or a price, \d is an ASCII digit.
    return f"start: /{regex_to_lark(pattern, 'd')}/" if pattern else 'start: ""'


def _choice(options: object) -> str:
    if isinstance(options, str | bytes) or not isinstance(options, Sequence) or not options:
        raise constraint_error("`choice` must be a list of at least one text.")
    left, literals = MAX_BYTES, []
    for option in options:
        literals.append(lark_literal(_text("choice", option)))
        if (left := left - len(literals[-1])) < 0:
            raise too_large()
    # One terminal, since a parser's row has room for only some thousands of alternatives.
    return f"start: CHOICE\nCHOICE: {' | '.join(literals)}"


def _lark(text: str) -> tuple[str, bool]:
    if not _LARK_START.search(text):
        try:
            text = gbnf_to_lark(text)
        except Exception as error:  # It raises nothing more specific.
            raise constraint_error(
                "The grammar has no `start` rule, as Lark would, and is not valid GBNF: "
                f"{str(error)[:300]}"
            ) from None
    check_lark(text, lambda schema: check_schema(plain_schema(schema)))
    interpreted = False

    def visit(part: re.Match[str]) -> str:
        nonlocal interpreted
        interpreted |= bool(part["temperature"] or part["attribute"])
        zero = part["temperature"] and not part["temperature"].strip("0.")
        return f"temperature={_GREEDY}" if zero else part[0]

    return _LARK_PART.sub(visit, text), interpreted
