"""Constraints on the command line, and their benchmark."""

import json
import re

import pytest

from skipstone.bench.schema_cases import Case

FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
CLOSED = FLAG | {"additionalProperties": False}


def test_generate_takes_each_kind_of_constraint(cli, tiny_model, tmp_path):
    (schema := tmp_path / "schema.json").write_text(json.dumps(CLOSED))
    (grammar := tmp_path / "digits.gbnf").write_text("root ::= [0-9] [0-9]")
    for flags, pattern in [
        (["--json-schema", schema, "--chat"], r'\{"ok": (true|false)\}'),
        (["--json-schema", json.dumps(CLOSED)], r'\{"ok": (true|false)\}'),
        (["--regex", "[ab]{3}"], "[ab]{3}"),
        (["--choice", "yes", "--choice", "no"], "yes|no"),
        (["--grammar", grammar], r"\d\d"),
    ]:
        status, out, _ = cli("generate", tiny_model, "--prompt", "An apple", *flags)
        assert status == 0
        assert re.fullmatch(pattern, out.removesuffix("\n"))


@pytest.mark.parametrize(("value", "words"), [("absent.json", "Cannot read"), ("{x", "not valid")])
def test_a_bad_schema_is_reported_before_the_model_loads(cli, tmp_path, value, words):
    status, _, err = cli("generate", tmp_path / "none", "--prompt", "a", "--json-schema", value)
    assert status
    assert words in err


def test_the_benchmark_counts_what_fails_and_says_why(cli, tiny_model, tmp_path):
    pair = {"properties": {"a": {"const": 1}, "b": {"const": 2}}, "additionalProperties": False}
    tests = [(True, {"a": 1, "b": 2}), (True, {"b": 2, "a": 1}), (False, {"a": 3})]
    tests.append((False, {"a": 1}))  # Mislabelled, so that the count has something to find.
    records = [
        {"id": "flag", "schema": CLOSED},
        {"id": "not", "schema": {"not": {}}},
        {"id": "long", "schema": {"type": "string", "minLength": 999}},
        {
            "id": "pair",
            "schema": pair | {"type": "object"},
            "tests": [{"valid": valid, "data": data} for valid, data in tests],
        },
    ]
    (file := tmp_path / "schemas.jsonl").write_text("\n".join(map(json.dumps, records)))
    command = ["bench", "schemas", tiny_model, "--schemas", file, "--max-tokens", 30]
    report = json.loads(cli(*command, "--json")[1])
    coverage, replies, speed = report["coverage"], report["replies"], report["speed"]
    assert list(coverage["refused"].values()) == [["not"]]
    assert coverage["valid_rejected"] == {"keys in another order than the schema's": ["pair"]}
    assert (coverage["valid_accepted"], coverage["invalid_accepted"]) == (1, ["pair"])
    assert (list(replies["unfinished"].values()), replies["invalid"]) == ([["long"]], {})
    assert [side["valid"] for side in speed["sides"].values()] == [2, 2]
    assert "Schemas compiled" in cli(*command, "--only", "flag")[1]


def test_the_judge_tells_a_wrong_reply_from_a_schema_that_it_cannot_read():
    flag, letters = Case("", CLOSED, []), Case("", {"pattern": r"\p{L}"}, [])
    verdicts = [flag.judge(text)[0] for text in ('{"ok": true}', '{"ok": 1}', '{"ok"')]
    assert verdicts == ["valid", "invalid", "invalid"]
    assert letters.judge('"a"')[0] == "unjudged"
