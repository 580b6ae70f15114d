"""Structural tags: constrained spans between markers in free text, in xgrammar's two formats."""

from typing import Any

import msgspec

from skipstone.datafiles.json_limits import check_json_limits
from skipstone.errors import RequestError
from skipstone.frontend.constraints.lark import ANY, LarkWriter, either, regex, without
from skipstone.grammar.schema import MAX_BYTES, constraint_error, too_large
from skipstone.grammar.source import lark_literal
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import Constraint


class _Format(msgspec.Struct, tag_field="type", forbid_unknown_fields=True):
    pass


class _ConstString(_Format, tag="const_string"):
    value: str


class _JsonSchema(_Format, tag="json_schema"):
    json_schema: dict[str, Any] | bool


class _Regex(_Format, tag="regex"):
    pattern: str


class _AnyText(_Format, tag="any_text"):
    pass


class _Concatenation(_Format, tag="sequence"):
    elements: "list[_Any]"


class _Or(_Format, tag="or"):
    elements: "list[_Any]"


class _Tag(_Format, tag="tag"):
    begin: str
    content: "_Any"
    end: str


class _Tags(_Format, kw_only=True):
    tags: list[_Tag]
    at_least_one: bool = False
    stop_after_first: bool = False


class _Triggered(_Tags, tag="triggered_tags"):
    triggers: list[str]


class _Separated(_Tags, tag="tags_with_separator"):
    separator: str


_Any = (
    _ConstString
    | _JsonSchema
    | _Regex
    | _AnyText
    | _Concatenation
    | _Or
    | _Tag
    | _Triggered
    | _Separated
)


class _Structure(msgspec.Struct):
    begin: str
    schema: dict[str, Any] | bool
    end: str


class _Document(msgspec.Struct):
    format: _Any | None = None
    structures: list[_Structure] | None = None
    triggers: list[str] | None = None


def tag_constraint(given: Any, tokenizer: Tokenizer) -> tuple[Constraint, frozenset[int]]:
    """The constraint, and the special tokens that it spells out."""
    form = _read(given)
    lark = LarkWriter(tokenizer, _markers(form))
    grammar = lark.finish(_expression(lark, form, last=True))
    return Constraint(grammar=grammar), lark.shown_ids


def _read(given: Any) -> _Any:
    try:
        if isinstance(given, str):
            check_json_limits(given.encode())
            given = msgspec.json.decode(given)
        if len(msgspec.json.encode(given)) > MAX_BYTES:
            raise too_large()
        document = msgspec.convert(given, _Document)
    except msgspec.DecodeError as error:
        raise constraint_error(
            f"The structural tag cannot be enforced. {str(error)[:300]}."
        ) from None
    if document.format is not None:
        return document.format
    if document.structures is None or document.triggers is None:
        raise constraint_error("A structural tag needs a `format`, or `structures` and `triggers`.")
    tags = [_Tag(each.begin, _JsonSchema(each.schema), each.end) for each in document.structures]
    return _Triggered(document.triggers, tags=tags)


def _markers(form: _Any) -> list[str]:
    if isinstance(form, _Tag):
        return [form.begin, form.end, *_markers(form.content)]
    parts = getattr(form, "elements", getattr(form, "tags", []))
    own = [getattr(form, name, "") for name in ("value", "separator")]
    return own + [marker for part in parts for marker in _markers(part)]


def _expression(lark: LarkWriter, form: _Any, *, last: bool) -> str:
    """Free text would swallow whatever followed it, so it must be `last`, or fill a tag."""
    if getattr(form, "elements", getattr(form, "tags", None)) == []:
        raise constraint_error(
            "A structural tag has an empty list of `elements` or `tags`. Add one."
        )
    match form:
        case _ConstString():
            return lark.text(form.value) or lark_literal("")
        case _JsonSchema():
            return lark.json(form.json_schema)
        case _Regex():
            return regex(form.pattern)
        case _Tag():
            return _tag(lark, form, form.begin)
        case _Or():
            return either(_expression(lark, part, last=last) for part in form.elements)
        case _Concatenation():
            final = form.elements[-1]
            return " ".join(_expression(lark, p, last=last and p is final) for p in form.elements)
        case _Separated():
            tag = lark.rule(either(_tag(lark, each, each.begin) for each in form.tags))
            more = "" if form.stop_after_first else f"({lark.text(form.separator)} {tag})*"
            return f"({tag} {more}){'' if form.at_least_one else '?'}"
    if not last:
        raise RequestError(
            "In a structural tag, `any_text` must fill a tag or end the reply, and "
            "`triggered_tags` must end the reply. Move it."
        )
    return _triggered(lark, form) if isinstance(form, _Triggered) else ANY


def _tag(lark: LarkWriter, tag: _Tag, begin: str) -> str:
    if isinstance(tag.content, _AnyText) and tag.end:
        return f"{lark.text(begin)} {lark.until(without(tag.end), tag.end)}"
    if isinstance(tag.content, _Regex):
        return f"{lark.text(begin)} {lark.until(regex(tag.content.pattern), tag.end)}"
    return f"{lark.text(begin)} {_expression(lark, tag.content, last=False)} {lark.text(tag.end)}"


def _triggered(lark: LarkWriter, form: _Triggered) -> str:
    triggers = list(dict.fromkeys(form.triggers))
    if not (triggers and all(triggers)):
        raise constraint_error("A structural tag needs `triggers`, none of them empty.")
    lark.charge(len(triggers) * (len(form.tags) + sum(map(len, triggers))))
    free, options = lark.terminal(without(*triggers)), []
    for tag in form.tags:
        fitting = [trigger for trigger in triggers if tag.begin.startswith(trigger)]
        if len(fitting) != 1:
            raise constraint_error(
                f"Exactly one of the `triggers` must begin the tag {tag.begin[:80]!r}."
            )
        (trigger,) = fitting
        options.append(f"{lark.until(free, trigger)} {_tag(lark, tag, tag.begin[len(trigger) :])}")
    later = lark.rule(either(options))
    if not form.at_least_one:
        return either([later, free]) if form.stop_after_first else f"{later}* {free}"
    first = either(_tag(lark, tag, tag.begin) for tag in form.tags)
    return first if form.stop_after_first else f"{first} {later}* {free}"
