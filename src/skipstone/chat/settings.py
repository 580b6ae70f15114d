"""The operator's choices for every chat with a model."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from skipstone.chat.formats import CALL_FORMATS, REASONING_FORMATS
from skipstone.errors import ConfigError

# What a request has fields for, and so no template variable may replace.
RESERVED_VARIABLES = frozenset({"messages", "add_generation_prompt", "continue_final_message"})


@dataclass(frozen=True, kw_only=True)
class ChatSettings:
    template: str | None = None  # In place of the model's: Jinja, or the path of a file of it.
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)  # A request's own win.
    reasoning: Literal["on", "off", "auto"] = "auto"  # Sets `enable_thinking`, unless "auto".
    tool_call_parser: str | None = None  # None chooses from the template, as does the next.
    reasoning_parser: str | None = None

    def __post_init__(self) -> None:
        _check_choice("reasoning mode", self.reasoning, ("on", "off", "auto"))
        _check_choice("tool-call parser", self.tool_call_parser or "auto", [*CALL_FORMATS, "auto"])
        parsers = [*REASONING_FORMATS, "auto"]
        _check_choice("reasoning parser", self.reasoning_parser or "auto", parsers)
        if not isinstance(self.template_kwargs, Mapping):
            raise ConfigError(
                "The default chat template arguments must be a JSON object, such as "
                '{"enable_thinking": false}.'
            )
        for name in self.template_kwargs.keys() & {*RESERVED_VARIABLES, "tools"}:
            raise ConfigError(
                f"`{name}` comes from each request. Take it out of the chat template's defaults."
            )
        if self.template is not None:
            object.__setattr__(self, "template", _template_text(self.template))

    @property
    def variables(self) -> dict[str, Any]:
        switch = {} if self.reasoning == "auto" else {"enable_thinking": self.reasoning == "on"}
        return {**self.template_kwargs, **switch}


def _check_choice(what: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ConfigError(f"There is no {what} {value!r}. Use one of: {', '.join(choices)}.")


def _template_text(given: str) -> str:
    """Compiled here, so that a mistake shows before the model loads."""
    from jinja2 import TemplateSyntaxError

    from skipstone.chat.sandbox import compile_template

    try:
        is_jinja = "{{" in given or "{%" in given
        text = given if is_jinja else Path(given).expanduser().read_text(encoding="utf-8-sig")
        compile_template(text)
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"Cannot read the chat template {given!r}: {error}. Give a file's path, or Jinja text."
        ) from None
    except TemplateSyntaxError as error:
        raise ConfigError(
            f"The chat template is invalid at line {error.lineno}: {error.message} Correct it."
        ) from None
    return text
