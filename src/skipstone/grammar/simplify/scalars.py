"""Strings, numbers and lists of values, with as many of their keywords as llguidance takes."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from skipstone.grammar.patterns import from_ecmascript
from skipstone.grammar.probe import UNSATISFIABLE, schema_problem
from skipstone.grammar.simplify.keywords import BOUNDS, type_of
from skipstone.grammar.simplify.result import Schema, Simple

Lose = Callable[[str], None]  # Records that a keyword is not enforced.

# llguidance reads a bound as a float, and then as a 64-bit integer.
_MAX_BOUND = 9 * 10**18
_HEX = "[0-9a-fA-F]"
_BASE64 = "^(?:{0}{{4}})*(?:{0}{{2}}{1}|{0}{{3}}{2})?$"
_FORMAT_PATTERNS = {
    **{
        f"uuid{n}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$"
        for n in range(1, 9)
    },
    **dict.fromkeys(("base64", "byte"), _BASE64.format("[A-Za-z0-9+/]", "==", "=")),
    "base64url": _BASE64.format("[A-Za-z0-9_-]", "(?:==)?", "=?"),
}
_FORMAT_NAMES = {"guid": "uuid", "url": "uri"}
# Formats that any string has. Those of numbers appear on strings that may be numbers too.
_FREE_FORMATS = frozenset(
    {"", "binary", "password", "path", "file-path", "directory-path", "text", "textarea", "string"}
    | {"markdown", "html", "enum", "int32", "int64", "uint32", "uint64", "float", "double"}
)


def tightest(parts: Sequence[Schema], *keywords: str) -> Schema:
    """For each of these minimums and maximums that any part has, the one that implies the rest."""
    return {
        keyword: (min if "max" in keyword.lower() else max)(values)
        for keyword in keywords
        if (values := [part[keyword] for part in parts if keyword in part])
    }


def enforceable(base: Schema, extras: Sequence[tuple[str, Schema]], lose: Lose) -> Simple:
    """`base` with each of the extras that compiles. An extra is named by its keyword."""
    whole = _with(base, *(extra for _, extra in extras))
    if not extras or not schema_problem(whole):
        return whole
    for keyword, extra in extras:
        problem = schema_problem(tighter := _with(base, extra))
        if problem.startswith(UNSATISFIABLE):
            return False
        if problem:
            lose(keyword)
        else:
            base = tighter
    return base


def _with(schema: Schema, *extras: Schema) -> Schema:
    for extra in extras:
        if "pattern" in extra or not schema.keys().isdisjoint(extra):
            schema = schema | {"allOf": [*schema.get("allOf", ()), extra]}
        else:
            schema = schema | extra
    return schema


def string(parts: Sequence[Schema], lose: Lose) -> Simple:
    lengths = tightest(parts, "minLength", "maxLength").items()
    extras = [(keyword, {keyword: length}) for keyword, length in lengths]
    for part in parts:
        if pattern := part.get("pattern"):
            extras.append(("pattern", {"pattern": from_ecmascript(pattern)}))
    for part in parts:
        name = part.get("format", "")
        if name in _FORMAT_PATTERNS:
            extras.append(("format", {"pattern": _FORMAT_PATTERNS[name]}))
        elif name not in _FREE_FORMATS:
            extra = {"format": _FORMAT_NAMES.get(name, name)}
            # zod has dozens of its own, such as `cuid`, and defines each by a pattern beside it.
            if not (part.get("pattern") and schema_problem(extra)):
                extras.append(("format", extra))
    return enforceable({"type": "string"}, extras, lose)


def number(kind: str, parts: Sequence[Schema], lose: Lose, *, exact: bool) -> Simple:
    """A bound near the limits of 64 bits is moved in if `exact`, and otherwise left out."""
    extras = []
    for keyword, bound in tightest(parts, *BOUNDS).items():
        sign = 1 if "max" in keyword.lower() else -1
        if sign * bound <= _MAX_BOUND:
            extras.append((keyword, {keyword: bound}))
        elif exact:
            extras.append((keyword, {keyword: sign * _MAX_BOUND}))
    steps = dict.fromkeys(part["multipleOf"] for part in parts if "multipleOf" in part)
    extras += [("multipleOf", {"multipleOf": step}) for step in steps]
    return enforceable({"type": kind}, extras, lose)


def canonical(value: Any) -> str:
    """Equal for values that JSON Schema counts as equal, unlike Python's `1 == True`."""
    return json.dumps(int(value) if type_of(value) == "integer" else value, sort_keys=True)


def listings(schema: Schema) -> Iterator[dict[str, Any]]:
    """The values of its `enum` and of its `const`, each by its canonical text."""
    if "enum" in schema:
        yield {canonical(value): value for value in schema["enum"]}
    if "const" in schema:
        yield {canonical(schema["const"]): schema["const"]}


def fits(value: Any, scalar: Simple) -> bool:
    """Whether a value of the right type meets a scalar's other keywords."""
    if scalar is False:
        return False
    return len(scalar) == 1 or not schema_problem(scalar | {"const": value})
