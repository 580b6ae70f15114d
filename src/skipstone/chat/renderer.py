"""Renders a repaired conversation, with its tools and calls in the form that the template takes."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from skipstone.chat import features, history, quirks
from skipstone.chat.formats.gemma_calls import Gemma4
from skipstone.chat.formats.json_calls import Glm4, Llama3, Mistral
from skipstone.chat.history import Message
from skipstone.chat.rules import shows_tools_variable
from skipstone.chat.settings import ChatSettings
from skipstone.chat.template import ChatTemplate
from skipstone.errors import RequestError


class ChatRenderer:
    """It probes the template on first use, from any thread."""

    def __init__(self, template: ChatTemplate, settings: ChatSettings) -> None:
        self.template = template
        self._settings = settings

    def render(
        self,
        turns: list[Message],
        tools: history.Tools,
        variables: dict[str, Any],
        add_generation_prompt: bool = True,
        convert: Callable[[list[Message]], list[Message]] | None = None,
    ) -> str:
        """`convert` is the last change to the turns, and may make their texts lists of parts."""

        def through_template(turns: list[Message], tools: history.Tools) -> str:
            turns = convert(turns) if convert else turns
            return self.template.render(
                history.as_parts(turns) if self._wants_parts else turns,
                add_generation_prompt=add_generation_prompt,
                tools=tools if tools and self.tool_support.definitions else None,
                **variables,
            )

        uses_tools = tools or any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns)
        if uses_tools:
            turns = self._adapt_tools(turns, tools)
        if self.is_harmony:
            # Its template prints any word, so it would never show that it lacks a level.
            if variables.get("reasoning_effort", "low") not in quirks.HARMONY_EFFORTS:
                raise RequestError("This model has no such `reasoning_effort`.", "reasoning_effort")
            return quirks.render_harmony(through_template, turns, tools)
        if uses_tools and isinstance(self.tool_support.call_format, Gemma4):
            return quirks.render_gemma(through_template, turns, tools)
        return through_template(turns, tools)

    @cached_property
    def is_harmony(self) -> bool:
        return features.is_harmony(self.template)

    @cached_property
    def tool_support(self) -> features.ToolSupport:
        return features.tool_support(self.template, self._settings, parts=self._wants_parts)

    def _adapt_tools(self, turns: list[Message], tools: history.Tools) -> list[Message]:
        support = self.tool_support
        if tools and not support.definitions:
            turns = history.with_definitions(
                turns, tools, support.call_format, system=support.system
            )
            tools = []
        if not (support.history if tools else support.history_without_tools):
            return history.as_text_turns(turns, support.call_format)
        if isinstance(support.call_format, Glm4):
            return history.as_glm4_turns(turns, [] if self._reads_tools else tools)
        if isinstance(support.call_format, Llama3):
            return history.with_one_call_a_turn(turns)
        return history.with_short_ids(turns) if isinstance(support.call_format, Mistral) else turns

    @cached_property
    def _wants_parts(self) -> bool:
        return features.wants_parts(self.template)

    @cached_property
    def _reads_tools(self) -> bool:
        """GLM-4-0414's template reads the `tools` variable. The first GLM-4's reads a message."""
        return shows_tools_variable(self.template)
