"""Schemas as generators write them: what is rewritten, what is lost, and that nothing else is."""

import datetime
import decimal
import enum
import json
import pathlib
import random
from typing import Literal

import jsonschema
import pydantic
import pytest

from skipstone import Constraint, RequestError
from skipstone.grammar.compiler import GrammarCompiler
from skipstone.grammar.probe import schema_problem
from skipstone.grammar.simplify import unions
from skipstone.grammar.simplify.simplifier import simplify
from tests.fake_backend import END
from tests.grammar.pieces import PIECES, WIDTH, run
from tests.grammar.test_compiling import closed

COMPILER = GrammarCompiler(PIECES, WIDTH, frozenset([END]))
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def accepts(simple, value):
    read = COMPILER.reader(Constraint(json=simple.standalone(simple.root)))
    return read(json.dumps(value, ensure_ascii=False)) is None


def tagged(kind):
    return {"type": "object", "properties": {"kind": {"const": kind}}, "required": ["kind"]}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "object", "propertyNames": STRING}, {"a": 1}, 1),
        ({"propertyNames": {"enum": ["a"]}, "additionalProperties": INTEGER}, {"a": 1}, {"b": 1}),
        ({"propertyNames": {"pattern": "^x"}}, {"xa": 1}, {"a": 1}),
        (STRING | {"maxLength": 2.0}, "ab", "abc"),
        (STRING | {"maxLength": 2**53 - 1, "minLength": "1"}, "a", ""),
        (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, 2**63 - 1, 0.5),
        (INTEGER | {"minimum": 0, "maximum": 2**64 - 1, "format": "uint64"}, 2**64 - 1, -1),
        ({"type": "number", "maximum": 1.7976931348623157e308}, 1.5, "a"),
        ({"minimum": 1, "exclusiveMinimum": True}, 2, 1),
        ({"type": "STRING", "nullable": True, "enum": ["a"]}, None, "b"),
        ({"anyOf": [{"not": {}}, STRING]}, "a", 1),
        ({"not": {"type": "null"}}, 1, None),
        ({"enum": ["a", "bb", 1], "maxLength": 1, "not": {"const": 1}}, "a", "bb"),
        ({"items": [STRING], "additionalItems": False, "uniqueItems": False}, ["a"], ["a", "b"]),
        ({"properties": {"a": STRING | {"required": True}}}, {"a": ""}, {}),
        ({"oneOf": [tagged("a"), tagged("b")]}, {"kind": "b"}, {"kind": "c"}),
        (
            {"allOf": [tagged("a")], "unevaluatedProperties": False},
            {"kind": "a"},
            {"kind": "a", "b": 1},
        ),
        ({"if": STRING, "dependencies": {}, "$schema": "nonsense", "type": "int"}, 1, "a"),
        ({"properties": {"a": STRING, "b": {"$ref": "#/properties/a"}}}, {"b": ""}, {"b": 1}),
        ({"$ref": "#n", "$defs": {"a": INTEGER | {"$anchor": "n"}}}, 1, "a"),
        ({"$ref": "n.json", "definitions": {"a": INTEGER | {"$id": "n.json"}}}, 1, "a"),
        ({"properties": {"up": {"$ref": "#", "type": "object"}}}, {"up": {"up": {}}}, {"up": 1}),
        (STRING | {"pattern": r"^\<[^[\]]{\é$"}, "<a{é", "<[{é"),
        (STRING | {"format": "cuid", "pattern": "^c"}, "ca", "a"),
        (STRING | {"format": "base64"}, "YQ==", "YQ"),
        ({"properties": {"a": INTEGER | {"minimum": 2, "maximum": 1}}}, {}, {"a": 1}),
    ],
    ids=lambda value: json.dumps(value)[:40],
)
def test_what_has_an_equivalent_is_enforced_with_no_loss(schema, good, bad):
    simple = simplify(schema, exact=False)
    assert (simple.losses, accepts(simple, good), accepts(simple, bad)) == ([], True, False)


@pytest.mark.parametrize(
    ("schema", "lost", "good", "bad"),
    [
        (STRING | {"pattern": "^(?!-)[a-z-]+$", "maxLength": 2}, ["pattern"], "-1", "abc"),
        (STRING | {"format": "tide", "pattern": ""}, ["format"], "a", 1),
        ({"oneOf": [INTEGER, {"type": "number"}]}, ["oneOf"], 1, "a"),
        ({"$ref": "https://example.com/a.json", "type": "string"}, ["$ref"], "a", 1),
        ({"type": "text", "maxLength": 1}, ["type"], "a", "ab"),
        (INTEGER | {"multipleOf": 1e-12, "minimum": 1}, ["multipleOf"], 1, 0),
        ({"patternProperties": {"(?=a)": STRING}} | closed(), ["patternProperties"], {"a": 1}, 1),
        ({"enum": []}, ["enum"], 1, ...),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_loss_frees_only_its_own_keyword_at_its_own_place(schema, lost, good, bad):
    simple = simplify(closed(a=schema, b=STRING | {"pattern": "^b$"}), exact=False)
    assert simple.losses == [(keyword, "a") for keyword in lost]
    assert accepts(simple, {"a": good, "b": "b"})
    assert not accepts(simple, {"a": good, "b": "c"})
    assert bad is ... or not accepts(simple, {"a": bad, "b": "b"})


def test_an_object_that_must_hold_itself_may_end():
    simple = simplify(closed(next={"$ref": "#"}), exact=False)
    assert simple.losses == [("$ref", "")]
    assert accepts(simple, {"next": {}})


def test_an_intersection_of_closed_objects_keeps_each_one_s_types():
    simple = simplify({"allOf": [closed(a=STRING), closed(b=INTEGER)]}, exact=False)
    assert simple.losses
    assert accepts(simple, {"a": "", "b": 1})
    assert not accepts(simple, {"a": 1, "b": 1})
    assert not accepts(simple, {"a": "", "b": ""})


def test_pydantic_s_types_lose_only_what_no_grammar_can_check():
    class Leaf(pydantic.BaseModel):
        kind: Literal["leaf"]

    class Branch(pydantic.BaseModel):
        kind: Literal["branch"]
        child: "Leaf | Branch" = pydantic.Field(discriminator="kind")

    class Everything(pydantic.BaseModel):
        tags: set[str]
        path: pathlib.Path
        id: pydantic.UUID4
        data: bytes
        counts: dict[enum.StrEnum("Fruit", ["fig", "pear"]), int]
        pair: tuple[int, str]
        when: datetime.datetime
        wait: datetime.timedelta
        url: pydantic.HttpUrl
        secret: pydantic.SecretStr
        tree: Branch
        price: decimal.Decimal

    expected = [("uniqueItems", "tags")]
    if schema_problem(STRING | {"format": "uri"}):  # llguidance 1.5 lacks this format.
        expected.append(("format", "url"))
    losses = simplify(Everything, exact=False).losses
    assert [loss for loss in losses if loss != ("pattern", "price")] == expected


def test_an_exact_constraint_takes_the_rewrites_and_nothing_else():
    bounded = INTEGER | {"minimum": 1, "maximum": 2**63 - 1}
    schema = closed(a=STRING | {"maxLength": 2.0}, b=bounded) | {"propertyNames": STRING}
    read = COMPILER.reader(Constraint(json=schema))
    assert read('{"a": "ab", "b": 7}') is None
    assert read(f'{{"a": "ab", "b": {2**63}}}') is not None
    with pytest.raises(RequestError):
        COMPILER.reader(Constraint(json=schema | {"not": {"required": ["c"]}}))


@pytest.mark.parametrize("count", [510, pytest.param(2000, marks=pytest.mark.slow)])
def test_a_wide_object_works_or_is_refused_at_once(count):
    def wide(count):
        properties = {f"p{n}": {"type": "null"} for n in range(count)}
        return Constraint(json=closed() | {"properties": properties})

    text = json.dumps({"p0": None, f"p{count - 1}": None})
    assert run(text, constraint=wide(count)).text == text
    with pytest.raises(RequestError, match="2,000 optional properties"):
        COMPILER.reader(wide(2001))


VALUES = [None, True, 0, 1, 2.5, "", "a", "ab", [], [1], ["a", 1], {}, {"a": 1}, {"b": "a"}]
VALUES += [{"a": "a", "b": 1}, {"a": {"a": 1}}, [[1]]]


def random_schema(rng, depth):
    def child():
        return (
            random_schema(rng, depth - 1) if depth else rng.choice([True, False, STRING, INTEGER])
        )

    makers = {
        "type": lambda: rng.sample(["null", "integer", "number", "string", "array", "object"], 3),
        "enum": lambda: rng.sample(VALUES, 5),
        **dict.fromkeys(("minimum", "maxLength", "minItems", "maxItems"), lambda: rng.randrange(3)),
        **dict.fromkeys(("minProperties", "maxProperties"), lambda: rng.randrange(3)),
        **dict.fromkeys(("items", "additionalProperties", "not", "propertyNames"), child),
        **dict.fromkeys(("anyOf", "oneOf", "allOf", "prefixItems"), lambda: [child(), child()]),
        "unevaluatedProperties": child,
        "properties": lambda: {"a": rng.choice([child(), {"$ref": "#"}])},
        "patternProperties": lambda: {rng.choice(["^a", "b"]): child()},
        "required": lambda: [rng.choice("ab")],
        "pattern": lambda: "^a",
    }
    return {keyword: makers[keyword]() for keyword in rng.sample(list(makers), rng.randrange(1, 4))}


def test_a_validator_agrees_with_random_schemas_where_nothing_is_lost():
    rng, lossless = random.Random(0), 0
    for _ in range(200):
        schema = random_schema(rng, 2)
        simple = simplify(schema, exact=True)
        lossless += not simple.losses
        before = jsonschema.Draft202012Validator(schema)
        after = jsonschema.Draft202012Validator(simple.standalone(simple.root))
        for value in VALUES:
            if before.is_valid(value) or not simple.losses:
                assert after.is_valid(value) == before.is_valid(value), (schema, value)
    assert lossless > 60


def test_a_one_of_compares_each_pair_of_shared_subschemas_once(monkeypatch):
    def level(value):
        keys = [f"k{number}" for number in range(20)]
        return {"type": "object", "properties": dict.fromkeys(keys, value), "required": keys}

    definitions = {"inner": level(STRING), "outer": level({"$ref": "#/$defs/inner"})}
    shared = level({"$ref": "#/$defs/outer"})
    options = [{"allOf": [shared, tagged(kind)]} for kind in "ab"]
    schema = {"$defs": definitions, "oneOf": options}
    monkeypatch.setattr(unions, "_MAX_COMPARISONS", 200)
    assert simplify(schema, exact=True).losses == []
    monkeypatch.setattr(unions, "_MAX_COMPARISONS", 20)
    assert simplify(schema, exact=True).losses == [("oneOf", "")]


def test_matching_keys_against_patterns_counts_towards_the_limit():
    schema = {
        "properties": {f"k{number}": True for number in range(2000)},
        "allOf": [{"patternProperties": {"^x": True}} for _ in range(10)],
    }
    schema["allOf"][0]["patternProperties"] = {f"^p{number}$": True for number in range(100)}
    with pytest.raises(RequestError, match="too many subschemas"):
        simplify(schema, exact=False)
