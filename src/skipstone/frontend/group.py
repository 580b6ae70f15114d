"""Checks the prompts of one call. Whatever they share is checked, compiled and stored once."""

from collections.abc import Sequence
from dataclasses import replace
from uuid import uuid4

from skipstone.engine.grammar import Grammar
from skipstone.engine.params import check_next_prompt
from skipstone.frontend.images import check_with_images
from skipstone.frontend.request import GenerationOptions
from skipstone.images.placement import PlacedImage
from skipstone.loaded import LoadedModel
from skipstone.types import ReplyMarkers, Request, SamplingParams


class PromptGroup:
    """Makes a checked request of each of `size` prompts."""

    def __init__(
        self,
        model: LoadedModel,
        options: GenerationOptions,
        params: SamplingParams,
        markers: ReplyMarkers | None,
        size: int,
    ) -> None:
        greedy_by_default = params.temperature is None and not model.defaults.temperature
        if options.sample_by_default and greedy_by_default:
            params = replace(params, temperature=1.0)
        self._model, self._options, self._params, self._markers = model, options, params, markers
        self._id = uuid4().hex if size > 1 else None
        self._first: Request | None = None
        # By the prompt's last token, where token healing may move that into the grammar.
        self._grammars: dict[int | None, Grammar] = {}

    def check(
        self, token_ids: Sequence[int], images: Sequence[PlacedImage], *, heal: bool = False
    ) -> Request:
        model, options = self._model, self._options
        request = Request(
            id=uuid4().hex,
            prompt=token_ids,
            params=self._params,
            cache_salt=options.cache_salt,
            adapter=options.adapter,
            priority=options.priority,
            group=self._id,
            markers=self._markers,
            heal=heal,
        )
        if self._first is None or images:
            self._first = check_with_images(model, request, images)
            return self._first
        request = check_next_prompt(
            request,
            self._first,
            model.tokenizer,
            vocab_size=model.vocab_size,
            max_model_len=model.max_model_len,
        )
        return self._with_grammar(request) if request.params.constraint else request

    def _with_grammar(self, request: Request) -> Request:
        prompt = request.prompt
        last = prompt[-1] if request.heal and len(prompt) > 1 else None
        if (grammar := self._grammars.get(last)) is None:
            grammar = self._grammars[last] = self._model.compiler.prepare(request).grammar
        return replace(request, prompt=prompt[:-1] if grammar.healed else prompt, grammar=grammar)


class PromptGroups:
    """Puts the `size` prompts of one call in one group, for as long as they share their settings.

    Conversations may not: each has its own constraint for tool calls, and its own markers.
    """

    def __init__(self, model: LoadedModel, size: int) -> None:
        self._model, self._size = model, size
        self._last: tuple[SamplingParams, ReplyMarkers | None, PromptGroup] | None = None

    def get(
        self, options: GenerationOptions, params: SamplingParams, markers: ReplyMarkers | None
    ) -> PromptGroup:
        """`options` must be the same in every call."""
        if self._last is None or self._last[0] is not params or self._last[1] != markers:
            group = PromptGroup(self._model, options, params, markers, self._size)
            self._last = params, markers, group
        return self._last[2]
