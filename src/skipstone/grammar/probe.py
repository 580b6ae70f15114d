"""Asks llguidance whether it can compile a small part of a constraint. No vocabulary is needed."""

from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from skipstone.errors import RequestError
from skipstone.grammar.parsers import first_line
from skipstone.grammar.source import grammar_source
from skipstone.grammar.trial import compiles_safely, needs_trial
from skipstone.types import Constraint

UNSATISFIABLE = "Unsatisfiable"  # How llguidance starts the error for a schema that no value fits.
_MAX_MEMOIZED_CHARS = 1024


def problem(constraint: Constraint) -> str:
    """Why the constraint does not compile, or "" if it does."""
    try:
        document = grammar_source(constraint).document()
    except RequestError as error:
        return str(error)
    return (_validate_memoized if len(document) <= _MAX_MEMOIZED_CHARS else _validate)(document)


def schema_problem(schema: Any) -> str:
    return problem(Constraint(json=schema))


def matches(pattern: str, text: str) -> bool:
    """Whether the pattern finds a match in the text. Python's `re` could take for ever."""
    return not schema_problem({"type": "string", "pattern": pattern, "const": text})


def _validate(document: str) -> str:
    if needs_trial(document) and not compiles_safely(document):
        return "It takes too much time, memory or stack to compile."
    _, messages = LLMatcher.validate_grammar_with_warnings(document)
    return first_line(messages[0]) if messages else ""


_validate_memoized = lru_cache(4096)(_validate)
