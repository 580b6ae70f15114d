"""A GGUF file's tokenizer, chat templates and sampling defaults, as a checkpoint's JSON files."""

from collections.abc import Mapping
from typing import Any

from skipstone.checkpoint import tokenizer_json
from skipstone.checkpoint.gguf.header import damaged_error
from skipstone.checkpoint.gguf.metadata import Metadata
from skipstone.checkpoint.split_patterns import SPLIT_RULES, SplitRule
from skipstone.checkpoint.tokenizer_json import Json, Merge, TokenType

_PREFIX = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
# Converters often name only one end token, so llama.cpp also knows these by their spelling.
_ENDS = {
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>"),
    *("<|end|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<EOT>", "[EOT]", "[EOS]"),
    *("<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
    # What follows a file, when filling in the middle of one.
    *("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<|file_sep|>", "<|repo_name|>", "<reponame>"),
}
_END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# Older converters gave these the type of plain text.
_FIM_PARTS = ("prefix", "middle", "suffix")
_FIM_MARKERS = {
    *(form.format(part) for form in ("<|fim_{}|>", "<fim_{}>", "<fim-{}>") for part in _FIM_PARTS),
    *(f"<\uff5cfim\u2581{part}\uff5c>" for part in ("begin", "hole", "end")),
    *("\u2581<PRE>", "\u2581<MID>", "\u2581<SUF>"),
}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# Each one's name and range here. In llama.cpp, a value past an end acts about as that end does.
_SAMPLING = {
    "temp": ("temperature", 0, 100),
    "top_k": ("top_k", 0, 2**31 - 1),
    "top_p": ("top_p", 0, 1),
    "min_p": ("min_p", 0, 1),
    "penalty_repeat": ("repetition_penalty", 0.01, 100),
}


def check_tokenizer(metadata: Mapping[str, Any], name: str) -> SplitRule | None:
    """Refuse a tokenizer of an unknown kind. Gives the rule of a byte-level one."""
    settings = Metadata(metadata, name, _PREFIX)
    if (model := settings.text("model")) not in ("gpt2", "llama", "gemma4"):
        raise settings.unsupported(f"has a tokenizer of the kind {model!r:.80}")
    if model != "gpt2" or (pre := settings.text("pre", "default")) == "gemma4":
        return None
    if pre not in SPLIT_RULES:
        raise settings.unsupported(f"splits text by the rule {pre!r:.80} ({_PREFIX}pre)")
    return SPLIT_RULES[pre]


class Vocabulary:
    """Gives the tokens that llama.cpp's tokenizer does."""

    def __init__(self, metadata: Mapping[str, Any], name: str, vocab_size: int) -> None:
        self._metadata, self._rule = metadata, check_tokenizer(metadata, name)
        self._settings = settings = Metadata(metadata, name, _PREFIX)
        self._by_score = settings.text("model") == "llama"
        # Ollama lists tokens for pictures that the embedding has no rows for.
        tokens = settings.items("tokens", str)[:vocab_size]
        types = settings.items("token_type", int) or [TokenType.NORMAL] * len(tokens)
        if len(types) < len(tokens):
            raise settings.error("token_type", "must have a type for each token")
        while tokens and types[len(tokens) - 1] == TokenType.UNUSED:  # It only pads the embedding.
            tokens.pop()
        if not tokens:
            raise settings.error("tokens", "must list the vocabulary")
        self._tokens = [token or f"[EMPTY_{id_}]" for id_, token in enumerate(tokens)]
        self._types = types[: len(tokens)]
        self._ids = {token: id_ for id_, token in enumerate(self._tokens)}
        if len(self._ids) < len(tokens):
            twice = next(t for id_, t in enumerate(self._tokens) if self._ids[t] != id_)
            raise damaged_error(name, f"its vocabulary has the token {twice!r:.80} twice")
        self._ends = self._find_ends()
        for token in (_ENDS | _FIM_MARKERS) & self._ids.keys():
            self._types[self._ids[token]] = TokenType.CONTROL

    def tokenizer(self) -> Json:
        settings, tokens, types = self._settings, self._tokens, self._types
        if self._rule:
            saved = tokenizer_json.byte_level_tokenizer(tokens, types, self._merges(), self._rule)
        else:
            prefixed = self._by_score and settings.flag("add_space_prefix", True)
            saved = tokenizer_json.sentencepiece_tokenizer(
                tokens, types, self._merges(), add_space_prefix=prefixed
            )
        if not self._rule and not self._by_score:  # Gemma 4.
            saved["pre_tokenizer"] = tokenizer_json.split_by(r"\n+")
        tokenizer_json.add_affixes(saved, self._affix("bos"), self._affix("eos"))
        model = str(self._metadata.get("general.name")).lower()
        if "phi-3" in model or "phi3" in model:  # Nothing else in the file says that they do.
            tokenizer_json.strip_spaces_after(saved, except_for=("<unk>", "<s>", "<|endoftext|>"))
        return saved

    def tokenizer_config(self, chat_template: str | None = None) -> Json:
        config: Json = {"tokenizer_class": "PreTrainedTokenizerFast"}
        for key, name in {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}.items():
            if (id_ := self._id(key)) is not None:
                config[f"{name}_token"] = self._tokens[id_]
        templates = {"default": chat_template} if chat_template else self._templates()
        if list(templates) == ["default"]:
            config["chat_template"] = templates["default"]
        elif templates:
            config["chat_template"] = [{"name": n, "template": t} for n, t in templates.items()]
        return config

    def generation_config(self) -> Json:
        sampling = Metadata(self._metadata, self._settings.name, "general.sampling.")
        config: Json = {"bos_token_id": self._id("bos"), "eos_token_id": self._ends}
        for key, (name, low, high) in _SAMPLING.items():
            if key in sampling:
                value = min(max(sampling.finite(key), low), high)
                config[name] = int(value) if key == "top_k" else value
        return config

    def _id(self, kind: str) -> int | None:
        """As in llama.cpp, an id that is out of range counts as absent."""
        id_ = self._settings.get(f"{kind}_token_id")
        if self._by_score and not self._is_id(id_):
            id_ = _SENTENCEPIECE_IDS.get(kind)
        return id_ if self._is_id(id_) else None

    def _is_id(self, value: object) -> bool:
        return type(value) is int and 0 <= value < len(self._tokens)

    def _affix(self, kind: str) -> list[str]:
        usual = kind == "bos" and (self._rule is None or self._rule.add_bos)
        gemma4 = usual and self._rule is None and not self._by_score  # Some files wrongly say no.
        id_ = self._id(kind)
        wanted = gemma4 or self._settings.flag(f"add_{kind}_token", usual)
        return [self._tokens[id_]] if wanted and id_ is not None else []

    def _find_ends(self) -> list[int]:
        ids = self._ids
        ends = [*map(self._id, _END_KEYS), *self._settings.items("eos_token_ids", int)]
        ends += sorted(ids[token] for token in _ENDS & ids.keys())
        # In some vocabularies this is only the tag of HTML.
        if "</s>" in ids and self._types[ids["</s>"]] == TokenType.CONTROL:
            ends.append(ids["</s>"])
        # In gpt-oss's format, <|end|> closes one message of a reply.
        inner = ids.get("<|end|>") if {"<|call|>", "<|calls|>"} & ids.keys() else None
        return [id_ for id_ in dict.fromkeys(ends) if id_ not in (None, inner) and self._is_id(id_)]

    def _merges(self) -> list[Merge]:
        settings = self._settings
        if self._by_score:
            scores = settings.get("scores", [0.0] * len(self._tokens))
            listed = isinstance(scores, list) and len(scores) >= len(self._tokens)
            if not listed or isinstance(scores[0], str):
                raise settings.error("scores", "must have a number for each token")
            scores = scores[: len(self._tokens)]
            return tokenizer_json.merges_by_score(self._tokens, self._types, scores)
        if "merges" not in settings:
            raise settings.error("merges", "must list the tokenizer's merges")
        # The left part may be a space itself.
        cuts = ((merge, merge.find(" ", 1)) for merge in settings.items("merges", str))
        return [(merge[:cut], merge[cut + 1 :]) for merge, cut in cuts if cut > 0]

    def _templates(self) -> dict[str, str]:
        """Some files only name one of llama.cpp's own templates, which are not Jinja."""
        found = {
            key.removeprefix(_TEMPLATE)[1:] or "default": source
            for key, source in self._metadata.items()
            if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")
        }
        return {name: text for name, text in found.items() if isinstance(text, str) and "{" in text}
