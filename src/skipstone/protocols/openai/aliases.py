"""Request fields as llama.cpp, SGLang, OpenRouter and other OpenAI-style servers spell them."""

from collections.abc import Collection
from typing import Any

from skipstone.protocols.wire import Json

NO_TOKEN_LIMIT = 2**40  # `max_tokens` is capped at the context, so this lifts a route's default.

_RENAMED = {
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "num_predict": "max_tokens",
    "min_new_tokens": "min_tokens",
    "n_cmpl": "n",
    "repeat_penalty": "repetition_penalty",
    "random_seed": "seed",
    "sampling_seed": "seed",
    "stop_sequences": "stop",
    "no_stop_trim": "include_stop_str_in_output",
    "thinking_budget": "thinking_token_budget",
    "thinking_budget_tokens": "thinking_token_budget",
}
CONSTRAINT_ALIASES = {
    "json_schema": "guided_json",
    "grammar": "guided_grammar",
    "ebnf": "guided_grammar",
    "regex": "guided_regex",
}
# Samplers that Skipstone lacks, with the values that turn them off. Any other value is a warning.
_OFF: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("typical_p", "typical", "tfs_z", "tfs"), (1,)),
    **dict.fromkeys(("mirostat", "mirostat_mode", "top_a", "dynatemp_range"), (0,)),
    **dict.fromkeys(("dry_multiplier", "xtc_probability", "n_probs", "min_keep"), (0,)),
    "top_n_sigma": (-1, 0),
    "repeat_last_n": (-1,),  # The penalty here always covers the whole context.
    "lora": ([],),
}
# Fields about caching, logging and routing, and settings of the samplers above.
_HARMLESS = {
    *("cache_prompt", "id_slot", "n_keep", "keep_alive", "ttl", "timings_per_token"),
    *("return_progress", "request_id", "session_id", "provider", "usage", "cache_control"),
    *("mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold", "dry_base"),
    *("dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
}


def translate_aliases(fields: Json, known: Collection[str], constrained: bool) -> dict[str, str]:
    """Rename aliases in place to the `known` fields, and return each one's original spelling.

    An alias that disagrees with the field itself is left, to be reported as ignored. So is one for
    a constraint, if the request is `constrained` already.
    """
    spellings = {}

    def rename(alias: str, name: str, value: Any) -> None:
        if name in known and value is not None and name not in fields:
            fields[name], spellings[name] = value, alias

    for alias in [name for name in fields if name not in known]:
        value, name = fields[alias], _RENAMED.get(alias)
        if alias in CONSTRAINT_ALIASES and value and not constrained:
            name = CONSTRAINT_ALIASES[alias]
        if name:
            rename(alias, name, value)
            used = name in known and fields[name] == value
        elif alias in ("reasoning", "thinking", "think") and "enable_thinking" in known:
            settings = _reasoning_fields(value)
            for name, setting in settings.items():
                rename(alias, name, setting)
            used = bool(settings)
        else:
            unset = alias in CONSTRAINT_ALIASES and not value
            used = unset or alias in _HARMLESS or value in _OFF.get(alias, ())
        if used:
            del fields[alias]

    for name in ("max_tokens", "max_completion_tokens", "max_output_tokens"):
        if fields.get(name) in (-1, -2):  # llama.cpp's two ways to say "no limit".
            fields[name] = NO_TOKEN_LIMIT
    if isinstance(pairs := fields.get("logit_bias"), list) and all(map(_is_id_and_bias, pairs)):
        fields["logit_bias"] = {str(id_): -100 if bias is False else bias for id_, bias in pairs}
    return spellings


def _reasoning_fields(value: object) -> Json:
    """From Ollama's `think`, OpenRouter's `reasoning`, or Anthropic's and DeepSeek's `thinking`."""
    if isinstance(value, bool):
        return {"enable_thinking": value}
    if isinstance(value, str):
        return {"reasoning_effort": value}
    if not isinstance(value, dict):
        return {}
    enabled = value["type"] != "disabled" if "type" in value else value.get("enabled")
    return {
        "enable_thinking": enabled,
        "reasoning_effort": value.get("effort"),
        "thinking_token_budget": value.get("budget_tokens", value.get("max_tokens")),
        "include_reasoning": False if value.get("exclude") else None,
    }


def _is_id_and_bias(pair: object) -> bool:
    """llama.cpp's form of `logit_bias`, in which false bans a token."""
    return isinstance(pair, list) and len(pair) == 2 and type(pair[0]) is int
