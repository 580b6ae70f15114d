"""BERT's tokenizer, from the vocab.txt that older checkpoints have in place of tokenizer.json."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from skipstone.checkpoint import files
from skipstone.errors import ModelError
from skipstone.text.added_tokens import named_tokens
from skipstone.text.sentencepiece import CONVERT

_BERT_TOKENS = {"cls": "[CLS]", "sep": "[SEP]", "unk": "[UNK]", "pad": "[PAD]", "mask": "[MASK]"}
_MPNET_TOKENS = {"cls": "<s>", "sep": "</s>", "unk": "[UNK]", "pad": "<pad>", "mask": "<mask>"}
# Other classes read the same file, but split words with a dictionary or by rules of their own.
_CLASSES = ("bert", "distilbert", "electra", "mpnet", "nomic_bert")
# BertNormalizer's fields, by their names in tokenizer_config.json.
_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def from_word_list(file: Path, config: Mapping[str, Any]) -> Tokenizer:
    model = files.read_json(path) if (path := file.with_name(files.CONFIG)).exists() else {}
    named = config.get("tokenizer_class") or model.get("tokenizer_class") or model.get("model_type")
    if (kind := _kind(named)) not in _CLASSES:
        raise ModelError(
            f"{file} does not say how text is split into words, and {named!a:.80} is not known to "
            f"split it as BERT does. {CONVERT}"
        )
    lines = file.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
    ids = {token.rstrip(" \t"): id_ for id_, token in enumerate(lines)}
    usual, own = _MPNET_TOKENS if kind == "mpnet" else _BERT_TOKENS, named_tokens(config)
    special = {role: own.get(f"{role}_token") or token for role, token in usual.items()}
    if missing := [special[role] for role in ("cls", "sep", "unk") if special[role] not in ids]:
        raise ValueError(f"it has no line for the token {missing[0]!a}")
    core = Tokenizer(models.WordPiece(ids, unk_token=special["unk"]))
    core.normalizer = normalizers.BertNormalizer()
    core.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    core.decoder = decoders.WordPiece()
    sep, cls = ((special[role], ids[special[role]]) for role in ("sep", "cls"))
    frame = processors.RobertaProcessing if kind == "mpnet" else processors.BertProcessing
    core.post_processor = frame(sep, cls)
    core.add_special_tokens([token for token in special.values() if token in ids])
    return core


def apply_bert_settings(core: Tokenizer, config: Mapping[str, Any]) -> None:
    """As in transformers' own classes, tokenizer_config.json wins over tokenizer.json."""
    is_own_class = _kind(config.get("tokenizer_class") or "bert") in _CLASSES
    if is_own_class and isinstance(core.normalizer, normalizers.BertNormalizer):
        for key, field in _SETTINGS.items():
            if isinstance(config.get(key), bool):
                setattr(core.normalizer, field, config[key])


def _kind(tokenizer_class: object) -> str:
    return str(tokenizer_class).removesuffix("Fast").removesuffix("Tokenizer").lower()
