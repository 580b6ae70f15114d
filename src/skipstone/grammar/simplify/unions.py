"""Checks that need a whole simplified schema, since its references may go round in circles."""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations

from skipstone.grammar.simplify.keywords import type_of
from skipstone.grammar.simplify.result import Schema, Simple, Simplified
from skipstone.grammar.simplify.scalars import canonical, fits

_MAX_DEPTH = 3  # Of the property that tells two objects apart.
_MAX_OPTIONS = 300  # Each is compared with every other.


def are_disjoint(whole: Simplified, options: Sequence[Simple]) -> bool:
    """Whether it is plain that no value fits two options, which makes `oneOf` an `anyOf`."""
    leaves = [list(whole.options(option)) for option in options]
    if all("enum" in leaf for each in leaves for leaf in each):
        listed = ({canonical(v) for leaf in each for v in leaf["enum"]} for each in leaves)
        return max(Counter(v for values in listed for v in values).values(), default=1) == 1
    return sum(map(len, leaves)) <= _MAX_OPTIONS and all(
        _differ(whole, a, b, _MAX_DEPTH)
        for first, second in combinations(leaves, 2)
        for a in first
        for b in second
    )


def _differ(whole: Simplified, a: Schema, b: Schema, depth: int) -> bool:
    if not (a and b):
        return False
    if "enum" in a and "enum" in b:
        return set(map(canonical, a["enum"])).isdisjoint(map(canonical, b["enum"]))
    if "enum" in a or "enum" in b:
        values, other = (a["enum"], b) if "enum" in a else (b["enum"], a)
        return not any(
            _same_kind(type_of(value), other["type"])
            and (isinstance(value, dict | list) or fits(value, other))
            for value in values
        )
    if not _same_kind(a["type"], b["type"]):
        return True
    if a["type"] != "object" or not depth:
        return False
    for key in (*a["required"], *b["required"]):
        first, second = (list(whole.options(_member(each, key))) for each in (a, b))
        if len(first) * len(second) <= 16 and all(
            _differ(whole, x, y, depth - 1) for x in first for y in second
        ):
            return True
    return False


def _same_kind(a: str, b: str) -> bool:
    return a == b or {a, b} == {"integer", "number"}


def _member(schema: Schema, key: str) -> Simple:
    others = {} if "patternProperties" in schema else schema["additionalProperties"]
    member: Simple = schema["properties"].get(key, others)
    return member


def endless(definitions: dict[str, Simple]) -> list[str]:
    """The definitions that no finite value fits, such as an object that must hold itself."""
    left = dict(definitions)

    def ends(schema: Simple) -> bool:
        if not schema:
            return schema is not False
        if "$ref" in schema:
            return schema["$ref"] not in left
        if "anyOf" in schema:
            return any(map(ends, schema["anyOf"]))
        needed = [schema["properties"][key] for key in schema.get("required", ())]
        if schema.get("minProperties", 0) > len(needed) and not schema["properties"]:
            others = [schema["additionalProperties"], *schema.get("patternProperties", {}).values()]
            needed.append({"anyOf": others})
        if count := schema.get("minItems"):
            needed += [*schema.get("prefixItems", ()), schema["items"]][:count]
        return all(map(ends, needed))

    before = None
    while before != len(left):  # Parts are defined before their wholes, so few rounds are needed.
        before = len(left)
        for reference in list(left):
            if ends(left[reference]):
                del left[reference]
    return list(left)
