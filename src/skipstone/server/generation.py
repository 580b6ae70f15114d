"""The fields that every generating route takes, and the core requests that they become."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar
from uuid import uuid4

from skipstone.errors import RequestError
from skipstone.loaded import LoadedModel
from skipstone.server.body import Body, unsupported
from skipstone.server.errors import ApiError
from skipstone.types import Request, SamplingParams


class StreamOptions(Body):
    include_usage: bool | None = None


class GenerationBody(Body, kw_only=True):
    """Only types are checked here. The engine checks ranges, for every way into it alike."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    cache_salt: str | None = None
    priority: int = 0
    best_of: int | None = None

    # Those below have the names of `SamplingParams`, which also holds their defaults.
    max_tokens: int | None = None
    min_tokens: int | None = None
    n: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: int | None = None

    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "bad_words": ([],),
        "generation_config": ("", "{}"),
        "guided_choice": (),
        "guided_grammar": (),
        "guided_json": (),
        "guided_regex": (),
        "logits_processors": ([],),
        "response_format": ({"type": "text"},),
        "structural_tag": (),
        "structured_outputs": ({},),
        "truncate_prompt_tokens": (),
        "use_beam_search": (False,),
    }
    HARMLESS: ClassVar[frozenset[str]] = frozenset({"metadata", "store", "user"})

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def sampling_params(self, **overrides: Any) -> SamplingParams:
        """`overrides` are the fields that a route spells, or defaults, in its own way."""
        if self.best_of not in (None, 1, self.n):
            raise unsupported("best_of")
        given = {name: getattr(self, name) for name in _SAMPLING_FIELDS} | overrides
        return SamplingParams(**{name: value for name, value in given.items() if value is not None})

    def request(
        self,
        model: LoadedModel,
        prompt: Sequence[int],
        params: SamplingParams,
        spelling: Mapping[str, str],
    ) -> Request:
        """A checked request. `spelling` maps the engine's name for a field to the route's."""
        request = Request(
            id=uuid4().hex,
            prompt=prompt,
            params=params,
            cache_salt=self.cache_salt,
            priority=self.priority,
        )
        try:
            model.check(request)
        except RequestError as error:
            # Agents trim their history when they see this code.
            overlong = error.param == "prompt" and len(prompt) >= model.max_model_len
            code = "context_length_exceeded" if overlong else None
            param = spelling.get(error.param or "", error.param)
            message = str(error).replace(f"`{error.param}`", f"`{param}`")
            raise ApiError(400, message, param=param, code=code) from None
        return request


_SAMPLING_FIELDS = SamplingParams.__dataclass_fields__.keys() & GenerationBody.__struct_fields__
