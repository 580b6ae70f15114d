"""The base of both vLLM engines: loading a model, and turning vLLM's requests into Skipstone's."""

import random
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, Self, cast

import tokenizers

from skipstone.checkpoint.files import TOKENIZER
from skipstone.checkpoint.hub import resolve_model
from skipstone.compat.vllm._args import EngineArgs, load, model_name
from skipstone.compat.vllm._inputs import TokenizedPrompt, read_prompt
from skipstone.compat.vllm._lora import LoRARequest, LoRAs
from skipstone.compat.vllm._outputs import OutputCollector
from skipstone.compat.vllm._params import SamplingParams, translate
from skipstone.engine.host.stream import Stream
from skipstone.errors import ConfigError, RequestError
from skipstone.frontend.images import check_with_images
from skipstone.images.placement import cut_between_images
from skipstone.text.added_tokens import named_tokens
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import Request

# How many tokens a choice may get ahead of its reader, who may have left for good.
_TOKENS_AHEAD = 256
_TOKENIZER_SETTINGS = ("add_bos_token", "model_max_length", "padding_side")


@dataclass(frozen=True)
class ModelConfig:
    model: str
    max_model_len: int


class EngineBase:
    """Its private methods also serve `LLM`. They are private as vLLM's engines lack them."""

    def __init__(self, engine_args: EngineArgs) -> None:
        self._model = load(engine_args)
        try:
            self._loras = LoRAs(self._model, engine_args)
        except ConfigError:
            self._model.close()
            raise
        self._config = ModelConfig(str(engine_args.model), self._model.max_model_len)
        self._name = model_name(engine_args)
        self._use_model_defaults = engine_args.generation_config == "auto"
        self._seeds = random.Random(engine_args.seed)
        self._serials = count()  # Requests are keyed by these, since vLLM lets their ids repeat.

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(engine_args)

    @property
    def model_config(self) -> ModelConfig:
        return self._config

    @property
    def tokenizer(self) -> Any:
        """transformers' tokenizer for the model, as in vLLM. Nothing else needs that package."""
        return self._hf_tokenizer

    def shutdown(self) -> None:
        """Fail the requests in flight, stop the threads and release the memory."""
        self._model.close()

    @cached_property
    def _hf_tokenizer(self) -> Any:
        model = self._model
        template = model.template.source if model.template else None
        return transformers_tokenizer(resolve_model(self._name), model.tokenizer, template)

    def _default_params(self) -> SamplingParams:
        defaults = asdict(self._model.defaults) if self._use_model_defaults else {}
        for applied_anyway in ("eos_token_ids", "stop"):
            defaults.pop(applied_anyway, None)
        return SamplingParams(**defaults)

    def _next_seed(self) -> int:
        return self._seeds.getrandbits(64)

    def _prepare(
        self,
        request_id: str,
        prompt: Any,
        params: SamplingParams,
        *,
        priority: int,
        seed: int,
        lora_request: LoRARequest | None,
    ) -> OutputCollector:
        """Translate and check a request. `seed` is for one that has none of its own."""
        if not isinstance(request_id, str):
            raise RequestError(f"`request_id` must be a string, not {request_id!r}.", "request_id")
        ours, tokenizer = translate(params), self._model.tokenizer
        read = self._truncate(read_prompt(prompt, self._model), params.truncate_prompt_tokens)
        request = Request(
            id="vllm",
            prompt=read.token_ids,
            params=replace(ours, seed=seed) if ours.seed is None else ours,
            cache_salt=read.cache_salt,
            adapter=None if lora_request is None else self._loras.get(lora_request),
            priority=priority,
        )
        request = check_with_images(self._model, request, read.images)
        collector = OutputCollector(request_id, read.text, request, params, tokenizer)
        collector.total.lora_request = lora_request
        return collector

    def _submit(self, request: Request, notify: Callable[[], None] | None = None) -> Stream:
        return self._model.submit(request, backlog=_TOKENS_AHEAD * request.params.n, notify=notify)

    def _truncate(self, prompt: TokenizedPrompt, keep: object) -> TokenizedPrompt:
        ids = prompt.token_ids
        if keep is None or not hasattr(ids, "__getitem__"):  # `check` refuses a non-list.
            return prompt
        if type(keep) is not int or (keep < 1 and keep != -1):
            raise RequestError(
                f"`truncate_prompt_tokens` must be above 0, or -1 for all that fit, not {keep!r}.",
                "truncate_prompt_tokens",
            )
        kept = self._model.max_model_len - 1 if keep == -1 else keep
        part, images = cut_between_images(prompt.images, max(0, len(ids) - kept), len(ids))
        return replace(prompt, token_ids=ids[part], images=images)


def transformers_tokenizer(folder: Path, ours: Tokenizer, template: str | None = None) -> Any:
    try:
        from transformers import AutoTokenizer
    except ImportError as error:
        raise ConfigError(
            "The tokenizer that vLLM gives is transformers'. Run `pip install transformers`."
        ) from error
    # Otherwise transformers would need the model's own code, or another package.
    if "auto_map" in ours.config or not (folder / TOKENIZER).exists():
        return _for_transformers(ours, template)
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _for_transformers(ours: Tokenizer, template: str | None) -> Any:
    """The tokenizer that the engine uses, with transformers' methods."""
    import transformers

    wrapper = cast(Any, transformers).PreTrainedTokenizerFast
    named = named_tokens(ours.config)
    settings = {key: ours.config[key] for key in _TOKENIZER_SETTINGS if key in ours.config}
    return wrapper(
        tokenizer_object=tokenizers.Tokenizer.from_str(ours.to_json()),
        chat_template=template,
        **{role: named[role] for role in wrapper.SPECIAL_TOKENS_ATTRIBUTES if role in named},
        **settings,
    )
