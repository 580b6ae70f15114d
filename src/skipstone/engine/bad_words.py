"""Words that a reply may not spell, as runs of tokens whose last is masked."""

from collections.abc import Iterable, Sequence

from skipstone.errors import RequestError
from skipstone.text.tokenizer import Tokenizer


def spell_bad_words(words: Sequence[str], tokenizer: Tokenizer) -> tuple[tuple[int, ...], ...]:
    """Each word's tokens, as at the start of a text and as after a space."""
    runs: dict[tuple[int, ...], None] = {}
    for word in words:
        bare = word.lstrip() or word
        try:
            spellings = [
                tuple(tokenizer.encode(text, add_special_tokens=False))
                for text in (bare, " " + bare)
            ]
        except RequestError:
            raise RequestError("`bad_words` must be valid Unicode text.", "bad_words") from None
        if spellings[0]:  # If the tokenizer drops the word, the second is only a space.
            runs.update(dict.fromkeys(spellings))
    return tuple(runs)


class BadWords:
    def __init__(self, runs: Iterable[tuple[int, ...]]) -> None:
        self._endings: dict[tuple[int, ...], list[int]] = {}
        for run in runs:
            self._endings.setdefault(run[:-1], []).append(run[-1])
        self.single_tokens = self._endings.pop((), [])  # The words of one token.
        self._lengths = {len(start) for start in self._endings}

    def after(self, history: Sequence[int], prompt_len: int) -> list[int]:
        """The tokens that would complete a longer word which the reply has begun."""
        return [
            token
            for length in self._lengths
            if length <= len(history) - prompt_len
            for token in self._endings.get(tuple(history[-length:]), ())
        ]
