"""Which sequences of messages a template takes, found by rendering small ones through it.

A probe is a tuple of kinds of message. A kind is a role, or one of the constants below. The
template takes a probe if it raises no error and shows each message's text, in order.
"""

from collections.abc import Callable
from typing import TypeAlias

from skipstone.chat.history import Message
from skipstone.chat.template import ChatTemplate
from skipstone.errors import RequestError

Kinds: TypeAlias = tuple[str, ...]

SYSTEM, DEVELOPER, USER, ASSISTANT, RESULT = "system", "developer", "user", "assistant", "tool"
CALL = "a call"
STRAY = "a result without a call"
NAMED_STRAY = "a named result without a call"
_TWO_CALLS = "two calls"
_LONG_ID_CALL = "a call with a long id"
_TEXT_AND_CALL = "text and a call"
_ANY_ROLE = "probe_role"  # Stands for each role that the template's source does not name.

# The shortest ordinary conversation that ends with each kind.
LEADING_TO: dict[str, Kinds] = {
    USER: (USER,),
    ASSISTANT: (USER, ASSISTANT),
    CALL: (USER, CALL),
    RESULT: (USER, CALL, RESULT),
}
# How a conversation goes on after each kind. A template that counts turns may refuse only then.
_FOLLOWING: dict[str, Kinds] = {
    USER: (ASSISTANT, USER),
    ASSISTANT: (USER,),
    CALL: (RESULT, ASSISTANT, USER),
    **dict.fromkeys((RESULT, STRAY, NAMED_STRAY), (ASSISTANT, USER)),
}

_KEY = {"type": "string", "description": "A key."}
_FUNCTION = {
    "name": "probe",
    "description": "probe-purpose",
    "parameters": {"type": "object", "properties": {"key": _KEY}, "required": ["key"]},
}
PROBE_TOOLS: list[Message] = [{"type": "function", "function": _FUNCTION}]
PROBE_QUESTION: Message = {"role": USER, "content": "probe-question"}


class TemplateRules:
    """One template's rules, each probed on first use. Thread-safe: a race only repeats a probe."""

    def __init__(
        self, template: ChatTemplate, render: Callable[[list[Message]], str], *, developer: bool
    ) -> None:
        """`render` must treat messages as a request's are treated after their repair."""
        self.knows_developer = developer
        self._template = template
        self._render = render
        self._answers: dict[object, bool] = {}

    def kind_of_role(self, role: str) -> str:
        """Clients can invent any number of roles, so those that the source lacks share a probe."""
        return role if role in (SYSTEM, DEVELOPER) or self._template.quotes(role) else _ANY_ROLE

    def takes(self, *kinds: str) -> bool:
        """Whether these messages can be a whole conversation."""
        return self._ask(kinds, lambda: self._shows(*probe_conversation(kinds)))

    def takes_after(self, before: Kinds, kind: str) -> bool:
        """Whether a message of this kind can follow those, and the conversation still go on."""
        if kind in _FOLLOWING:
            return self.takes(*before, kind, *_FOLLOWING[kind])
        if not self.takes(*before, kind, USER):
            return False
        # Any other role must leave both sides free to speak, once the conversation has begun.
        return USER not in before or self.takes(*before, kind, ASSISTANT, USER)

    def keeps_default_system(self, kind: str) -> bool:
        """Some templates drop their own system prompt once any message has that role."""

        def opening(*kinds: str) -> str | None:
            messages, marks = probe_conversation(kinds)
            text = self._text(messages)
            return text and text.partition(marks[0])[0]

        return self._ask(
            ("default system", kind),
            lambda: opening(USER, ASSISTANT, kind, USER) in (None, opening(USER, ASSISTANT, USER)),
        )

    def takes_blank(self, role: str, text: str, *, reasoning: bool) -> bool:
        """Whether a message may have no text but whitespace."""

        def probe() -> bool:
            kinds = (*LEADING_TO.get(role, (SYSTEM,)), *_FOLLOWING.get(role, (USER,)))
            messages, marks = probe_conversation(kinds)
            at = kinds.index(role) if role in kinds else 0
            blank = messages[at] | {"content": text[:1] and " "}
            blank |= _reasoning("hm") if reasoning else {}
            refused = self._text([*messages[:at], blank, *messages[at + 1 :]]) is None
            return not (refused and self._shows(messages, marks))

        return self._ask(("blank", role, bool(text), reasoning), probe)

    def takes_unanswered_calls(self, *, several: bool) -> bool:
        """Whether the assistant's turn ends as usual, though a call has no result."""

        def probe() -> bool:
            usual, usual_marks = probe_conversation((USER, ASSISTANT, USER))
            messages, marks = probe_conversation((USER, CALL, USER))
            ending = _between(self._text(usual), *usual_marks[1:])
            cut = _between(self._text(messages), *marks[1:])
            return cut is None or ending is None or cut.endswith(ending)

        if several and not self.takes(USER, _TWO_CALLS, RESULT, ASSISTANT, USER):
            return False
        return self._ask("unanswered", probe)

    def takes_split_calls(self) -> bool:
        """Whether the assistant may send more messages before its calls' results."""
        return (
            self.takes_unanswered_calls(several=True)
            and self.takes(USER, CALL, CALL, RESULT, RESULT, ASSISTANT, USER)
            and self.takes(USER, CALL, ASSISTANT, RESULT, ASSISTANT, USER)
        )

    def takes_parallel_calls(self) -> bool:
        return self.takes(USER, _TWO_CALLS, RESULT, RESULT)

    def takes_any_id(self) -> bool:
        return self.takes(USER, _LONG_ID_CALL, RESULT)

    def shows_text_beside_calls(self) -> bool:
        def probe() -> bool:
            messages, _ = probe_conversation((USER, _TEXT_AND_CALL, RESULT))
            return "probe-preamble" in (self._text(messages) or "")

        return self._ask("text beside calls", probe)

    def shows_reasoning(self) -> bool:
        """Whether it ever does. Most templates that do keep only the latest turn's."""

        def shows(*kinds: str) -> bool:
            messages, _ = probe_conversation(kinds)
            messages[1] |= _reasoning("probe-thought")
            return "probe-thought" in (self._text(messages) or "")

        return self._ask("reasoning", lambda: shows(USER, ASSISTANT) or shows(USER, CALL, RESULT))

    def _ask(self, question: object, probe: Callable[[], bool]) -> bool:
        if question not in self._answers:
            # A template that fails the plainest conversation tells nothing by failing another. It
            # may need a request's variables, or show only the last message by design.
            self._answers[question] = probe() or not self._shows(
                *probe_conversation((USER, ASSISTANT, USER))
            )
        return self._answers[question]

    def _shows(self, messages: list[Message], marks: list[str]) -> bool:
        text = self._text(messages)
        if text is None or not all(mark in text for mark in marks):
            return False
        # An opening system message may go anywhere. Results may be put beside their calls.
        movable = [m["content"] for m in messages if m["role"] == RESULT]
        movable += marks[:1] if messages[0]["role"] in (SYSTEM, DEVELOPER) else []
        places = [text.index(mark) for mark in marks if mark not in movable]
        return places == sorted(places)

    def _text(self, messages: list[Message]) -> str | None:
        try:
            return self._render(messages)
        except RequestError:
            return None


def shows_tools_variable(template: ChatTemplate) -> bool:
    try:
        return "probe-purpose" in template.render([PROBE_QUESTION], tools=PROBE_TOOLS)
    except RequestError:
        return False


def probe_conversation(kinds: Kinds) -> tuple[list[Message], list[str]]:
    """Messages of these kinds, and the texts in them that a template must show."""
    messages: list[Message] = []
    marks: list[str] = []
    unanswered: list[str] = []

    def mark() -> str:
        marks.append(f"probe-{len(marks)}-text")
        return marks[-1]

    def call(long_id: bool) -> Message:
        unanswered.append(f"{'call_probe' if long_id else 'probe'}{len(marks):04}")
        function = {"name": "probe", "arguments": {"key": mark()}}
        return {"id": unanswered[-1], "type": "function", "function": function}

    for kind in kinds:
        message: Message
        if kind in (CALL, _TWO_CALLS, _LONG_ID_CALL, _TEXT_AND_CALL):
            calls = [call(kind == _LONG_ID_CALL) for _ in range(2 if kind == _TWO_CALLS else 1)]
            text = "probe-preamble" if kind == _TEXT_AND_CALL else ""
            message = {"role": ASSISTANT, "content": text, "tool_calls": calls}
        elif kind in (RESULT, STRAY, NAMED_STRAY):
            id_ = unanswered.pop(0) if kind == RESULT and unanswered else "probelost"
            message = {"role": RESULT, "content": mark(), "tool_call_id": id_}
            message |= {} if kind == STRAY else {"name": "probe"}
        else:
            message = {"role": kind, "content": mark()}
        messages.append(message)
    return messages, marks


def _reasoning(text: str) -> Message:
    return {"reasoning_content": text, "reasoning": text}


def _between(text: str | None, first: str, second: str) -> str | None:
    return None if text is None else text.partition(first)[2].partition(second)[0]
