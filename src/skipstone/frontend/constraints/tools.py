"""The grammar that makes a model's tool calls valid, in the model's own call format."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from skipstone.chat.formats.base import CallFormat, Schemas, to_json
from skipstone.chat.formats.harmony import Harmony
from skipstone.chat.formats.json_calls import Glm4, MistralArray
from skipstone.chat.parser import ReplyFormat
from skipstone.errors import RequestError
from skipstone.frontend.constraints.answers import compile_error
from skipstone.frontend.constraints.arguments import (
    Arguments,
    custom_arguments,
    fallback_arguments,
    function_arguments,
)
from skipstone.frontend.constraints.cache import remembered
from skipstone.frontend.constraints.harmony import harmony_reply
from skipstone.frontend.constraints.lark import ANY, LarkWriter, either
from skipstone.frontend.constraints.tagged import argument_types
from skipstone.grammar.schema import constraint_error, plain_schema
from skipstone.grammar.simplify.result import Schema
from skipstone.grammar.source import lark_literal
from skipstone.loaded import LoadedModel
from skipstone.types import Constraint

# A reply may be a call or a JSON answer only while the lexer splits both at the same places.
_JSON_PIECE = re.compile(r'"(?:\\.|[^"\\])*"|[:,] |[{}]|[^"{}]+|"')
# Llama also starts a call with other spacing, or with its type, and the parser reads those too.
_BEFORE_JSON_NAME = r'/\{ ("type" : "function" , )?"name" : /'.replace(" ", r"[ \t\r\n]*")


class ToolConstraint(NamedTuple):
    constraint: Constraint
    warnings: Sequence[str]  # Of what it does not enforce.
    schemas: Schemas  # From which the parser types bare values just as the grammar does.


def tool_constraint(
    model: LoadedModel,
    reply_format: ReplyFormat,
    answer: Constraint | None = None,
    salt: str | None = None,
) -> ToolConstraint:
    """`answer` is the request's own constraint, which applies to a reply that calls no tool."""
    if answer and answer.json is None:
        raise RequestError(
            'Only a JSON schema can go with `tools`. Set `tool_choice` to "none", or leave '
            "`constraint` out.",
            "constraint",
        )
    if answer:
        answer = model.compiler.compilable(answer, salt)
    tool_set = reply_format.tool_set
    key = [
        *(salt, type(reply_format.call_format).__name__, bool(reply_format.reasoning)),
        *(reply_format.one_call, tool_set._replace(custom=dict(tool_set.custom))),
        *(reply_format.starts_in_answer, reply_format.has_budget),
        answer and (plain_schema(answer.json), answer.whitespace_pattern),
    ]
    return remembered(model, key, lambda: _Tools(model, reply_format, answer, salt).constraint())


class _Tools:
    def __init__(
        self,
        model: LoadedModel,
        reply_format: ReplyFormat,
        answer: Constraint | None,
        salt: str | None,
    ) -> None:
        assert reply_format.call_format is not None
        self._model, self._answer, self._salt = model, answer, salt
        self._format, self._call_format = reply_format, reply_format.call_format
        self._custom = reply_format.tool_set.custom
        functions = (tool["function"] for tool in reply_format.tool_set.tools)
        named = reply_format.tool_set.named
        self._functions = {f["name"]: f for f in functions if named in (None, f["name"])}

    def constraint(self) -> ToolConstraint:
        tools = [self._arguments(function) for function in self._functions.values()]
        try:
            return self._compile(tools)
        except RequestError:  # Only now is it worth compiling each tool alone, to find which.
            checked = [self._checked(tool) for tool in tools]
        tools = [tool for tool, _ in checked]
        # If they are too large together, free the largest until the rest are likely to fit.
        sizes = {at: size for at, (tool, size) in enumerate(checked) if size and not tool.strict}
        by_size, left = sorted(sizes.items(), key=lambda item: item[1]), sum(sizes.values())
        while True:
            try:
                return self._compile(tools)
            except RequestError as error:
                if not by_size:
                    raise RequestError(str(error), "tools") from None
                reason = constraint_error("The tools' schemas are too large to enforce together.")
            goal = left * 3 // 4
            while by_size and left > goal:
                index, size = by_size.pop()
                tools[index], left = self._fallback(tools[index].name, reason), left - size

    def _arguments(self, function: Schema) -> Arguments:
        try:
            if (name := function["name"]) in self._custom:
                return custom_arguments(name, self._custom[name])
            return function_arguments(function, self._call_format)
        except RequestError as error:
            return self._fallback(name, error)

    def _fallback(self, name: str, error: RequestError) -> Arguments:
        return fallback_arguments(self._functions[name], error, custom=name in self._custom)

    def _checked(self, tool: Arguments) -> tuple[Arguments, int]:
        """The tool, or its fallback if it does not compile; and the size of its grammar."""
        lark = _lark(self._model, self._call_format)
        try:
            expression, _ = tool.write(lark, self._call_format, self._call_format.closing)
            grammar = lark.finish(f'"(" {expression}')
            if reason := compile_error(self._model, Constraint(grammar=grammar), self._salt):
                raise constraint_error(reason)
        except RequestError as error:
            return self._fallback(tool.name, error), 0
        return tool, len(grammar)

    def _compile(self, tools: Sequence[Arguments]) -> ToolConstraint:
        grammar = _CallGrammar(self._model, self._format, tools)
        constraint = grammar.constraint(self._answer)
        if reason := compile_error(self._model, constraint, self._salt):
            raise constraint_error(reason)
        schemas = dict(self._format.schemas)
        if self._call_format.syntax == "tagged":
            schemas |= {t.name: argument_types(t.simple) for t in tools if not t.fallback_warning}
        return ToolConstraint(constraint, grammar.warnings, schemas)


def _lark(model: LoadedModel, call_format: CallFormat) -> LarkWriter:
    return LarkWriter(model.tokenizer, (call_format.opening, *call_format.markers))


class _CallGrammar:
    def __init__(
        self, model: LoadedModel, reply_format: ReplyFormat, tools: Sequence[Arguments]
    ) -> None:
        assert reply_format.call_format is not None
        self._format, self._call_format = reply_format, reply_format.call_format
        self._lark = _lark(model, self._call_format)
        # The calls of a list share the end of their format's `closing`.
        closing = "}" if isinstance(self._call_format, MistralArray) else self._call_format.closing
        written = {tool.name: tool.write(self._lark, self._call_format, closing) for tool in tools}
        self._arguments = {name: expression for name, (expression, _) in written.items()}
        self.warnings = [warning for _, warning in written.values() if warning]

    def constraint(self, answer: Constraint | None) -> Constraint:
        lark, call_format = self._lark, self._call_format
        if isinstance(call_format, Harmony):
            reply = harmony_reply(lark, self._format, self._arguments, answer)
            return Constraint(grammar=lark.finish(reply))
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
            item = self._any_tool(f"{call_format.opening}[")
            more = "" if self._format.one_call else f'(", " {item})*'
            opening = lark.text(call_format.opening.removeprefix(written))
            return f'{opening} " "? "[" {item} {more} "]"'
        return self._any_tool(written)

    def _any_tool(self, written: str) -> str:
        lark, options = self._lark, []
        for name, arguments in self._arguments.items():
            begin = self._call_format.begin(name).removeprefix(written)
            pieces = _JSON_PIECE.findall(begin) if self._call_format.bare else [begin]
            options.append(f"{' '.join(map(lark.text, pieces))} {arguments}")
        return lark.rule(either(options))

    def _bare_or_text(self) -> str:
        """With no marker to wait for, a call opens where a reply starts by naming a tool."""
        lark, call_format = self._lark, self._call_format
        after_name = call_format.begin("?").partition("?")[2]
        separator = call_format.separator
        more = "" if separator is None else f"({lark.text(separator)} {self._call()})*"
        heads, options = [], []
        for name, arguments in self._arguments.items():
            if isinstance(call_format, Glm4):  # GLM-4-0414's template has a space after the name.
                spelt = rf'{lark_literal(name)} " "? "\n"'
            else:
                spelt = f"{_BEFORE_JSON_NAME} {lark_literal(to_json(name))}"
            heads.append(lark.terminal(rf"/[ \t\r\n]*/ {spelt}"))
            rest = f"{lark.text(after_name[1:])} {arguments}"
            options.append(f"{heads[-1]} {rest} {'' if self._format.one_call else more}")
        text = lark.terminal(f"{ANY} & ~({either(heads)} {ANY})")
        marked = f"({lark.text(call_format.opening)} {self._calls()})?" if lark.shown_ids else ""
        return either([*options, f"{text} {marked}"])
