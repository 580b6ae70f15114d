"""The tools of the Responses API, as the tools of a chat."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from skipstone.errors import RequestError
from skipstone.protocols.wire import Json

_FUNCTION_KEYS = ("name", "description", "parameters", "strict")
_DEFAULT_NAMESPACE = "functions"

# Tools that the API defines but the client runs. OpenAI's models know them; others need telling.
_SHELL = {
    "description": "Run shell commands on the user's machine, one after another.",
    "parameters": {
        "type": "object",
        "properties": {"commands": {"type": "array", "items": {"type": "string"}}},
        "required": ["commands"],
        "additionalProperties": False,
    },
}
_APPLY_PATCH = {
    "description": (
        "Create, update or delete one file. In `diff`, start each line with + to add it, with - "
        "to remove it, or with a space if it is context. A line of @@ opens each hunk of an "
        "update. A new file has only + lines, and a deletion has an empty `diff`."
    ),
    "parameters": {
        "type": "object",
        "properties": {
            "type": {"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
            "path": {"type": "string"},
            "diff": {"type": "string"},
        },
        "required": ["type", "path", "diff"],
        "additionalProperties": False,
    },
}
# For each type of item that calls such a tool, the field that holds the arguments.
ARGUMENT_FIELDS = {
    "shell_call": "action",
    "local_shell_call": "action",
    "apply_patch_call": "operation",
    "tool_search_call": "arguments",
}


class Tool(NamedTuple):
    origin: str  # The request's field that it came from.
    definition: object  # In chat's form, unless it is malformed, which the frontend reports.
    item_type: str = "function_call"  # Of the output items that call it.
    name: str = ""  # The client's name for it.
    namespace: str | None = None


def flat_name(name: str, namespace: object) -> str:
    """The name that the model sees, as chat templates know nothing of namespaces."""
    if not namespace or not isinstance(namespace, str) or namespace == _DEFAULT_NAMESPACE:
        return name
    return f"{namespace.removesuffix('__')}__{name}"


class OfferedTools:
    """The request's `tools`, and those that items of its history add."""

    def __init__(self, tools: list[object], items: Iterable[tuple[str, object]]) -> None:
        self.hosted: dict[str, None] = {}  # The types of those left out, as an ordered set.
        self.tools = self._convert_all(tools, "tools")
        added: dict[str, Tool] = {}
        for origin, item in items:
            match item:
                case {"type": "additional_tools" | "tool_search_output", "tools": list(more)}:
                    added |= _by_flat_name(self._convert_all(more, f"{origin}.tools"))
        # An item may repeat a tool, and its definition is the later one.
        self.tools = [
            added.pop(flat_name(tool.name, tool.namespace), tool) for tool in self.tools
        ] + list(added.values())
        self.by_flat_name = _by_flat_name(self.tools)

    def choice(self, choice: Any) -> object:
        """`tool_choice` in chat's form."""
        match choice:
            case {"type": "allowed_tools", "tools": list(allowed)}:
                chosen = [each for entry in allowed for each in self._chosen(entry)]
                if chosen or choice.get("mode") != "required":
                    return choice | {"tools": chosen}
            case {"type": "allowed_tools"}:
                return choice
            case dict():
                match self._chosen(choice):
                    case [one]:
                        return one
                    case [_, *_] as several:
                        return {"type": "allowed_tools", "mode": "required", "tools": several}
            case _ if choice != "required" or self.tools or not self.hosted:
                return choice
        raise RequestError(
            "`tool_choice` demands a call, but of no tool that the model has: this server runs no "
            'hosted tools. Send "auto", or name a tool that the client runs.',
            "tool_choice",
        )

    def _chosen(self, entry: Any) -> list[object]:
        """The tools that one entry of a `tool_choice` names. A hosted one gives none."""
        tools = self.by_flat_name
        match entry:
            case {"type": "namespace", "name": str(namespace)}:
                names = [flat for flat, tool in tools.items() if tool.namespace == namespace]
            case {"type": "function" | "custom", "name": str(name)}:
                names = [flat_name(name, entry.get("namespace"))]
                if names[0] not in tools and not entry.get("namespace"):
                    names = [flat for flat, tool in tools.items() if tool.name == name] or names
            case {"type": str(kind)} if kind not in ("function", "custom"):
                offered = kind in tools and tools[kind].item_type == f"{kind}_call"
                names = [kind] if offered else []
            case _:
                return [entry]
        return [{"type": "function", "function": {"name": name}} for name in names]

    def _convert_all(self, tools: list[object], where: str) -> list[Tool]:
        return [
            tool
            for index, given in enumerate(tools)
            for tool in self._convert(given, f"{where}[{index}]", None)
        ]

    def _convert(self, tool: Any, where: str, namespace: str | None) -> list[Tool]:
        match tool:
            case {"type": "function", "function": _} | {"type": "custom", "custom": _}:
                nested = tool[tool["type"]]  # Chat's form, which some clients send here too.
                if tool["type"] == "custom" and isinstance(nested, dict):
                    return [Tool(where, tool, "custom_tool_call", str(nested.get("name")))]
                return [Tool(where, tool)]
            case {"type": "function" | "custom"}:
                return [_own_tool(tool, where, namespace)]
            case {"type": "namespace"} if namespace is None:
                return self._members(tool, where)
            case {"type": "apply_patch"}:
                return [_built_in("apply_patch", _APPLY_PATCH, where)]
            case {"type": "shell"} if _is_local(tool.get("environment")):
                return [_built_in("shell", _SHELL, where)]
            case {"type": "tool_search", "execution": "client"}:
                return [_built_in("tool_search", tool, where)]
            case {"type": str(kind)}:
                self.hosted[kind] = None
                return []
        return [Tool(where, tool)]

    def _members(self, namespace: Mapping[str, object], where: str) -> list[Tool]:
        name, members, about = (namespace.get(key) for key in ("name", "tools", "description"))
        if not (name and isinstance(name, str) and isinstance(members, list)):
            raise RequestError(f"`{where}` needs a `name` and a list of `tools`.", where)
        tools: list[Tool] = []
        for index, member in enumerate(members):
            # Only the first has the namespace's description, which may be pages long.
            if about and not tools and isinstance(member, dict):
                text = f"{member.get('description') or ''}\n\nAbout the {name} tools: {about}"
                member = member | {"description": text.strip()}
            tools += self._convert(member, f"{where}.tools[{index}]", name)
        return tools


def _own_tool(tool: Mapping[str, object], where: str, namespace: str | None) -> Tool:
    if not isinstance(name := tool.get("name"), str) or not name:
        raise RequestError(f"`{where}` needs a `name`, on one line.", where)
    shown = flat_name(name, namespace)
    if tool["type"] == "function":
        return Tool(where, _function(shown, tool), "function_call", name, namespace)
    form = tool.get("format")
    if isinstance(form, dict) and form.get("type") == "grammar" and "grammar" not in form:
        grammar = {key: form.get(key) for key in ("syntax", "definition")}
        form = {"type": "grammar", "grammar": grammar}
    custom = {"name": shown, "description": tool.get("description"), "format": form}
    return Tool(where, {"type": "custom", "custom": custom}, "custom_tool_call", name, namespace)


def _built_in(kind: str, fields: Mapping[str, object], where: str) -> Tool:
    return Tool(where, _function(kind, fields), f"{kind}_call", kind)


def _function(name: str, fields: Mapping[str, object]) -> Json:
    function = {key: fields.get(key) for key in _FUNCTION_KEYS}
    return {"type": "function", "function": function | {"name": name}}


def _is_local(environment: object) -> bool:
    return not isinstance(environment, dict) or environment.get("type") == "local"


def _by_flat_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    return {flat_name(tool.name, tool.namespace): tool for tool in tools if tool.name}
