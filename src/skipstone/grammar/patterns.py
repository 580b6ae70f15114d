"""Rewrites regular expressions, without compiling them."""

import re
from collections.abc import Iterator

from skipstone.grammar.probe import matches

ANY_TEXT = "(?s:.*)"

_CLASS = r"\[\^?(?:\[:\^?\w+:\]|\\.|[^\]\\])*+\]?"
# Each match is one character of the text (an atom), or a piece of the pattern's own syntax.
_TOKEN = re.compile(
    rf"""(?P<syntax>\(\?P?<\w++>|\(\?[a-zA-Z-]*+[:)]|\(\?<?[=!]|[()|*+?^$]|\\[Az]|\{{\d++,?\d*+\}})
    | {_CLASS} | \\[pPxuU]\{{[^{{}}]*+\}} | \\[pP]\w | \\x\w\w | \\u\w{{4}} | \\. | .""",
    re.VERBOSE | re.DOTALL,
)
_CLASS_PART = re.compile(r"\[:\^?\w+:\]|\\.|.", re.DOTALL)
# Escapes that mean something else in Rust's syntax, or nothing.
_ESCAPES = {r"\<": "<", r"\>": ">", r"\0": r"\x00"}
_OUTSIDE_CLASS = _ESCAPES | {"{": r"\{", "}": r"\}", "[^]": "(?s:.)", r"\Z": "$"}
_INSIDE_CLASS = _ESCAPES | {"[": r"\[", "&": r"\&", "~": r"\~", r"\b": r"\x08"}
_JSON_ESCAPES = {'"': '"', "\\": r"\\", "\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f"}


def escape(text: str) -> str:
    """A pattern for just this text. Python's own escapes are not all valid in Rust."""
    return re.sub(r"[\\.+*?()|\[\]{}^$#&~-]", r"\\\g<0>", text)


def from_ecmascript(pattern: str) -> str:
    """The pattern in Rust's syntax, where JavaScript and Python spell a thing differently."""

    def respell(piece: str, spellings: dict[str, str]) -> str:
        if piece[0] == "\\" and not piece.isascii():
            return piece[1:]
        return spellings.get(piece, piece)

    def convert(token: re.Match[str]) -> str:
        if token[0][0] != "[" or token[0] == "[^]":
            return respell(token[0], _OUTSIDE_CLASS)
        return "[" + _CLASS_PART.sub(lambda part: respell(part[0], _INSIDE_CLASS), token[0][1:])

    return _TOKEN.sub(convert, pattern)


def whole_match(pattern: str) -> str:
    """A pattern with no anchors, for the whole texts in which this one finds a match.

    Anchors that are not at an edge stay, and llguidance then refuses the pattern.
    """
    tokens = [token[0] for token in _TOKEN.finditer(pattern)]
    flags = tokens.pop(0) if tokens and re.fullmatch(r"\(\?\w+\)", tokens[0]) else ""
    return flags + _unanchored(tokens, ANY_TEXT, ANY_TEXT, 0)


def _unanchored(tokens: list[str], before: str, after: str, depth: int) -> str:
    options = []
    for branch in _branches(tokens):
        starts, ends = branch[:1] in (["^"], [r"\A"]), branch[-1:] in (["$"], [r"\z"])
        inner = branch[starts : len(branch) - ends]
        left, right = "" if starts else before, "" if ends else after
        if depth < 16 and _is_one_group(inner) and not {"^", "$"}.isdisjoint(inner):
            options.append(f"{inner[0]}{_unanchored(inner[1:-1], left, right, depth + 1)})")
        else:
            options.append(f"{left}{''.join(inner)}{right}")
    return "|".join(options)


def _depths(tokens: list[str]) -> Iterator[int]:
    """How many groups are open after each token."""
    depth = 0
    for token in tokens:
        depth += token.startswith("(") - (token[0] in "()" and token.endswith(")"))
        yield depth


def _branches(tokens: list[str]) -> list[list[str]]:
    branches: list[list[str]] = [[]]
    for token, depth in zip(tokens, _depths(tokens), strict=True):
        if token == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(token)
    return branches


def _is_one_group(tokens: list[str]) -> bool:
    return len(tokens) > 1 and all(list(_depths(tokens))[:-1])


def json_escaped(pattern: str) -> str:
    """A pattern for the same texts, as they are spelt between the quotes of a JSON string."""
    dot_all = re.search(r"\(\?[a-z]*s", pattern) is not None

    def convert(token: re.Match[str]) -> str:
        if token["syntax"]:
            return token[0]
        atom = token[0]
        if atom == ".":
            atom = r"[\s\S]" if dot_all else r"[^\n]"
        elif len(atom) == 1:
            atom = escape(atom)
        escapes = [rf"\\{code}" for char, code in _JSON_ESCAPES.items() if matches(atom, char)]
        if len(token[0]) == 1 and token[0] != "." and not escapes:
            return atom
        return "(?:" + "|".join([rf'[[{atom}]&&[^"\\\x00-\x1f]]', *escapes]) + ")"

    return _TOKEN.sub(convert, pattern)
