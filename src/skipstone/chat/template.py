"""A model's chat template: where a checkpoint keeps it, and how it renders."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from skipstone.checkpoint import files
from skipstone.errors import ModelError, RequestError
from skipstone.text.added_tokens import named_tokens
from skipstone.text.loading import read_settings, reading

if TYPE_CHECKING:
    from jinja2 import Template

_REMEDY = "Download the model again, or repair the file."


class ChatTemplate:
    """Renders a conversation to the text that transformers' `apply_chat_template` gives."""

    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        # By name: "default", and perhaps "tool_use" and others. An editor's byte order mark would
        # open every prompt.
        self._sources = {name: text.removeprefix("\ufeff") for name, text in sources.items()}
        self._special_tokens = dict(special_tokens)  # Such as `bos_token`, as text.
        self._compiled: dict[str, Template] = {}

    @classmethod
    def load(cls, folder: str | Path) -> Self | None:
        """The template of the checkpoint in `folder`, or None if it has none."""
        folder = Path(folder)
        config, sources = read_settings(folder), _sources_in_files(folder)
        if "default" not in sources:
            sources = _sources_in_config(config, folder / files.TOKENIZER_CONFIG) | sources
        # A multimodal model may keep it only where its processor looks.
        if not sources and (path := folder / "chat_template.json").exists():
            sources = _sources_in_config(files.read_json(path), path)
        if "default" not in sources and (path := folder / files.TEKKEN).exists():
            sources["default"] = _source_for_tekken(path)
        return cls(sources, named_tokens(config)) if sources else None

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
        except (ValueError, RecursionError, SyntaxError) as error:  # Past Python's own limits.
            raise ModelError(
                f"The model's chat template cannot be compiled: {error!s:.200}. {_REMEDY}"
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


def _sources_in_files(folder: Path) -> dict[str, str]:
    paths = {path.stem: path for path in (folder / files.NAMED_TEMPLATES).glob("*.jinja")}
    if (default := folder / files.TEMPLATE).exists():
        paths["default"] = default
    # macOS leaves a binary file, whose name starts with "._", beside each one that it copies.
    texts = {name: _read_text(path) for name, path in paths.items() if not name.startswith(".")}
    return {name: text for name, text in texts.items() if text.strip()}


def _source_for_tekken(path: Path) -> str:
    from skipstone.chat.tekken import tekken_template
    from skipstone.text.tekken import Tekken

    with reading(path):
        return tekken_template(Tekken.read(path))


def _sources_in_config(config: Mapping[str, Any], path: Path) -> dict[str, str]:
    found = config.get("chat_template") or {}
    if isinstance(found, str):
        return {"default": found}
    if isinstance(found, list) and all(isinstance(entry, dict) for entry in found):
        found = {str(entry.get("name")): entry.get("template") for entry in found}
    if isinstance(found, dict) and all(isinstance(source, str) for source in found.values()):
        return dict(found)
    raise ModelError(
        f"`chat_template` in {path} is neither text nor a list of named templates. {_REMEDY}"
    )
