"""A request's tool definitions and its `tool_choice`, checked."""

import json
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from skipstone.chat.formats.base import Schemas
from skipstone.errors import RequestError

_EXAMPLE = '{"type": "function", "function": {"name": "get_tide", "parameters": {...}}}'

_CUSTOM_EXAMPLE = '{"type": "custom", "custom": {"name": "run_sql", "description": ...}}'

CUSTOM_INPUT = "input"  # The one argument of the function that stands for a custom tool.


class InputGrammar(NamedTuple):
    """What a custom tool's input must match."""

    syntax: Literal["lark", "regex"]
    definition: str


class ToolSet(NamedTuple):
    """The tools that the model is shown, and whether it must use one."""

    tools: list[dict[str, Any]]  # All are functions: chat templates know no other type.
    required: bool = False
    named: str | None = None
    # The tools that were sent as custom ones, by name. None is for free text.
    custom: Mapping[str, InputGrammar | None] = MappingProxyType({})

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
    custom: dict[str, InputGrammar | None] = {}
    for index, given in enumerate(tools or ()):
        if isinstance(given, Mapping) and given.get("type") == "custom":
            given, grammar = _as_function(given.get("custom"), f"tools[{index}]")
            custom[_name(given)] = grammar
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
    offered = ToolSet(list(known.values()), custom=custom)
    if choice is None or choice == "auto":
        return offered
    if choice != "required":
        return offered._replace(required=True, named=_chosen_name(choice, known))
    if not known:
        raise RequestError('`tool_choice` is "required", so send some `tools`.', "tool_choice")
    return offered._replace(required=True)


def _name(tool: Mapping[str, Any]) -> str:
    name: str = tool["function"]["name"]
    return name


def _check_tool(tool: object, where: str) -> dict[str, Any]:
    kind = tool.get("type", "function") if isinstance(tool, Mapping) else "function"
    if kind != "function":
        raise RequestError(
            f"`{where}` has the type {str(kind)[:40]!r}, but this server runs no tools of its own. "
            'Send tools of the type "function" or "custom".',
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


def _as_function(custom: object, where: str) -> tuple[dict[str, Any], InputGrammar | None]:
    """A custom tool, which takes one text, as a function with one string argument."""
    if not isinstance(custom, Mapping):
        raise RequestError(f"`{where}` must look like {_CUSTOM_EXAMPLE}.", where)
    about = "The tool's input, as plain text."
    if grammar := _input_grammar(custom.get("format"), where):
        # A model that has not seen the grammar fights it at every token.
        kind = "Lark grammar" if grammar.syntax == "lark" else "regular expression"
        about += f" It must match this {kind}:\n{grammar.definition}"
    parameters = {
        "type": "object",
        "properties": {CUSTOM_INPUT: {"type": "string", "description": about}},
        "required": [CUSTOM_INPUT],
    }
    function = {key: custom.get(key) for key in ("name", "description")}
    tool = {"type": "function", "function": function | {"parameters": parameters}}
    return _check_tool(tool, where), grammar


def whole_input(arguments: Mapping[str, object]) -> str:
    """A custom tool's text. A model that no grammar holds may give other arguments in its place."""
    text = arguments.get(CUSTOM_INPUT)
    return text if isinstance(text, str) else json.dumps(arguments, ensure_ascii=False)


def _input_grammar(form: object, where: str) -> InputGrammar | None:
    match form:
        case None | {"type": "text"}:
            return None
        case {"type": "grammar", "grammar": {"syntax": "lark", "definition": str(definition)}}:
            return InputGrammar("lark", definition)
        case {"type": "grammar", "grammar": {"syntax": "regex", "definition": str(definition)}}:
            return InputGrammar("regex", definition)
    raise RequestError(
        f'The `format` of `{where}` must have the type "text", or the type "grammar" with a '
        '`definition` and a `syntax` of "lark" or "regex".',
        where,
    )


def _chosen_name(choice: object, known: Mapping[str, Any]) -> str:
    function = None
    if isinstance(choice, Mapping):  # The Responses API does not nest the name.
        function = choice.get("function") or choice.get("custom") or choice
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
