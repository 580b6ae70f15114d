"""transformers' `generation_config`, read as the request fields that mean the same."""

from typing import Any, Literal, NoReturn

import msgspec

from skipstone.datafiles.json_limits import check_json_limits
from skipstone.errors import RequestError

_FIELD = "generation_config"
# Settings that would change the reply and have no counterpart, each with its neutral value.
_UNSUPPORTED: dict[str, object] = {
    "trust_remote_code": False,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "num_beam_groups": 1,
    "no_repeat_ngram_size": 0,
    "bad_words_ids": [],
    "force_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
}
_RENAMED = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "num_return_sequences": "n",
    "stop_strings": "stop",
}


class GenerationConfig(msgspec.Struct):
    max_new_tokens: int | None = None
    min_new_tokens: int | None = None
    num_return_sequences: int | None = None
    stop_strings: str | list[str] | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] | None = None
    do_sample: bool | None = None
    num_beams: int | None = None
    eos_token_id: int | list[int] | None = None

    @staticmethod
    def read(given: str | dict[str, Any] | None) -> "GenerationConfig":
        if not given:
            return GenerationConfig()
        try:
            if isinstance(given, str):
                check_json_limits(given.encode(), _FIELD)
                given = msgspec.json.decode(given, type=dict[str, Any])
            config = msgspec.convert(given, GenerationConfig)
        except msgspec.DecodeError as error:
            _refuse(
                f"is invalid ({str(error)[:200]}). Send a JSON object of settings, as a string."
            )
        for name, neutral in _UNSUPPORTED.items():
            if given.get(name) not in (None, neutral):
                _refuse(f"has `{name}`, which this server cannot honour. Leave that setting out.")
        if config.do_sample and (config.num_beams or 1) > 1:
            _refuse(
                "asks to sample in a beam search. Set `do_sample` to false, or `num_beams` to 1."
            )
        return config

    def request_fields(self) -> dict[str, Any]:
        """Values for the fields that the request itself leaves unset."""
        fields = {
            _RENAMED.get(key, key): value for key, value in msgspec.structs.asdict(self).items()
        }
        del fields["eos_token_id"]
        if (width := fields.pop("num_beams") or 1) > 1:
            fields.update(use_beam_search=True, best_of=width, temperature=0.0)
        if fields.pop("do_sample") is False:
            fields["temperature"] = 0.0
        return fields

    @property
    def eos_token_ids(self) -> list[int]:
        ids = self.eos_token_id
        return [ids] if isinstance(ids, int) else ids or []


def _refuse(problem: str) -> NoReturn:
    raise RequestError(f"`{_FIELD}` {problem}", _FIELD) from None
