"""Mistral's tekken.json: tiktoken's ranks, after a block of special tokens."""

import base64
from pathlib import Path
from typing import Annotated, Self

import msgspec

from skipstone.checkpoint.tokenizer_json import Json, add_affixes
from skipstone.text.ranks import from_ranks

_BOS = "<s>"
_MAX_SPECIAL_TOKENS = 2**16  # Every published file has 1,000.
# Files up to version 7 do not list their special tokens.
_EARLY_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)


class _Config(msgspec.Struct):
    pattern: str
    default_vocab_size: int  # The file has more tokens than the model uses.
    default_num_special_tokens: Annotated[int, msgspec.Meta(ge=3, le=_MAX_SPECIAL_TOKENS)]
    version: Annotated[str, msgspec.Meta(pattern=r"^v[0-9]{1,4}\Z")]


class _Token(msgspec.Struct):
    rank: int
    token_bytes: str


class _SpecialToken(msgspec.Struct):
    rank: int
    token_str: Annotated[str, msgspec.Meta(min_length=1)]


class Efforts(msgspec.Struct):
    """The values of `reasoning_effort` that the model was trained on."""

    values: list[str]
    default: str | None = None


class _Settings(msgspec.Struct):
    reasoning_effort: Efforts | None = None


class Tekken(msgspec.Struct):
    config: _Config
    vocab: list[_Token]
    special_tokens: list[_SpecialToken] | None = None
    model_settings_builder: _Settings | None = None

    @classmethod
    def read(cls, file: Path) -> Self:
        return msgspec.json.decode(file.read_text(encoding="utf-8-sig"), type=cls)

    @property
    def version(self) -> int:
        return int(self.config.version[1:])

    @property
    def efforts(self) -> Efforts | None:
        return self.model_settings_builder.reasoning_effort if self.model_settings_builder else None

    def special_texts(self) -> list[str]:
        """By id."""
        if self.special_tokens is None and self.version > 7:
            raise ValueError("it does not list its special tokens")
        listed = {token.rank: token.token_str for token in self.special_tokens or ()}
        listed = listed or dict(enumerate(_EARLY_SPECIAL_TOKENS))
        ids = range(self.config.default_num_special_tokens)
        return [listed.get(id_, f"<SPECIAL_{id_}>") for id_ in ids]

    def tokenizer_json(self) -> Json:
        special = self.special_texts()
        count = self.config.default_vocab_size - len(special)
        used = self.vocab[: max(0, count)]
        if len(used) != count or any(token.rank != at for at, token in enumerate(used)):
            raise ValueError("a token or a rank is missing or repeated")
        if _BOS not in special:
            raise ValueError(f"it has no {_BOS}")
        ranked = [base64.b64decode(token.token_bytes, validate=True) for token in used]
        saved = from_ranks(ranked, self.config.pattern, special)
        add_affixes(saved, [_BOS], [])
        return saved
