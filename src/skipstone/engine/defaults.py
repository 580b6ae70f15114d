"""A model's own settings for sampling and stopping, from its generation_config.json."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from skipstone.engine.checks import MAX_STOP_CHARS, MAX_STOPS, check_integer, check_number
from skipstone.errors import ModelError, RequestError


@dataclass(frozen=True, kw_only=True)
class GenerationDefaults:
    """What a request gets for the fields that it leaves as None, and the model's end tokens."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    stop: tuple[str, ...] = ()  # For a request that has no stop strings of its own.
    eos_token_ids: frozenset[int] = frozenset()

    @classmethod
    def from_config(cls, config: Mapping[str, Any], tokenizer_eos: int | None = None) -> Self:
        """Read a checkpoint's generation_config.json."""
        eos = config.get("eos_token_id")
        ends = [*(eos if isinstance(eos, list) else [eos]), tokenizer_eos]
        try:
            fields: dict[str, Any] = {
                name: check_number(name, config[name])
                for name in ("temperature", "top_p", "min_p", "repetition_penalty")
                if config.get(name) is not None
            }
            if config.get("top_k") is not None:
                fields["top_k"] = check_integer("top_k", config["top_k"], -1)
            ids = frozenset(check_integer("eos_token_id", id_) for id_ in ends if id_ is not None)
        except RequestError as error:
            raise ModelError(
                f"The model's generation settings are invalid: {error} "
                "Correct them in generation_config.json or Ollama's Modelfile, or download the "
                "model again."
            ) from None
        if config.get("do_sample") is False:
            fields["temperature"] = 0.0
        return cls(**fields, stop=_usable_stops(config.get("stop_strings")), eos_token_ids=ids)

    def with_stop_tokens(self, special_tokens: Mapping[int, str]) -> Self:
        """A stop string that is a special token ends the reply as one, since it adds no text."""
        ends = {id_: text for id_, text in special_tokens.items() if text in self.stop}
        stop = tuple(text for text in self.stop if text not in ends.values())
        return replace(self, stop=stop, eos_token_ids=self.eos_token_ids.union(ends))


def _usable_stops(listed: object) -> tuple[str, ...]:
    """Those of a model's `stop_strings` that a request could have. It still runs without others."""
    stops = listed if isinstance(listed, list) else [listed] * bool(listed)
    usable = [stop for stop in stops if isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_CHARS]
    if left_out := len(stops) - len(usable := usable[:MAX_STOPS]):
        message = "Ignoring %d of the model's stop_strings. Up to %d apply, of 1 to %d characters."
        logging.getLogger("skipstone").warning(message, left_out, MAX_STOPS, MAX_STOP_CHARS)
    return tuple(usable)
