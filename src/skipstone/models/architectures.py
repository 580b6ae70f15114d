"""The table of architectures: which function builds the graph of each `model_type`."""

from collections.abc import Callable, Mapping
from typing import Any

from skipstone.checkpoint.config import Config
from skipstone.checkpoint.multimodal import is_multimodal, text_config
from skipstone.errors import ModelError
from skipstone.graph.values import Graph
from skipstone.models.chatglm import chatglm
from skipstone.models.gemma2 import gemma2
from skipstone.models.gemma3 import gemma3
from skipstone.models.gemma4 import gemma4, gemma4_unified
from skipstone.models.glm import glm, glm4
from skipstone.models.gpt_oss import gpt_oss
from skipstone.models.llama import llama
from skipstone.models.mistral import ministral3, mistral
from skipstone.models.phi3 import phi3
from skipstone.models.qwen2 import qwen2
from skipstone.models.qwen3 import qwen3
from skipstone.models.qwen3_5 import qwen3_5, qwen3_5_moe
from skipstone.models.qwen3_moe import qwen3_moe

_ARCHITECTURES: dict[str, Callable[[Config, int | None], Graph]] = {
    "chatglm": chatglm,
    "gemma2": gemma2,
    "gemma3_text": gemma3,
    "gemma4_text": gemma4,
    "gemma4_unified_text": gemma4_unified,
    "glm": glm,
    "glm4": glm4,
    "gpt_oss": gpt_oss,
    "llama": llama,
    "ministral": mistral,
    "ministral3": ministral3,
    "mistral": mistral,
    "phi3": phi3,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_5_text": qwen3_5,
    "qwen3_5_moe_text": qwen3_5_moe,
    "qwen3_moe": qwen3_moe,
}


def is_decoder(config: Mapping[str, Any]) -> bool:
    kind = text_config(config).get("model_type")
    return isinstance(kind, str) and kind in _ARCHITECTURES


def build_graph(config: Mapping[str, Any], max_model_len: int | None = None) -> Graph:
    """The graph of a model, or of a multimodal one's language model, from its config.json alone."""
    settings = Config(text_config(config), "text_config." if is_multimodal(config) else "")
    kind = settings.text("model_type")
    if kind not in _ARCHITECTURES:
        raise ModelError(
            f"The architecture {kind!r} is not supported. Choose a model whose config.json has one "
            f"of the model_types {', '.join(_ARCHITECTURES)}, such as "
            "HuggingFaceTB/SmolLM2-360M-Instruct."
        )
    return _ARCHITECTURES[kind](settings, max_model_len)
