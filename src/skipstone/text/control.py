"""Stops users from injecting control tokens, such as `<|im_end|>`, by typing their text.

A chat template mixes its own control tokens with users' text, and afterwards nothing tells them
apart. So `shield` first inserts a secret mark into each one that a user typed, and `encode` removes
the marks and tokenizes those as ordinary text.
"""

import re
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from itertools import groupby
from typing import Any

from skipstone.text.tokenizer import Tokenizer

# Some checkpoints do not flag their turn markers as special, so the shape <|...|> counts too, as
# do Gemma 4's <|...> and <...|>.
_MARKER_SHAPE = re.compile(r"<[|\uff5c].+>|<.+[|\uff5c]>")


class ControlTokens:
    """A tokenizer's control tokens. Thread-safe."""

    def __init__(self, tokenizer: Tokenizer, also: Collection[str] = ()) -> None:
        """`also` are more added tokens to count as such, whether or not they are flagged."""
        self._tokenizer = tokenizer
        self._ids = {
            text: id_
            for id_, text in tokenizer.added_tokens.items()
            if len(text) > 1
            and (id_ in tokenizer.special_tokens or text in also or _MARKER_SHAPE.fullmatch(text))
        }
        self._pattern = re.compile(_trie_pattern(self._ids) if self._ids else "(?!)")
        self._prefixes = {text[:end] for text in self._ids for end in range(1, len(text))}
        self._longest = max(map(len, self._ids), default=0)
        # Digits pass unchanged through a template's filters, such as `tojson` and `upper`.
        self._mark = f"{secrets.randbits(128):039d}"

    def shield(self, value: Any) -> Any:
        """A copy of plain data in which no string, and no key, spells a control token."""
        if isinstance(value, str):
            return self._insert_marks(value)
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
        if plain == text or self._pattern.findall(plain) == self._pattern.findall(text):
            return self._tokenizer.encode(plain, add_special_tokens=add_special_tokens, limit=limit)
        self._tokenizer.check(plain, limit)
        # Encoding piece by piece would change the pieces' edges (a leading space, whitespace that
        # a token swallows). So the text stays whole, and the template's tokens get aliases.
        text = self._pattern.sub(lambda found: self._aliases[found[0]], text)
        ids = self._encode_aliased(text.replace(self._mark, ""))
        return self._tokenizer.with_special_tokens(ids) if add_special_tokens else ids

    @cached_property
    def _aliases(self) -> dict[str, str]:
        secret = secrets.token_hex(16)
        return {text: f"{text[0]}{secret}-{id_}{text[-1]}" for text, id_ in self._ids.items()}

    @cached_property
    def _encode_aliased(self) -> Callable[[str], list[int]]:
        return self._tokenizer.aliased_encoder(self._aliases)

    def _insert_marks(self, text: str) -> str:
        cuts = set()
        at = 0
        while found := self._pattern.search(text, at):
            cuts.add(at := found.start() + 1)
        # A template may trim this text and join it to another, which completes the spelling.
        end = len(text.rstrip())
        tails = range(max(0, end - self._longest), end)
        cuts.update(start + 1 for start in tails if text[start:end] in self._prefixes)
        if not cuts:
            return text
        edges = sorted(cuts)
        return self._mark.join(text[a:b] for a, b in zip([0, *edges], [*edges, None], strict=True))


def _trie_pattern(words: Iterable[str]) -> str:
    """A pattern for the longest of the words, as a trie: vocabularies have thousands of them."""
    branches = [
        re.escape(first) + _trie_pattern(word[1:] for word in group) if first else ""
        for first, group in groupby(sorted(words, reverse=True), key=lambda word: word[:1])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
