"""Fill-in-the-middle prompts, for tokenizers that have the markers."""

from collections.abc import Sequence
from dataclasses import dataclass

from skipstone.text.tokenizer import Tokenizer

# The markers before the prefix, before the suffix, and before the middle that the model writes.
_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen and CodeGemma.
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder and Granite.
    ("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),  # DeepSeek.
)
# A middle ends as a file does, which an instruction-tuned model no longer lists as an end token.
_ENDS = ("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|file_separator|>", "<file_sep>")


@dataclass(frozen=True)
class Infill:
    opening: list[int]
    closing: list[int]  # Holds the suffix's tokens.
    end_ids: list[int]

    @staticmethod
    def of(tokenizer: Tokenizer, suffix: str, *, add_special_tokens: bool) -> "Infill | None":
        for markers in _MARKERS:
            if len(ids := _ids_of(tokenizer, markers)) == len(markers):
                start = tokenizer.encode("", add_special_tokens=add_special_tokens)[:1]
                after = tokenizer.encode(suffix, add_special_tokens=False)
                return Infill([*start, ids[0]], [ids[1], *after, ids[2]], _ids_of(tokenizer, _ENDS))
        return None

    @property
    def added_tokens(self) -> int:
        return len(self.opening) + len(self.closing)

    def wrap(self, prefix: Sequence[int]) -> list[int]:
        return [*self.opening, *prefix, *self.closing]


def _ids_of(tokenizer: Tokenizer, spellings: Sequence[str]) -> list[int]:
    """The ids of the spellings that are a single token."""
    return [
        token_id
        for text in spellings
        for token_id in tokenizer.encode(text, add_special_tokens=False)[-1:]
        if tokenizer.token_text(token_id) == text
    ]
