"""What a model's name means: a path, a repository on the Hugging Face Hub, or one of Ollama's."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias
from urllib.parse import unquote

from skipstone.errors import ModelError

OLLAMA_PREFIX = "ollama:"
MAIN = "main"

_MAX_NAME_CHARS = 1024
_PART = r"\w(?:[\w.-]*\w)?"
_REVISION = rf"{_PART}(?:/{_PART})*"
_HUB_HOST = r"(?:hf://|(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/)"
# The revision may come before the label or after it.
_HUB_NAME = re.compile(
    rf"{_HUB_HOST}?(?P<repo>(?:{_PART}/)?{_PART})(?:@(?P<before>{_REVISION}))?"
    rf"(?::(?P<label>[^@:+/][^@:+]*))?(?:@(?P<after>{_REVISION}))?",
    re.ASCII,
)
_HUB_FILE = re.compile(
    rf"{_HUB_HOST}?(?P<repo>{_PART}/{_PART})/(?P<label>[^@:+]+\.(?i:gguf))"
    rf"(?:@(?P<after>{_REVISION}))?",
    re.ASCII,
)
_HUB_URL = re.compile(
    rf"{_HUB_HOST}(?P<repo>{_PART}/{_PART})"
    r"(?:/(?P<view>tree|blob|resolve)/(?P<revision>[^/?#]+)(?:/(?P<path>[^?#]*))?|/)?(?:[?#].*)?",
    re.ASCII,
)
_OLLAMA_NAME = re.compile(
    r"(?:(?:(?:https?://)?(?P<host>\w[\w.:-]{0,254})/)?(?P<namespace>\w[\w-]{0,79})/)?"
    r"(?P<model>\w[\w.-]{0,79})(?::(?P<tag>\w[\w.-]{0,79}))?",
    re.ASCII,
)
_FORMS = "owner/name, owner/name:Q4_K_M or ollama:name:tag"


@dataclass(frozen=True)
class LocalName:
    path: Path  # It exists, and is absolute.
    label: str | None = None  # Picks one of a folder's GGUF models.

    def __str__(self) -> str:
        return f"{self.path}:{self.label}" if self.label else str(self.path)


@dataclass(frozen=True)
class HubName:
    repo: str
    label: str | None = None  # Picks one of its GGUF models. It is never used as a path.
    revision: str | None = None

    def __str__(self) -> str:
        label = f":{self.label}" if self.label else ""
        return self.repo + label + (f"@{self.revision}" if self.revision else "")


@dataclass(frozen=True, kw_only=True)
class OllamaName:
    """The fields are the parts of a manifest's path in Ollama's store."""

    host: str = "registry.ollama.ai"
    namespace: str = "library"
    model: str
    tag: str = "latest"

    def __str__(self) -> str:
        parts = [self.host, self.namespace, self.model]
        if self.host == OllamaName.host:
            parts = parts[2:] if self.namespace == OllamaName.namespace else parts[1:]
        return f"{OLLAMA_PREFIX}{'/'.join(parts)}:{self.tag}"


ModelName: TypeAlias = LocalName | HubName | OllamaName


def parse_name(given: str | os.PathLike[str]) -> ModelName:
    """A path that exists comes before any other meaning, and a `Path` has no other."""
    name = os.fspath(given)
    if not name:
        raise ModelError(f"The model's name is empty. Give a folder, a GGUF file, {_FORMS}.")
    # os.path is used since pathlib raises on an unknown user, and on a name that is too long.
    path = os.path.expanduser(name)  # noqa: PTH111
    if os.path.lexists(path):
        return LocalName(Path(path).absolute())
    folder, _, label = path.rpartition(":")
    is_ollama = isinstance(given, str) and name.startswith(OLLAMA_PREFIX)
    if label and not is_ollama and os.path.isdir(folder):  # noqa: PTH112
        return LocalName(Path(folder).absolute(), label)
    if is_ollama:
        if ollama := parse_ollama_name(name):
            return ollama
        raise ModelError(
            f"{name[:200]!r} is not the name of a model of Ollama's. Write ollama:NAME or "
            "ollama:NAME:TAG, with a name that `ollama list` shows."
        )
    is_gguf = name.lower().endswith(".gguf")
    first = name.partition("/")[0]
    mistyped_file = is_gguf and (first == name or os.path.isdir(first))  # noqa: PTH112
    if isinstance(given, str) and not mistyped_file and (hub := parse_hub_name(name)):
        return hub
    raise ModelError(
        f"There is no {'file' if is_gguf else 'folder'} {name[:_MAX_NAME_CHARS]!r}. Check the "
        f"path, or give a name: {_FORMS}."
    )


def parse_hub_name(name: str) -> HubName | None:
    """From the text alone. It takes the Hub's URLs, and hf.co/owner/name:TAG as Ollama does."""
    if len(name) > _MAX_NAME_CHARS or not name.isprintable():
        return None
    if url := _HUB_URL.fullmatch(name):
        revision, path = unquote(url["revision"] or MAIN), unquote(url["path"] or "").strip("/")
        if not (re.fullmatch(_REVISION, revision, re.ASCII) and path.isprintable()):
            return None
        picks = url["view"] == "tree" or path.lower().endswith(".gguf")
        return HubName(url["repo"], (picks and path) or None, revision if url["view"] else None)
    if not (match := _HUB_NAME.fullmatch(name) or _HUB_FILE.fullmatch(name)):
        return None
    before, after, label = map(match.groupdict().get, ("before", "after", "label"))
    if before and after:
        return None
    return HubName(match["repo"], None if label == "latest" else label, before or after)


def parse_ollama_name(name: str) -> OllamaName | None:
    """From the text alone, with or without the prefix. No part can be `..` or hold a slash."""
    match = _OLLAMA_NAME.fullmatch(name.removeprefix(OLLAMA_PREFIX).removeprefix("//"))
    return match and OllamaName(**{key: part for key, part in match.groupdict().items() if part})


def normal_name(name: str) -> str:
    """One spelling for all those of a model, from the text alone, so that names can be compared."""
    if name.startswith(OLLAMA_PREFIX):
        return str(parse_ollama_name(name) or name).lower()
    if hub := parse_hub_name(name):
        revision = None if hub.revision == MAIN else hub.revision
        return str(HubName(hub.repo, hub.label and hub.label.upper(), revision))
    return name.removesuffix(":latest")


def match_name(asked: str, known: Collection[str]) -> str | None:
    """The known name that a client means. It may name one of Ollama's models as Ollama does."""
    if asked in known:
        return asked
    by_spelling = {normal_name(name): name for name in reversed(list(known))}
    spellings = (asked, asked.removesuffix(":latest"), OLLAMA_PREFIX + asked)
    return next(filter(None, map(by_spelling.get, map(normal_name, spellings))), None)


def at_revision(name: str | Path, revision: str | None) -> str | Path:
    """The name for vLLM's separate `revision`, which only a model on the Hub has."""
    parsed = parse_name(name) if revision else None
    if not isinstance(parsed, HubName):
        return name
    if parsed.revision not in (None, revision):
        raise ModelError(f"{name} names a revision already. Leave out that, or {revision!r}.")
    return str(replace(parsed, revision=revision))
