"""The fields that chat and the Responses API share, and the core request that they become."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from skipstone.chat.prompt import ChatPrompt
from skipstone.loaded import LoadedModel
from skipstone.server.generation import GenerationBody
from skipstone.server.http.body import doc
from skipstone.text.tokenizer import OverlongError
from skipstone.types import Request, SamplingParams


class ConversationBody(GenerationBody, kw_only=True):
    """`skipstone.chat` checks messages and tools, as it does for the Python API."""

    tools: Annotated[list[Any] | None, doc("Functions that the model may call.")] = None
    tool_choice: Annotated[
        str | dict[str, Any] | None, doc('"auto", "none", "required", or one function.')
    ] = None
    parallel_tool_calls: Annotated[bool, doc("If false, a reply has one call at most.")] = True
    chat_template_kwargs: Annotated[dict[str, Any] | None, doc("The template's variables.")] = None
    enable_thinking: Annotated[bool | None, doc("Sets the template's variable.")] = None
    thinking_token_budget: Annotated[
        int | None, doc("Reasoning is closed after this many tokens. -1 is no limit.")
    ] = None
    include_reasoning: Annotated[bool, doc("If false, the reply leaves reasoning out.")] = True

    HARMLESS: ClassVar[frozenset[str]] = GenerationBody.HARMLESS | {
        "prompt_cache_key",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
    }

    def token_limit(self, model: LoadedModel) -> int | None:
        """The length past which the prompt will be refused, and so need not be tokenised."""
        return model.max_model_len if self.truncate_prompt_tokens is None else None

    def chat_prompt(
        self, model: LoadedModel, messages: object, effort: str | None, **fields: Any
    ) -> ChatPrompt:
        """`fields` are the arguments of `Chat.prompt` that only the route knows."""
        variables: dict[str, Any] = {}
        if effort is not None:
            variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        if self.enable_thinking is not None:
            variables["enable_thinking"] = self.enable_thinking
        try:
            return model.chat.prompt(
                messages,
                tool_choice=self.tool_choice,
                parallel_tool_calls=self.parallel_tool_calls,
                chat_template_kwargs=variables | (self.chat_template_kwargs or {}),
                thinking_token_budget=self.thinking_token_budget,
                **fields,
            )
        except OverlongError as error:
            raise OverlongError(str(error), "messages") from None

    def chat_request(
        self,
        model: LoadedModel,
        prompt: ChatPrompt,
        params: SamplingParams,
        spelling: Mapping[str, str],
    ) -> tuple[Request, tuple[str, ...]]:
        """The request, and warnings of what it will not enforce."""
        guide = self.guide(model.tokenizer)
        offer = prompt.shape.offer
        # A beam search takes no constraint, which is a fault only if the request demands one.
        demanded = offer.required or any(tool["function"].get("strict") for tool in offer.tools)
        if offer.tools and (demanded or not self.use_beam_search):
            from skipstone.server.constraints.calls import call_guide

            guide = call_guide(model, prompt.shape, guide)
        request = self.request(
            model, prompt.token_ids, params, spelling, guide=guide, markup=prompt.markup
        )
        return request, guide.warnings if guide else ()
