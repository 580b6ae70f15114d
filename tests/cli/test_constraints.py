"""Constraints on the command line."""

import json
import re

import pytest

FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
CLOSED = FLAG | {"additionalProperties": False}


def test_generate_takes_each_kind_of_constraint(cli, tiny_model, tmp_path):
    (schema := tmp_path / "schema.json").write_text(json.dumps(CLOSED), encoding="utf-16")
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
