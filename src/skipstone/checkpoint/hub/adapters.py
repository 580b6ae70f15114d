"""The names that involve an adapter: BASE+ADAPTER, and the base that an adapter's config names."""

import os
import re
from pathlib import Path

from skipstone.checkpoint.hub.names import OLLAMA_PREFIX, parse_hub_name
from skipstone.checkpoint.peft.config import AdapterConfig
from skipstone.checkpoint.peft.files import AdapterFiles
from skipstone.errors import ModelError

_MAX_NAME_CHARS = 8192
# Trainers that load a model from the Hub's cache record its folder there.
_SNAPSHOT = re.compile(r"models--([\w.-]+?)--([\w.-]+)/snapshots/([0-9a-f]{40})/?$", re.ASCII)


def split_adapted(name: object) -> tuple[str, str] | None:
    """The two parts of BASE+ADAPTER. A path that exists is never split, and nor is a `Path`."""
    if not isinstance(name, str) or len(name) > _MAX_NAME_CHARS or _exists(name):
        return None
    splits = [(name[: plus.start()], name[plus.end() :]) for plus in re.finditer(r"\+", name)]
    splits = [(base, adapter) for base, adapter in reversed(splits) if base and adapter]
    found = [parts for parts in splits if _exists(parts[1])]
    return next(iter(found or [parts for parts in splits if _may_be_model(parts[0])]), None)


def named_base(files: AdapterFiles) -> str | Path:
    """The base's name or path, which may have been recorded on another machine."""
    config, folder = AdapterConfig(files.config), files.config.parent
    if not (base := config.base) or not base.isprintable():
        raise ModelError(f"{files.config} names no base model. {another_base(folder)}")
    # A relative path starts where the trainer ran, which is often above its output.
    for start in (Path.cwd(), folder, *folder.parents):
        path = start / os.path.expanduser(base)  # noqa: PTH111
        if os.path.isfile(path / "config.json"):  # noqa: PTH113
            return path
    if snapshot := _SNAPSHOT.search(base):
        return "{}/{}@{}".format(*snapshot.groups())
    return f"{base}@{config.revision}" if config.revision and parse_hub_name(base) else base


def another_base(adapter: str | Path) -> str:
    return f"To name the base yourself, give the model as BASE+{adapter}."


def _may_be_model(name: str) -> bool:
    return (
        _exists(name)
        or name.startswith(OLLAMA_PREFIX)
        or bool("/" in name and parse_hub_name(name))
    )


def _exists(path: str) -> bool:
    """With os.path, since pathlib raises on an unknown user and on a name that is too long."""
    return os.path.lexists(os.path.expanduser(path))  # noqa: PTH111
