"""Tokens that a tokenizer's settings declare and its vocabulary lacks, as after a fine-tune."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeGuard

from tokenizers import AddedToken, Tokenizer

from skipstone.checkpoint import files
from skipstone.errors import ModelError

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_MAX_GAP = 2**16  # Unused ids before a declared one. Models pad their vocabularies by hundreds.
# Vocabularies keep spare tokens with such names, for fine-tuners to rename.
_SPARE = re.compile(r"[<\[].*(reserved|unused|placeholder|control_|special_|extra_)", re.IGNORECASE)


def named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """Such as `bos_token`, as text, from tokenizer_config.json."""
    named = {key: value for key, value in config.items() if key.endswith("_token")}
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        named |= extra
    texts: dict[str, Any] = {key: _text_of(value) for key, value in named.items()}
    # The test also drops switches such as `add_bos_token`.
    return {key: text for key, text in texts.items() if text == "" or _is_token_text(text)}


def with_declared_tokens(core: Tokenizer, config: Mapping[str, Any], folder: Path) -> Tokenizer:
    """Each at the id that is declared for it, which is its row of the embedding."""
    special = _special_texts(config)
    declared = _declared(config, folder, special)
    # A normalizer that puts a space before a text would put one before such a token too.
    normalizes = core.normalizer is None or core.normalizer.normalize_str("a") == "a"
    core = _with_spares_renamed(core, declared)
    added = core.get_added_tokens_decoder()
    next_id = max(core.get_vocab_size(False), max(added, default=-1) + 1)
    wanted: dict[str, AddedToken] = {}
    for id_, entry in sorted(declared.items()):
        text = entry["content"]
        flags = {name: entry[name] for name in _FLAGS if isinstance(entry.get(name), bool)}
        if id_ in added:  # tokenizer.json is followed, unless it only forgot that this is special.
            if added[id_].content == text and flags.get("special") and not added[id_].special:
                wanted[text] = AddedToken(text, **flags)
            continue
        if text in wanted or core.token_to_id(text) != (id_ if id_ < next_id else None):
            continue  # The vocabulary has given this id or this text to something else.
        if id_ - next_id > _MAX_GAP:
            raise ModelError(
                f"The tokenizer's settings in {folder} give {text!r:.80} the id {id_}, but its "
                f"vocabulary ends at {next_id - 1}. Use the files of one tokenizer."
            )
        # The library numbers tokens in order, so it is given one for each id that is skipped.
        fillers = (f"<|unused_id_{gap}|>" for gap in range(next_id, id_))
        wanted |= {filler: AddedToken(filler, special=True) for filler in fillers}
        flags["special"] = flags.get("special", False) or text in special
        wanted[text] = AddedToken(text, **flags | ({} if normalizes else {"normalized": False}))
        next_id = max(next_id, id_ + 1)
    for text in sorted(special - wanted.keys() - {token.content for token in added.values()}):
        # Such as an `eos_token` that was changed to one of the vocabulary's plain tokens.
        if text.startswith(("<", "[")) and core.token_to_id(text) is not None:
            wanted[text] = AddedToken(text, special=True)
    if wanted:
        core.add_tokens(list(wanted.values()))
    return core


def _text_of(token: object) -> object:
    return token.get("content") if isinstance(token, dict) else token


def _special_texts(config: Mapping[str, Any]) -> set[str]:
    lists = (config.get(key) for key in ("additional_special_tokens", "extra_special_tokens"))
    listed = (_text_of(token) for tokens in lists if isinstance(tokens, list) for token in tokens)
    texts = (*named_tokens(config).values(), *listed)
    return {text for text in texts if _is_token_text(text) and text[1:]}


def _is_token_text(text: object) -> TypeGuard[str]:
    return isinstance(text, str) and bool(text) and not re.search("[\ud800-\udfff]", text)


def _declared(
    config: Mapping[str, Any], folder: Path, special: set[str]
) -> dict[int, dict[str, Any]]:
    """By id. As in transformers, added_tokens.json counts only where the newer list is absent."""
    file, listed = folder / files.TOKENIZER_CONFIG, config.get("added_tokens_decoder")
    if listed is None and (file := folder / files.ADDED_TOKENS).is_file():
        listed = {
            str(id_): {"content": text, "special": text in special}
            for text, id_ in files.read_json(file).items()
        }
    if not listed:
        return {}
    if not isinstance(listed, dict) or not all(
        re.fullmatch("[0-9]{1,9}", id_) and isinstance(e, dict) and _is_token_text(e.get("content"))
        for id_, e in listed.items()
    ):
        raise ModelError(
            f"{file} does not pair each added token with an id. Download the model again, or "
            "repair the file."
        )
    return {int(id_): entry for id_, entry in listed.items()}


def _with_spares_renamed(core: Tokenizer, declared: Mapping[int, dict[str, Any]]) -> Tokenizer:
    names = {
        old: entry["content"]
        for id_, entry in declared.items()
        if core.token_to_id(entry["content"]) is None
        and _SPARE.match(old := core.id_to_token(id_) or "")
        and not _SPARE.match(entry["content"])
    }
    if not names or len(set(names.values())) < len(names):
        return core
    saved = json.loads(core.to_str())
    model = saved["model"]
    if model["type"] != "BPE":
        return core
    for token in saved["added_tokens"]:
        token["content"] = names.get(token["content"], token["content"])
    model["vocab"] = {names.get(piece, piece): id_ for piece, id_ in model["vocab"].items()}
    model["merges"] = [(a, b) for a, b in model["merges"] if names.keys().isdisjoint((a, b, a + b))]
    renamed: Tokenizer = Tokenizer.from_str(json.dumps(saved))
    return renamed
