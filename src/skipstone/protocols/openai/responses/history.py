"""The input items of the Responses API, as the messages of a chat."""

import json
from collections.abc import Iterable

from skipstone.chat.history import join_texts
from skipstone.chat.images.parts import with_places
from skipstone.chat.tools import CUSTOM_INPUT
from skipstone.errors import RequestError
from skipstone.protocols.openai.responses import encrypted_content
from skipstone.protocols.openai.responses.tools import ARGUMENT_FIELDS, flat_name
from skipstone.protocols.wire import Json

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
# A hosted tool's item holds both its call and its result. These are the fields for each.
_HOSTED_CALLS = {
    "mcp_call": ("arguments", "output"),
    "file_search_call": ("queries", "results"),
    "code_interpreter_call": ("code", "outputs"),
}


class History:
    def __init__(self, instructions: str | None, items: Iterable[tuple[str, object]]) -> None:
        """Each item comes with the request's field that it is from, and so does each message."""
        self.messages: list[tuple[str, Json]] = []
        self.dropped: dict[str, None] = {}  # The types of the items left out, as an ordered set.
        # The texts of each merged message, by its index. Joining as they come would be quadratic.
        self._texts: dict[int, list[str]] = {}
        if instructions:
            self.messages.append(("instructions", {"role": "system", "content": instructions}))
        for where, item in items:
            if not isinstance(item, dict):
                raise RequestError(
                    f"`{where}` must be an object with a `role` and a `content`.", where
                )
            kind = str(item.get("type") or "message")
            if (messages := _messages(kind, item)) is None:
                self.dropped[kind] = None
            for message in messages or ():
                if not self._merge(message):
                    self.messages.append((where, message))
        for index, texts in self._texts.items():
            self.messages[index][1]["content"] = join_texts(*texts)

    def _merge(self, message: Json) -> bool:
        """Join the items of one assistant turn; and the system messages that open the input."""
        if not self.messages:
            return False
        _, last = self.messages[-1]
        system = all(turn["role"] in ("system", "developer") for turn in (last, message))
        one_reply = last["role"] == message["role"] == "assistant" and "reasoning" not in message
        if not (one_reply or (system and len(self.messages) == 1)):
            return False
        if message["content"] and not self._add_text(_plain_text(message["content"])):
            return False
        if "tool_calls" in message:
            last.setdefault("tool_calls", []).extend(message["tool_calls"])
        return True

    def _add_text(self, text: str | None) -> bool:
        """Add it to the last message, if both are plain text."""
        if text is None:
            return False
        index = len(self.messages) - 1
        if index not in self._texts:
            if (first := _plain_text(self.messages[index][1]["content"])) is None:
                return False
            self._texts[index] = [first]
        self._texts[index].append(text)
        return True


def _messages(kind: str, item: Json) -> list[Json] | None:
    """None for an item that has nothing that a model could read."""
    match kind:
        case "message":
            return [{"role": item.get("role"), "content": item.get("content")}]
        case "reasoning":
            text = (
                _text_or_parts(item.get("content"))
                or encrypted_content.decode(item.get("encrypted_content"))
                or _text_or_parts(item.get("summary"))
            )
            return [{"role": "assistant", "content": "", "reasoning": text or ""}]
        case "function_call" | "custom_tool_call":
            arguments = item.get("arguments")
            if kind == "custom_tool_call":
                arguments = {CUSTOM_INPUT: item.get("input") or ""}
            if isinstance(name := item.get("name"), str):
                name = flat_name(name, item.get("namespace"))
            return [_call(item.get("call_id"), name, arguments)]
        case "function_call_output" | "custom_tool_call_output":
            return [_result(item.get("call_id"), item.get("output"))]
        case "additional_tools":  # They join the request's tools.
            return []
        case "tool_search_output":  # So do these, and so the result need only name them.
            found = ", ".join(_tool_names(item.get("tools"), None)) or "none"
            return [_result(item.get("call_id"), f"Tools found: {found}")]
        case "shell_call_output":
            return [_result(item.get("call_id"), _as_json(item.get("output")))]
        case "local_shell_call_output" | "apply_patch_call_output":
            output = item.get("output") or item.get("status")
            return [_result(item.get("call_id") or item.get("id"), output)]
        case _ if kind in ARGUMENT_FIELDS:
            arguments = item.get(ARGUMENT_FIELDS[kind])
            return [_call(item.get("call_id"), kind.removesuffix("_call"), arguments)]
        case _ if kind in _HOSTED_CALLS:
            return _hosted_call(kind, item)
    return None


def _hosted_call(kind: str, item: Json) -> list[Json] | None:
    given, returned = _HOSTED_CALLS[kind]
    if not (result := item.get(returned) or item.get("error")):
        return None
    arguments = item.get(given) if given == "arguments" else {given: item.get(given)}
    name = str(item.get("name") or kind.removesuffix("_call"))
    text = result if isinstance(result, str) else _as_json(result)
    return [_call(item.get("id"), name, arguments), _result(item.get("id"), text)]


def _call(call_id: object, name: object, arguments: object) -> Json:
    call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _result(call_id: object, output: object) -> Json:
    if not isinstance(output, str | list):  # Such as a tool's own object, which was not encoded.
        output = "" if output is None else _as_json(output)
    elif isinstance(output, list):
        output = with_places(output, ".output")
    return {"role": "tool", "tool_call_id": call_id, "content": output}


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _tool_names(tools: object, namespace: object) -> list[str]:
    names: list[str] = []
    for tool in tools if isinstance(tools, list) else ():
        match tool:
            case {"type": "namespace", "name": name, "tools": members}:
                names += _tool_names(members, name)
            case {"name": str(name)}:
                names.append(flat_name(name, namespace))
    return names


def _text_or_parts(content: object) -> object:
    return content if (text := _plain_text(content)) is None else text


def _plain_text(content: object) -> str | None:
    """None if it has a part that is not text, which is for the frontend to deal with."""
    if not isinstance(content, list):
        return content or "" if isinstance(content, str | None) else None
    texts = []
    for part in content:
        match part:
            case str(text) | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"text": str(text)} if part.get("type", "text") in _TEXT_PARTS:
                texts.append(text)
            case _:
                return None
    return "\n".join(texts)
