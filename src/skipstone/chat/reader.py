"""One choice of a chat reply, read from the engine's deltas."""

from skipstone.chat.parser import Content, Part, Reasoning, ReplyParser, ReplyShape
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import Delta


class ChoiceReader:
    def __init__(self, shape: ReplyShape, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._parser = ReplyParser(shape)
        # It reads a token at a time, so that the count is the same however deltas group them.
        only_reasoning = ReplyShape(shape.reasoning, shape.opened)
        self._counter = ReplyParser(only_reasoning) if shape.reasoning else None
        self._inside = 0  # Tokens since the opening, of which the last may begin the closing.
        self.reasoning_tokens = 0

    def push(self, delta: Delta) -> list[Part]:
        for token in delta.token_ids:
            if (counter := self._counter) is None:
                break
            was_thinking = counter.thinking
            parts = counter.push(self._tokenizer.token_text(token))
            self._inside += was_thinking or (counter.thinking and bool(parts))
            if parts and isinstance(parts[0], Reasoning):
                self.reasoning_tokens = self._inside
            if parts and isinstance(parts[-1], Content):
                self._counter = None
        return self._parser.push(delta.text, delta.finish_reason)

    def finish_reason(self, delta: Delta) -> str | None:
        called = self._parser.called and delta.finish_reason == "stop"
        return "tool_calls" if called else delta.finish_reason
