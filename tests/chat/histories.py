"""Random untidy histories, and the properties that their prompts must have."""

import itertools
import json
import re

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Looks it up.",
            "parameters": {
                "type": "object",
                "properties": {"port": {"type": "string", "description": "A port."}},
            },
        },
    }
    for name in ("tide", "wind")
]
ROLES = [*["user", "assistant", "calls", "tool"] * 3, "system", "system", "developer"]
ROLES += ["function", "critic", "model", "legacy call", "result part"]
# Each text is a word that appears once. One that starts with "w" must reach the model. One with
# "b" stands beside calls, and may be lost with a warning. One with "r" is reasoning.
WORD = re.compile(r"[wbr]\d+q")
_REASONING = re.compile(
    r"</?think>|<\|channel>thought|<channel\|>|r\d+q|\n"
    r"|<\|start\|>assistant<\|channel\|>analysis<\|message\|>[r\dq\n]*<\|end\|>"
)


def draw_history(rng):
    numbers = itertools.count()

    def word(kind="w"):
        return f"{kind}{next(numbers)}q"

    def content(kind="w"):
        text = word(kind)
        part = {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}
        odd = rng.choice(["image_url", "input_audio", "file", "hologram"])
        document = {"type": "document", "source": {"type": "text", "data": text}}
        return rng.choice(
            [*[text] * 6, "", None, " ", [], [part], [part, {"type": odd}], [document], {"a": text}]
        )

    def call_id():
        return rng.choice(["c0", "c0", "c1", "c1", "c2", "", None])

    def function():
        port = word()
        damaged = [f'{{"port": "{port}', f'["{port}"]', port, "", None]
        arguments = rng.choice([*[json.dumps({"port": port})] * 4, {"port": port}, *damaged])
        return {"name": rng.choice(["tide", "wind"]), "arguments": arguments}

    def message(role):
        if role == "calls":
            calls = [{"id": call_id(), "function": function()} for _ in range(rng.randint(1, 3))]
            text = content("b") if rng.random() < 0.3 else None
            return {"role": "assistant", "content": text, "tool_calls": calls}
        if role == "legacy call":
            return {"role": "assistant", "content": None, "function_call": function()}
        if role == "tool":
            return {"role": role, "content": content(), "tool_call_id": call_id()}
        if role == "function":
            return {"role": role, "content": content(), "name": "tide"}
        if role == "result part":
            result = {"type": "tool_result", "tool_use_id": call_id(), "content": content()}
            return {"role": "user", "content": [result, {"type": "text", "text": word()}]}
        if role == "assistant" and rng.random() < 0.2:
            thinking = {"type": "thinking", "thinking": word("r"), "signature": "x"}
            return {"role": role, "content": [thinking, {"type": "text", "text": word("b")}]}
        return {"role": role, "content": content("b" if role in ("assistant", "model") else "w")}

    return [message(rng.choice(ROLES)) for _ in range(rng.randint(1, 8))]


def assert_nothing_is_lost_silently(messages, text, warnings):
    sent = json.dumps(messages)
    warned = " ".join(warnings)
    for word in WORD.findall(sent):
        excused = word[0] == "r" or (word[0] == "b" and "leaves out the text" in warned)
        assert excused or word in text, (word, text)
    for kind in ("image_url", "input_audio", "file", "hologram"):
        assert (f'"{kind}"' in sent) == (f"'{kind}'" in warned)


def is_settled(messages):
    """Whether no call can still get a result, which would have to go in among the others."""
    for message in reversed(messages):
        if "tool_calls" in message or "function_call" in message:
            return False
        # A message without words may be dropped, and then it separates nothing.
        has_words = WORD.search(json.dumps(message))
        if has_words and message["role"] not in ("assistant", "model", "tool", "function"):
            return True
    return True


def without_reasoning(text):
    """Published templates drop a reply's reasoning and its markers once the user speaks again."""
    return _REASONING.sub("", text)


def assert_repairs(messages, render, comparable=lambda text: text):
    """`render` gives the prompt and the warnings of each start of the history, and never raises."""
    settled = ""
    for count in range(1, len(messages) + 1):
        text, warnings = render(messages[:count])
        assert_nothing_is_lost_silently(messages[:count], text, warnings)
        assert_earlier_text_is_kept(comparable(settled), comparable(text))
        if is_settled(messages[:count]):
            settled = text


def assert_earlier_text_is_kept(shorter, longer):
    """Up to its last word: the marker that ends a turn moves, if the next message joins it."""
    end = max((found.end() for found in WORD.finditer(shorter)), default=0)
    assert longer[:end] == shorter[:end]
