"""A conversation as the token ids of a prompt, and the format of the replies to expect."""

import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from skipstone.chat import features
from skipstone.chat.clock import ConversationClock
from skipstone.chat.effort import with_known_effort
from skipstone.chat.ends import TurnEnds, turn_ends
from skipstone.chat.formats import THINK, ReasoningFormat
from skipstone.chat.history import Message
from skipstone.chat.images.render import (
    Convert,
    ImageRules,
    render_with_images,
    without_oldest_images,
)
from skipstone.chat.images.tags import ImageTags
from skipstone.chat.losses import Losses
from skipstone.chat.markers import check_budget, reply_markers
from skipstone.chat.messages import normalize_messages
from skipstone.chat.opening import with_opening
from skipstone.chat.parser import ReplyFormat
from skipstone.chat.renderer import ChatRenderer
from skipstone.chat.repair import repair_history
from skipstone.chat.reply_start import harmony_reply, plain_reply
from skipstone.chat.rules import PROBE_QUESTION, PROBE_TOOLS, TemplateRules
from skipstone.chat.settings import RESERVED_VARIABLES, ChatSettings
from skipstone.chat.template import ChatTemplate
from skipstone.chat.tools import ToolSet, resolve_tools
from skipstone.errors import RequestError
from skipstone.images.placement import PlacedImage, place_images
from skipstone.images.reader import ImageReader
from skipstone.text.control import ControlTokens
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import ReplyMarkers


class ChatPrompt(NamedTuple):
    token_ids: list[int]
    markers: ReplyMarkers  # For the engine's request.
    reply_format: ReplyFormat  # For the parser of each reply.
    continued: str  # The text of the final message, if the reply continues it.
    warnings: tuple[str, ...] = ()  # What was lost in making the history fit the template.
    images: Sequence[PlacedImage] = ()  # Checked, and not yet decoded.


class PromptBuilder:
    """Builds one model's chat prompts. It probes the template on first use, from any thread."""

    def __init__(
        self,
        template: ChatTemplate | None,
        tokenizer: Tokenizer,
        opening: Sequence[Message] = (),
        images: ImageReader | None = None,
    ) -> None:
        """`opening` are the model's own first messages, from `opening_messages`.

        Without a reader of `images`, each image becomes a placeholder.
        """
        self.images = images
        self.template = template
        self.opening = opening
        self._tokenizer = tokenizer
        self._settings = ChatSettings()
        self._clock = ConversationClock()

    def configure(self, settings: ChatSettings) -> None:
        """No other thread may be building a prompt meanwhile."""
        self._settings = settings
        if settings.template is not None:
            config = self._tokenizer.config
            self.template = ChatTemplate.from_text(settings.template, config, self.template)
        for cached in (
            "_renderer",
            "_replies_in_harmony",
            "_reasoning",
            "_rules",
            "_image_rules",
            "ends",
        ):
            vars(self).pop(cached, None)

    def prompt(
        self,
        messages: object,
        *,
        tools: object = None,
        tool_choice: object = None,
        parallel_tool_calls: bool = True,
        documents: object = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        add_special_tokens: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        thinking_token_budget: int | None = None,
        limit: int | None = None,
    ) -> ChatPrompt:
        """The arguments are a chat request's fields. Tokenizing stops past `limit` tokens."""
        if add_generation_prompt is None:
            add_generation_prompt = not continue_final_message
        if add_generation_prompt and continue_final_message:
            raise RequestError(
                "`continue_final_message` and `add_generation_prompt` are both true, but a reply "
                "either continues a message or starts one. Set one to false.",
                "continue_final_message",
            )
        budget = check_budget(thinking_token_budget)
        variables = self._variables(chat_template_kwargs, documents)
        tools_variable = variables.pop("tools", None)
        losses, tags = Losses(), ImageTags()
        try:
            tool_set = resolve_tools(tools or tools_variable, tool_choice)
            rules = self._rules[bool(tool_set.tools)]
            turns = normalize_messages(messages, losses, tags if self.images else None)
            if self.images and tags.sources:
                turns = without_oldest_images(turns, tags, self.images.max_images, losses)
            turns = with_opening(turns, self.opening)
            continued = _text_to_continue(turns[-1]) if continue_final_message else ""
            continued = tags.replace(continued, "")
            turns = repair_history(
                turns,
                rules,
                losses,
                generating=add_generation_prompt,
                continuing=continue_final_message,
            )
            variables = self._settings.variables | self._control.shield(variables)
            switched_off = variables.get("enable_thinking") is False
            if switched_off and self._renderer.is_harmony:
                variables["reasoning_effort"] = "low"
            if self._template.mentions("strftime_now"):
                untagged = [t | {"content": tags.replace(t["content"], "")} for t in turns]
                variables.setdefault("strftime_now", self._clock.time_of(untagged).strftime)
            variables = with_known_effort(
                variables,
                self._template,
                partial(self._renderer.render, [PROBE_QUESTION], []),
                losses,
            )
            render = partial(
                self._prompt_text,
                tool_set,
                variables,
                add_generation_prompt,
                continue_final_message,
            )
            if self.images and tags.sources:
                image_rules = self._image_rules[bool(tool_set.tools)]
                text, images = render_with_images(
                    render, turns, tags, image_rules, self.images, self._tokenizer, losses
                )
            else:
                text, images = render(turns), []
        except RecursionError:
            raise RequestError(
                "The messages or tools are nested too deeply. Flatten them.", "messages"
            ) from None

        if self._replies_in_harmony:
            text, reply_format = harmony_reply(
                text,
                budget,
                tool_set,
                reasons=bool(self._reasoning),
                switched_off=switched_off,
                continuing=continue_final_message,
            )
        else:
            # A budget shows that the caller expects reasoning, even if the template does not.
            reasoning = self._reasoning or (None if budget is None else THINK)
            reply_format = plain_reply(reasoning, text, continued)
        if tool_set.tools:
            one_call = tool_set.named is not None or not parallel_tool_calls
            reply_format = reply_format._replace(
                call_format=self._renderer.tool_support.call_format,
                schemas=tool_set.schemas,
                tool_set=tool_set,
                one_call=one_call,
            )
        if limit is not None:  # Images' tokens are counted in full, so that an error can say so.
            limit += sum(len(tokens) for _, tokens in images)
        ids = self._control.encode(text, add_special_tokens=add_special_tokens, limit=limit)
        markers = reply_markers(
            reply_format, budget, self._tokenizer, self.ends, switched_off=switched_off
        )
        placed: Sequence[PlacedImage] = ()
        if self.images and images:
            placed = place_images(ids, images, self.images.processor.placeholder_id)
        return ChatPrompt(ids, markers, reply_format, continued, losses.warnings(), placed)

    @property
    def image_spelling(self) -> str | None:
        """What stands for an image in the text of a prompt. None if the model reads no images."""
        if self.images is None or self.template is None:
            return self.images.processor.marker if self.images else None
        return self._image_rules[False].spelling

    def _variables(self, given: object, documents: object) -> dict[str, Any]:
        given = {} if given is None else given
        if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
            raise RequestError(
                "`chat_template_kwargs` must map names to values.", "chat_template_kwargs"
            )
        for name in sorted(given.keys() & RESERVED_VARIABLES):
            raise RequestError(
                f"`{name}` is a field of the request. Move it out of `chat_template_kwargs`.",
                "chat_template_kwargs",
            )
        if documents and not self._template.mentions("documents"):
            raise RequestError(
                "This model's chat template would drop `documents`. Put them in a message.",
                "documents",
            )
        return {**given, "documents": documents} if documents else dict(given)

    def _prompt_text(
        self,
        tool_set: ToolSet,
        variables: dict[str, Any],
        add_generation_prompt: bool,
        continuing: bool,
        turns: list[Message],
        *,
        convert: Convert | None = None,
    ) -> str:
        shield = self._control.shield
        turns, tools = shield(turns), shield(tool_set.tools)
        # Only the template knows what it writes after a message, so tag the place and cut there.
        tag = secrets.token_hex(16) if continuing else ""
        if continuing:
            turns[-1]["content"] += f"{tag} "
        text = self._renderer.render(turns, tools, variables, add_generation_prompt, convert)
        if not continuing:
            return text
        before, found, after = text.rpartition(tag)
        if not found:
            raise RequestError(
                "This model's chat template drops the final message, so it cannot be continued.",
                "continue_final_message",
            )
        return before if after.startswith(" ") else before.rstrip()  # As the template would trim.

    @property
    def _template(self) -> ChatTemplate:
        if self.template is None:
            raise RequestError(
                "This model has no chat template, so it cannot read messages. Send a plain prompt "
                "as a completion, use an instruction-tuned model, or serve with --chat-template.",
                "messages",
            )
        return self.template

    @cached_property
    def _replies_in_harmony(self) -> bool:
        return features.replies_in_harmony(self._template, self._settings)

    @cached_property
    def _control(self) -> ControlTokens:
        if self.images is None:
            return ControlTokens(self._tokenizer)
        processor = self.images.processor
        placeholder = self._tokenizer.token_text(processor.placeholder_id)
        return ControlTokens(self._tokenizer, also=(processor.marker, placeholder))

    @cached_property
    def _renderer(self) -> ChatRenderer:
        return ChatRenderer(self._template, self._settings)

    @cached_property
    def _rules(self) -> dict[bool, TemplateRules]:
        """By whether a request has tools, which changes what some templates take."""
        developer = features.knows_developer(self._template)
        return {
            has_tools: TemplateRules(self._template, render, developer=developer)
            for has_tools, render in self._probe_renderers().items()
        }

    @cached_property
    def _image_rules(self) -> dict[bool, ImageRules]:
        assert self.images
        marker, renderers = self.images.processor.marker, self._probe_renderers()
        return {has_tools: ImageRules(marker, render) for has_tools, render in renderers.items()}

    def _probe_renderers(self) -> dict[bool, partial[str]]:
        variables = self._settings.variables
        variables.pop("reasoning_effort", None)  # It may be a level that the template refuses.
        return {
            bool(tools): partial(self._renderer.render, tools=tools, variables=variables)
            for tools in ([], PROBE_TOOLS)
        }

    @cached_property
    def _reasoning(self) -> ReasoningFormat | None:
        return features.reasoning_format(self._template, self._tokenizer, self._settings)

    @cached_property
    def ends(self) -> TurnEnds:
        """What ends the assistant's turn, whether or not the model's configs name it."""
        return turn_ends(self._renderer, self._tokenizer) if self.template else TurnEnds()


def _text_to_continue(message: Message) -> str:
    if "tool_calls" in message:
        raise RequestError(
            "The final message has `tool_calls`, so its text cannot be continued. Send their "
            "results, or leave `continue_final_message` out.",
            "continue_final_message",
        )
    text: str = message["content"]
    return text
