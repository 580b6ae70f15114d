"""Reads a model's tokenizer from whichever files it was saved as."""

import codecs
import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from skipstone.checkpoint import files
from skipstone.checkpoint.split_patterns import SPLIT_RULES
from skipstone.checkpoint.tokenizer_json import Json, byte_level_tokenizer
from skipstone.errors import ModelError
from skipstone.text.added_tokens import with_declared_tokens
from skipstone.text.sentencepiece import CONVERT, from_sentencepiece
from skipstone.text.tiktoken import from_tiktoken
from skipstone.text.wordpiece import apply_bert_settings, from_word_list

_REMEDY = "Download the model again, or repair the file."
_MAX_UNMERGED_TOKENS = 8  # A vocabulary may have a few that were put in by hand.
_LFS_POINTER = b"version https://git-lfs"
# A vocabulary and its merges do not say how text is split into words. The tokenizer's class does.
_RULES_BY_CLASS = {
    "GPT2Tokenizer": "gpt-2",
    "Qwen2Tokenizer": "qwen2",
    "Qwen3_5Tokenizer": "qwen35",
}


def read_tokenizer(folder: Path) -> tuple[Tokenizer, dict[str, Any]]:
    """The tokenizer, and its settings."""
    config = read_settings(folder)
    names = files.tokenizer_files(files.names_in(folder))
    if not names:
        raise ModelError(
            f"{folder / files.TOKENIZER} is missing, and there is no {files.TEKKEN}, "
            f"{files.TIKTOKEN}, or {files.VOCAB} with {files.MERGES}. Download the model again, or "
            "copy the tokenizer's files from the model that this one was trained from."
        )
    file = folder / names[0]
    with reading(file):
        if file.name == files.TOKENIZER:
            core = Tokenizer.from_buffer(file.read_bytes().removeprefix(codecs.BOM_UTF8))
        elif file.name == files.TIKTOKEN and files.is_tiktoken(config):
            core = from_tiktoken(file, config)
        elif file.name == files.WORD_LIST:
            core = from_word_list(file, config)
        else:
            saved, named = _convert(file, config)
            core = Tokenizer.from_str(json.dumps(saved))
            config |= {name: text for name, text in named.items() if not config.get(name)}
        apply_bert_settings(core, config)
        try:
            return with_declared_tokens(core, config, folder), config
        except ModelError as error:
            if file.name != files.TOKENIZER:  # The other forms have no added tokens of their own.
                raise
            logging.getLogger("skipstone").warning("Using only the tokens of %s. %s", file, error)
            return core, config


def read_settings(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json, with the tokens that the older layout names in a file of their own."""
    file, older = folder / files.TOKENIZER_CONFIG, folder / files.SPECIAL_TOKENS_MAP
    config = files.read_json(file) if file.exists() else {}
    if "added_tokens_decoder" not in config and older.exists():
        config |= files.read_json(older)
    if not (folder / files.TOKENIZER).exists() and (folder / files.TEKKEN).exists():
        return {"bos_token": "<s>", "eos_token": "</s>"} | config
    return config


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Blame the file for any failure. The tokenizers library raises nothing more specific."""
    try:
        yield
    except ModelError:
        raise
    except OSError as error:
        raise ModelError(f"Cannot read {error.filename}: {error.strerror}. {_REMEDY}") from error
    except Exception as error:
        with file.open("rb") as stream:
            if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise ModelError(
                    f"{file} is only a Git LFS pointer. Run `git lfs pull` in its folder."
                ) from None
        raise ModelError(f"{file} is damaged: {error!s:.300}. {_REMEDY}") from error


def _convert(file: Path, config: Mapping[str, Any]) -> tuple[Json, Mapping[str, str]]:
    """The contents of a tokenizer.json, and the tokens that the format names by default."""
    if file.name == files.TEKKEN:
        from skipstone.text.tekken import Tekken

        return Tekken.read(file).tokenizer_json(), {}
    kind = str(config.get("tokenizer_class")).removesuffix("Fast")
    if file.name == files.VOCAB:
        return _from_merges(file, kind), {"eos_token": "<|endoftext|>"}
    if kind == "ChatGLMTokenizer":
        raise ModelError(
            f"{file.with_name(files.TOKENIZER)} is missing, and {file.name} is ChatGLM2's or "
            "ChatGLM3's, whose special tokens are only in the model's own code. Use GLM-4."
        )
    return from_sentencepiece(file, config)


def _from_merges(file: Path, kind: str) -> Json:
    if kind not in _RULES_BY_CLASS:
        raise ModelError(
            f"{file} does not say how text is split into words, and the `tokenizer_class` of "
            f"{files.TOKENIZER_CONFIG} is none of {', '.join(_RULES_BY_CLASS)}. {CONVERT}"
        )
    ids = files.read_json(file)
    if not all(type(id_) is int for id_ in ids.values()):
        raise ValueError("an id is not an integer")
    tokens = sorted(ids, key=ids.__getitem__)
    if not tokens or [ids[token] for token in tokens] != list(range(len(tokens))):
        raise ValueError("an id is missing or repeated")
    merges = []
    with reading(listed := file.with_name(files.MERGES)):
        for number, line in enumerate(listed.read_text(encoding="utf-8-sig").split("\n"), 1):
            if not line.strip() or line.startswith("#version"):
                continue
            left, _, right = line.strip(" \t").partition(" ")
            if not (left in ids and right in ids and left + right in ids):
                raise ValueError(f"line {number} does not join two tokens of {file.name}")
            merges.append((left, right))
        # Each token but a byte or a marker comes from a merge, so a cut file shows.
        unmade = ids.keys() - {left + right for left, right in merges}
        lost = sum(len(token) > 1 and token[0] not in "<[" for token in unmade)
        if lost > _MAX_UNMERGED_TOKENS:
            raise ValueError(f"it is cut short, and has no merge for {lost:,} tokens")
    saved = byte_level_tokenizer(tokens, [], merges, SPLIT_RULES[_RULES_BY_CLASS[kind]])
    return saved | {"normalizer": {"type": "NFC"} if kind.startswith("Qwen") else None}
