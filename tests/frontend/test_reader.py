"""The events of a choice's tool calls, and what `LLM.chat` keeps of them."""

from skipstone.chat.formats import CALL_FORMATS
from skipstone.chat.parser import ReplyFormat
from skipstone.frontend.events import (
    CallArguments,
    CallFinished,
    CallInterrupted,
    CallStarted,
    Content,
    Finished,
)
from skipstone.frontend.reader import ChoiceReader
from skipstone.types import Choice, Delta, ToolCall
from tests.fake_backend import byte_tokenizer

WHOLE = '<tool_call>{"name": "get_time", "arguments": {}}</tool_call>'
OPEN = '<tool_call>{"name": "get_tide", "arguments": {"port": "Hu'


def new_reader():
    return ChoiceReader(ReplyFormat(call_format=CALL_FORMATS["hermes"]), byte_tokenizer())


def events_of(text, finish_reason):
    return new_reader().read(Delta(index=0, text=text, token_ids=(), finish_reason=finish_reason))


def test_a_call_that_a_limit_cuts_is_interrupted():
    events = events_of(WHOLE + OPEN, "length")
    first, second = [event.id for event in events if isinstance(event, CallStarted)]
    expected = [
        CallStarted(first, "get_time", 0),
        CallArguments("{}", 0),
        CallFinished(ToolCall(id=first, name="get_time", arguments={})),
        CallStarted(second, "get_tide", 1),
        CallArguments('{"port": "Hu', 1),
        CallInterrupted(1),
        Finished("length", None),
    ]
    assert repr(events) == repr(expected)  # Tuples of different types can be equal.


def test_only_a_whole_call_makes_the_finish_reason_tool_calls():
    ending = [CallInterrupted(0), Content(OPEN), Finished("stop", None)]
    assert repr(events_of(OPEN, "stop")[-3:]) == repr(ending)
    assert events_of(WHOLE + OPEN, "stop")[-1].reason == "tool_calls"


def test_a_finished_choice_holds_only_whole_calls():
    unused = {"index": 0, "token_ids": (), "logprobs": None, "stop_reason": None}
    choice = new_reader().parse(Choice(text=WHOLE + OPEN, finish_reason="length", **unused))
    assert ([call.name for call in choice.tool_calls], choice.content) == (["get_time"], "")
