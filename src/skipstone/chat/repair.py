"""Turns any sequence of messages into one that a template takes.

Each message is placed by looking only at those before it, and never before them. So a longer
history starts with the tokens of a shorter one, and the prefix cache still hits.
"""

from collections import deque

from skipstone.chat import history
from skipstone.chat.history import Message, join_texts
from skipstone.chat.losses import Losses, quoted
from skipstone.chat.results import missing_result, pair_results
from skipstone.chat.rules import (
    ASSISTANT,
    CALL,
    DEVELOPER,
    LEADING_TO,
    NAMED_STRAY,
    RESULT,
    STRAY,
    SYSTEM,
    USER,
    Kinds,
    TemplateRules,
)

# Other vendors' names for the roles, in lower case.
_ROLE_ALIASES = {
    **dict.fromkeys(("user", "human"), USER),
    **dict.fromkeys(("assistant", "ai", "model", "bot", "chatbot", "gpt"), ASSISTANT),
    **dict.fromkeys(("system", "developer"), SYSTEM),
}
# What is said in a turn that only the template needs. Some templates refuse an empty one.
_FILLERS = {USER: "Continue.", ASSISTANT: "Understood."}
# Every template takes these steps, so a plain conversation needs no probe.
_ORDINARY = {(None, USER), (USER, ASSISTANT), (ASSISTANT, USER), (USER, CALL)}


def repair_history(
    messages: list[Message],
    rules: TemplateRules,
    losses: Losses,
    *,
    generating: bool,
    continuing: bool,
) -> list[Message]:
    """`messages` are normalized, and may be changed. The flags say how the prompt ends."""
    messages = pair_results(messages, losses, may_split_calls=rules.takes_split_calls)
    conversation = _Conversation(rules, losses)
    for at, message in enumerate(messages, 1):
        conversation.add(message, may_be_blank=continuing and at == len(messages))
    turns = conversation.finish(generating=generating, continuing=continuing)

    calling = [turn for turn in turns if "tool_calls" in turn]
    if any(turn["content"].strip() for turn in calling) and not rules.shows_text_beside_calls():
        losses.add("This model's chat template leaves out the text of a message with tool calls.")
    if any(turn.get("reasoning") for turn in turns) and not rules.shows_reasoning():
        losses.add("This model's chat template leaves out the reasoning of earlier messages.")
    if any(len(turn["tool_calls"]) > 1 for turn in calling) and not rules.takes_parallel_calls():
        turns = history.with_one_call_a_turn(turns)
    return history.with_short_ids(turns) if calling and not rules.takes_any_id() else turns


class _Conversation:
    """The turns so far, which the template takes, and what they allow next."""

    def __init__(self, rules: TemplateRules, losses: Losses) -> None:
        self._rules = rules
        self._losses = losses
        self._turns: list[Message] = []
        self._texts: list[list[str]] = []  # Each turn's. Joining as they come would be quadratic.
        self._last: str | None = None  # The latest kind that is a key of LEADING_TO.
        self._aside: str | None = None  # The kind of a system or unknown role's turn after that.
        self._unanswered: deque[Message] = deque()  # Of the latest calls, in order.
        self._parallel = False  # Whether those calls were several.
        self._calling = False  # Whether only the assistant has spoken since those calls.
        self._call_names: dict[str, str] = {}  # Of all calls, by id.

    def add(self, message: Message, *, may_be_blank: bool = False) -> None:
        if message["role"] == DEVELOPER and not self._rules.knows_developer:
            message = message | {"role": SYSTEM}  # OpenAI's newer name for the same thing.
        role = message["role"]
        if not may_be_blank and self._is_refused_as_blank(message):
            if role not in (USER, RESULT) and not message.get("reasoning"):
                return
            message = message | {"content": "[empty]"}
        if role == USER:
            self._add_user(message)
        elif role == ASSISTANT:
            self._add_assistant(message)
        elif role == RESULT:
            self._add_result(message)
        else:
            self._add_aside(message, may_be_blank)

    def finish(self, *, generating: bool, continuing: bool) -> list[Message]:
        if self._awaits_results() and not continuing:
            ends_well = not generating or self._rules.takes_unanswered_calls(several=self._parallel)
            if not (ends_well and self._rules.takes(*self._before())):
                self._answer_calls()
        if self._needs_question():
            if continuing and self._last is not None:
                at = int(self._turns[0]["role"] in (SYSTEM, DEVELOPER))
                self._turns.insert(at, self._filler(USER))
                self._texts.insert(at, [_FILLERS[USER]])
            else:  # At the end, where a real question will replace it and nothing else.
                self._add_user(self._filler(USER))
        turns = [
            turn | {"content": join_texts(*texts)}
            for turn, texts in zip(self._turns, self._texts, strict=True)
        ]
        return self._with_system_shown(turns)

    def _add_user(self, message: Message) -> None:
        self._close_calls(USER)
        if self._takes(USER):
            self._append(message, USER)
        elif self._last == USER and not self._aside:
            self._texts[-1].append(message["content"])
        else:
            self._append(self._filler(ASSISTANT), ASSISTANT)
            self._append(message, USER)

    def _add_assistant(self, message: Message) -> None:
        calls = message.get("tool_calls", [])
        kind = CALL if calls else ASSISTANT
        self._close_calls(kind)
        if self._takes(kind):
            self._append(message, kind)
        elif self._can_extend_reply(message):
            self._texts[-1].append(message["content"])
            self._turns[-1] |= {"tool_calls": calls} if calls else {}
            self._last = kind
        else:
            self._add_user(self._filler(USER))
            self._append(message, kind)
        if calls:
            # Calls in messages that follow each other share one run of results.
            if not self._calling:
                self._unanswered.clear()
            self._calling = True
            self._unanswered += calls
            self._parallel = len(self._unanswered) > 1
            self._call_names |= {call["id"]: call["function"]["name"] for call in calls}

    def _can_extend_reply(self, message: Message) -> bool:
        """Whether the message can join the assistant's last turn and leave its tokens alone."""
        if self._last != ASSISTANT or self._aside or message.get("reasoning"):
            return False
        return "tool_calls" not in message or self._rules.shows_text_beside_calls()

    def _add_result(self, message: Message) -> None:
        id_ = message["tool_call_id"]
        if self._unanswered and id_ in ("", self._unanswered[0]["id"]):
            in_place = self._awaits_results() or (self._calling and self._rules.takes_split_calls())
            call = self._unanswered.popleft()
            id_ = message["tool_call_id"] = call["id"]
            message.setdefault("name", call["function"]["name"])
            fits = in_place or self._takes(NAMED_STRAY)
        else:
            repeats = self._last == RESULT and self._turns[-1].get("tool_call_id") == id_
            self._answer_calls()
            # Out of its order, an earlier call's result would seem to be another's.
            misleads = id_ in self._call_names and not repeats
            fits = not misleads and self._takes(NAMED_STRAY if "name" in message else STRAY)
        if fits:
            self._append(message, RESULT)
            return
        self._losses.add("A tool result does not follow its call, so it became a user's message.")
        name = message.get("name") or self._call_names.get(id_)
        self._add_user({"role": USER, "content": history.result_text(name, message["content"])})

    def _add_aside(self, message: Message, may_be_blank: bool) -> None:
        """A system or developer message, or one of a role that OpenAI does not have."""
        role, text = message["role"], message["content"]
        instructs = role in (SYSTEM, DEVELOPER)
        kind = self._rules.kind_of_role(role)
        self._close_calls(USER)
        if (instructs and not self._turns) or self._takes_aside(kind):
            self._append(message, kind)
        elif instructs and self._last is None and self._aside in (SYSTEM, DEVELOPER):
            self._texts[-1].append(text)
        elif not instructs and (alias := _ROLE_ALIASES.get(role.lower())):
            self.add(message | {"role": alias}, may_be_blank=may_be_blank)
        elif text or may_be_blank:
            self._losses.add(
                f"This model's chat template has no place for a {quoted(role)} message there, so "
                "it became a user's message."
            )
            self._add_user({"role": USER, "content": f"[{role} message]\n{text}"})

    def _takes_aside(self, kind: str) -> bool:
        if not self._rules.takes_after(self._before(), kind):
            return False
        uses_default = bool(self._turns) and self._turns[0]["role"] not in (SYSTEM, DEVELOPER)
        return not uses_default or self._rules.keeps_default_system(kind)

    def _with_system_shown(self, turns: list[Message]) -> list[Message]:
        """An opening system message goes into the user's turn, if the template would lose it."""
        first, *rest = turns
        if first["role"] not in (SYSTEM, DEVELOPER):
            return turns
        # Some templates show it only while the last turn is the user's.
        if self._rules.takes(first["role"], *LEADING_TO[self._last or USER]):
            return turns
        self._losses.add(
            "This model's chat template would refuse or drop the system message, so it opens the "
            "user's turn."
        )
        if rest and rest[0]["role"] == USER:
            return [
                rest[0] | {"content": join_texts(first["content"], rest[0]["content"])},
                *rest[1:],
            ]
        return [{"role": USER, "content": first["content"] or "[empty]"}, *rest]

    def _is_refused_as_blank(self, message: Message) -> bool:
        role, text = message["role"], message["content"]
        if (text and not text.isspace()) or "tool_calls" in message:
            return False
        kind = role if role in LEADING_TO else SYSTEM
        return not self._rules.takes_blank(kind, text, reasoning=bool(message.get("reasoning")))

    def _needs_question(self) -> bool:
        """Whether the template wants a user's turn, and there is none."""
        for turn, texts in zip(self._turns, self._texts, strict=True):
            # Qwen's templates take a user's turn in these tags for a tool's result.
            if turn["role"] == USER and not _is_tagged_result(join_texts(*texts)):
                return False
        if not self._turns:
            return True
        if self._last is None:
            return self._opening_fits() and not self._rules.takes(*self._before())
        # A template that refuses to let the assistant begin has been given a user's turn already.
        first = self._turns[0]["role"]
        opening = (first,) if first in (SYSTEM, DEVELOPER) else ()
        may_begin = self._rules.takes_after(opening, ASSISTANT)
        return may_begin and not self._rules.takes(*opening, ASSISTANT)

    def _awaits_results(self) -> bool:
        """Whether a call is unanswered, and the last turn has calls or is a result."""
        return bool(self._unanswered) and self._last in (CALL, RESULT) and not self._aside

    def _close_calls(self, kind: str) -> None:
        """Answer the open calls, unless the template lets a turn of this kind leave them open."""
        if not self._awaits_results():
            return
        rules = self._rules
        may_stay_open = rules.takes_unanswered_calls(several=self._parallel)
        if not (may_stay_open and rules.takes_after(LEADING_TO[CALL], kind)):
            self._answer_calls()

    def _answer_calls(self) -> None:
        while self._awaits_results():
            self._append(missing_result(self._unanswered.popleft(), self._losses), RESULT)

    def _opening_fits(self) -> bool:
        """Before any other turn: whether the template has a place for the opening system turn."""
        return self._aside not in (SYSTEM, DEVELOPER) or self._rules.takes(self._aside, USER)

    def _before(self) -> Kinds:
        """The shortest conversation that ends as this one does."""
        if self._last is None and not self._opening_fits():
            return (USER,)  # What the system message will become.
        return LEADING_TO.get(self._last or "", ()) + ((self._aside,) if self._aside else ())

    def _takes(self, kind: str) -> bool:
        if self._aside and kind == USER:  # `_add_aside` has made sure of it.
            return True
        if not self._aside and (self._last, kind) in _ORDINARY:
            return True
        return self._rules.takes_after(self._before(), kind)

    def _append(self, message: Message, kind: str) -> None:
        self._calling &= message["role"] == ASSISTANT
        self._turns.append(message)
        self._texts.append([message["content"]])
        self._last, self._aside = (kind, None) if kind in LEADING_TO else (self._last, kind)

    def _filler(self, role: str) -> Message:
        self._losses.add(
            f"This model's chat template needs a turn of the {role}'s where the messages have "
            f'none, so one that says "{_FILLERS[role]}" was added.'
        )
        return {"role": role, "content": _FILLERS[role]}


def _is_tagged_result(text: str) -> bool:
    text = text.strip()
    return text.startswith("<tool_response>") and text.endswith("</tool_response>")
