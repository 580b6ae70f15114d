"""A request's tool definitions and its `tool_choice`, checked."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from skipstone.chat.formats.base import Schemas
from skipstone.errors import RequestError

_EXAMPLE = '{"type": "function", "function": {"name": "get_tide", "parameters": {...}}}'


class ToolSet(NamedTuple):
    """The tools that the model is shown, and whether it must use one."""

    tools: list[dict[str, Any]]
    required: bool = False
    named: str | None = None

    @property
    def schemas(self) -> Schemas:
        return {_name(tool): tool["function"].get("parameters", {}) for tool in self.tools}

    @property
    def needs_constraint(self) -> bool:
        """Whether the request demands valid calls, which only a grammar can promise."""
        return self.required or any(tool["function"].get("strict") for tool in self.tools)


NO_TOOLS = ToolSet([])


def resolve_tools(tools: object, choice: object) -> ToolSet:
    if not isinstance(tools, list | tuple | None):
        raise RequestError(f"`tools` must be a list of objects such as {_EXAMPLE}.", "tools")
    known: dict[str, dict[str, Any]] = {}
    for index, given in enumerate(tools or ()):
        tool = _check_tool(given, f"tools[{index}]")
        if known.setdefault(_name(tool), tool) != tool:
            raise RequestError(
                f"Two tools are named {_name(tool)[:80]!r}. Rename one.", f"tools[{index}]"
            )

    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        allowed = choice.get("allowed_tools", choice)  # The Responses API does not nest it.
        if not isinstance(allowed, Mapping) or not isinstance(allowed.get("tools"), list):
            raise RequestError("`allowed_tools` needs a list of `tools`.", "tool_choice")
        names = {_chosen_name(item, known) for item in allowed["tools"]}
        known = {name: tool for name, tool in known.items() if name in names}
        choice = allowed.get("mode")
    if choice == "none":
        return NO_TOOLS
    if choice is None or choice == "auto":
        return ToolSet(list(known.values()))
    if choice != "required":
        return ToolSet(list(known.values()), required=True, named=_chosen_name(choice, known))
    if not known:
        raise RequestError('`tool_choice` is "required", so send some `tools`.', "tool_choice")
    return ToolSet(list(known.values()), required=True)


def _name(tool: Mapping[str, Any]) -> str:
    name: str = tool["function"]["name"]
    return name


def _check_tool(tool: object, where: str) -> dict[str, Any]:
    kind = tool.get("type", "function") if isinstance(tool, Mapping) else "function"
    if kind != "function":
        raise RequestError(
            f"`{where}` has the type {str(kind)[:40]!r}, but this server runs no tools of its own. "
            'Send tools of the type "function".',
            where,
        )
    if not isinstance(tool, Mapping) or not isinstance(tool.get("function"), Mapping):
        raise RequestError(f"`{where}` must look like {_EXAMPLE}.", where)
    function = {key: value for key, value in tool["function"].items() if value is not None}
    name = function.get("name")
    if not (isinstance(name, str) and name and name.isprintable()):
        raise RequestError(f"`{where}` needs a `name`, on one line.", where)
    if not isinstance(function.get("description", ""), str):
        raise RequestError(f"The `description` of `{where}` must be text.", where)
    if not isinstance(function.get("parameters", {}), Mapping):
        raise RequestError(f"The `parameters` of `{where}` must be a JSON Schema object.", where)
    check_json(function, where)
    # Templates print a tool as JSON, so the client's order of keys is kept.
    ordered = {key: None for key in tool if key in ("type", "function")}
    return {**ordered, "type": "function", "function": function}


def _chosen_name(choice: object, known: Mapping[str, Any]) -> str:
    function = choice.get("function", choice) if isinstance(choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(name, str):
        raise RequestError(
            '`tool_choice` must be "none", "auto", "required" or '
            '{"type": "function", "function": {"name": ...}}.',
            "tool_choice",
        )
    if name not in known:
        raise RequestError(
            f"`tool_choice` names {name[:80]!r}, which is not in `tools`. Add it, or name one of "
            f"those sent: {', '.join(known)[:400] or 'there are none'}.",
            "tool_choice",
        )
    return name


def check_json(value: object, where: str) -> None:
    """Refuse a value that is not JSON, which only a Python caller can pass."""
    try:
        json.dumps(value)
    except (TypeError, ValueError) as error:
        raise RequestError(f"`{where}` must hold only JSON values: {error}.", where) from None
