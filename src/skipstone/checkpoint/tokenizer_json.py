"""The contents of a tokenizer.json, from a vocabulary that is given as plain lists."""

from collections.abc import Collection, Iterable, Sequence
from enum import IntEnum
from typing import Any, TypeAlias

from skipstone.checkpoint.split_patterns import SplitRule

Json: TypeAlias = dict[str, Any]
Merge: TypeAlias = tuple[str, str]

_SPACE = "\u2581"
# Finding a piece's merges takes time in the square of its length. Real pieces are under 100 long.
_MAX_MERGED_CHARS = 512


class TokenType(IntEnum):
    """SentencePiece's numbers, which GGUF shares."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


_SPECIAL = (TokenType.UNKNOWN, TokenType.CONTROL)


def byte_level_tokenizer(
    tokens: Sequence[str], types: Sequence[int], merges: Iterable[Merge], rule: SplitRule
) -> Json:
    """GPT-2's kind of BPE, in which each character of a token stands for a byte."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    byte_level["use_regex"] = False
    saved = _bpe(tokens, types, merges, ignore_merges=rule.ignore_merges)
    splits = [*map(split_by, rule.patterns), byte_level]
    saved["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": splits}
    return saved | {"decoder": byte_level}


def sentencepiece_tokenizer(
    pieces: Sequence[str], types: Sequence[int], merges: Iterable[Merge], *, add_space_prefix: bool
) -> Json:
    """SentencePiece's kind of BPE: over characters, with a token for each byte of any other.

    The space prefix goes before the text, and before each part of it that follows an added token.
    """
    unknown = next((p for p, t in zip(pieces, types, strict=True) if t == TokenType.UNKNOWN), None)
    normalizers = [_replace(" ", _SPACE)]
    decoders = [_replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if add_space_prefix:
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return _bpe(pieces, types, merges, byte_fallback=True, unk_token=unknown, fuse_unk=True) | {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def merges_by_score(
    pieces: Sequence[str], types: Sequence[int], scores: Sequence[float]
) -> list[Merge]:
    """SentencePiece joins whichever neighbours make the piece with the best score.

    So every way to cut a piece into two others is a merge. Among equal scores it takes the leftmost
    pair, which in a run such as one of spaces is the pair with the longest left part.
    """
    joined = {
        piece: score
        for piece, kind, score in zip(pieces, types, scores, strict=True)
        if kind not in (*_SPECIAL, TokenType.BYTE) and len(piece) <= _MAX_MERGED_CHARS
    }
    ranked = [
        (-score, -cut, piece)
        for piece, score in joined.items()
        for cut in range(1, len(piece))
        if piece[:cut] in joined and piece[cut:] in joined
    ]
    return [(piece[:-cut], piece[-cut:]) for _, cut, piece in sorted(ranked)]


def split_by(pattern: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def add_affixes(saved: Json, before: Sequence[str], after: Sequence[str]) -> None:
    """Have these tokens, such as a BOS, put around a text when special tokens are added."""

    def template(sequence: str) -> list[Json]:
        first, last = (
            [{"SpecialToken": {"id": token, "type_id": 0}} for token in tokens]
            for tokens in (before, after)
        )
        return [*first, {"Sequence": {"id": sequence, "type_id": 0}}, *last]

    ids = saved["model"]["vocab"]
    saved["post_processor"] = {
        "type": "TemplateProcessing",
        "single": template("A"),
        "pair": template("A") + template("B"),
        "special_tokens": {t: {"id": t, "ids": [ids[t]], "tokens": [t]} for t in (*before, *after)},
    }


def strip_spaces_after(saved: Json, *, except_for: Collection[str]) -> None:
    """Have added tokens swallow the white space that follows them."""
    for token in saved["added_tokens"]:
        token["rstrip"] = token["content"] not in except_for


def _bpe(
    tokens: Sequence[str], types: Sequence[int], merges: Iterable[Merge], **options: Any
) -> Json:
    # Added tokens are in the model's vocabulary too, or the library would number them afresh.
    ids = {token: id_ for id_, token in enumerate(tokens)}
    matching = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": id_, "content": tokens[id_], **matching, "special": kind in _SPECIAL}
        for id_, kind in enumerate(types)
        if kind in _SPECIAL or kind == TokenType.USER_DEFINED
    ]
    usable = [(a, b) for a, b in merges if a in ids and b in ids and a + b in ids]
    model = {"type": "BPE", **options, "vocab": ids, "merges": usable}
    return {"version": "1.0", "added_tokens": added, "model": model}


def _replace(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}
