"""Merges `$ref`, `allOf`, `anyOf` and `oneOf` into the keywords beside them."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

from skipstone.grammar.schema import constraint_error, plain_schema
from skipstone.grammar.simplify import containers, scalars
from skipstone.grammar.simplify.keywords import MALFORMED, TYPES, allows_all, own_keywords, type_of
from skipstone.grammar.simplify.references import References
from skipstone.grammar.simplify.result import Loss, Schema, Simple, Simplified
from skipstone.grammar.simplify.unions import Overlaps, endless

_MAX_STEPS = 200_000  # Subschemas visited, counting each visit. It bounds the time.
_MAX_DEPTH = 80  # Of values within values, through references. It bounds the stack.
_MAX_COMBINATIONS = 256  # Of the options of several unions that apply to one value.
_UNENFORCED = ("if", "$dynamicRef", "$recursiveRef")
_NEVER: Schema = {"enum": []}
_NULL: Schema = {"type": "null"}


def simplify(given: Any, *, exact: bool, beside: Schema | None = None) -> Simplified:
    """The values that fit the schema, and `beside` too if there is one.

    If `exact`, each value that the result allows is valid, unless there are losses. If not, the
    result allows each value that the schema's author meant, even where the schema allows none.
    """
    schema = plain_schema(given, check_references=False)
    return _Simplifier(schema, exact=exact).run([schema, beside])


class _Union(NamedTuple):
    keyword: str
    options: list[Any]


class _Conjunction(NamedTuple):
    """What one value must fit: each part's own keywords, and an option of each union."""

    parts: dict[int, Schema]  # These two are keyed by `id`, since a schema may be met again.
    unions: dict[int, _Union]


class _Subschema(NamedTuple):
    source: Any  # Kept, so that no other object takes its `id`.
    part: Schema
    unions: list[_Union]
    included: list[Any]  # By `$ref` and `allOf`.


class _Simplifier:
    def __init__(self, root: Schema, *, exact: bool) -> None:
        self._references = References(root)
        self._exact = exact
        self._subschemas: dict[int, _Subschema] = {}
        self._built: dict[tuple[object, ...], Simple] = {}
        self._whole = Simplified(False, {}, [])
        self._places: dict[str, str] = {}  # Of each definition.
        self._one_ofs: list[tuple[list[Simple], str]] = []
        self._forgiving = False  # Whether a needed value that nothing fits is freed.
        self._steps = self._depth = 0

    def run(self, schemas: Sequence[Any]) -> Simplified:
        root = self.build(schemas, "")
        if root is False and not self._exact:
            self._forgiving = True
            root = self.build_needed(schemas, "")
        definitions = self._whole.definitions
        # Freeing the innermost may let the others end.
        while stuck := [each for each in endless(definitions) if definitions[each] is not False]:
            definitions[stuck[0]] = self._loosened(stuck[0])
            self.lose("$ref", self._places[stuck[0]])
            self.count(len(definitions))
        overlaps = Overlaps(self._whole)
        for options, place in self._one_ofs:
            self.count(len(options) ** 2 // 8)
            if not overlaps.are_disjoint(options):
                self.lose("oneOf", place)
        return Simplified(root, definitions, list(dict.fromkeys(self._whole.losses)))

    def build(self, schemas: Sequence[Any], place: str) -> Simple:
        forgiving, self._forgiving = self._forgiving, False
        built = self._build(self._gather(schemas, _Conjunction({}, {}), place), place)
        self._forgiving = forgiving
        return built

    def build_needed(self, schemas: Sequence[Any], place: str) -> Simple:
        built = self.build(schemas, place)
        if built is not False or not self._forgiving:
            return built
        conjunction = self._gather(schemas, _Conjunction({}, {}), place)
        if (built := self._build(conjunction, place)) is not False:
            return built
        # Keep the first parts that agree. zod's intersections of closed objects need this.
        kept: dict[int, Schema] = {}
        for key, part in conjunction.parts.items():
            if self._build(_Conjunction(kept | {key: part}, {}), place) is not False:
                kept[key] = part
            else:
                for keyword in ["required"] if part is _NEVER else part:
                    self.lose(keyword, place)
        for union in conjunction.unions.values():
            self.lose(union.keyword, place)
        return self._build(_Conjunction(kept, {}), place)

    def options(self, schema: Simple) -> list[Schema]:
        return list(self._whole.options(schema))

    def lose(self, keyword: str, place: str) -> None:
        self._whole.losses.append(Loss(keyword, place))

    def count(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise constraint_error("The schema combines too many subschemas. Make it smaller.")

    def _loosened(self, reference: str) -> Simple:
        schema = self._whole.definitions[reference]
        if not schema or "anyOf" in schema:
            return {}
        optional: Schema = {"required": []} if "required" in schema else {}
        return {k: v for k, v in schema.items() if not k.startswith("min")} | optional

    def _gather(self, schemas: Sequence[Any], start: _Conjunction, place: str) -> _Conjunction:
        """`start` and all that the schemas add to it. None stands for a keyword that is absent."""
        parts, unions, seen = dict(start.parts), dict(start.unions), set()
        pending = list(reversed(schemas))
        while pending:
            self.count(1)
            schema = pending.pop()
            if schema is False:
                parts[id(_NEVER)] = _NEVER
            elif isinstance(schema, dict) and id(schema) not in seen:
                seen.add(id(schema))
                read = self._read(schema)
                unions |= {id(union): union for union in read.unions}
                # Keys are written in the order in which the schema comes to them.
                first = next((k for k in schema if k in ("properties", "allOf", "$ref")), "")
                own_first = first == "properties"
                pending += reversed([read, *read.included] if own_first else [*read.included, read])
            elif isinstance(schema, _Subschema):
                parts |= {id(schema.part): schema.part} if schema.part else {}
            elif not isinstance(schema, dict | bool | None):
                self.lose("type", place)  # Such as `"port": "string"`.
        return _Conjunction(parts, unions)

    def _read(self, schema: Schema) -> _Subschema:
        if (read := self._subschemas.get(id(schema))) is not None:
            return read
        part = own_keywords(schema)
        included = list(part.pop("allOf", ()))
        if "$ref" in schema:
            target = self._references.target(schema)
            if isinstance(target, dict | bool):
                included.insert(0, target)
            else:
                part[MALFORMED] = [*part.get(MALFORMED, ()), "$ref"]
        unions = [_Union(key, part.pop(key)) for key in ("anyOf", "oneOf") if key in part]
        read = self._subschemas[id(schema)] = _Subschema(schema, part, unions, included)
        if "unevaluatedProperties" in part:
            self._close_unevaluated(read)
        # OpenAPI's keyword means nothing to a validator, to which null would be invalid.
        if schema.get("nullable") is True and not self._exact:
            rest: Schema = {}
            self._subschemas[id(rest)] = read._replace(source=rest)
            read = _Subschema(schema, {}, [_Union("anyOf", [rest, _NULL])], [])
            self._subschemas[id(schema)] = read
        return read

    def _close_unevaluated(self, read: _Subschema) -> None:
        """It is `additionalProperties`, where the keys that it spares are always the same."""
        inner = self._gather([read.source], _Conjunction({}, {}), "")
        others = [part for part in inner.parts.values() if part is not read.part]
        varying = {"if", "patternProperties", "dependentSchemas", "unevaluatedProperties"}
        if inner.unions or read.part.keys() & {"if", "dependentSchemas"}:
            return
        if any(part.keys() & varying for part in others):
            return
        rest = read.part.pop("unevaluatedProperties")
        if not any("additionalProperties" in part for part in inner.parts.values()):
            spared = {key: True for part in others for key in part.get("properties", ())}
            read.part["properties"] = spared | read.part.get("properties", {})
            read.part["additionalProperties"] = rest

    def _build(self, conjunction: _Conjunction, place: str) -> Simple:
        parts = list(conjunction.parts.values())
        key = (self._forgiving, *conjunction.parts, *conjunction.unions)
        if key in self._built:
            return self._built[key]
        if self._depth >= _MAX_DEPTH:
            self.lose("$ref", place)
            return {}
        if conjunction.unions:
            return self._define(key, place, lambda: self._distribute(conjunction, place))
        for part in parts:
            for keyword in [*part.get(MALFORMED, ()), *(k for k in _UNENFORCED if k in part)]:
                self.lose(keyword, place)
        if all(part.keys() <= {MALFORMED, *_UNENFORCED} for part in parts):
            return {}
        types, excluded = self._allowed(parts, place)
        if listings := [listing for part in parts for listing in scalars.listings(part)]:
            values = [
                value
                for text, value in listings[0].items()
                if text not in excluded and all(text in listing for listing in listings)
            ]
            return self._listed([v for v in values if type_of(v) in types], parts, place)
        if any(type_of(value) in types for value in excluded.values()):
            self.lose("not", place)
        if "number" in types:
            types.remove("integer")
        if len(types) == 1 and types[0] not in ("object", "array"):
            return self._typed(types[0], parts, place)
        if len(types) == 1:
            return self._define(key, place, lambda: self._typed(types[0], parts, place))
        return self._define(
            key, place, lambda: _any_of([self._typed(kind, parts, place) for kind in types])
        )

    def _define(self, key: tuple[object, ...], place: str, build: Callable[[], Simple]) -> Simple:
        """Name a schema before it is built, so that it can refer to itself."""
        reference, losses = f"#/$defs/{len(self._places)}", self._whole.losses
        self._built[key], self._places[reference] = {"$ref": reference}, place
        self._whole.definitions[reference] = {}
        self._depth += 1
        before, built = len(losses), build()
        self._depth -= 1
        del self._whole.definitions[reference]
        self._whole.definitions[reference] = built  # Now after its parts.
        if built is False:
            self._built[key] = False
            # Its parts may be used again elsewhere, but a loss of its own no longer matters.
            losses[before:] = [loss for loss in losses[before:] if loss.place != place]
        return self._built[key]

    def _distribute(self, conjunction: _Conjunction, place: str) -> Simple:
        (_, union), *later = conjunction.unions.items()
        while later and _combinations([union, *(u for _, u in later)]) > _MAX_COMBINATIONS:
            self.lose(later.pop()[1].keyword, place)
        rest = _Conjunction(conjunction.parts, dict(later))
        # An option that nothing fits is dropped, and not freed.
        forgiving, self._forgiving = self._forgiving, False
        options = [self._build(self._gather([o], rest, place), place) for o in union.options]
        self._forgiving = forgiving
        if union.keyword == "oneOf":
            self._one_ofs.append((options, place))
        return _any_of(options)

    def _allowed(self, parts: Sequence[Schema], place: str) -> tuple[list[str], dict[str, Any]]:
        """The types that all the parts allow, and the values that a `not` forbids."""
        types = [kind for kind in TYPES if all(kind in part.get("type", TYPES) for part in parts)]
        excluded: dict[str, Any] = {}
        for negated in (part["not"] for part in parts if part.get("not", False) is not False):
            keywords = {} if negated is True or "$ref" in negated else own_keywords(negated)
            if allows_all(negated):
                types = []
            elif keywords.keys() in ({"enum"}, {"const"}):
                excluded |= next(scalars.listings(keywords))
            elif keywords.keys() == {"type"} and (
                "number" in keywords["type"] or "integer" not in keywords["type"]
            ):
                types = [kind for kind in types if kind not in keywords["type"]]
            else:
                self.lose("not", place)
        return types, excluded

    def _listed(self, values: Sequence[Any], parts: Sequence[Schema], place: str) -> Simple:
        kept, scalar_schemas = [], {}
        for kind in dict.fromkeys(map(type_of, values)):
            if kind in containers.UNENFORCED:
                own = containers.OBJECT_KEYWORDS if kind == "object" else containers.ARRAY_KEYWORDS
                self._lose_any((*own, *containers.UNENFORCED[kind]), parts, place)
            else:
                scalar_schemas[kind] = self._typed(kind, parts, place)
        for value in values:
            scalar = scalar_schemas.get(type_of(value), {"type": "any"})
            self.count(1 if scalar and len(scalar) == 1 else 10)
            kept += [value] if scalars.fits(value, scalar) else []
        return {"enum": kept} if kept else False

    def _typed(self, kind: str, parts: Sequence[Schema], place: str) -> Simple:
        def lose(keyword: str) -> None:
            self.lose(keyword, place)

        self.count(5)
        self._lose_any(containers.UNENFORCED.get(kind, ()), parts, place)
        match kind:
            case "object":
                return containers.object_(self, parts, place)
            case "array":
                return containers.array(self, parts, place)
            case "string":
                return scalars.string(parts, lose)
            case "integer" | "number":
                return scalars.number(kind, parts, lose, exact=self._exact)
        return {"type": kind}

    def _lose_any(self, keywords: Sequence[str], parts: Sequence[Schema], place: str) -> None:
        for keyword in keywords:
            if any(keyword in part for part in parts):
                self.lose(keyword, place)


def _combinations(unions: Sequence[_Union]) -> int:
    return prod(len(union.options) for union in unions)


def _any_of(options: Sequence[Simple]) -> Simple:
    possible = [option for option in options if option is not False]
    return {"anyOf": possible} if possible else False
