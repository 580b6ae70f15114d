"""The grammar that makes a model's tool calls valid, in the model's own call format."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from skipstone.chat.formats.base import CallFormat
from skipstone.chat.formats.gemma_calls import Gemma4
from skipstone.chat.formats.json_calls import MistralArray
from skipstone.chat.formats.tagged_calls import TaggedFormat
from skipstone.chat.parser import ReplyFormat
from skipstone.errors import RequestError
from skipstone.frontend.constraints.arguments import GemmaWriter, TaggedWriter
from skipstone.frontend.constraints.lark import ANY, LarkWriter, either
from skipstone.frontend.constraints.schemas import SOMETIMES_REFUSED, Schema, close_object, relax
from skipstone.grammar.schema import constraint_error, plain_schema
from skipstone.grammar.source import grammar_source, lark_literal
from skipstone.loaded import LoadedModel
from skipstone.types import Constraint

_MAX_CACHED = 4096
# Why a schema cannot be enforced, or "", by its digest. An agent sends the same tools every turn.
_schema_errors: dict[bytes, str] = {}
# A reply may be a call or a JSON answer only while the lexer splits both at the same places.
_JSON_PIECE = re.compile(r'"(?:\\.|[^"\\])*"|[:,] |[{}]|[^"{}]+|"')


def tool_constraint(
    model: LoadedModel, reply_format: ReplyFormat, answer: Constraint | None
) -> tuple[Constraint, list[str]]:
    """The constraint, and warnings of what it does not enforce.

    `answer` is the request's own constraint, which applies to a reply that calls no tool.
    """
    call_format, tool_set = reply_format.call_format, reply_format.tool_set
    assert call_format is not None
    if answer and answer.json is None:
        raise RequestError(
            'Only a JSON schema can go with `tools`. Set `tool_choice` to "none", or leave '
            "`constraint` out.",
            "constraint",
        )
    schemas, warnings = {}, []
    for function in (tool["function"] for tool in tool_set.tools):
        if tool_set.named in (None, name := function["name"]):
            strict = function.get("strict", tool_set.required) is not False
            schemas[name], warning = _enforceable(model, call_format, function, strict=strict)
            warnings += warning
    if answer and (problem := _compile_error(model, answer)):
        raise RequestError(problem, "constraint")
    try:
        constraint = _CallGrammar(model, reply_format, schemas).constraint(answer)
    except RequestError as error:
        raise RequestError(str(error), "tools") from None
    return constraint, warnings


def _enforceable(
    model: LoadedModel, call_format: CallFormat, function: Schema, *, strict: bool
) -> tuple[Schema, list[str]]:
    """As much of the tool's schema as can be enforced, and a warning of any that cannot."""
    name = function["name"][:80]
    # A function takes no argument that it does not list, and a model that may add some often does.
    schema = close_object({"type": "object", **(function.get("parameters") or {"properties": {}})})
    if not (problem := _schema_error(model, call_format, schema)):
        return schema, []
    if strict:
        raise RequestError(
            f"The tool {name!r} is refused. {problem} With `strict` set to false, its calls are "
            "held to what can be enforced.",
            "tools",
        )
    rest, dropped = relax(schema)
    if dropped and not _schema_error(model, call_format, rest):
        kept_keywords: list[str] = []  # One unenforceable keyword must not relax the others.
        for keyword in sorted(SOMETIMES_REFUSED.intersection(dropped)):
            tighter, fewer = relax(schema, [*kept_keywords, keyword])
            if not _schema_error(model, call_format, tighter):
                rest, dropped, kept_keywords = tighter, fewer, [*kept_keywords, keyword]
        keywords = ", ".join(f"`{keyword}`" for keyword in dropped)
        return rest, [f"Calls of {name!r} are not held to {keywords}."]
    return {"type": "object"}, [f"Calls of {name!r} may have any arguments. {problem}"]


def _schema_error(model: LoadedModel, call_format: CallFormat, schema: Schema) -> str:
    if schema["type"] != "object":
        return 'The `type` of its `parameters` must be "object".'
    key = hashlib.sha256(json.dumps([type(call_format).__name__, schema]).encode()).digest()
    if (problem := _schema_errors.get(key)) is None:
        problem = _compile_error(model, Constraint(json=schema))
        if not problem and call_format.syntax != "json":
            problem = _arguments_error(model, call_format, schema)
        if len(_schema_errors) >= _MAX_CACHED:
            _schema_errors.clear()
        _schema_errors[key] = problem
    return problem


def _arguments_error(model: LoadedModel, call_format: CallFormat, schema: Schema) -> str:
    lark = _lark(model, call_format)
    try:
        grammar = lark.finish(f'"(" {_arguments(lark, call_format, schema, "a")} ")"')
    except RequestError as error:
        return str(error)
    return _compile_error(model, Constraint(grammar=grammar))


def _compile_error(model: LoadedModel, constraint: Constraint) -> str:
    try:
        model.compiler.compile(grammar_source(constraint))
    except RequestError as error:
        return str(error)
    return ""


def _lark(model: LoadedModel, call_format: CallFormat) -> LarkWriter:
    return LarkWriter(model.tokenizer, (call_format.opening, *call_format.markers))


def _arguments(lark: LarkWriter, call_format: CallFormat, schema: Schema, prefix: str) -> str:
    try:
        if isinstance(call_format, TaggedFormat):
            return TaggedWriter(lark, plain_schema(schema), call_format).arguments()
        if isinstance(call_format, Gemma4):
            return GemmaWriter(lark, plain_schema(schema), call_format, prefix).arguments()
    except RecursionError:
        raise constraint_error("The schema has too long a chain of `$ref`s. Shorten it.") from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        if isinstance(error, RequestError):
            raise
        # llguidance has accepted the schema, but it skips the parts that cannot matter to it.
        raise constraint_error(
            "A keyword of the schema has a value of the wrong type. Correct it."
        ) from None
    return lark.json(schema)


class _CallGrammar:
    def __init__(
        self, model: LoadedModel, reply_format: ReplyFormat, schemas: Mapping[str, Any]
    ) -> None:
        assert reply_format.call_format is not None
        self._format, self._call_format = reply_format, reply_format.call_format
        self._lark = _lark(model, self._call_format)
        self._arguments = {
            name: _arguments(self._lark, self._call_format, schema, f"a{at}")
            for at, (name, schema) in enumerate(schemas.items())
        }

    def constraint(self, answer: Constraint | None) -> Constraint:
        lark, call_format = self._lark, self._call_format
        if self._format.tool_set.required or answer:
            options = [self._calls()]
            if answer and not self._format.tool_set.required:
                options.append(lark.json(answer.json, answer.whitespace_pattern))
            # A model that has reasoned expects a blank line before it goes on.
            gap = r"/\n{1,2}/? " if self._format.reasoning else ""
            return Constraint(grammar=lark.finish(gap + either(options)))
        if call_format.bare:
            return Constraint(grammar=lark.finish(self._bare_or_text()))
        return Constraint(
            grammar=lark.finish(self._call(call_format.opening)), trigger=call_format.opening
        )

    def _calls(self) -> str:
        call, separator = self._call(), self._call_format.separator
        is_array = isinstance(self._call_format, MistralArray)
        if self._format.one_call or separator is None or is_array:
            return call
        return f"{call} ({self._lark.text(separator)} {call})*"

    def _call(self, written: str = "") -> str:
        """One call of any tool, without the prefix that is already `written`."""
        lark, call_format = self._lark, self._call_format
        if isinstance(call_format, MistralArray):  # Its calls share one marker and one list.
            item = self._any_tool(f"{call_format.opening}[", "}")
            more = "" if self._format.one_call else f'(", " {item})*'
            opening = lark.text(call_format.opening.removeprefix(written))
            return f'{opening} " "? "[" {item} {more} "]"'
        return self._any_tool(written, call_format.closing)

    def _any_tool(self, written: str, closing: str) -> str:
        lark, options = self._lark, []
        for name, arguments in self._arguments.items():
            begin = self._call_format.begin(name).removeprefix(written)
            pieces = _JSON_PIECE.findall(begin) if self._call_format.bare else [begin]
            options.append(f"{' '.join(map(lark.text, pieces))} {arguments} {lark.text(closing)}")
        return lark.rule(either(options))

    def _bare_or_text(self) -> str:
        """With no marker to wait for, a call opens where a reply starts by naming a tool."""
        lark, call_format = self._lark, self._call_format
        after_name = call_format.begin("?").partition("?")[2]
        separator = call_format.separator
        more = "" if separator is None else f"({lark.text(separator)} {self._call()})*"
        heads, options = [], []
        for name, arguments in self._arguments.items():
            head = call_format.begin(name).removesuffix(after_name[1:])
            heads.append(lark.terminal(rf"/[ \t\r\n]*/ {lark_literal(head)}"))
            rest = f"{lark.text(after_name[1:])} {arguments} {lark.text(call_format.closing)}"
            options.append(f"{heads[-1]} {rest} {'' if self._format.one_call else more}")
        text = lark.terminal(f"{ANY} & ~({either(heads)} {ANY})")
        marked = f"({lark.text(call_format.opening)} {self._calls()})?" if lark.shown_ids else ""
        return either([*options, f"{text} {marked}"])
