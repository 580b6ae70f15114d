"""How byte-level BPE tokenizers split a text into words, by the names that llama.cpp gives them.

A GGUF file holds only the name. Each pattern in a tuple splits the pieces that the last one left.
"""

from typing import NamedTuple

_SUFFIX = "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_CJK = r"[\x{4e00}-\x{9fa5}\x{800}-\x{4e00}\x{ac00}-\x{d7ff}]+"


def _gpt4(digits: str, letter: str = r"\p{L}") -> str:
    return rf"{_SUFFIX}|{_LEAD}[{letter}]+|{digits}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, suffix: str = "") -> str:
    """Words also end where the case changes. Letters without a case count as both."""
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class SplitRule(NamedTuple):
    patterns: tuple[str, ...]
    ignore_merges: bool = False  # A word that is a token is taken whole.
    add_bos: bool = False  # Unless the file says otherwise.


_DEEPSEEK3 = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES
)
_RULES = {
    "default": SplitRule((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais mellum gigachat trillion a.x-4.0 granite-docling exaone4": (
        SplitRule((_GPT2,))
    ),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": (
        SplitRule((_DIGIT, _GPT2))
    ),
    "falcon": SplitRule((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": (
        SplitRule((_gpt4(_THREE_DIGITS),), ignore_merges=True, add_bos=True)
    ),
    "dbrx smaug-bpe chatglm-bpe": SplitRule((_gpt4(_THREE_DIGITS),)),
    "glm4 glm5": SplitRule((_gpt4(_THREE_DIGITS),), ignore_merges=True),
    "minicpm5": SplitRule((_THREE_DIGITS, _gpt4(r"\p{N}+")), ignore_merges=True),
    "qwen2 deepseek-r1-qwen megrez kormo stablelm2 hunyuan solar-open": SplitRule((_gpt4(_DIGIT),)),
    "qwen35": SplitRule((_gpt4(_DIGIT, r"\p{L}\p{M}"),)),
    "tekken pixtral": SplitRule((_by_case(_DIGIT),), ignore_merges=True, add_bos=True),
    "gpt-4o llama4 kanana2": SplitRule((_by_case(_THREE_DIGITS, f"{_SUFFIX}?"),)),
    "seed-coder": SplitRule(
        (rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}",)
    ),
    "deepseek-coder": SplitRule((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
    "deepseek-v3": SplitRule((_THREE_DIGITS, r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+", _DEEPSEEK3)),
}
SPLIT_RULES = {name: rule for names, rule in _RULES.items() for name in names.split()}
