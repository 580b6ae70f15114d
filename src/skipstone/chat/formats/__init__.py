"""How model families mark reasoning and tool calls, by the names that vLLM's flags give them."""

from typing import NamedTuple

from skipstone.chat.formats import harmony
from skipstone.chat.formats.base import CallFormat
from skipstone.chat.formats.gemma_calls import Gemma4
from skipstone.chat.formats.json_calls import Glm4, Hermes, Llama3, Mistral, MistralArray
from skipstone.chat.formats.tagged_calls import Glm47, QwenXml


class ReasoningFormat(NamedTuple):
    opening: str
    closing: str


THINK = ReasoningFormat("<think>", "</think>")
THOUGHT = ReasoningFormat("<|channel>thought", "<channel|>")  # Gemma 4's.
ANALYSIS = ReasoningFormat(harmony.ANALYSIS, harmony.END)  # gpt-oss's.

REASONING_FORMATS: dict[str, ReasoningFormat | None] = {
    "gemma4": THOUGHT,
    "openai_gptoss": ANALYSIS,
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "seed_oss": ReasoningFormat("<seed:think>", "</seed:think>"),
    **dict.fromkeys(
        ("deepseek_r1", "deepseek_v3", "glm45", "glm47", "nemotron_v3", "olmo3", "qwen3"), THINK
    ),
    "none": None,
}

CALL_FORMATS: dict[str, CallFormat] = {
    "hermes": Hermes(),
    **dict.fromkeys(("qwen3_xml", "qwen3_coder"), QwenXml()),
    **dict.fromkeys(("llama3_json", "llama4_json"), Llama3()),
    "mistral": Mistral(),
    "mistral_array": MistralArray(),
    **dict.fromkeys(("glm47", "glm45"), Glm47()),
    "gemma4": Gemma4(),
    "glm4": Glm4(),
    "openai": harmony.Harmony(),
}
