"""SentencePiece's tokenizer.model, which is a protocol buffer of pieces, scores and settings."""

import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from skipstone.checkpoint.tokenizer_json import (
    Json,
    TokenType,
    add_affixes,
    merges_by_score,
    sentencepiece_tokenizer,
)
from skipstone.errors import ModelError

CONVERT = "Load the tokenizer with transformers and call save_pretrained() to write tokenizer.json."

# The numbers of the fields in sentencepiece_model.proto: of the model, a piece, and two settings.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_ALGORITHM, _SPACE_AS_SUFFIX, _BOS_ID, _EOS_ID = 3, 24, 41, 42
_RULES, _ADD_SPACE_PREFIX, _REMOVE_EXTRA_SPACES = 2, 3, 4
_BPE = 2


def from_sentencepiece(file: Path, config: Mapping[str, Any]) -> tuple[Json, dict[str, str]]:
    """The contents of a tokenizer.json, and the file's own `bos_token` and `eos_token`."""
    fields = list(_fields(file.read_bytes()))
    entries = [dict(_fields(value)) for number, value in fields if number == _PIECES]
    last = dict(fields)
    if not (entries and _TRAINER in last and _NORMALIZER in last):  # The settings come last.
        raise ValueError("it is cut short, or is not a SentencePiece model")
    trainer, normalizer = (dict(_fields(last[number])) for number in (_TRAINER, _NORMALIZER))
    if trainer.get(_ALGORITHM) != _BPE or trainer.get(_SPACE_AS_SUFFIX):
        raise ModelError(f"{file} is of a kind other than Llama's and Gemma's BPE. {CONVERT}")
    if normalizer.get(_RULES) or normalizer.get(_REMOVE_EXTRA_SPACES, True):
        raise ModelError(f"{file} has rules of its own for normalizing text. {CONVERT}")

    pieces = [entry.get(_TEXT, b"").decode() for entry in entries]
    if len(set(pieces) - {""}) < len(pieces):
        raise ValueError("a piece is empty or repeated")
    types = [entry.get(_TYPE, TokenType.NORMAL) for entry in entries]
    scores = [struct.unpack("<f", entry.get(_SCORE, bytes(4)))[0] for entry in entries]
    prefixed = (
        normalizer.get(_ADD_SPACE_PREFIX, True) and config.get("add_prefix_space") is not False
    )
    merges = merges_by_score(pieces, types, scores)
    saved = sentencepiece_tokenizer(pieces, types, merges, add_space_prefix=bool(prefixed))
    if prefixed and config.get("legacy") is False:  # Then no space follows a special token.
        first_only = {"replacement": "\u2581", "prepend_scheme": "first", "split": False}
        saved |= {"normalizer": None, "pre_tokenizer": {"type": "Metaspace", **first_only}}

    ids = {"bos_token": trainer.get(_BOS_ID, 1), "eos_token": trainer.get(_EOS_ID, 2)}
    named = {name: pieces[id_] for name, id_ in ids.items() if id_ < len(pieces)}
    if "bos_token" in named and "add_bos_token" not in config:  # Else `Tokenizer` sees to it.
        add_affixes(saved, [named["bos_token"]], [])
    return saved, named


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number and value: an integer, or else its bytes."""
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        number, wire_type = divmod(key, 8)
        if wire_type == 0:
            value, at = _varint(message, at)
            yield number, value
            continue
        if wire_type not in (1, 2, 5):
            raise ValueError("it is not a SentencePiece model")
        size, at = _varint(message, at) if wire_type == 2 else (8 if wire_type == 1 else 4, at)
        if at + size > len(message):
            raise ValueError("it is cut short, or is not a SentencePiece model")
        yield number, message[at : at + size]
        at += size


def _varint(message: bytes, at: int) -> tuple[int, int]:
    """An integer of seven bits a byte, and where it ends. A negative one comes out huge."""
    value = 0
    for count, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("it is cut short, or is not a SentencePiece model")
