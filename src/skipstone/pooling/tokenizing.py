"""Texts and pairs to token ids, as sentence-transformers tokenizes and truncates them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tokenizers import Encoding, normalizers

from skipstone.errors import ModelError, RequestError
from skipstone.machine import return_freed_memory
from skipstone.pooling.base import TokenizedText
from skipstone.text.loading import read_tokenizer
from skipstone.text.tokenizer import Tokenizer

# A text is read only as far as its first tokens need. Cutting it inside a word changes the last
# few, and WordPiece, whose words have up to 100 characters, changes the most.
_CUT_MARGIN = 128
_USUAL_CHARS_PER_TOKEN, _MAX_CHARS_PER_TOKEN = 8, 64
_ALWAYS_READ_CHARS, _MAX_SPARSE_CHARS = 2**14, 2**20
# Tokenizing takes about 150 bytes of scratch memory for each character.
_CHARS_PER_CALL = 2**18


class TextError(RequestError):
    """One of a request's texts or pairs is at fault. `reason` is the message without its place."""

    def __init__(self, param: str, index: int, reason: str) -> None:
        super().__init__(f"The {param.removesuffix('s')} at index {index} {reason}", param)
        self.index, self.reason = index, reason

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.param, self.index, self.reason), vars(self)


class TextTooLongError(TextError):
    tokens = limit = 0
    counted_all = True  # If not, the text has more than `tokens`.


class Tokens(NamedTuple):
    """A text's own tokens. Of a huge text, these are only those at the end that would be kept."""

    ids: list[int]
    whole: bool = True


@dataclass(frozen=True)
class Limit:
    """How long a request's sequences may be, and what becomes of a longer one."""

    tokens: int
    cut: Literal["left", "right"] | None  # None refuses it.
    param: Literal["texts", "pairs"]

    def check(self, index: int, length: int, whole: bool) -> None:
        if self.cut or (length <= self.tokens and whole):
            return
        size = f"{'' if whole else 'more than '}{length} tokens"
        if length <= self.tokens:
            size = f"more than {self.max_chars} characters"
        # Clients such as LiteLLM recognise this error by the words "maximum context length".
        error = TextTooLongError(
            self.param,
            index,
            f"has {size}, and this model's maximum context length is {self.tokens} tokens. "
            "Shorten it, or ask for truncation.",
        )
        error.tokens, error.limit, error.counted_all = length, self.tokens, whole
        raise error

    @property
    def max_chars(self) -> int:
        """The most of one text that is read, however few tokens that gives."""
        return max(_MAX_SPARSE_CHARS, _MAX_CHARS_PER_TOKEN * self.tokens)

    @property
    def usual_chars(self) -> int:
        """A text of up to this many is simply tokenized whole."""
        return max(_ALWAYS_READ_CHARS, _USUAL_CHARS_PER_TOKEN * self.tokens)

    def room_beside(self, fixed_tokens: int, prompt_tokens: int = 0) -> int:
        """`prompt_tokens` are those of the fixed ones that are a prompt."""
        if fixed_tokens >= self.tokens > fixed_tokens - prompt_tokens:
            raise RequestError(
                f"The prompt has {prompt_tokens} tokens, which leaves no room for text in a length "
                f"of {self.tokens}. Shorten it.",
                "prompt",
            )
        if fixed_tokens >= self.tokens:
            raise RequestError(
                f"A length of {self.tokens} tokens leaves no room for text beside the "
                f"{fixed_tokens} that the model adds to it. Allow more tokens.",
                "truncation",
            )
        return self.tokens - fixed_tokens

    def keep(self, ids: list[int], count: int) -> list[int]:
        return ids[max(0, len(ids) - count) :] if self.cut == "left" else ids[:count]


class _Run(NamedTuple):
    """A part of what the tokenizer makes of a pair: one of its texts, or special tokens."""

    text: int | None
    ids: list[int]
    token_type: int


class TextTokenizer:
    """Any thread may call it."""

    def __init__(self, folder: Path, *, lower_case: bool, token_types: bool) -> None:
        self._core, config = read_tokenizer(folder)
        if lower_case:
            steps = filter(None, (normalizers.Lowercase(), self._core.normalizer))
            self._core.normalizer = normalizers.Sequence(list(steps))
        self.tokenizer = Tokenizer(self._core, config)  # It turns off padding and truncation.
        inputs = config.get("model_input_names")
        self._has_types = token_types and (
            not isinstance(inputs, list) or "token_type_ids" in inputs
        )
        single, self._pair = _runs(self._core.encode("a")), _runs(self._core.encode("a", "a"))
        if [run.text for run in (*single, *self._pair) if run.text is not None] != [0, 0, 1]:
            raise ModelError(
                f"The tokenizer in {folder} does not put a text between its special tokens. "
                "Download the model again."
            )
        at = [run.text for run in single].index(0)
        self.before = [id_ for run in single[:at] for id_ in run.ids]
        self.after = [id_ for run in single[at + 1 :] for id_ in run.ids]
        self._pair_specials = sum(len(run.ids) for run in self._pair if run.text is None)

    def encode(self, texts: Iterable[str]) -> list[list[int]]:
        return list(self.encode_lazily(texts))

    def encode_lazily(self, texts: Iterable[str]) -> Iterator[list[int]]:
        """With no special tokens, in batches that release the GIL."""
        batch, chars = [], 0
        for text in texts:
            batch.append(text)
            if (chars := chars + len(text)) >= _CHARS_PER_CALL:
                yield from self._encode_batch(batch)
                return_freed_memory()
                batch, chars = [], 0
        yield from self._encode_batch(batch)

    def _encode_batch(self, texts: list[str]) -> list[list[int]]:
        return [each.ids for each in self._core.encode_batch_fast(texts, add_special_tokens=False)]

    def clip(self, text: str, limit: Limit) -> str:
        """The text, or of a huge one only enough to have more tokens than `limit` keeps."""
        chars = limit.usual_chars
        while chars < len(text):
            part = text[-chars:] if limit.cut == "left" else text[:chars]
            if chars >= limit.max_chars or len(self.encode([part])[0]) > limit.tokens + _CUT_MARGIN:
                return part
            chars = min(4 * chars, limit.max_chars)
        return text

    def read(self, texts: Sequence[str], limit: Limit, prompt: str = "") -> list[Tokens]:
        """Each text after the prompt. One that is repeated, as a query is, is tokenized once."""
        distinct = list(dict.fromkeys(texts))
        clipped = [self.clip(text, limit) for text in distinct]
        encoded = self.encode([prompt + part for part in clipped])
        parts = zip(distinct, clipped, encoded, strict=True)
        known = {text: Tokens(ids, len(part) == len(text)) for text, part, ids in parts}
        return [known[text] for text in texts]

    def single(
        self, index: int, text: Tokens, limit: Limit, *, special: bool, prompt_tokens: int
    ) -> list[int]:
        """Cutting from the left keeps the prompt."""
        before, after = (self.before, self.after) if special else ([], [])
        ids, room = text.ids, limit.room_beside(len(before) + len(after))
        limit.check(index, len(before) + _counted(text, room) + len(after), text.whole)
        if len(ids) > room:
            kept = min(prompt_tokens, room - 1)
            ids = ids[:kept] + limit.keep(ids[kept:], room - kept)
        return before + ids + after

    def pair(self, index: int, first: Tokens, second: Tokens, limit: Limit) -> TokenizedText:
        room = limit.room_beside(self._pair_specials)
        length = self._pair_specials + _counted(first, room) + _counted(second, room)
        limit.check(index, length, first.whole and second.whole)
        counts = _longest_first(len(first.ids), len(second.ids), room)
        texts = limit.keep(first.ids, counts[0]), limit.keep(second.ids, counts[1])
        ids: list[int] = []
        types: list[int] = []
        shared = 0
        for run in self._pair:
            if run.text == 1:
                shared = len(ids)
            part = run.ids if run.text is None else texts[run.text]
            ids += part
            types += [min(run.token_type, 1)] * len(part)
        return TokenizedText(ids, types if self._has_types else None, shared_tokens=shared)


def _counted(text: Tokens, room: int) -> int:
    """For a message: the text's tokens, or a number that it surely has more than."""
    count = len(text.ids)
    return count if text.whole else max(min(count, room + 1), count - _CUT_MARGIN)


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each text keeps, as if they were dropped one by one from the longer."""
    if first + second <= room:
        return first, second
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)


def _runs(encoding: Encoding) -> list[_Run]:
    # A special token belongs to no text, whatever the library gives as its sequence.
    texts = (
        None if special else text
        for text, special in zip(encoding.sequence_ids, encoding.special_tokens_mask, strict=True)
    )
    tokens = zip(texts, encoding.type_ids, encoding.ids, strict=True)
    return [
        _Run(text, [token[2] for token in run], token_type)
        for (text, token_type), run in groupby(tokens, lambda token: token[:2])
    ]
