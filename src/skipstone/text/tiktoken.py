"""GLM-4's first tokenizer, built from its tiktoken file without the code that ships beside it."""

import base64
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, processors

from skipstone.checkpoint.split_patterns import SPLIT_RULES
from skipstone.text.ranks import from_ranks

# A tiktoken file holds only ranks. The pre-tokenizer's pattern and the prefix are from that code.
(_WORD,) = SPLIT_RULES["glm4"].patterns
_PREFIX = ("[gMASK]", "<sop>")


def from_tiktoken(file: Path, config: Mapping[str, Any]) -> Tokenizer:
    """`config` is tokenizer_config.json, which lists the special tokens."""
    core: Tokenizer = Tokenizer.from_str(json.dumps(from_ranks(read_ranks(file), _WORD)))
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


def read_ranks(file: Path) -> list[bytes]:
    """The tokens in order. Each line is a token's bytes in base64, and its rank."""
    ranked = []
    for number, line in enumerate(file.read_text(encoding="utf-8-sig").splitlines(), 1):
        try:
            if line.strip():
                token, rank = line.split()
                ranked.append((int(rank), base64.b64decode(token, validate=True)))
        except ValueError:
            raise ValueError(f"line {number} is not a token in base64 and its rank") from None
    ranked.sort()
    if [rank for rank, _ in ranked] != list(range(len(ranked))):
        raise ValueError("a token or a rank is missing or repeated")
    return [token for _, token in ranked]
