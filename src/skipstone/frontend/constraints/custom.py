"""A custom tool's Lark grammar or regex, read so that it can be enforced on one argument.

Most such grammars have no rule that holds itself. One of those is a single regular expression,
which every call format takes as a `pattern`.
"""

import json
import re
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from skipstone.chat.tools import InputGrammar
from skipstone.errors import RequestError
from skipstone.frontend.constraints.lark import LarkWriter, either, regex
from skipstone.grammar.patterns import escape, whole_match
from skipstone.grammar.schema import MAX_BYTES, constraint_error, too_large

_MAX_PATTERN_CHARS = 16_000  # Each use of a rule copies it into the pattern.
_MAX_DEPTH = 50
_TOKEN = re.compile(
    r"""(?P<skip>[ \t\r]+|(?://|\#)[^\n]*|->[ \t]*[\w-]+)
    | "(?:\\.|[^"\\\n])*+"i? | /(?:\\.|[^/\\])++/[imsux]* | %?\w[\w-]* | \.\. | \n | \S""",
    re.VERBOSE | re.DOTALL,
)
_INT, _DECIMAL = "[0-9]+", r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = f"(?:{_DECIMAL}(?:[eE][+-]?{_INT})?|{_INT}[eE][+-]?{_INT})"
_NUMBERS = {"INT": _INT, "FLOAT": _FLOAT, "NUMBER": f"(?:{_FLOAT}|{_INT})"}
# What `%import common` offers.
_COMMON = {
    **_NUMBERS,
    **{f"SIGNED_{name}": f"[+-]?{pattern}" for name, pattern in _NUMBERS.items()},
    **{"DIGIT": "[0-9]", "HEXDIGIT": "[0-9a-fA-F]", "DECIMAL": _DECIMAL},
    **{"LCASE_LETTER": "[a-z]", "UCASE_LETTER": "[A-Z]", "LETTER": "[a-zA-Z]"},
    **{"WORD": "[a-zA-Z]+", "CNAME": r"[a-zA-Z_]\w*", "ESCAPED_STRING": r'"(?:[^"\\]|\\.)*"'},
    **{"WS_INLINE": r"[ \t]+", "WS": r"[ \t\f\r\n]+", "CR": r"\r", "LF": r"\n"},
    **{"NEWLINE": r"(?:\r?\n)+", "SH_COMMENT": "#.*", "CPP_COMMENT": "//.*", "SQL_COMMENT": "--.*"},
    "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/",
}


class _Name(NamedTuple):
    name: str


class _Repeat(NamedTuple):
    node: "_Node"
    times: str  # A regex's quantifier.


class _Choice(NamedTuple):
    sequences: list[list["_Node"]]


_Node: TypeAlias = str | _Name | _Repeat | _Choice  # A `str` is a regex.


class _NotRegularError(Exception):
    """A rule holds itself, or the pattern would be too long."""


class RecursiveGrammar(NamedTuple):
    rules: dict[str, _Node]
    ignored: list[_Node]  # May come before any terminal, and at the end.

    def pattern(self) -> str:
        """The whole grammar as one regex."""
        skipped = f"(?:{self._skipped()})*" if self.ignored else ""
        return self._regex(_Name("start"), skipped, 0) + skipped

    def write(self, lark: LarkWriter, spell: Callable[[str], str], within: str) -> str:
        """As rules. `spell` rewrites each terminal's regex, which must match `within` too."""

        def terminal(pattern: str) -> str:
            return lark.terminal(f"{regex(spell(pattern))} & {within}")

        def expression(node: _Node) -> str:
            match node:
                case _Name(name) if name in names:
                    return names[name]
                case _Repeat(inner, times):
                    return f"({expression(inner)}){times}"
                case _Choice(sequences):
                    return either(" ".join(map(expression, each)) or '""' for each in sequences)
            return f"{skipped} {terminal(self._regex(node, '', 0))}"

        names = {name: lark.new_name() for name in self.rules if not name.isupper()}
        try:
            skipped = f"{terminal(self._skipped())}*" if self.ignored else ""
            for name, own in names.items():
                lark.define(own, expression(self.rules[name]))
        except _NotRegularError:
            raise constraint_error("A terminal holds itself, or is too long.") from None
        return f"{names['start']} {skipped}"

    def _skipped(self) -> str:
        return "|".join(self._regex(node, "", 0) for node in self.ignored)

    def _regex(self, node: _Node, skipped: str, depth: int) -> str:
        if depth > _MAX_DEPTH:
            raise _NotRegularError
        match node:
            case _Name(name) if name.isupper():
                return skipped + self._regex(self.rules[name], "", depth + 1)
            case _Name(name):
                return self._regex(self.rules[name], skipped, depth + 1)
            case _Repeat(inner, times):
                return f"(?:{self._regex(inner, skipped, depth + 1)}){times}"
            case _Choice(sequences):
                text = ""
                for index, sequence in enumerate(sequences):
                    text += "|" if index else ""
                    for item in sequence:
                        text += self._regex(item, skipped, depth + 1)
                        if len(text) > _MAX_PATTERN_CHARS:
                            raise _NotRegularError
                return f"(?:{text})"
        return f"{skipped}{node}"


def read_grammar(grammar: InputGrammar) -> str | RecursiveGrammar:
    """An anchored pattern, if one will do. A grammar that cannot be read is a RequestError."""
    if len(grammar.definition) > MAX_BYTES:
        raise too_large()
    if grammar.syntax == "regex":
        return f"^(?:{whole_match(f'^(?:{grammar.definition})$')})$"
    read = _LarkReader(grammar.definition).read()
    try:
        return f"^{read.pattern()}$"
    except _NotRegularError:
        return read


def _unreadable(token: str) -> RequestError:
    where = "the end of a line" if token == "\n" else repr(token[:40])
    return constraint_error(f"The grammar cannot be read at {where}.")


class _LarkReader:
    def __init__(self, text: str) -> None:
        tokens: list[str] = []
        for found in _TOKEN.finditer(text + "\n"):
            while found[0] == "|" and tokens[-1:] == ["\n"]:  # It continues the line before.
                tokens.pop()
            tokens += [] if found["skip"] else [found[0]]
        self._tokens = tokens[::-1]
        self._grammar = RecursiveGrammar({}, [])
        self._used = {"start"}

    def read(self) -> RecursiveGrammar:
        while self._tokens:
            if not self._accept("\n"):
                self._statement()
                self._expect("\n")
        for name in sorted(self._used - self._grammar.rules.keys()):
            raise constraint_error(f"The grammar does not define {name[:40]!r}.")
        return self._grammar

    def _next(self) -> str:
        if self._tokens[-1] == "\n":
            raise _unreadable("\n")
        return self._tokens.pop()

    def _accept(self, *tokens: str) -> str:
        return self._tokens.pop() if self._tokens[-1] in tokens else ""

    def _expect(self, token: str) -> None:
        if not self._accept(token):
            raise _unreadable(self._tokens[-1])

    def _statement(self) -> None:
        if self._accept("%ignore"):
            self._grammar.ignored.append(self._choice(0))
        elif self._accept("%import"):
            self._expect("common")
            several = self._accept(".", "(") == "("
            names = [self._next()]
            while several and not self._accept(")"):
                self._expect(",")
                names.append(self._next())
            self._grammar.rules.update({name: _COMMON[name] for name in names if name in _COMMON})
        else:
            self._accept("?", "!")  # These, and a priority, only shape a parse tree.
            name = self._next()
            if self._accept("."):
                self._number()
            self._expect(":")
            self._grammar.rules[name] = self._choice(0)

    def _choice(self, depth: int) -> _Choice:
        if depth > _MAX_DEPTH:
            raise _unreadable("(")
        sequences: list[list[_Node]] = [[]]
        while self._tokens[-1] not in ("\n", ")", "]"):
            if self._accept("|"):
                sequences.append([])
            else:
                atom = self._atom(depth)
                sequences[-1].append(_Repeat(atom, times) if (times := self._times()) else atom)
        return _Choice(sequences)

    def _times(self) -> str:
        if self._accept("~"):
            fewest = self._number()
            return f"{{{fewest},{self._number() if self._accept('..') else fewest}}}"
        if self._accept("{"):
            most = fewest = "0" if self._tokens[-1] == "," else self._number()
            if self._accept(","):
                most = "" if self._tokens[-1] == "}" else self._number()
            self._expect("}")
            return f"{{{fewest},{most}}}"
        return self._accept("?", "*", "+")

    def _number(self) -> str:
        if not re.fullmatch("[0-9]{1,9}", token := self._next()):
            raise _unreadable(token)
        return token

    def _atom(self, depth: int) -> _Node:
        token = self._next()
        if token in ("(", "["):
            inner = self._choice(depth + 1)
            self._expect(")" if token == "(" else "]")
            return inner if token == "(" else _Repeat(inner, "?")
        if token[0] == '"' and self._accept(".."):
            return f"[{_literal(token)}-{_literal(self._next())}]"
        if token[0] == '"':
            return f"(?i:{_literal(token[:-1])})" if token[-1] == "i" else _literal(token)
        if token[0] == "/" and len(token) > 1:
            body, _, flags = token[1:].rpartition("/")
            return f"(?{flags}:{body})"
        if not re.fullmatch(r"[\w-]+", token):
            raise _unreadable(token)
        self._used.add(token)
        return _Name(token)


def _literal(token: str) -> str:
    as_json = re.sub(r"\\(.)", lambda m: {"x": r"\u00", "'": "'"}.get(m[1], m[0]), token)
    try:
        text = json.loads(as_json, strict=False)
    except ValueError:
        raise _unreadable(token) from None
    return escape(str(text))
