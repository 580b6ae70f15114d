"""A request's `tools` and `tool_choice`, in the form that chat templates read."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from skipstone.errors import RequestError
from skipstone.protocols.body import Body, doc
from skipstone.protocols.wire import Json


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: Annotated[str | None, doc('The tool to call, with the type "tool".')] = None
    disable_parallel_tool_use: Annotated[bool | None, doc("Make one call at most.")] = None


class Tools:
    """A tool with `defer_loading` is offered at once: adding it later would change the prefix."""

    def __init__(self, tools: Sequence[Any], changes: Sequence[Json]) -> None:
        given = [(f"tools[{index}]", tool) for index, tool in enumerate(tools)]
        added: dict[str, Json] = {}
        removed: dict[str, bool] = {}
        for change in changes:
            match change.get("tool"):
                case {"definition": {"name": str(name)} as definition}:
                    added[name], removed[name] = definition, False
                case {"name": str(name)}:
                    removed[name] = change["type"] == "tool_removal"
        given = [(where, tool) for where, tool in given if _name(tool, where) not in added]
        given += [("messages", tool) for tool in added.values()]

        self.functions: list[Json] = []
        self.field_names: dict[str, str] = {}  # The request's field that each function came from.
        self._built_in: list[str] = []  # Anthropic runs these, or trains its models on them.
        for where, tool in given:
            name = _name(tool, where)
            if "input_schema" not in tool and tool.keys() & {"function", "parameters"}:
                raise RequestError(
                    f"`{where}` is in OpenAI's form. Give it a `name` and an `input_schema`.", where
                )
            if tool.get("type") not in (None, "custom") and "input_schema" not in tool:
                self._built_in.append(name or str(tool["type"]))
            elif not removed.get(name):
                self.field_names[f"tools[{len(self.functions)}]"] = where
                self.functions.append(_function(tool, where))

    @property
    def warnings(self) -> list[str]:
        if not self._built_in:
            return []
        return [f"This server has no built-in tools, so it left out {self._built_in_names}."]

    def choice(self, choice: ToolChoice | None) -> str | Json | None:
        if choice is None:
            return None
        if choice.type in ("auto", "none"):
            return choice.type
        if choice.type == "tool" and not choice.name:
            raise RequestError('`tool_choice` has the type "tool", so add a `name`.', "tool_choice")
        if self._built_in and (not self.functions or choice.name in self._built_in):
            raise RequestError(
                f"`tool_choice` demands a built-in tool ({self._built_in_names}), and this server "
                "has none. Define the tool with an `input_schema`, and run it in the client.",
                "tool_choice",
            )
        if not self.functions:
            raise RequestError("`tool_choice` demands a call, so send some `tools`.", "tool_choice")
        if choice.type == "any":
            return "required"
        return {"type": "function", "function": {"name": choice.name}}

    @property
    def _built_in_names(self) -> str:
        return ", ".join(f"`{name[:64]}`" for name in self._built_in[:16])


def _name(tool: object, where: str) -> str:
    if not isinstance(tool, dict):
        raise RequestError(
            f"`{where}` must be an object with a `name` and an `input_schema`.", where
        )
    return name if isinstance(name := tool.get("name"), str) else ""


def _function(tool: Json, where: str) -> Json:
    description, schema = tool.get("description"), tool.get("input_schema")
    if not isinstance(schema, dict | None):
        raise RequestError(f"The `input_schema` of `{where}` must be a JSON Schema object.", where)
    if (examples := tool.get("input_examples")) and isinstance(description, str | None):
        shown = json.dumps(examples, ensure_ascii=False)
        description = f"{description or ''}\nExample inputs: {shown}".lstrip()
    function = {"name": tool.get("name"), "description": description, "parameters": schema}
    return {"type": "function", "function": function | {"strict": tool.get("strict")}}
