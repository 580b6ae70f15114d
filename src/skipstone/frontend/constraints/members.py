"""The members of an object as a grammar: in the order that they are listed, or in any."""

from collections.abc import Sequence
from typing import NamedTuple

from skipstone.frontend.constraints.lark import LarkWriter
from skipstone.grammar.simplify.result import Schema

_BITS = 64  # In the parameter of an llguidance rule. Each records that one member was written.


class Member(NamedTuple):
    expression: str  # Its key and its value.
    required: bool


class Punctuation(NamedTuple):
    """Lark expressions."""

    first: str  # Before the first member.
    later: str  # Before each of the others.
    empty: str  # The end, after no member.
    end: str


class Members(NamedTuple):
    listed: Sequence[Member]
    other: str | None  # An expression for any member that is not listed, if there may be one.
    schema: Schema

    def write(self, lark: LarkWriter, marks: Punctuation, *, any_order: bool) -> str:
        required = sum(member.required for member in self.listed)
        fewest = max(0, self.schema.get("minProperties", 0) - required)
        counted = "maxProperties" in self.schema or (fewest and required)
        if any_order and not counted and required <= _BITS and self._choices() > 1:
            members = self._any_order(lark, marks)
        elif not (members := self._in_order(lark, marks, required, bool(fewest))):
            return marks.empty
        body = f"{marks.first} {members}"
        return lark.rule(body if required or fewest else f"{body} | {marks.empty}")

    def _choices(self) -> int:
        return len(self.listed) + bool(self.other)

    def _in_order(self, lark: LarkWriter, marks: Punctuation, required: int, more: bool) -> str:
        """`more` is whether one must be there beyond the required. "" if there can be none.

        The parameter is the index of the next member. A chain of rules, one for each, would
        overflow llguidance's stack on a wide object.
        """
        others = self._others(lark, marks, required)
        if required == len(self.listed):
            fixed = f" {marks.later} ".join(member.expression for member in self.listed)
            if not (fixed and others):
                return f"{fixed} {marks.end}" if fixed else others
            return f"{fixed} ({marks.later} {others}{'' if more else f' | {marks.end}'})"
        member, rest = lark.new_name(), lark.new_name()
        options, needed = [], 0  # The index after the last required member so far.
        for index, each in enumerate(self.listed):
            condition = f"and(ge(_, {needed}), le(_, {index}))"
            options.append(f"{each.expression} {rest}::{index + 1:#x} %if {condition}")
            needed = index + 1 if each.required else needed
        options += [f"{others} %if ge(_, {needed})"] if others else []
        lark.define(f"{member}::_", " | ".join(options))
        unused = "" if others else f" %if lt(_, {len(self.listed)})"
        later, end = lark.rule(marks.later), lark.rule(marks.end)
        lark.define(f"{rest}::_", f"{later} {member}::_{unused} | {end} %if ge(_, {needed})")
        return f"{member}::0x0"

    def _others(self, lark: LarkWriter, marks: Punctuation, required: int) -> str:
        """One or more members that are not listed, and the end. "" if there can be none."""
        most = self.schema["maxProperties"] - required if "maxProperties" in self.schema else None
        if not self.other or most == 0:
            return ""
        times = "*" if most is None else f"{{0,{most - 1}}}"
        more = "" if most == 1 else f"({marks.later} {self.other}){times}"
        return lark.rule(f"{self.other} {more} {marks.end}")

    def _any_order(self, lark: LarkWriter, marks: Punctuation) -> str:
        """Each member at most once. Optional ones that get no bit may be repeated."""
        members = sorted(self.listed, key=lambda member: not member.required)
        required = sum(member.required for member in members)
        member, rest = lark.new_name(), lark.new_name()
        options = [
            f"{each.expression} {rest}::set_bit({bit}) %if bit_clear({bit})"
            for bit, each in enumerate(members[:_BITS])
        ]
        repeatable = [each.expression for each in members[_BITS:]]
        repeatable += [self.other] if self.other else []
        options += [f"{expression} {rest}::_" for expression in repeatable]
        lark.define(f"{member}::_", " | ".join(options))
        unused = "" if repeatable else f" %if not(is_ones([0:{len(members)}]))"
        complete = f" %if is_ones([0:{required}])" if required else ""
        later, end = lark.rule(marks.later), lark.rule(marks.end)
        lark.define(f"{rest}::_", f"{later} {member}::_{unused} | {end}{complete}")
        return f"{member}::0x0"
