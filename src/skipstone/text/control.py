"""Keeps a control token's spelling as ordinary text, where a user wrote it.

A template mixes its own control tokens with users' text, and afterwards nothing tells them apart.
So `shield` first breaks each spelling in users' text with a secret mark, and `encode` mends it.
"""

import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from itertools import groupby
from typing import Any

from skipstone.text.tokenizer import Tokenizer

# Some checkpoints do not flag their turn markers as special, so the shape counts too.
_BARRED = re.compile(r"<[|\uff5c].+[|\uff5c]>")


class ControlTokens:
    """Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._ids = {
            text: id_
            for id_, text in tokenizer.added_tokens.items()
            if len(text) > 1 and (id_ in tokenizer.special_tokens or _BARRED.fullmatch(text))
        }
        self._spelling = re.compile(_any_of(self._ids) if self._ids else "(?!)")
        self._beginnings = {text[:end] for text in self._ids for end in range(1, len(text))}
        self._longest = max(map(len, self._ids), default=0)
        # Digits pass unchanged through a template's filters, such as `tojson` and `upper`.
        self._mark = f"{secrets.randbits(128):039d}"

    def shield(self, value: Any) -> Any:
        """A copy of plain data in which no string, and no key, spells a control token."""
        if isinstance(value, str):
            return self._break(value)
        if isinstance(value, Mapping):
            return {self.shield(key): self.shield(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.shield(item) for item in value]
        return value

    def encode(
        self, text: str, *, add_special_tokens: bool = False, limit: int | None = None
    ) -> list[int]:
        """The ids of a text that was built from shielded parts."""
        plain = text.replace(self._mark, "")
        if plain == text or self._spelling.findall(plain) == self._spelling.findall(text):
            return self._tokenizer.encode(plain, add_special_tokens=add_special_tokens, limit=limit)
        self._tokenizer.check(plain, limit)
        # Encoding piece by piece would change the pieces' edges (a leading space, whitespace that
        # a token swallows). So the text stays whole, and the real tokens go by other names.
        text = self._spelling.sub(lambda found: self._aliases[found[0]], text)
        ids = self._renamed(text.replace(self._mark, ""))
        return self._tokenizer.framed(ids) if add_special_tokens else ids

    @cached_property
    def _aliases(self) -> dict[str, str]:
        secret = secrets.token_hex(16)
        return {text: f"{text[0]}{secret}-{id_}{text[-1]}" for text, id_ in self._ids.items()}

    @cached_property
    def _renamed(self) -> Callable[[str], list[int]]:
        return self._tokenizer.renamed(self._aliases)

    def _break(self, text: str) -> str:
        cuts = set()
        at = 0
        while found := self._spelling.search(text, at):
            cuts.add(at := found.start() + 1)
        # A template may trim this text and join it to another, which completes the spelling.
        end = len(text.rstrip())
        tails = range(max(0, end - self._longest), end)
        cuts.update(start + 1 for start in tails if text[start:end] in self._beginnings)
        if not cuts:
            return text
        edges = sorted(cuts)
        return self._mark.join(text[a:b] for a, b in zip([0, *edges], [*edges, None], strict=True))


def _any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of the words, as a trie: vocabularies have thousands of them."""
    branches = [
        re.escape(first) + _any_of(word[1:] for word in group) if first else ""
        for first, group in groupby(sorted(words, reverse=True), key=lambda word: word[:1])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
