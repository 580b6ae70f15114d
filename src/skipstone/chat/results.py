"""Pairs tool results with their calls.

Most templates print no ids, so a model can tell which result is whose only by their order.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from itertools import groupby

from skipstone.chat.history import Message, join_texts
from skipstone.chat.losses import Losses, quoted


def pair_results(
    turns: list[Message], losses: Losses, *, may_split_calls: Callable[[], bool]
) -> list[Message]:
    """Each run of results in the order of the calls just before it, with their ids and names.

    Results that answer none of those calls follow the others. None moves to an earlier run, which
    would change tokens that are cached. `may_split_calls` says whether the template takes more
    of the assistant's messages between a call and its result.
    """
    paired: list[Message] = []
    earlier_ids: set[str] = set()
    asking: list[Message] = []  # The assistant's latest messages, from the first that has calls.
    for role, group in groupby(turns, key=lambda turn: turn["role"]):
        run = list(group)
        if role == "tool":
            calls = _calls_of(asking)
            if len(asking) > 1 and not may_split_calls():
                paired[-len(asking) :] = [_as_one_message(asking)]
            run = _in_call_order(calls, run, earlier_ids, losses)
        earlier_ids.update(call["id"] for call in _calls_of(asking))
        first = next((at for at, turn in enumerate(run) if "tool_calls" in turn), len(run))
        asking = run[first:]
        paired += run
    return paired


def missing_result(call: Message, losses: Losses) -> Message:
    name = call["function"]["name"]
    losses.add(f"A call of {quoted(name)} has no result, so a placeholder stands for one.")
    return {"role": "tool", "content": "[no result]", "tool_call_id": call["id"], "name": name}


def _calls_of(turns: list[Message]) -> list[Message]:
    return [call for turn in turns for call in turn.get("tool_calls", ())]


def _as_one_message(turns: list[Message]) -> Message:
    text = join_texts(*(turn["content"] for turn in turns))
    merged = turns[0] | {"content": text, "tool_calls": _calls_of(turns)}
    if reasoning := join_texts(*(turn.get("reasoning", "") for turn in turns)):
        merged.update(reasoning_content=reasoning, reasoning=reasoning)
    return merged


def _in_call_order(
    calls: list[Message], results: list[Message], earlier_ids: set[str], losses: Losses
) -> list[Message]:
    answers, strays = _match(calls, results, earlier_ids, losses)
    seen: set[str] = set()
    for at, call in enumerate(calls):
        if call["id"] in seen:  # Some templates look a result's name up by its id.
            call["id"] = f"{call['id']}_{at}"
        seen.add(call["id"])
        if at in answers:
            answers[at].update(tool_call_id=call["id"])
            answers[at].setdefault("name", call["function"]["name"])
    # Without a placeholder in each gap, the results after it would seem to be other calls'.
    answered = range(max(answers, default=-1) + 1)
    return [answers.get(at) or missing_result(calls[at], losses) for at in answered] + strays


def _match(
    calls: list[Message], results: list[Message], earlier_ids: set[str], losses: Losses
) -> tuple[dict[int, Message], list[Message]]:
    """The results by their call's position, and those that have no call."""
    by_id: defaultdict[str, deque[int]] = defaultdict(deque)
    for at, call in enumerate(calls):
        by_id[call["id"]].append(at)
    answers: dict[int, Message] = {}
    unmatched = []
    for result in results:
        if positions := by_id.get(result.setdefault("tool_call_id", "")):
            answers[positions.popleft()] = result
        else:
            unmatched.append(result)

    # A result whose id is missing, or is no call's, answers the first open call of its name.
    open_calls = deque(at for at in range(len(calls)) if at not in answers)
    by_name: dict[str | None, deque[int]] = {}
    for at in open_calls:
        by_name.setdefault(calls[at]["function"]["name"], deque()).append(at)
    strays = []
    for result in unmatched:
        id_ = result["tool_call_id"]
        positions = by_name.get(result.get("name"), open_calls)
        while positions and positions[0] in answers:
            positions.popleft()
        if not positions or id_ in by_id or id_ in earlier_ids:
            strays.append(result)
            continue
        if id_:
            losses.add("A tool result has an id that no call has, so it was matched by its order.")
        answers[positions.popleft()] = result
    return answers, strays
