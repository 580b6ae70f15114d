"""A reply's JSON Schema, for a request that prefers a part of it enforced to a refusal."""

import json
from dataclasses import replace

from skipstone.errors import RequestError
from skipstone.frontend.constraints.cache import remembered
from skipstone.grammar.schema import plain_schema
from skipstone.grammar.simplify.result import describe
from skipstone.grammar.simplify.simplifier import simplify
from skipstone.grammar.source import grammar_source
from skipstone.loaded import LoadedModel
from skipstone.types import Constraint


def relax_answer(
    model: LoadedModel, constraint: Constraint, salt: str | None
) -> tuple[Constraint, list[str]]:
    """A constraint that compiles, and warnings. What is no schema at all is a RequestError."""
    schema = plain_schema(constraint.json, check_references=False)
    constraint = replace(constraint, json=schema)
    key = [salt, schema, constraint.whitespace_pattern, constraint.trigger]
    return remembered(model, key, lambda: _relax(model, constraint, salt))


def compile_error(model: LoadedModel, constraint: Constraint, salt: str | None) -> str:
    try:
        model.compiler.compile(grammar_source(constraint), salt=salt)
    except RequestError as error:
        return str(error)
    return ""


def _relax(
    model: LoadedModel, constraint: Constraint, salt: str | None
) -> tuple[Constraint, list[str]]:
    # llguidance compiles a `nullable` value, but never lets it be null.
    nullable = '"nullable": true' in json.dumps(constraint.json, default=repr)
    if not nullable and not compile_error(model, constraint, salt):
        return constraint, []
    try:
        simple = simplify(constraint.json, exact=False)
        relaxed = replace(constraint, json=simple.standalone(simple.root))
        problem = compile_error(model, relaxed, salt)
    except RequestError as error:
        problem = str(error)
    if problem:
        return replace(constraint, json={}), [f"The reply may be any JSON. {problem}"]
    return relaxed, [f"The reply is not held to {describe(simple.losses)}."] * bool(simple.losses)
