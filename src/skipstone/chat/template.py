"""A model's chat template: where a checkpoint keeps it, and how it renders."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from skipstone.checkpoint.files import read_json
from skipstone.errors import ModelError, RequestError

if TYPE_CHECKING:
    from jinja2 import Template

_REMEDY = "Download the model again, or repair the file."


class ChatTemplate:
    """Renders a conversation to the text that transformers' `apply_chat_template` gives."""

    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        self._sources = dict(sources)  # By name: "default", and perhaps "tool_use" and others.
        self._special_tokens = dict(special_tokens)  # Such as `bos_token`, as text.
        self._compiled: dict[str, Template] = {}

    @classmethod
    def load(cls, folder: str | Path) -> Self | None:
        """The template of the checkpoint in `folder`, or None if it has none."""
        folder = Path(folder)
        config_path = folder / "tokenizer_config.json"
        config = _read_object(config_path)
        sources = _sources_in_files(folder) or _sources_in_config(config, config_path)
        if not sources:  # A multimodal model may keep it only where its processor looks.
            path = folder / "chat_template.json"
            sources = _sources_in_config(_read_object(path), path)
        if not sources:
            return None
        if "added_tokens_decoder" not in config:  # The older layout names its tokens apart.
            config |= _read_object(folder / "special_tokens_map.json")
        return cls(sources, named_tokens(config))

    @classmethod
    def from_text(cls, source: str, config: Mapping[str, Any], own: "ChatTemplate | None") -> Self:
        """A template in place of a model's `own`, given its tokenizer's config."""
        return cls({"default": source}, own._special_tokens if own else named_tokens(config))

    @property
    def source(self) -> str | None:
        return self._sources.get("default")

    def mentions(self, word: str) -> bool:
        """Whether the source has this word. A role or a field that it lacks is surely ignored."""
        return any(word in source for source in self._sources.values())

    def quotes(self, word: str) -> bool:
        """Whether the source has this word as a string of its own, as a role that it tests for."""
        return word in self._quoted_words

    @cached_property
    def _quoted_words(self) -> frozenset[str]:
        return frozenset(re.findall(r"""['"]([\w-]+)(?=['"])""", " ".join(self._sources.values())))

    def compile(self, name: str = "default") -> "Template":
        """Rendering does this on first use; call it earlier to move the cost there."""
        if name in self._compiled:
            return self._compiled[name]
        if name not in self._sources:
            raise ModelError(
                f"The model has the chat templates {sorted(self._sources)}, but no default one. "
                "Save the one to use as chat_template.jinja in the model's folder."
            )
        from jinja2 import TemplateSyntaxError

        from skipstone.chat.sandbox import compile_template

        try:
            self._compiled[name] = compile_template(self._sources[name])
        except TemplateSyntaxError as error:
            raise ModelError(
                f"The model's chat template is invalid at line {error.lineno}: {error.message} "
                + _REMEDY
            ) from error
        return self._compiled[name]

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        /,
        *,
        add_generation_prompt: bool = True,
        **variables: Any,
    ) -> str:
        with_tools = variables.get("tools") is not None and "tool_use" in self._sources
        template = self.compile("tool_use" if with_tools else "default")
        context = {"tools": None, "documents": None, **self._special_tokens, **variables}
        context.update(messages=messages, add_generation_prompt=add_generation_prompt)
        try:
            return template.render(context)
        except Exception as error:  # A template is a program: odd input can raise anything.
            raise RequestError(
                f"The model's chat template refused these messages: {error}", "messages"
            ) from error


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise ModelError(f"Cannot read {path}: {error}. {_REMEDY}") from error


def _read_object(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _sources_in_files(folder: Path) -> dict[str, str]:
    paths = {path.stem: path for path in (folder / "additional_chat_templates").glob("*.jinja")}
    if (default := folder / "chat_template.jinja").exists():
        paths["default"] = default
    return {name: _read_text(path) for name, path in paths.items()}


def _sources_in_config(config: Mapping[str, Any], path: Path) -> dict[str, str]:
    found = config.get("chat_template") or {}
    if isinstance(found, str):
        return {"default": found}
    if isinstance(found, list) and all(isinstance(entry, dict) for entry in found):
        found = {str(entry.get("name")): entry.get("template") for entry in found}
    if isinstance(found, dict) and all(isinstance(source, str) for source in found.values()):
        return found
    raise ModelError(
        f"`chat_template` in {path} is neither text nor a list of named templates. {_REMEDY}"
    )


def named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """Such as `bos_token`, as text, from tokenizer_config.json."""
    named = {key: value for key, value in config.items() if key.endswith("_token")}
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        named |= extra
    texts = {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in named.items()
    }
    # The test also drops switches such as `add_bos_token`.
    return {key: text for key, text in texts.items() if isinstance(text, str)}
