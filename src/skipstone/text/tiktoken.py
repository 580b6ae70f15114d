"""GLM-4's first tokenizer, built from its tiktoken file without the code that ships beside it."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from skipstone.text.alphabet import byte_decoder

# A tiktoken file holds only ranks. The pre-tokenizer's pattern and the prefix are from that code.
_WORD = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_PREFIX = ("[gMASK]", "<sop>")


def from_tiktoken(file: Path, config: Mapping[str, Any]) -> Tokenizer:
    """`config` is tokenizer_config.json, which lists the special tokens."""
    ranks = _read_ranks(file)
    # tiktoken joins whichever neighbours make the token of the lowest rank. So every way to cut a
    # token into two others is a merge, in the order of the ranks.
    merges = [
        (token[:cut], token[cut:])
        for token in ranks
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    core = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORD), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    core.decoder = decoders.ByteLevel()
    added = {int(id_): token for id_, token in config.get("added_tokens_decoder", {}).items()}
    for id_, token in sorted(added.items()):
        text = token["content"]
        core.add_tokens([AddedToken(text, special=token.get("special", True), normalized=False)])
        if core.token_to_id(text) != id_:
            raise ValueError(f"it does not leave the id {id_} for the token {text}")
    prefix = [(text, core.token_to_id(text)) for text in _PREFIX]
    if any(id_ is None for _, id_ in prefix):
        raise ValueError(f"tokenizer_config.json beside it does not list {' and '.join(_PREFIX)}")
    core.post_processor = processors.TemplateProcessing([*_PREFIX, "$A"], special_tokens=prefix)
    return core


def _read_ranks(file: Path) -> dict[str, int]:
    """Each line is a token's bytes in base64, and its rank."""
    letters = {byte: letter for letter, byte in byte_decoder().items()}
    ranked = []
    for number, line in enumerate(file.read_text(encoding="utf-8-sig").splitlines(), 1):
        try:
            if line.strip():
                token, rank = line.split()
                data = base64.b64decode(token, validate=True)
                ranked.append((int(rank), data.decode("latin-1").translate(letters)))
        except ValueError:
            raise ValueError(f"line {number} is not a token in base64 and its rank") from None
    ranks = {token: rank for rank, token in sorted(ranked)}
    if list(ranks.values()) != list(range(len(ranked))):
        raise ValueError("a token or a rank is missing or repeated")
    if not all(letter in ranks for letter in letters.values()):
        raise ValueError("some bytes have no token")
    return ranks
