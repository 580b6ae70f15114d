"""A checkpoint's tokenizer: text to ids, and each id to the bytes that it adds to a text."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

import tokenizers

from skipstone.errors import RequestError
from skipstone.machine import return_freed_memory
from skipstone.text.added_tokens import named_tokens
from skipstone.text.alphabet import byte_decoder
from skipstone.text.loading import read_tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Tokenizing takes about 150 bytes of scratch memory for each character.
_LONG_CHARS = 2**16
# After a longer text the heap is trimmed, or each thread that tokenizes would keep its scratch.
_TRIM_CHARS = 2**13


class PromptTooLongError(RequestError):
    """A prompt that does not fit the context. Agents trim their history when they see it."""

    tokens = limit = 0

    @classmethod
    def of(cls, tokens: int, limit: int, *, counted_all: bool = True) -> Self:
        # Clients such as LiteLLM recognise this error by the words "maximum context length".
        error = cls(
            f"This model's maximum context length is {limit} tokens, reply included, and the "
            f"prompt has {'' if counted_all else 'more than '}{tokens} tokens. Shorten the prompt, "
            "or load the model with a longer context or a larger KV cache if it has one to give.",
            "prompt",
        )
        error.tokens, error.limit = tokens, limit
        return error


class Tokenizer:
    """Thread-safe. Each token's bytes are cached on first use, to keep start-up short."""

    def __init__(self, core: tokenizers.Tokenizer, config: Mapping[str, Any] | None = None) -> None:
        # Settings saved from training would cut or pad prompts in silence.
        core.no_truncation()
        core.no_padding()
        self._core = core
        self.config: Mapping[str, Any] = config or {}
        added = core.get_added_tokens_decoder()
        self.added_tokens: dict[int, str] = {id_: token.content for id_, token in added.items()}
        self.special_tokens: dict[int, str] = {
            id_: token.content for id_, token in added.items() if token.special
        }
        self.vocab_size: int = max(core.get_vocab_size(False), max(added, default=-1) + 1)
        self.eos_token_id = self._named_id("eos_token")
        self._decoders = _decoder_types(core)
        self._bytes: dict[int, bytes] = {}
        # Some checkpoints ask for a BOS only in the config, and leave it out of tokenizer.json.
        bos = self._named_id("bos_token") if self.config.get("add_bos_token") is True else None
        self._missing_bos = [] if bos is None or bos in core.encode("").ids[:1] else [bos]

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        return cls(*read_tokenizer(Path(folder)))

    def to_json(self) -> str:
        """In the format of tokenizer.json."""
        text: str = self._core.to_str()
        return text

    def encode(
        self, text: str, *, add_special_tokens: bool = True, limit: int | None = None
    ) -> list[int]:
        """The ids of `text`, in which a special token's spelling is that token.

        `limit` is the context's length. A huge text that is far past it raises PromptTooLongError.
        """
        self.check(text, limit)
        ids = _encode(self._core, text, add_special_tokens)
        return self._missing_bos + ids if add_special_tokens else ids

    def check(self, text: str, limit: int | None = None) -> None:
        """Refuse invalid Unicode, or a text far past `limit`, without tokenizing all of it."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"The prompt has half of a surrogate pair, U+{ord(text[error.start]):04X}, at "
                f"character {error.start}. Send valid Unicode text.",
                "prompt",
            ) from None
        if limit is None or len(text) <= max(_LONG_CHARS, 8 * limit):
            return
        count = 0
        for start in range(0, len(text), _LONG_CHARS):
            # A cut adds a token or two, far fewer than the margin.
            count += len(_encode(self._core, text[start : start + _LONG_CHARS], False)) - 64
            if count > limit:
                raise PromptTooLongError.of(count, limit, counted_all=False)

    def with_special_tokens(self, ids: list[int]) -> list[int]:
        """The ids between the special tokens that `encode` would add."""
        before, after = self._special_affixes()
        return [*before, *ids, *after]

    @property
    def prefix_ids(self) -> list[int]:
        """What `encode` puts before every text: nothing, a BOS, or GLM's two tokens."""
        return self._special_affixes()[0]

    def _special_affixes(self) -> tuple[list[int], list[int]]:
        encoding = self._core.encode("a")
        added, ids = encoding.special_tokens_mask, encoding.ids
        before, after = (len(list(takewhile(bool, side))) for side in (added, added[::-1]))
        return self._missing_bos + ids[:before], ids[max(before, len(ids) - after) :]

    def aliased_encoder(self, aliases: Mapping[str, str]) -> Callable[[str], list[int]]:
        """An encoder that matches some added tokens only by alias. Costs a copy of the tables."""
        saved = json.loads(self.to_json())
        for token in saved["added_tokens"]:
            token["content"] = aliases.get(token["content"], token["content"])
        if saved["model"].get("type") == "Unigram":  # Its own pieces would match the old names.
            vocab = saved["model"]["vocab"]
            saved["model"]["vocab"] = [(aliases.get(piece, piece), score) for piece, score in vocab]
        core = tokenizers.Tokenizer.from_str(json.dumps(saved))
        # The library numbers added tokens afresh.
        true_ids = {core.token_to_id(t["content"]): t["id"] for t in saved["added_tokens"]}
        return lambda text: [true_ids.get(id_, id_) for id_ in _encode(core, text, False)]

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        kept = [id_ for id_ in ids if not (skip_special_tokens and id_ in self.special_tokens)]
        parts = [self.token_bytes(id_, first=not at) for at, id_ in enumerate(kept)]
        return b"".join(parts).decode(errors="replace")

    def token_bytes(self, token_id: int, *, first: bool = False) -> bytes:
        """What a token adds to a text: nothing, for an id that only pads the model's vocabulary.

        SentencePiece puts a space before a text's `first` token, which decoding drops again.
        """
        if first:
            return self._decode_token(token_id, first)
        if (known := self._bytes.get(token_id)) is None:
            known = self._bytes[token_id] = self._decode_token(token_id, first)
        return known

    def token_text(self, token_id: int) -> str:
        """A token for display. One that holds part of a character is spelt as OpenAI spells it."""
        data = self.token_bytes(token_id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _decode_token(self, token_id: int, first: bool) -> bytes:
        piece: str | None = self._core.id_to_token(token_id)
        if piece is None:
            return b""
        if "ByteLevel" in self._decoders:
            alphabet = byte_decoder()
            if token_id in self.added_tokens or not all(char in alphabet for char in piece):
                return piece.encode()
            return bytes(alphabet[char] for char in piece)
        byte = _BYTE_TOKEN.fullmatch(piece) if "ByteFallback" in self._decoders else None
        if byte and int(byte[1], 16) >= 0x80:
            return bytes.fromhex(byte[1])
        # The decoder's own rules say the rest: see what the piece adds after another one.
        decoder = self._core.decoder
        decode = " ".join if decoder is None else decoder.decode
        text: str = decode([piece]) if first else decode(["a", piece]).removeprefix("a")
        return text.encode()

    def token_id(self, token: str) -> int | None:
        """Of a token as the vocabulary spells it."""
        found: int | None = self._core.token_to_id(token)
        return found

    def _named_id(self, name: str) -> int | None:
        text = named_tokens(self.config).get(name)
        return None if text is None else self.token_id(text)


def common_prefix_length(a: Sequence[int], b: Sequence[int]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((at for at, (x, y) in pairs if x != y), min(len(a), len(b)))


def _encode(core: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    # Only the batch calls release the GIL, and a long text takes seconds.
    ids: list[int] = core.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    if len(text) > _TRIM_CHARS:
        return_freed_memory()
    return ids


def _decoder_types(core: tokenizers.Tokenizer) -> set[str]:
    # Pickling is the only way to look inside a sequence of decoders, short of parsing the whole
    # vocabulary a second time.
    pending = [] if core.decoder is None else [json.loads(core.decoder.__getstate__())]
    types = set()
    while pending:
        decoder = pending.pop()
        types.add(decoder["type"])
        pending += decoder.get("decoders", [])
    return types
