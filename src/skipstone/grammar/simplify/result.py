"""A simplified schema, and the keywords that it does not enforce."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

Schema: TypeAlias = dict[str, Any]
Simple: TypeAlias = Schema | Literal[False]

_MAX_PLACES = 6  # That a warning names for one keyword.
_MAX_PLACE_CHARS = 80


class Loss(NamedTuple):
    keyword: str
    place: str  # Of the value that it is about, such as `stops[].port`. Empty for the whole.


class Simplified(NamedTuple):
    root: Simple
    definitions: dict[str, Simple]  # By `$ref`.
    losses: list[Loss]

    def options(self, schema: Simple) -> Iterator[Schema]:
        """The schema as a union of schemas, none of them a reference or a union."""
        pending, seen = [schema], set()
        while pending:
            if (option := pending.pop()) is False:
                continue
            if "anyOf" in option:
                pending += reversed(option["anyOf"])
            elif "$ref" not in option:
                yield option
            elif option["$ref"] not in seen:
                seen.add(option["$ref"])
                pending.append(self.definitions[option["$ref"]])

    def standalone(self, schema: Simple) -> Schema:
        """A part of this schema as a JSON Schema of its own, with the definitions that it uses."""
        used: dict[str, Simple] = {}
        pending = [schema]
        while pending:
            part = pending.pop()
            pending += children(part)
            if part and "$ref" in part and (name := part["$ref"].rpartition("/")[2]) not in used:
                used[name] = self.definitions[part["$ref"]]
                pending.append(used[name])
        whole = {"anyOf": [False]} if schema is False else schema
        return whole | {"$defs": used} if used else whole


def children(schema: Simple) -> list[Simple]:
    if not schema:
        return []
    return [
        *schema.get("anyOf", ()),
        *schema.get("prefixItems", ()),
        *schema.get("properties", {}).values(),
        *schema.get("patternProperties", {}).values(),
        *(schema[key] for key in ("items", "additionalProperties") if key in schema),
    ]


def member_place(place: str, key: str) -> str:
    return f"{place}.{key}" if place else key


def describe(losses: Iterable[Loss]) -> str:
    """Such as "`pattern` (at slug, owner.name), `uniqueItems` (at tags)"."""
    places: dict[str, dict[str, None]] = defaultdict(dict)
    for keyword, place in losses:
        places[keyword][place[-_MAX_PLACE_CHARS:]] = None

    def one(keyword: str) -> str:
        named = [place or "the top level" for place in places[keyword]]
        more = f" and {len(named) - _MAX_PLACES} more" if len(named) > _MAX_PLACES else ""
        where = f" (at {', '.join(named[:_MAX_PLACES])}{more})"
        return f"`{keyword}`{where if any(places[keyword]) else ''}"

    return ", ".join(map(one, sorted(places)))
