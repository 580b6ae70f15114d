"""Finding models in the Hugging Face cache, with no network and without the Hub's client."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from skipstone.checkpoint import files
from skipstone.checkpoint.hub.labels import gguf_models, gguf_paths_in, with_label
from skipstone.checkpoint.hub.names import MAIN, HubName, parse_hub_name
from skipstone.checkpoint.hub.pending import weight_file
from skipstone.checkpoint.hub.record import DownloadRecord
from skipstone.checkpoint.kinds import is_bare_decoder, is_encoder
from skipstone.checkpoint.peft.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from skipstone.checkpoint.reader import source_for
from skipstone.checkpoint.sentence import modules
from skipstone.errors import ModelError

COMMIT = re.compile("[0-9a-f]{40}")


def hub_cache() -> Path:
    """Where huggingface_hub keeps its downloads, by the same variables in the same order."""
    env = os.environ.get
    home = env("HF_HOME") or f"{env('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    cache = env("HF_HUB_CACHE") or env("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(cache)).expanduser().absolute()


def repo_folder(repo: str) -> Path:
    return hub_cache() / f"models--{repo.replace('/', '--')}"


def cached_repos() -> list[str]:
    names = (root.name.removeprefix("models--") for root in sorted(hub_cache().glob("models--*")))
    repos = (name.replace("--", "/") for name in names)
    return [repo for repo in repos if parse_hub_name(repo) == HubName(repo)]


def snapshot_of(name: HubName) -> Path | None:
    """The folder of the commit that the name's revision stood for at the last download."""
    root, commit = repo_folder(name.repo), name.revision or MAIN
    if not COMMIT.fullmatch(commit):
        with suppress(OSError, ValueError):
            commit = (root / "refs" / commit).read_text().strip()
    return root / "snapshots" / commit if COMMIT.fullmatch(commit) else None


def name_in_cache(path: Path) -> HubName | None:
    """A snapshot's repository and commit. For a file in one, the label is its path there."""
    for cache in (hub_cache(), hub_cache().resolve()):
        match path.relative_to(cache).parts if path.is_relative_to(cache) else ():
            case (root, "snapshots", commit, *inside) if root.startswith("models--"):
                repo = root.removeprefix("models--").replace("--", "/")
                return HubName(repo, "/".join(inside) or None, commit)
    return None


def record_key(name: HubName) -> str:
    return f"{name.revision or MAIN}:{(name.label or '').upper()}"


def find_cached(name: HubName, with_vision: bool = False) -> Path | None:
    """A complete model: its folder, or its first GGUF file."""
    with suppress(OSError):  # Such as a name that is too long for a path.
        snapshot = snapshot_of(name)
        if found := snapshot and _find_in(snapshot, name.label, with_vision):
            return found
        # Only the Hub's listing says which file a name with no label means. And a branch moves on
        # when any file is downloaded from a later commit, which leaves the others in the earlier.
        with suppress(ModelError):
            record = DownloadRecord.read(repo_folder(name.repo))
            path = record.names.get(record_key(name))
            if earlier := path and name_in_cache(record.root / path):
                folder = record.root / "snapshots" / str(earlier.revision)
                return _find_in(folder, earlier.label, with_vision)
    return None


def cached_models() -> dict[str, Path]:
    """The complete models in the cache, by every name that `find_cached` knows them by.

    A model's usual name comes first: `owner/name`, then with a branch, then with a commit.
    """
    named = (name for repo in cached_repos() for name in _names_of(repo))
    return {str(name): path for name in named if (path := find_cached(name))}


def gguf_labels(repo: str) -> list[str]:
    snapshots = sorted(repo_folder(repo).glob("snapshots/*"))
    models = (model for folder in snapshots for model in gguf_models(gguf_paths_in(folder)))
    return list(dict.fromkeys(model.label for model in models))


def _names_of(repo: str) -> Iterator[HubName]:
    root = repo_folder(repo)
    refs = sorted(ref.relative_to(root / "refs").as_posix() for ref in root.glob("refs/**/*"))
    commits = sorted(snapshot.name for snapshot in root.glob("snapshots/*"))
    labels = gguf_labels(repo)
    for revision in (None, *refs, *commits):
        name = HubName(repo, None, revision)
        if parse_hub_name(str(name)) == name:
            yield from (replace(name, label=label) for label in (*labels, None))


def _find_in(snapshot: Path, label: str | None, with_vision: bool) -> Path | None:
    if label is None:
        return snapshot if _is_complete(snapshot, with_vision) else None
    match with_label(gguf_paths_in(snapshot), label):
        case [model] if all((snapshot / name).is_file() for name in model.files):
            return snapshot / model.files[0]
    return None


def _is_complete(folder: Path, with_vision: bool) -> bool:
    # A file appears in a snapshot only once it is complete, and Skipstone fetches weights last.
    # Other programs fetch in any order, but leave a listing of what the repository holds.
    root, folder = folder, modules.transformer_folder(folder)
    present = files.names_in(folder)
    if weight_file(present) in ADAPTER_WEIGHTS:
        return ADAPTER_CONFIG in present
    try:
        source_for(folder).find_files(folder, with_vision)
        if files.SPECULATOR_KEY in (config := files.read_json(folder / files.CONFIG)):
            return True
    except (ModelError, OSError):
        return False
    try:
        listed = list(files.read_json(root.parents[1] / "trees" / f"{root.name}.json")["files"])
        needed = [*files.tokenizer_files(listed), *files.extra_files(listed)] * (root == folder)
    except (ModelError, KeyError, TypeError):
        listed, needed = [], []
    if not _has_module_files(root, config, listed):
        return False
    if files.TOKENIZER in present:  # Earlier releases ran such a model without its other extras.
        needed = [name for name in needed if name in files.EXTRAS and name != files.ADDED_TOKENS]
    return bool(files.tokenizer_files(present)) and set(needed) <= set(present)


def _has_module_files(root: Path, config: Mapping[str, Any], listed: list[str]) -> bool:
    """Without its sentence-transformers files an embedder would still run, but pool wrongly."""
    found = []
    with suppress(ModelError):  # Loading it says what is wrong.
        found = modules.read_modules(root)
    if (root / modules.MODULES).exists():
        needed = (*modules.settings_files(found, listed), *modules.weight_files(found, listed))
        return all((root / name).is_file() for name in needed)
    if not (is_encoder(config) or is_bare_decoder(config)):
        return True  # It generates text, and does not need them for that.
    if listed:
        return modules.MODULES not in listed
    # transformers fetches none of them, so the repository must be known to have none.
    repo = root.parents[1]
    with suppress(ModelError):
        if root.relative_to(repo).as_posix() in DownloadRecord.read(repo).names.values():
            return True
    return (repo / ".no_exist" / root.name / modules.MODULES).exists()
