"""A target that damages the settings of a vision tower and of its image processor."""

from skipstone import LLM, ConfigError, ModelError, OutOfMemoryError, RequestError
from tests.fuzz.folders import damaged
from tests.tiny_vision import FIRST_ADDED, picture, write_vision_model

PATTERNS = ["config.json", "*processor_config.json"]


def vision_settings(folder):
    names = ("idefics3", "gemma3", "qwen3_5")
    sources = [write_vision_model(name, folder / name) for name in names]
    messages = [{"role": "user", "content": [picture(40, 17), "Hello"]}]
    options = {"threads": 1, "quantization": "none", "kv_cache_tokens": 512, "backend": "native"}

    def sees(model):
        try:
            with LLM(model, progress=False, **options) as llm:
                return FIRST_ADDED in llm.chat(messages, max_tokens=2).prompt_token_ids
        except (ModelError, ConfigError, OutOfMemoryError, RequestError):
            return False

    assert all(map(sees, sources))
    return lambda rng: sees(damaged(rng, rng.choice(sources), folder / "model", PATTERNS))
