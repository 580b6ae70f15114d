"""A file of JSON Schemas with instances, and an independent validator of replies."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from skipstone.bench.harness.results import BenchError
from skipstone.datafiles.records import read_records
from skipstone.datafiles.text import DataFileError

PROMPT_CHARS = 1500
_JSON_PART = re.compile(r'"(?:\\.|[^"\\])*"(?P<key>: )?|(?P<number>-?\d[\d.eE+-]*)|\w+|, |.')


@dataclass(frozen=True)
class SchemaCase:
    id: str
    schema: Any
    instances: list[tuple[bool, str]]  # Whether each is valid, and its text.

    @property
    def messages(self) -> list[dict[str, str]]:
        schema = json.dumps(self.schema)[:PROMPT_CHARS]
        ask = f"Here is a JSON Schema:\n{schema}\nWrite one short, realistic example that fits it."
        return [{"role": "user", "content": ask}]

    def validate(self, text: str) -> tuple[Literal["valid", "invalid", "unjudged"], str]:
        """Whether `jsonschema` accepts a reply, and if not, why."""
        try:
            import jsonschema
            import referencing
        except ModuleNotFoundError:
            raise BenchError("Judging replies needs jsonschema: pip install jsonschema.") from None
        kind = jsonschema.validators.validator_for(self.schema, jsonschema.Draft202012Validator)
        try:
            # With an empty registry it never fetches a reference.
            kind(self.schema, registry=referencing.Registry()).validate(json.loads(text))
        except jsonschema.ValidationError as error:
            return "invalid", f"`{error.validator}`: {error.message[:120]}"
        except json.JSONDecodeError as error:
            return "invalid", f"not JSON: {error}"
        except Exception as error:  # Such as a pattern that Python's `re` cannot read.
            return "unjudged", str(error)[:120]
        return "valid", ""


def read_cases(file: Path, prefix: str = "") -> list[SchemaCase]:
    """Each line has a `schema`, and may have an `id` and `tests`, each with `valid` and `data`."""
    cases = []
    for line, record in read_records(file, ("schema",), lambda _: False):
        try:
            cases.append(_parse_case(record, line))
        except (AttributeError, KeyError, TypeError, ValueError):
            hint = 'write a record as {"schema": {...}, "tests": [{"valid": true, "data": ...}]}.'
            raise DataFileError.at(file, line, hint) from None
    if not (chosen := [case for case in cases if case.id.startswith(prefix)]):
        which = f" whose id starts with {prefix!r}" if cases else ""
        raise DataFileError(f"{file} has no schema{which}.")
    return chosen


def _parse_case(record: Any, line: int) -> SchemaCase:
    schema, tests = record["schema"], record.get("tests") or ()
    if isinstance(schema, str):  # A CSV cell, or a data set's column, holds the schema as text.
        schema = json.loads(schema)
    # The text "false" would count as valid.
    if not isinstance(schema, dict | bool) or any(t["valid"] not in (True, False) for t in tests):
        raise TypeError
    instances = [(bool(t["valid"]), json.dumps(t["data"], ensure_ascii=False)) for t in tests]
    return SchemaCase(str(record.get("id", line)), schema, instances)


def rejection_reason(text: str, accepted_chars: int) -> str:
    """Classify a valid instance by what stands where the grammar stopped accepting it."""
    part = next((p for p in _JSON_PART.finditer(text) if p.end() > accepted_chars), None)
    if part is None or part["key"] or part[0] in ("}", ", "):
        return "keys in another order than the schema's"
    if part["number"]:
        return "a number spelt another way, such as 1.0 for an integer"
    return "a string that breaks its format or is escaped" if part[0][0] == '"' else "another value"


def unfinished_reason(text: str) -> str:
    # All digits count as one, so that counting upwards is a repeat too.
    plain = re.sub(r"\d", "0", text)
    return "the model repeats itself" if plain.count(plain[-24:]) > 2 else "the reply is that long"
