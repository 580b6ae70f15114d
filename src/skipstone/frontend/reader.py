"""Reads one choice's deltas from the engine as events."""

from dataclasses import replace

from skipstone.chat.formats.base import Call
from skipstone.chat.parser import ReplyFormat, ReplyParser
from skipstone.chat.reply_parts import Arguments, CallName, Content, Interruption, Reasoning
from skipstone.chat.spelling import SpeltMarkers
from skipstone.frontend.events import (
    CallArguments,
    CallFinished,
    CallInterrupted,
    CallStarted,
    Event,
    Finished,
)
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import Choice, Completion, Delta, ToolCall


class ChoiceReader:
    def __init__(self, reply_format: ReplyFormat, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._call_format = reply_format.call_format
        self._parser = ReplyParser(reply_format)
        quotable = reply_format.quotable_markers
        self._spelt = SpeltMarkers(tokenizer, quotable) if quotable else None
        self._call_number, self._call_id = -1, ""  # Of the latest call to start.
        self._has_whole_call = False
        # A second parser reads a token at a time, so that the count of reasoning tokens does not
        # depend on how deltas group them.
        self._counter = ReplyParser(reply_format) if reply_format.reasoning else None
        self._tokens_since_opening = 0  # The last of them may begin the closing marker.
        self.reasoning_tokens = 0

    def read(self, delta: Delta) -> list[Event]:
        if self._counter:
            self._count_reasoning(self._counter, delta)
        events: list[Event] = []
        spelt_ends = self._spelt.find(delta.token_ids, delta.text) if self._spelt else ()
        for part in self._parser.push(delta.text, delta.finish_reason, spelt_ends):
            events.append(part if isinstance(part, (Content, Reasoning)) else self._on_call(part))
        if reason := delta.finish_reason:
            called = reason == "stop" and self._has_whole_call
            events.append(Finished("tool_calls" if called else reason, delta.stop_reason))
        return events

    def parse(self, choice: Choice) -> Choice:
        """A finished choice, with its text split into content, reasoning and whole calls."""
        whole = Delta(
            index=0,
            text=choice.text,
            token_ids=choice.token_ids,
            finish_reason=choice.finish_reason,
        )
        self._counter = None  # A choice has no count of its reasoning.
        events = self.read(whole)
        return replace(
            choice,
            content="".join(event.text for event in events if isinstance(event, Content)),
            reasoning="".join(event.text for event in events if isinstance(event, Reasoning)),
            tool_calls=tuple(event.call for event in events if isinstance(event, CallFinished)),
        )

    def _on_call(self, part: CallName | Arguments | Call | Interruption) -> Event:
        match part:
            case CallName(name):
                assert self._call_format
                self._call_number += 1
                self._call_id = self._call_format.new_id()
                return CallStarted(self._call_id, name, self._call_number)
            case Arguments(text):
                return CallArguments(text, self._call_number)
            case Call(name, arguments):
                self._has_whole_call = True
                return CallFinished(ToolCall(id=self._call_id, name=name, arguments=arguments))
            case Interruption():
                return CallInterrupted(self._call_number)

    def _count_reasoning(self, counter: ReplyParser, delta: Delta) -> None:
        for token in delta.token_ids:
            was_reasoning = counter.in_reasoning
            parts = counter.push(self._tokenizer.token_text(token))
            self._tokens_since_opening += was_reasoning or (counter.in_reasoning and bool(parts))
            if parts and isinstance(parts[0], Reasoning):
                self.reasoning_tokens = self._tokens_since_opening
            if parts and not isinstance(parts[-1], Reasoning):
                self._counter = None
                return


def parse_completion(
    reply_format: ReplyFormat, tokenizer: Tokenizer, done: Completion
) -> Completion:
    choices = tuple(ChoiceReader(reply_format, tokenizer).parse(choice) for choice in done.choices)
    return replace(done, choices=choices)
