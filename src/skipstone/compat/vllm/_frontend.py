"""What vLLM's three entry points do alike: load a model, and make Skipstone's requests."""

import random
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, cast

import tokenizers

from skipstone.chat.template import named_tokens
from skipstone.checkpoint.hub import resolve_model
from skipstone.compat.vllm._args import EngineArgs, load, model_name
from skipstone.compat.vllm._inputs import read_prompt
from skipstone.compat.vllm._outputs import Collector
from skipstone.compat.vllm._params import SamplingParams, translate
from skipstone.errors import ConfigError, RequestError
from skipstone.loaded import LoadedModel
from skipstone.types import Request

# How many tokens a choice may get ahead of its reader, who may have left for good.
_TOKENS_AHEAD = 256
_TOKENIZER_SETTINGS = ("add_bos_token", "model_max_length", "padding_side")


@dataclass(frozen=True)
class ModelConfig:
    model: str
    max_model_len: int


class Checked(NamedTuple):
    """A request that is ready to start."""

    request: Request
    collector: Collector

    @property
    def backlog(self) -> int:
        return _TOKENS_AHEAD * self.request.params.n


class Frontend:
    def __init__(self, args: EngineArgs) -> None:
        self.model = load(args)
        self.config = ModelConfig(str(args.model), self.model.max_model_len)
        self._name = model_name(args)
        self._model_defaults = args.generation_config == "auto"
        self._seeds = random.Random(args.seed)

    @cached_property
    def hf_tokenizer(self) -> Any:
        try:
            from transformers import AutoTokenizer
        except ImportError as error:
            raise ConfigError(
                "The tokenizer that vLLM gives is transformers'. Run `pip install transformers`."
            ) from error
        if "auto_map" in self.model.tokenizer.config:  # Its class is in the model's own code.
            return _for_transformers(self.model)
        return AutoTokenizer.from_pretrained(resolve_model(self._name), trust_remote_code=False)

    def default_params(self) -> SamplingParams:
        defaults = asdict(self.model.defaults) if self._model_defaults else {}
        defaults.pop("eos_token_ids", None)
        return SamplingParams(**defaults)

    def next_seed(self) -> int:
        return self._seeds.getrandbits(64)

    def check(
        self, request_id: str, prompt: Any, params: SamplingParams, *, priority: int, seed: int
    ) -> Checked:
        """`seed` is for a request that has none of its own."""
        if not isinstance(request_id, str):
            raise RequestError(f"`request_id` must be a string, not {request_id!r}.", "request_id")
        ours, tokenizer = translate(params), self.model.tokenizer
        read = read_prompt(prompt, tokenizer)
        request = Request(
            id="vllm",
            prompt=self._truncate(read.token_ids, params.truncate_prompt_tokens),
            params=replace(ours, seed=seed) if ours.seed is None else ours,
            cache_salt=read.cache_salt,
            priority=priority,
        )
        request = self.model.check(request)
        return Checked(request, Collector(request_id, read.text, request.prompt, params, tokenizer))

    def _truncate(self, ids: Any, keep: object) -> Any:
        if keep is None or not hasattr(ids, "__getitem__"):  # The check refuses the latter.
            return ids
        if type(keep) is not int or (keep < 1 and keep != -1):
            raise RequestError(
                f"`truncate_prompt_tokens` must be above 0, or -1 for all that fit, not {keep!r}.",
                "truncate_prompt_tokens",
            )
        return ids[-(self.model.max_model_len - 1 if keep == -1 else keep) :]


def _for_transformers(model: LoadedModel) -> Any:
    """The tokenizer that the engine uses, with transformers' methods."""
    import transformers

    ours, wrapper = model.tokenizer, cast(Any, transformers).PreTrainedTokenizerFast
    named = named_tokens(ours.config)
    settings = {key: ours.config[key] for key in _TOKENIZER_SETTINGS if key in ours.config}
    return wrapper(
        tokenizer_object=tokenizers.Tokenizer.from_str(ours.to_json()),
        chat_template=model.template and model.template.source,
        **{role: named[role] for role in wrapper.SPECIAL_TOKENS_ATTRIBUTES if role in named},
        **settings,
    )
