"""Checks that need a whole simplified schema, since its references may go round in circles."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain, combinations

from skipstone.grammar.simplify.keywords import type_of
from skipstone.grammar.simplify.result import Schema, Simple, Simplified
from skipstone.grammar.simplify.scalars import canonical, fits

_MAX_DEPTH = 3  # Of the property that tells two objects apart.
_MAX_OPTIONS = 300  # Each is compared with every other.
_MAX_COMPARISONS = 500_000  # For one whole schema. It bounds the time.


class Overlaps:
    """Compares the options of one schema's unions. Past its limit, any two may overlap."""

    def __init__(self, whole: Simplified) -> None:
        self._whole = whole
        self._comparisons_left = _MAX_COMPARISONS
        # By `id`: references lead to the same subschemas again and again, and `whole` keeps them.
        self._objects_differ: dict[tuple[int, int, int], bool] = {}
        self._listings: dict[int, frozenset[str]] = {}

    def are_disjoint(self, options: Sequence[Simple]) -> bool:
        """Whether it is plain that no value fits two options, which makes `oneOf` an `anyOf`."""
        leaves = [list(self._whole.options(option)) for option in options]
        if all("enum" in leaf for each in leaves for leaf in each):
            listed = ({v for leaf in each for v in self._listing(leaf)} for each in leaves)
            return max(Counter(v for values in listed for v in values).values(), default=1) == 1
        return sum(map(len, leaves)) <= _MAX_OPTIONS and all(
            self._differ(a, b, _MAX_DEPTH)
            for first, second in combinations(leaves, 2)
            for a in first
            for b in second
        )

    def _differ(self, a: Schema, b: Schema, depth: int) -> bool:
        if not (a and b):
            return False
        if "enum" in a and "enum" in b:
            return self._listing(a).isdisjoint(self._listing(b))
        if "enum" in a or "enum" in b:
            values, other = (a["enum"], b) if "enum" in a else (b["enum"], a)
            return self._spend(len(values)) and not any(
                _same_kind(type_of(value), other["type"])
                and (isinstance(value, dict | list) or fits(value, other))
                for value in values
            )
        if not _same_kind(a["type"], b["type"]):
            return True
        if a["type"] != "object" or not depth:
            return False
        if (key := (id(a), id(b), depth)) not in self._objects_differ:
            self._objects_differ[key] = self._differ_in_a_member(a, b, depth)
        return self._objects_differ[key]

    def _differ_in_a_member(self, a: Schema, b: Schema, depth: int) -> bool:
        for key in chain(a["required"], b["required"]):
            first, second = (list(self._whole.options(_member(each, key))) for each in (a, b))
            if not self._spend(max(len(first), len(second))):
                return False
            if len(first) * len(second) <= 16 and all(
                self._differ(x, y, depth - 1) for x in first for y in second
            ):
                return True
        return False

    def _listing(self, schema: Schema) -> frozenset[str]:
        if id(schema) not in self._listings:
            self._listings[id(schema)] = frozenset(map(canonical, schema["enum"]))
        return self._listings[id(schema)]

    def _spend(self, comparisons: int) -> bool:
        self._comparisons_left -= comparisons
        return self._comparisons_left >= 0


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
