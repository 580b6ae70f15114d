"""The constraint that holds a model to its tools, in its own format for calls."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from skipstone.chat.formats.base import CallFormat
from skipstone.chat.formats.gemma_calls import Gemma4
from skipstone.chat.formats.json_calls import MistralArray
from skipstone.chat.formats.tagged_calls import TaggedFormat
from skipstone.chat.parser import ReplyShape
from skipstone.errors import RequestError
from skipstone.grammar.schema import plain_schema, refuse
from skipstone.grammar.source import quoted, source_of
from skipstone.loaded import LoadedModel
from skipstone.server.constraints.bare_values import GemmaWriter, TaggedWriter
from skipstone.server.constraints.fields import Guide
from skipstone.server.constraints.lark import ANY, Lark, either
from skipstone.server.constraints.schemas import SOMETIMES_REFUSED, closed, loosened
from skipstone.server.http.wire import Json
from skipstone.types import Constraint

_REMEMBERED = 4096
# Why a schema cannot be enforced, or "", by its digest. An agent sends the same tools every turn.
_faults: dict[bytes, str] = {}
# A call and a JSON answer can both be open only while the lexer cuts them in the same places.
_JSON_PIECE = re.compile(r'"(?:\\.|[^"\\])*"|[:,] |[{}]|[^"{}]+|"')


def call_guide(model: LoadedModel, shape: ReplyShape, answer: Guide | None) -> Guide:
    """`answer` is the form of a reply that calls nothing, if the request gives one."""
    form, offer = shape.calls, shape.offer
    assert form is not None
    if answer and answer.constraint.json is None:
        raise RequestError(
            f'Only a JSON schema can go with `tools`. Set `tool_choice` to "none", or leave '
            f"`{answer.field}` out.",
            answer.field,
        )
    schemas, warnings = {}, []
    for function in (tool["function"] for tool in offer.tools):
        if offer.named in (None, name := function["name"]):
            strict = function.get("strict", offer.required) is not False
            schemas[name], warning = _enforceable(model, form, function, strict=strict)
            warnings += warning
    if answer and (fault := _compile_fault(model, answer.constraint)):
        raise RequestError(fault, answer.field)
    try:
        constraint = _Calls(_lark(model, form), form, shape, schemas).constraint(answer)
    except RequestError as error:
        raise RequestError(str(error), "tools") from None
    return Guide(constraint, "tools", warnings=tuple(warnings))


def _enforceable(
    model: LoadedModel, form: CallFormat, function: Json, *, strict: bool
) -> tuple[Json, list[str]]:
    """As much of the tool's schema as can be enforced, and a warning of any that cannot."""
    name = function["name"][:80]
    # A function takes no argument that it does not list, and a model that may add some often does.
    schema = closed({"type": "object", **(function.get("parameters") or {"properties": {}})})
    if not (fault := _fault(model, form, schema)):
        return schema, []
    if strict:
        raise RequestError(
            f"The tool {name!r} is refused. {fault} With `strict` set to false, its calls are held "
            "to what can be enforced.",
            "tools",
        )
    rest, dropped = loosened(schema)
    if dropped and not _fault(model, form, rest):
        spared: list[str] = []  # A set in one argument is no reason to free a date in another.
        for keyword in sorted(SOMETIMES_REFUSED.intersection(dropped)):
            tighter, fewer = loosened(schema, [*spared, keyword])
            if not _fault(model, form, tighter):
                rest, dropped, spared = tighter, fewer, [*spared, keyword]
        keywords = ", ".join(f"`{keyword}`" for keyword in dropped)
        return rest, [f"Calls of {name!r} are not held to {keywords}."]
    return {"type": "object"}, [f"Calls of {name!r} may have any arguments. {fault}"]


def _fault(model: LoadedModel, form: CallFormat, schema: Json) -> str:
    if schema["type"] != "object":
        return 'The `type` of its `parameters` must be "object".'
    key = hashlib.sha256(json.dumps([type(form).__name__, schema]).encode()).digest()
    if (fault := _faults.get(key)) is None:
        fault = _compile_fault(model, Constraint(json=schema))
        if not fault and form.syntax != "json":
            fault = _bare_fault(model, form, schema)
        if len(_faults) >= _REMEMBERED:
            _faults.clear()
        _faults[key] = fault
    return fault


def _bare_fault(model: LoadedModel, form: CallFormat, schema: Json) -> str:
    lark = _lark(model, form)
    try:
        grammar = lark.finish(f'"(" {_arguments(lark, form, schema, "a")} ")"')
    except RequestError as error:
        return str(error)
    return _compile_fault(model, Constraint(grammar=grammar))


def _compile_fault(model: LoadedModel, constraint: Constraint) -> str:
    try:
        model.compiler.compile(source_of(constraint))
    except RequestError as error:
        return str(error)
    return ""


def _lark(model: LoadedModel, form: CallFormat) -> Lark:
    return Lark(model.tokenizer, (form.opening, *form.markers))


def _arguments(lark: Lark, form: CallFormat, schema: Json, prefix: str) -> str:
    try:
        if isinstance(form, TaggedFormat):
            return TaggedWriter(lark, plain_schema(schema), form).arguments()
        if isinstance(form, Gemma4):
            return GemmaWriter(lark, plain_schema(schema), form, prefix).arguments()
    except RecursionError:
        raise refuse("The schema has too long a chain of `$ref`s. Shorten it.") from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        if isinstance(error, RequestError):
            raise
        # llguidance has accepted the schema, but it skips the parts that cannot matter to it.
        raise refuse("A keyword of the schema has a value of the wrong type. Correct it.") from None
    return lark.json(schema)


class _Calls:
    def __init__(
        self, lark: Lark, form: CallFormat, shape: ReplyShape, schemas: Mapping[str, Any]
    ) -> None:
        self._lark = lark
        self._form = form
        self._shape = shape
        self._arguments = {
            name: _arguments(lark, form, schema, f"a{at}")
            for at, (name, schema) in enumerate(schemas.items())
        }

    def constraint(self, answer: Guide | None) -> Constraint:
        lark, form = self._lark, self._form
        if self._shape.offer.required or answer:
            options = [self._calls()]
            if answer and not self._shape.offer.required:
                given = answer.constraint
                options.append(lark.json(given.json, given.whitespace_pattern))
            # A model that has reasoned expects a blank line before it goes on.
            gap = r"/\n{1,2}/? " if self._shape.reasoning else ""
            return Constraint(grammar=lark.finish(gap + either(options)))
        if form.bare:
            return Constraint(grammar=lark.finish(self._bare_or_text()))
        return Constraint(grammar=lark.finish(self._call(form.opening)), trigger=form.opening)

    def _calls(self) -> str:
        call, separator = self._call(), self._form.separator
        if self._shape.one_call or separator is None or isinstance(self._form, MistralArray):
            return call
        return f"{call} ({self._lark.text(separator)} {call})*"

    def _call(self, written: str = "") -> str:
        """One call of any tool, less the start that is `written` already."""
        lark, form = self._lark, self._form
        if isinstance(form, MistralArray):  # Its calls share one marker and one list.
            item = self._any(f"{form.opening}[", "}")
            more = "" if self._shape.one_call else f'(", " {item})*'
            return f'{lark.text(form.opening.removeprefix(written))} " "? "[" {item} {more} "]"'
        return self._any(written, form.closing)

    def _any(self, written: str, closing: str) -> str:
        lark, options = self._lark, []
        for name, arguments in self._arguments.items():
            begin = self._form.begin(name).removeprefix(written)
            pieces = _JSON_PIECE.findall(begin) if self._form.bare else [begin]
            options.append(f"{' '.join(map(lark.text, pieces))} {arguments} {lark.text(closing)}")
        return lark.rule(either(options))

    def _bare_or_text(self) -> str:
        """With no marker to wait for, a call opens where a reply starts by naming a tool."""
        lark, form = self._lark, self._form
        after_name = form.begin("?").partition("?")[2]
        more = "" if form.separator is None else f"({lark.text(form.separator)} {self._call()})*"
        heads, options = [], []
        for name, arguments in self._arguments.items():
            head = form.begin(name).removesuffix(after_name[1:])
            heads.append(lark.terminal(rf"/[ \t\r\n]*/ {quoted(head)}"))
            rest = f"{lark.text(after_name[1:])} {arguments} {lark.text(form.closing)}"
            options.append(f"{heads[-1]} {rest} {'' if self._shape.one_call else more}")
        text = lark.terminal(f"{ANY} & ~({either(heads)} {ANY})")
        marked = f"({lark.text(form.opening)} {self._calls()})?" if lark.shown_ids else ""
        return either([*options, f"{text} {marked}"])
