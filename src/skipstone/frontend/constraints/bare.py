"""Strings with no quotes or escapes, which end at a marker that they may themselves quote.

A marker ends a value only where one of the format's `followers` comes next.
"""

from collections.abc import Callable, Sequence

from skipstone.frontend.constraints.lark import ANY, LarkWriter, either, regex
from skipstone.grammar.patterns import whole_match
from skipstone.grammar.probe import problem
from skipstone.grammar.simplify.result import Schema
from skipstone.grammar.source import lark_literal
from skipstone.types import Constraint

_BLANKS = r"/[ \t\r\n]*/"
# Any bytes. With `ANY`, llguidance could not see that an exclusion has been met, and would try each
# length that `maxLength` allows until its fuel ran out.
_REST = r"(~/[^\s\S]/)"
_DATE = (
    r"\d{4}-((0[13578]|1[02])-(0[1-9]|[12]\d|3[01])|(0[469]|11)-(0[1-9]|[12]\d|30)"
    r"|02-(0[1-9]|[12]\d))"
)
_TIME = r"([01]\d|2[0-3]):[0-5]\d:([0-5]\d|60)(\.\d+)?([zZ]|[+-]([01]\d|2[0-3]):[0-5]\d)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_URI_TEXT = r"([\w.~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*"
# llguidance has these only for JSON strings.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:(//\[[0-9a-fA-F:.]+\])?{_URI_TEXT}(#{_URI_TEXT})?",
}


def search(pattern: str) -> str | None:
    """A terminal's expression for the texts in which a pattern finds a match, if there is one."""
    whole = whole_match(pattern)
    return None if problem(Constraint(regex=whole)) else regex(whole)


def restrictions(schema: Schema, lose: Callable[[str], None]) -> list[str]:
    """Terminals' expressions that a string must all match, to fit a simple schema."""
    found = []
    if schema.get("minLength") or "maxLength" in schema:
        found.append(f"/(?s:.){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/")
    for part in (schema, *schema.get("allOf", ())):
        if part.get("format") in _FORMATS:
            found.append(regex(_FORMATS[part["format"]]))
        elif "format" in part:
            lose("format")
        if "pattern" in part and (searched := search(part["pattern"])):
            found.append(searched)
        elif "pattern" in part:
            lose("pattern")
    return found


class BareStrings:
    """Each method returns an expression for a value and its `closing`, up to the marker's end.

    The lexer is greedy and never looks back. So the caller must write the whitespace after the
    marker, and the follower, as one piece of text.
    """

    def __init__(self, lark: LarkWriter, closing: str, followers: Sequence[str]) -> None:
        self._lark = lark
        self._closing = closing.rstrip()
        self.gap = closing[len(self._closing) :]
        self._followers = followers
        self._marker = closing.strip()

    def listed(self, texts: Sequence[str]) -> str:
        return self.matching([either(map(lark_literal, texts))])

    def matching(self, expressions: Sequence[str]) -> str:
        """It may quote the closing too, but only where the next character shows that it goes on."""
        starts = either(lark_literal(follower[0]) for follower in self._followers)
        closing = lark_literal(self._closing)
        unclear = f"{ANY} {closing} ((/[ \\t\\r\\n]/ | {starts}) {_REST})?"
        text = self._lark.terminal(f"{self._unended()} & ~({unclear})")
        return self._lark.until(f"({' & '.join([text, *expressions])})", self._closing)

    def free(self, expressions: Sequence[str] = ()) -> str:
        """Any text that the parser reads back. `expressions` hold up to its first marker."""
        lark = self._lark
        text = lark.terminal(f"{self._unended()} & ~({ANY} {lark_literal(self._closing)} {_REST})")
        later = f"{text} & ~({_BLANKS} {either(map(lark_literal, self._followers))} {_REST})"
        first = lark.until(f"({' & '.join([text, *expressions])})", self._closing)
        more = lark.until(f"({lark.terminal(later)})", self._closing)
        if self.gap:
            # A model that ends a value and starts a tag means a follower. If the grammar refused
            # that one but let the value go on, the model would never find its way out.
            guard = lark_literal(f"{self.gap}<")
            body = f"({lark.terminal(later)} {lark_literal(lark.split(self._closing)[0])})"
            more = f"{lark.terminal(f'{body} & ~({guard} {_REST})')} "
            more += lark.text(lark.split(self._closing)[1])
        # A special token cannot be part of a terminal.
        if tokens := [lark.text(each) for each in lark.special_texts if each != self._marker]:
            cut = f"~({ANY} {lark_literal(self._marker)} {_BLANKS})"
            piece = f"{lark.terminal(f'{text} & {cut}')} {either(tokens)}"
            rest = lark.rule(f"({piece})* {lark.until(text, self._closing)}")
            begun = lark.terminal(" & ".join([text, cut, *expressions]))
            resumed = lark.terminal(f"{later} & {cut} & ~({_BLANKS})")
            first = f"({first} | {begun} {either(tokens)} {rest})"
            more = lark.rule(f"{more} | {resumed} {either(tokens)} {rest}")
            if self._marker != self._closing and self._marker in lark.special_texts:
                marker = lark.text(self._marker)  # Within a line, where it closes nothing.
                inline = f"{marker} ({resumed} {marker})* {more}"
                first, more = f"({first} | {begun} {inline})", f"({more} | {resumed} {inline})"
        return lark.rule(f"{first} ({more})*")

    def piece(self) -> str:
        """A terminal's expression for any part of a value that is lexed in several."""
        return self._lark.terminal(f"{ANY} & ~({ANY} {lark_literal(self._marker)} {_REST})")

    def after_pieces(self) -> str:
        """The closing, of which the last piece may have taken the whitespace."""
        return either(map(self._lark.text, dict.fromkeys([self._closing, self._marker])))

    def _unended(self) -> str:
        ended = (
            f"{lark_literal(self._marker)} {_BLANKS} {either(map(lark_literal, self._followers))}"
        )
        return self._lark.terminal(f"{ANY} & ~({ANY} {ended} {_REST})")
