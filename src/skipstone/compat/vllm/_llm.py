"""vLLM's `LLM` class, for offline batches."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import count
from numbers import Integral
from pathlib import Path
from typing import Any, TypeAlias

from skipstone.chat.prompt import PromptBuilder
from skipstone.chat.settings import ChatSettings
from skipstone.checkpoint.sentence.modules import transformer_folder
from skipstone.compat.vllm._args import EngineArgs, choose_pooler
from skipstone.compat.vllm._base import transformers_tokenizer
from skipstone.compat.vllm._engines import LLMEngine
from skipstone.compat.vllm._inputs import PromptType, TokenizedPrompt
from skipstone.compat.vllm._lora import LoRARequest
from skipstone.compat.vllm._outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    CompletionOutput,
    OutputCollector,
    RequestOutput,
)
from skipstone.compat.vllm._params import BeamSearchParams, SamplingParams
from skipstone.compat.vllm._pooling import (
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingParams,
    PoolingRequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
    embed_all,
    score_all,
    text_of,
)
from skipstone.compat.vllm._refusals import refuse_options
from skipstone.engine.params import MAX_LOGPROBS
from skipstone.errors import RequestError
from skipstone.loaded import LoadedModel
from skipstone.pooling.arguments import pair_up
from skipstone.progress import terminal_progress

logger = logging.getLogger("skipstone.compat.vllm")

Messages: TypeAlias = Sequence[Mapping[str, Any]]
Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None
Pooling: TypeAlias = PoolingParams | Sequence[PoolingParams] | None
Adapters: TypeAlias = LoRARequest | Sequence[LoRARequest | None] | None


class LLM:
    """Takes the fields of `EngineArgs`. Each method gives its outputs in the order of its input."""

    def __init__(self, model: str | Path, **engine_args: Any) -> None:
        self._args = EngineArgs(model, **engine_args)
        self._pooling = choose_pooler(self._args)
        self._request_ids = count()
        if self._pooling.pooler is None:
            self.llm_engine = LLMEngine(self._args)

    @cached_property
    def llm_engine(self) -> LLMEngine:
        """A decoder that pools gets one when it is first asked to generate."""
        self._pooling.require_generation()
        return LLMEngine(self._args)

    @property
    def _model(self) -> LoadedModel:
        return self.llm_engine._model

    def get_tokenizer(self) -> Any:
        if pooler := self._pooling.pooler:
            return transformers_tokenizer(transformer_folder(pooler.folder), pooler.tokenizer)
        return self.llm_engine.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        return self.llm_engine._default_params()

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType] | None = None,
        sampling_params: Params = None,
        prompt_token_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        priority: Sequence[int] | None = None,
        **unsupported: Any,
    ) -> list[RequestOutput]:
        refuse_options(unsupported)
        if prompt_token_ids is not None:
            rows = _as_list(prompt_token_ids)
            texts = _broadcast("prompts", prompts, len(rows))
            batch = [{"prompt": t, "prompt_token_ids": r} for t, r in zip(texts, rows, strict=True)]
        else:
            batch = _as_list(prompts)
        return self._run(batch, sampling_params, priority, lora_request, use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        *,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **unsupported: Any,
    ) -> list[RequestOutput]:
        """Replies are the model's own text: as in vLLM, calls and reasoning are left unparsed."""
        if chat_template_content_format != "auto":
            unsupported["chat_template_content_format"] = chat_template_content_format
        refuse_options(unsupported)
        chat = self._model.chat
        if chat_template is not None:
            chat = PromptBuilder(chat.template, self._model.tokenizer, chat.opening, chat.images)
            chat.configure(ChatSettings(template=chat_template))
        many = isinstance(messages, list | tuple) and messages and isinstance(messages[0], Sequence)
        prompts, warnings = [], dict[str, None]()
        for conversation in messages if many else [messages]:
            prompt = chat.prompt(
                conversation,
                tools=tools,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                chat_template_kwargs=chat_template_kwargs,
            )
            text = self._model.tokenizer.decode(prompt.token_ids)
            prompts.append(TokenizedPrompt(text, prompt.token_ids, images=prompt.images))
            warnings.update(dict.fromkeys(prompt.warnings))
        for warning in warnings:
            logger.warning("%s", warning)
        return self._run(prompts, sampling_params, None, lora_request, use_tqdm)

    def beam_search(
        self,
        prompts: Sequence[PromptType],
        params: BeamSearchParams,
        lora_request: Adapters = None,
        *,
        use_tqdm: bool = False,
        **unsupported: Any,
    ) -> list[BeamSearchOutput]:
        refuse_options(unsupported)
        if not isinstance(params, BeamSearchParams):
            raise RequestError("`params` must be a BeamSearchParams.", "params")
        width = params.beam_width
        if type(width) is not int or width < 1:
            raise RequestError(f"`beam_width` must be above 0, not {width!r}.", "beam_width")
        search = SamplingParams(
            use_beam_search=True,
            n=width,
            logprobs=min(2 * width, MAX_LOGPROBS),
            max_tokens=params.max_tokens,
            ignore_eos=params.ignore_eos,
            temperature=params.temperature,
            length_penalty=params.length_penalty,
        )
        outputs = self._run(_as_list(prompts), search, None, lora_request, use_tqdm)
        return [BeamSearchOutput([self._beam(out, b) for b in out.outputs]) for out in outputs]

    def embed(
        self,
        prompts: PromptType | Sequence[PromptType],
        *,
        pooling_params: Pooling = None,
        **options: Any,
    ) -> list[EmbeddingRequestOutput]:
        """It takes the options of `encode`."""
        outputs = self.encode(prompts, pooling_params, **options)
        vectors = (EmbeddingOutput(each.outputs.data.tolist()) for each in outputs)
        return [
            EmbeddingRequestOutput(each.request_id, vector, each.prompt_token_ids)
            for each, vector in zip(outputs, vectors, strict=True)
        ]

    def encode(
        self,
        prompts: PromptType | Sequence[PromptType],
        pooling_params: Pooling = None,
        *,
        pooling_task: str | None = None,
        use_tqdm: bool = True,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **unsupported: Any,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        refuse_options(unsupported)
        pooler, texts = self._pooling.require_pooler(), list(map(text_of, _as_list(prompts)))
        each_params = _broadcast("pooling_params", pooling_params, len(texts))
        for task in (pooling_task, *(getattr(params, "task", None) for params in each_params)):
            if task not in (None, "embed"):
                raise RequestError(
                    f'Skipstone has no pooling task {task!r:.40}. Use "embed".', "pooling_task"
                )
        cut = {"truncate_prompt_tokens": truncate_prompt_tokens, **(tokenization_kwargs or {})}
        return [
            PoolingRequestOutput(str(next(self._request_ids)), PoolingOutput(vector), ids)
            for vector, ids in embed_all(pooler, texts, each_params, cut)
        ]

    def score(
        self,
        data_1: PromptType | Sequence[PromptType],
        data_2: PromptType | Sequence[PromptType],
        /,
        *,
        pooling_params: PoolingParams | None = None,
        use_tqdm: bool = True,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **unsupported: Any,
    ) -> list[ScoringRequestOutput]:
        refuse_options(unsupported)
        pairs = pair_up(*(list(map(text_of, _as_list(data))) for data in (data_1, data_2)))
        cut = {"truncate_prompt_tokens": truncate_prompt_tokens, **(tokenization_kwargs or {})}
        return [
            ScoringRequestOutput(str(next(self._request_ids)), ScoringOutput(score), ids)
            for score, ids in score_all(self._pooling.require_pooler(), pairs, pooling_params, cut)
        ]

    def _beam(self, output: RequestOutput, beam: CompletionOutput) -> BeamSearchSequence:
        tokens = output.prompt_token_ids + beam.token_ids
        assert beam.logprobs is not None
        assert beam.cumulative_logprob is not None
        return BeamSearchSequence(
            tokens=tokens,
            logprobs=beam.logprobs,
            cum_logprob=beam.cumulative_logprob,
            text=self._model.tokenizer.decode(tokens),
            finish_reason=beam.finish_reason,
            stop_reason=beam.stop_reason,
        )

    def _run(
        self,
        prompts: Sequence[Any],
        params: Params,
        priority: object,
        adapters: Adapters,
        use_tqdm: object,
    ) -> list[RequestOutput]:
        batch = self._prepare_all(prompts, params, priority, adapters)
        with contextlib.ExitStack() as stack:  # An error or an interrupt cancels the rest.
            progress = stack.enter_context(terminal_progress())
            streams = [stack.enter_context(self._model.submit(c.request)) for c in batch]
            for done, (stream, collector) in enumerate(zip(streams, batch, strict=True)):
                if use_tqdm:
                    progress("Prompts", done, len(batch))
                for delta in stream:
                    collector.add(delta)
            if use_tqdm and batch:
                progress("Prompts", len(batch), len(batch))
        return [collector.total for collector in batch]

    def _prepare_all(
        self, prompts: Sequence[Any], params: Params, priority: object, adapters: Adapters
    ) -> list[OutputCollector]:
        """Check every request before any starts, so that a bad one wastes no work."""
        engine = self.llm_engine
        params = engine._default_params() if params is None else params
        each_params = _broadcast("sampling_params", params, len(prompts))
        priorities = _broadcast("priority", 0 if priority is None else priority, len(prompts))
        lora_requests = list(_broadcast("lora_request", adapters, len(prompts)))
        batch = []
        for index, prompt in enumerate(prompts):
            try:
                collector = engine._prepare(
                    str(next(self._request_ids)),
                    prompt,
                    each_params[index],
                    priority=priorities[index],
                    seed=engine._next_seed(),
                    lora_request=lora_requests[index],
                )
            except RequestError as error:
                place = f"In item {index}: " if len(prompts) > 1 else ""
                raise RequestError(f"{place}{error}", error.param) from None
            batch.append(collector)
        return batch


def _as_list(prompts: Any) -> list[Any]:
    """One prompt or several, as a list of prompts."""
    if isinstance(prompts, str | bytes | Mapping) or not hasattr(prompts, "__iter__"):
        return [prompts]
    items = list(prompts)
    return [items] if items and isinstance(items[0], Integral) else items


def _broadcast(name: str, given: Any, prompts: int) -> Sequence[Any]:
    """A value for each prompt, from one for all or a list."""
    if not isinstance(given, list | tuple):
        return [given] * prompts
    if len(given) != prompts:
        raise RequestError(
            f"`{name}` has {len(given)} items for {prompts} prompts. Give one for each.", name
        )
    return given
