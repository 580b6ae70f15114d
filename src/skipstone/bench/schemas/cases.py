"""A file of JSON Schemas with instances, and an independent validator of replies."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from skipstone.bench.harness.results import BenchError
from skipstone.datafiles.records import read_records
from skipstone.datafiles.text import DataFileError

PROMPT_CHARS = 1500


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
