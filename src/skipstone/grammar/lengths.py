"""Refuses a constraint whose shortest text, in any part, is longer than a reply should be.

llguidance computes all the text that a grammar forces, however long, before it returns, and the
engine waits for it. Forced text begins every completion, so a part forces no more than its shortest
text. These lengths are lower bounds; the parsers refuse a long run that they miss. The same walk
refuses an object that is too wide.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, TypeAlias
from urllib.parse import unquote

from skipstone.errors import RequestError

MAX_FORCED = 100_000
# Optional properties of one object. The parser follows all at once, and would fail in mid-reply.
MAX_ALTERNATIVES = 2000
_MAX_RECURSION = 100  # References and parts that are followed at once, well within Python's stack.

# A piece of text of that length, a repeat of the last piece, or punctuation.
_Part: TypeAlias = tuple[Literal["text", "times", "(", "|", ")"], int]
# These patterns never read a text twice, even one left unclosed: matching holds the GIL.
_COUNT = r"\{\s*+(?P<count>\d*+)[\d\s,]*+\}"
_REGEX_PART = re.compile(
    rf"\\[pPxuU]\{{\w*\}}|\\.|\[(?:\\.|[^\]\\])*+\]?|\(\?[\w<-]*+[:>]|{_COUNT}\??|[*+?]\??|.",
    re.DOTALL,
)
LARK_LITERAL = r'"(?P<string>(?:\\.|[^"\\\n])*+)"?|(?://|\#)[^\n]*|/(?P<regex>(?:\\.|[^/\\])++)/?'
_LARK_PART = re.compile(
    rf"(?:{LARK_LITERAL})[imslux]*|(?P<json>%json\s*)|{_COUNT}|~\s*(?P<tilde>\d+)(?:\.\.\d+)?"
    r"|^[ \t]*+[?!]?(?P<defined>[\w-]++)(?=[ \t]*[:\[])|(?P<name>[\w-]+)|\S",
    re.DOTALL | re.MULTILINE,
)
_OPERATORS: dict[str, _Part] = {
    "(": ("(", 0),
    "|": ("|", 0),
    ")": (")", 0),
    "?": ("times", 0),
    "*": ("times", 0),
    "+": ("times", 1),
}
_LARK_OPERATORS = {"[": "(", "]": ")?"} | {symbol: symbol for symbol in _OPERATORS}


def too_long() -> RequestError:
    return RequestError(
        f"The constraint demands more than {MAX_FORCED:,} characters of one part of the reply. "
        "Lower its repeats and minimums, or shorten its fixed texts.",
        "constraint",
    )


def check_regex(pattern: str) -> int:
    """Returns the length of the pattern's shortest match."""

    def part(found: re.Match[str]) -> _Part:
        if found["count"] is not None:
            return _repeat(found["count"])
        return _OPERATORS.get(found[0][0], ("text", 1))

    return _shortest(map(part, _REGEX_PART.finditer(pattern)))


def check_lark(text: str, check_json: Callable[[dict[str, Any]], int]) -> None:
    rules = _definitions(text, check_json)
    known: dict[str, int] = {}

    def measure(name: str, depth: int) -> int:
        if name not in known and name in rules and depth < _MAX_RECURSION:
            known[name] = 0  # For a rule that holds itself.
            known[name] = _shortest(
                ("text", measure(part, depth + 1)) if isinstance(part, str) else part
                for part in rules[name]
            )
        return known.get(name, 0)

    for name in rules:
        measure(name, 0)


def check_schema(schema: dict[str, Any]) -> int:
    """Returns a lower bound on the length of the schema's values."""
    known: dict[int, int] = {}

    def measure(node: Any, depth: int) -> int:
        if isinstance(node, dict) and id(node) not in known and depth < _MAX_RECURSION:
            known[id(node)] = 0
            known[id(node)] = _check_length(
                max(_lower_bounds(node, schema, lambda child: measure(child, depth + 1)), default=1)
            )
        return known.get(id(node), 1)

    return measure(schema, 0)


def resolve_ref(schema: dict[str, Any], reference: str) -> Any:
    """What a pointer into this schema names; None for any other kind of reference."""
    root, *steps = unquote(reference).split("/")
    target: Any = schema if root == "#" else None
    for step in steps:
        key = step.replace("~1", "/").replace("~0", "~")
        if isinstance(target, list) and key.isdecimal() and len(key) < 10:
            target = target[int(key)] if int(key) < len(target) else None
        else:
            target = target.get(key) if isinstance(target, dict) else None
    return target


def _lower_bounds(
    node: dict[str, Any], schema: dict[str, Any], measure: Callable[[Any], int]
) -> Iterator[int]:

    def get(key: str, kind: type) -> Any:
        return value if isinstance(value := node.get(key), kind) else kind()

    if reference := get("$ref", str):
        yield measure(resolve_ref(schema, reference))
    yield from map(measure, get("allOf", list))
    for key in ("anyOf", "oneOf"):
        yield min(map(measure, get(key, list)), default=0)
    values = [node["const"]] if "const" in node else get("enum", list)
    yield min((_check_length(len(str(value))) for value in values), default=0)
    yield max(get("minLength", int), check_regex(get("pattern", str)))
    first = [measure(item) for item in get("prefixItems", list) or get("items", list)]
    count, later = get("minItems", int), measure(node.get("items"))
    yield sum(first[: max(0, count)]) + max(0, count - len(first)) * later
    sizes = {key: len(str(key)) + measure(child) for key, child in get("properties", dict).items()}
    required = {key for key in get("required", list) if type(key) is str}
    if len(sizes.keys() - required) > MAX_ALTERNATIVES:
        raise RequestError(
            f"The schema has an object with more than {MAX_ALTERNATIVES:,} optional properties. "
            "Group them in smaller objects.",
            "constraint",
        )
    extra = measure(node.get("additionalProperties"))
    for child in get("patternProperties", dict).values():
        measure(child)
    yield sum(sizes.get(key, len(key) + extra) for key in required)


def _definitions(
    text: str, check_json: Callable[[dict[str, Any]], int]
) -> dict[str, list[_Part | str]]:
    """The parts of each rule and terminal, with references as names."""
    rules: dict[str, list[_Part | str]] = defaultdict(list)
    parts: list[_Part | str] = []
    at, heading = 0, False
    while found := _LARK_PART.search(text, at):
        at = found.end()
        if found["defined"]:
            parts, heading = rules[found["defined"]], True
            parts += [_OPERATORS["|"]] if parts else []  # A nested grammar may use the name again.
        elif heading:
            check_regex(found["regex"] or "")
            heading = found[0] != ":"
        elif found["json"]:
            try:
                schema, at = json.JSONDecoder().raw_decode(text, at)
            except (ValueError, RecursionError):
                break  # llguidance will say what is wrong.
            parts.append(("text", check_json(schema) if isinstance(schema, dict) else 1))
        elif found["string"] is not None:
            parts.append(("text", len(found["string"])))
        elif found["regex"]:
            parts.append(("text", check_regex(found["regex"])))
        elif found["count"] is not None or found["tilde"]:
            parts.append(_repeat(found["count"] or found["tilde"] or ""))
        elif found["name"]:
            parts.append(found["name"])
        else:
            parts += [_OPERATORS[symbol] for symbol in _LARK_OPERATORS.get(found[0], "")]
    return dict(rules)


def _repeat(digits: str) -> _Part:
    return "times", int(digits[:12] or 0)


def _shortest(parts: Iterable[_Part]) -> int:
    # For each open group: its finished alternatives, and the pieces of the one being read.
    groups: list[tuple[list[int], list[int]]] = [([], [])]

    def close() -> int:
        alternatives, pieces = groups.pop()
        return min([*alternatives, _check_length(sum(pieces))])

    for kind, value in parts:
        alternatives, pieces = groups[-1]
        if kind == "text":
            pieces.append(value)
        elif kind == "times" and pieces:
            pieces[-1] = _check_length(pieces[-1] * value)
        elif kind == "|":
            alternatives.append(_check_length(sum(pieces)))
            pieces.clear()
        elif kind == "(":
            groups.append(([], []))
        elif kind == ")" and len(groups) > 1:
            length = close()
            groups[-1][1].append(length)
    return close()


def _check_length(length: int) -> int:
    if length > MAX_FORCED:
        raise too_long()
    return length
