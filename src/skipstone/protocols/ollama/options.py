"""A request's `options`, as sampling parameters. Each is honoured, harmless or warned of."""

from collections.abc import Mapping
from typing import Any

import msgspec

from skipstone.errors import RequestError
from skipstone.types import Constraint, SamplingParams

_SAME_NAMES = (
    "temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "stop"
)  # fmt: skip
# The request's name for each of the engine's, for error messages.
FIELD_NAMES = {
    "max_tokens": "options.num_predict",
    "repetition_penalty": "options.repeat_penalty",
    **{name: f"options.{name}" for name in _SAME_NAMES},
}
# They say how to load a model or shift its context, or they only tune `mirostat`.
_HARMLESS = frozenset(
    {"embedding_only", "f16_kv", "logits_all", "low_vram", "main_gpu", "num_batch", "num_gpu"}
    | {"num_keep", "num_thread", "numa", "use_mlock", "use_mmap", "vocab_only"}
    | {"mirostat_eta", "mirostat_tau"}
)
# Samplers that this server lacks, each with the value that turns it off.
_OFF = {"mirostat": 0, "penalize_newline": True, "tfs_z": 1, "typical_p": 1}
_NAMED_OPTIONS = 16  # In one warning, so that its size does not grow with the request.


class Options(msgspec.Struct):
    num_predict: int = -1
    num_ctx: int = 0
    seed: int = -1
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int = -1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    stop: str | list[str] = []

    @staticmethod
    def read(given: Mapping[str, Any], warnings: list[str]) -> "Options":
        given = {name: value for name, value in given.items() if value is not None}
        try:
            options = msgspec.convert(given, Options, strict=False)
        except msgspec.ValidationError as error:
            raise RequestError(f"`options` is invalid. {error}.", "options") from None
        others = given.keys() - Options.__struct_fields__ - _HARMLESS
        if ignored := sorted(name for name in others if given[name] != _OFF.get(name)):
            names = ", ".join(f"`{name[:64]}`" for name in ignored[:_NAMED_OPTIONS])
            more = " and others" if len(ignored) > _NAMED_OPTIONS else ""
            warnings.append(f"This server cannot honour {names}{more} in `options`.")
        if options.repeat_last_n > 0 and options.repeat_penalty not in (None, 0, 1):
            warnings.append("`repeat_penalty` covers the whole context, not only `repeat_last_n`.")
        return options

    def params(self, constraint: Constraint | None, logprobs: int | None) -> SamplingParams:
        unpenalized = self.repeat_last_n == 0 or self.repeat_penalty == 0
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return SamplingParams(
            max_tokens=None if self.num_predict < 0 else self.num_predict,
            seed=None if self.seed == -1 else self.seed,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=1.0 if unpenalized else self.repeat_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            stop=[stop for stop in stops if stop],
            constraint=constraint,
            logprobs=logprobs,
        )
