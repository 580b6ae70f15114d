"""No constraint holds the engine up by forcing more text than a reply could have."""

import json

import pytest

from skipstone import Constraint, RequestError
from skipstone.engine.continuation import ContinuationTokenizer
from skipstone.grammar.lengths import MAX_FORCED, check_regex
from skipstone.grammar.source import grammar_source
from tests.engine.driver import compiler_for
from tests.grammar.pieces import PROMPT, driver

WORD = "a" * 2000
MANY = {"type": "array", "items": {"const": WORD}, "minItems": 2000}


def doubling(rule, joint=" "):
    return "".join(f"{rule}{n}: {rule}{n + 1}{joint}{rule}{n + 1}\n" for n in range(30))


def doubling_schema(required):
    def pair(n):
        half = {"$ref": f"#/$defs/d{n + 1}"}
        return {"type": "object", "properties": {"l": half, "r": half}, "required": required}

    return {"$ref": "#/$defs/d0", "$defs": {f"d{n}": pair(n) for n in range(30)} | {"d30": {}}}


@pytest.mark.parametrize(
    "fields",
    [
        {"regex": f"[xy]({WORD}){{2000}}"},
        {"grammar": f'start: /x|y/ A{{2000}}\nA: "{WORD}"'},
        {"grammar": f'start: "x" | "y" [a ~ 2000..3000]\na[capture="]"]: "{WORD}"'},
        {"grammar": "start: /x|y/ r0\n" + doubling("r") + 'r30: "a"'},
        {"grammar": "start: /x|y/ T0\n" + doubling("T") + "T30: /a/"},
        {"grammar": f'root ::= [xy] a{{2000}}\na ::= "{WORD}"'},
        {"grammar": f"start: /x|y/ %json {json.dumps(MANY)}"},
        {"grammar": f"start: /x|y/ a{{2000}}\na: %json {json.dumps({'const': WORD})}"},
        {"json": {"anyOf": [{"type": "null"}, MANY]}},
        {"json": {"properties": {"optional": MANY}}},
        {"json": {"type": "string", "pattern": "^[xy]a*$", "minLength": 10**7}},
        {"json": doubling_schema(["l", "r"])},
    ],
)
def test_a_part_that_demands_too_much_text_is_refused(fields):
    with pytest.raises(RequestError, match="more than 100,000 characters"):
        grammar_source(Constraint(**fields))


@pytest.mark.parametrize(
    "fields",
    [
        {"regex": "(a{0,9000}b){1,9000}"},
        {"grammar": "start: r0\n" + doubling("r", "? ") + 'r30: "a"'},
        {"grammar": "start: r0\n" + doubling("r", " | ") + 'r30: "(" start ")" | "a"'},
        {"grammar": 'start: "a{999999}" // a{999999}'},
        {"json": MANY | {"minItems": 1, "maxItems": 10**6}},
        {"json": {"properties": {"minLength": {"default": 10**6}}, "maxLength": 10**9}},
        {"json": doubling_schema(["l"])},
    ],
)
def test_a_part_that_only_allows_long_text_is_taken(fields):
    assert grammar_source(Constraint(**fields)).text


@pytest.mark.parametrize(
    ("pattern", "length"),
    [("", 0), ("ab|c", 1), (r"(?:ab\d){3,9}x?", 9), ("[(|{9}]+?(?P<n>a|bc){2}", 3), (r"\p{L}*", 0)],
)
def test_the_shortest_text_of_a_regex(pattern, length):
    assert check_regex(pattern) == length


@pytest.mark.parametrize("attribute", ["", "[capture]"])
def test_a_long_run_that_shows_only_in_a_reply_fails_it_without_being_spelt(monkeypatch, attribute):
    sizes, encode = [], ContinuationTokenizer.encode
    monkeypatch.setattr(
        ContinuationTokenizer, "encode", lambda self, d: sizes.append(len(d)) or encode(self, d)
    )
    compiler_for.cache_clear()
    # Each bracket that the model opens adds to what the dot forces.
    grammar = f'start: nest\nnest{attribute}: "(" nest A{{10}} | "."\nA: "{WORD}"'
    engine = driver("(" * 40 + ".")
    greedy = engine.add(PROMPT, constraint=Constraint(grammar=grammar))
    other = engine.add(PROMPT, max_tokens=60)
    engine.finish()
    compiler_for.cache_clear()
    assert "more than 100,000 characters" in engine.failures[greedy].message
    assert engine.result(other).text == "(" * 40 + "."
    assert max(sizes, default=0) <= 2 * MAX_FORCED
