"""One tool's arguments as a grammar, with as much of its schema as can be enforced."""

from typing import NamedTuple

from skipstone.chat.formats.base import CallFormat
from skipstone.chat.formats.gemma_calls import Gemma4
from skipstone.chat.formats.tagged_calls import TaggedFormat
from skipstone.chat.tools import CUSTOM_INPUT, InputGrammar
from skipstone.errors import RequestError
from skipstone.frontend.constraints.custom import read_grammar
from skipstone.frontend.constraints.lark import LarkWriter
from skipstone.frontend.constraints.schemas import close_object
from skipstone.frontend.constraints.tagged import TaggedWriter
from skipstone.frontend.constraints.values import GRAMMAR, GemmaWriter, JsonWriter
from skipstone.grammar.probe import schema_problem
from skipstone.grammar.schema import constraint_error
from skipstone.grammar.simplify.result import Loss, Schema, Simplified, describe
from skipstone.grammar.simplify.simplifier import simplify

_OBJECT = {"type": "object"}


class Arguments(NamedTuple):
    """What a tool's calls are held to."""

    name: str
    strict: bool
    simple: Simplified
    as_sent: Schema | None = None  # For llguidance to compile itself, in place of `simple`.
    fallback_warning: str = ""

    def write(self, lark: LarkWriter, call_format: CallFormat, closing: str) -> tuple[str, str]:
        """An expression for the arguments and `closing`; and a warning, or ""."""
        if self.as_sent is not None:
            return f"{lark.json(self.as_sent)} {lark.text(closing)}", ""
        writer: TaggedWriter | GemmaWriter | JsonWriter
        if isinstance(call_format, TaggedFormat):
            writer = TaggedWriter(lark, self.simple, call_format, any_order=not self.strict)
        elif isinstance(call_format, Gemma4):
            writer = GemmaWriter(lark, self.simple, call_format, any_order=not self.strict)
        else:
            writer = JsonWriter(lark, self.simple, any_order=not self.strict)
        try:
            expression = writer.arguments(closing)
        except RecursionError:
            raise constraint_error("The schema has too long a chain of `$ref`s.") from None
        if not (losses := [*self.simple.losses, *writer.losses]):
            return expression, self.fallback_warning
        if self.strict:
            raise _unenforced(losses)
        return expression, f"Calls of {self.name[:80]!r} are not held to {describe(losses)}."


def function_arguments(function: Schema, call_format: CallFormat) -> Arguments:
    name, strict = function["name"], bool(function.get("strict"))
    # A function takes no argument that it does not list, and a model that may add some often does.
    schema = close_object(dict(function.get("parameters") or {"properties": {}}))
    simple = simplify(schema, exact=strict, beside=_OBJECT)
    if simple.root is False or Loss("type", "") in simple.losses:
        raise constraint_error('Its `parameters` must have the `type` "object", and allow one.')
    if not (strict and simple.losses):
        return Arguments(name, strict, simple)
    # llguidance enforces a little more in JSON. But it counts a key twice if it is written twice.
    doubtful = any(loss.keyword in ("minProperties", "$ref") for loss in simple.losses)
    if doubtful or call_format.syntax != "json" or schema_problem(schema | _OBJECT):
        raise _unenforced(simple.losses)
    return Arguments(name, strict, simple, as_sent=schema | _OBJECT)


def custom_arguments(name: str, grammar: InputGrammar | None) -> Arguments:
    text: Schema = {"type": "string"}
    if grammar and isinstance(read := read_grammar(grammar), str):
        text["pattern"] = read
        if problem := schema_problem(text):
            raise constraint_error(problem)
    elif grammar:
        text[GRAMMAR] = read
    closed = {"required": [CUSTOM_INPUT], "additionalProperties": False}
    root = _OBJECT | {"properties": {CUSTOM_INPUT: text}} | closed
    return Arguments(name, False, Simplified(root, {}, []))


def fallback_arguments(function: Schema, error: RequestError, *, custom: bool) -> Arguments:
    """For a tool of which nothing more can be enforced."""
    name = function["name"]
    if function.get("strict"):
        raise RequestError(
            f"The tool {name[:80]!r} is refused. {error} With `strict` set to false, its calls are "
            "held to what can be enforced.",
            "tools",
        )
    if custom:
        warning = f"The input of {name[:80]!r} is not held to its grammar. {error}"
        return custom_arguments(name, None)._replace(fallback_warning=warning)
    warning = f"Calls of {name[:80]!r} may have any arguments. {error}"
    return Arguments(name, False, simplify(_OBJECT, exact=False), fallback_warning=warning)


def _unenforced(losses: list[Loss]) -> RequestError:
    return constraint_error(
        f"The schema uses {describe(losses)}, which cannot be enforced. Remove it, and check "
        "afterwards."
    )
