"""From a model's name to its folder: a local path, the Hugging Face cache, or a download."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from skipstone.checkpoint import files
from skipstone.checkpoint.reader import source_for
from skipstone.errors import ModelError
from skipstone.types import Progress

_PART = r"\w(?:[\w.-]*\w)?"
_HUB_NAME = re.compile(
    rf"(?P<repo>(?:{_PART}/)?{_PART})(?:@(?P<revision>{_PART}(?:/{_PART})*))?", re.ASCII
)


def resolve_model(
    name_or_path: str | os.PathLike[str],
    progress: Progress | None = None,
    check: Callable[[dict[str, Any]], object] | None = None,
    with_vision: bool = False,
) -> Path:
    """The folder of a model, given as a path or as `owner/name` with an optional `@revision`.

    A model that is complete in the cache is used without touching the network. Otherwise `check`
    sees its configuration, and may raise, before any weights are downloaded. A multimodal model's
    vision encoder is downloaded only with `with_vision`.
    """
    name = os.fspath(name_or_path)
    if not name:
        raise ModelError("The model's name is empty. Give a folder, or a Hub name: owner/name.")
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises on an unknown user)
    if os.path.isdir(path):  # noqa: PTH112 (pathlib's raises on a name that is too long)
        return path.absolute()
    if os.path.lexists(path):
        raise ModelError(
            f"{path} is not a folder. Name the folder that holds the model's config.json and "
            "safetensors weights."
        )
    match = _HUB_NAME.fullmatch(name) if isinstance(name_or_path, str) else None
    if match is None:
        raise ModelError(
            f"There is no folder {name!r}. Check the path, or give a Hub name: owner/name."
        )

    repo, revision = match["repo"], match["revision"] or "main"
    folder = _cached_snapshot(repo, revision)
    if folder is not None and _is_complete(folder, or_speculator=True, with_vision=with_vision):
        return folder
    # Importing the Hub's client takes longer than all the rest of a warm start.
    from skipstone.checkpoint.download import download_model

    return download_model(repo, revision, hub_cache(), progress, check, with_vision)


def fetch_code(folder: Path, config: Mapping[str, Any]) -> None:
    """Add a model's Python files to its download. Only for a model that the operator trusts."""
    classes = config.get("auto_map")
    # As "module.Class", or "owner/name--module.Class", which transformers fetches by itself.
    named = [name for name in classes.values() if name] if isinstance(classes, dict) else []
    modules = [name.split(".")[0] for name in named if isinstance(name, str) and "--" not in name]
    root = folder.parent.parent
    if root.parent == hub_cache() and not all((folder / f"{m}.py").is_file() for m in modules):
        from skipstone.checkpoint.download import download_code

        download_code(_repo_of(root), folder.name, root.parent, last=modules)


def hub_cache() -> Path:
    """Where huggingface_hub keeps its downloads, by the same variables in the same order."""
    env = os.environ.get
    home = env("HF_HOME") or f"{env('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    cache = env("HF_HUB_CACHE") or env("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(cache)).expanduser()


def cached_models() -> dict[str, Path]:
    """The models that are complete in the cache, by every name that `resolve_model` knows them by.

    A folder's shortest name comes first: `owner/name`, then with a branch, then a commit.
    """
    found: dict[str, Path] = {}
    for root in sorted(hub_cache().glob("models--*")):
        repo = _repo_of(root)
        refs = sorted(ref.relative_to(root / "refs").as_posix() for ref in root.glob("refs/**/*"))
        commits = sorted(snapshot.name for snapshot in root.glob("snapshots/*"))
        complete = {name for name in commits if _is_complete(root / "snapshots" / name)}
        for name in (repo, *(f"{repo}@{revision}" for revision in (*refs, *commits))):
            if match := _HUB_NAME.fullmatch(name):
                folder = _cached_snapshot(repo, match["revision"] or "main")
                if folder is not None and folder.name in complete:
                    found[name] = root / "snapshots" / folder.name
    return found


def _repo_of(root: Path) -> str:
    return root.name.removeprefix("models--").replace("--", "/")


def _cached_snapshot(repo: str, revision: str) -> Path | None:
    root = hub_cache() / f"models--{repo.replace('/', '--')}"
    if re.fullmatch("[0-9a-f]{40}", revision):
        return root / "snapshots" / revision
    try:
        return root / "snapshots" / (root / "refs" / revision).read_text().strip()
    except (OSError, ValueError):
        return None


def _is_complete(folder: Path, or_speculator: bool = False, with_vision: bool = False) -> bool:
    # A file appears in a snapshot only once it is complete, and `download_model` fetches weights
    # last. Other programs fetch in any order, but leave a listing of what the repository holds.
    try:
        source_for(folder).find_files(folder, with_vision)
        config = files.read_json(folder / files.CONFIG)
        if or_speculator and files.SPECULATOR_KEY in config:
            return True
    except (ModelError, OSError):
        return False
    try:
        listed = files.read_json(folder.parents[1] / "trees" / f"{folder.name}.json")["files"]
        extras = [name for name in files.EXTRAS if name in listed]
    except (ModelError, KeyError, TypeError):
        extras = []
    has_tokenizer = any((folder / name).is_file() for name in files.tokenizer_names(config))
    return has_tokenizer and all((folder / name).is_file() for name in extras)
