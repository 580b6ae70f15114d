"""Writes a Lark grammar from parts that users sent, so that none of them can become syntax."""

import json
import re
from collections.abc import Iterable
from typing import Any

from llguidance import regex_to_lark

from skipstone.grammar.lengths import check_regex
from skipstone.grammar.schema import MAX_BYTES, too_large
from skipstone.grammar.source import json_schema, lark_literal
from skipstone.text.tokenizer import Tokenizer

ANY = "/(?s:.*)/"


def regex(pattern: str) -> str:
    check_regex(pattern)
    return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""'


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def without(*markers: str) -> str:
    """A terminal's expression for the texts that hold none of the markers."""
    return f"({ANY} & ~({ANY} {either(map(lark_literal, markers))} {ANY}))"


class LarkWriter:
    """Each method returns a Lark expression, and records the rules that the expression uses."""

    def __init__(self, tokenizer: Tokenizer, markers: Iterable[str]) -> None:
        """A special token is written as itself only where it is part of one of `markers`."""
        spelt = "\0".join(markers)
        self._ids = {text: id_ for id_, text in tokenizer.special_tokens.items() if text in spelt}
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._reserved = 0
        self._left = MAX_BYTES

    @property
    def shown_ids(self) -> frozenset[int]:
        return frozenset(self._ids.values())

    @property
    def special_texts(self) -> list[str]:
        return list(self._ids)

    def finish(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def split(self, text: str) -> tuple[str, str]:
        """The text before its first special token, and the rest."""
        plain = self._special.split(text, maxsplit=1)[0]
        return plain, text[len(plain) :]

    def text(self, text: str) -> str:
        pieces = filter(None, self._special.split(text))
        return " ".join(
            f"<[{self._ids[p]}]>" if p in self._ids else lark_literal(p) for p in pieces
        )

    def json(self, schema: Any, space: str | None = None) -> str:
        return self.rule(f"%json {json.dumps(json_schema(schema, space), ensure_ascii=False)}")

    def rule(self, expression: str) -> str:
        return self._named("r", expression)

    def terminal(self, expression: str) -> str:
        return self._named("T", expression)

    def until(self, body: str, closing: str) -> str:
        """A terminal's expression, and then `closing`.

        The lexer is greedy and never looks back, so the two are one terminal as far as they can be.
        """
        plain, rest = self.split(closing)
        return f"{self.terminal(f'{body} {lark_literal(plain)}')} {self.text(rest)}"

    def new_name(self) -> str:
        """For a rule that is used before it is defined."""
        self._reserved += 1
        return f"n{self._reserved}"

    def define(self, name: str, expression: str) -> None:
        self.charge(len(expression))
        self._lines.append(f"{name}: {expression or lark_literal('')}")

    def charge(self, size: int) -> None:
        """Count towards the size limit: a small schema with `$ref`s can expand to gigabytes."""
        self._left -= size
        if self._left < 0:
            raise too_large()

    def _named(self, prefix: str, expression: str) -> str:
        if (name := self._names.get((prefix, expression))) is None:
            name = self._names[prefix, expression] = f"{prefix}{len(self._names)}"
            self.define(name, expression)
        return name
