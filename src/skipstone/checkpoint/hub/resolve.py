"""Finds the files that a name stands for, and downloads them if they are not here."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeAlias

from skipstone.checkpoint import files
from skipstone.checkpoint.derived import display_name
from skipstone.checkpoint.finetuned import latest_checkpoint
from skipstone.checkpoint.gguf.shards import shard_names
from skipstone.checkpoint.hub import cache, labels, ollama
from skipstone.checkpoint.hub.adapters import another_base, named_base, split_adapted
from skipstone.checkpoint.hub.names import (
    OLLAMA_PREFIX,
    HubName,
    LocalName,
    OllamaName,
    parse_hub_name,
    parse_name,
    parse_ollama_name,
)
from skipstone.checkpoint.hub.pending import PendingModel, is_adapter, weight_file
from skipstone.checkpoint.merged_folder import merged_folder
from skipstone.checkpoint.peft.files import ADAPTER_WEIGHTS, AdapterFiles
from skipstone.errors import ModelError
from skipstone.types import Progress

Name: TypeAlias = str | os.PathLike[str]


def resolve_model(
    name_or_path: Name,
    progress: Progress | None = None,
    check: Callable[[dict[str, Any]], object] | None = None,
    with_vision: bool | None = None,
    *,
    vet: Callable[[PendingModel], object] | None = None,
) -> Path:
    """The folder of a model, by any of the names in docs/managing-models.md.

    A model that is complete in the cache is used without touching the network. Otherwise `check`
    sees its configuration, and `vet` its headers and sizes too. Either may raise, before any
    weights are downloaded; and with a `check`, so does a model that cannot generate text.

    `with_vision` says whether to download the shards that hold only a vision encoder. None takes
    them if Skipstone runs that encoder, but is content with a cached model that lacks them.
    """

    def resolve(base: Name) -> Path:
        return resolve_model(base, progress, check, with_vision, vet=vet)

    if parts := split_adapted(name_or_path):
        adapter = fetch_adapter(parts[1], progress)  # First, since it is the smaller.
        return _merge(resolve(parts[0]), adapter)
    name = parse_name(name_or_path)
    if isinstance(name, OllamaName):
        return _ollama_folder(ollama.OllamaModel.find(name))

    def vet_all(pending: PendingModel) -> None:
        if check and pending.checkpoint:
            pending.checkpoint.require_generation()
            check(pending.checkpoint.config)
        if vet:
            vet(pending)

    path = fetch(name_or_path, progress, vet_all, with_vision)
    if path.is_dir() and is_adapter(path):
        return _merge_with_named_base(AdapterFiles.find(path), resolve)
    if path.is_dir():
        if any((path / file).is_file() for file in ADAPTER_WEIGHTS):
            _warn_once(
                path,
                f"{path} also holds an adapter, which is left out, since the weights beside it "
                f"usually include it. To apply it, give the model as {path}+{path}.",
            )
        return path
    from skipstone.checkpoint.gguf.folder import gguf_folder

    return gguf_folder(path, name=_gguf_name(path))


def fetch(
    name_or_path: Name,
    progress: Progress | None = None,
    vet: Callable[[PendingModel], object] | None = None,
    with_vision: bool | None = None,
    *,
    update: bool = False,
) -> Path:
    """The folder or the GGUF file as it is stored. `update` asks the Hub even for a cached one."""
    name = parse_name(name_or_path)
    if isinstance(name, LocalName):
        return local_model(name)
    if isinstance(name, OllamaName):
        return ollama.OllamaModel.find(name).weights()
    if name.label and "/" not in name.repo:  # The few models with no owner are older than GGUF.
        raise ModelError(
            f"{name} is no folder, and no Hub name, which is owner/name:LABEL. For a model in "
            f"Ollama's store, write {OLLAMA_PREFIX}{name}."
        )
    if not update and (path := cache.find_cached(name, bool(with_vision))):
        return path
    # Importing the Hub's client takes longer than all the rest of a warm start.
    from skipstone.checkpoint.hub.download import download_model
    from skipstone.checkpoint.hub.remote import Repository

    try:
        repository = Repository.look_up(name)
    except ModelError as error:
        raise ModelError(f"{error}{_what_is_here(name)}") from error
    return download_model(repository, progress, vet, with_vision)


def fetch_adapter(name_or_path: Name, progress: Progress | None = None) -> AdapterFiles:
    """The files of an adapter in a folder or on the Hub, without its base."""
    name = parse_name(name_or_path)
    if isinstance(name, LocalName):
        return AdapterFiles.find(name.path)

    def refuse_models(pending: PendingModel) -> None:
        if pending.checkpoint:
            raise ModelError(f"{name} is a whole model. Name a repository with only an adapter.")

    return AdapterFiles.find(fetch(name_or_path, progress, refuse_models))


def pinned_adapter_name(name_or_path: Name) -> str:
    """As `pinned_name`, for an adapter without its base."""
    folder = fetch_adapter(name_or_path).config.parent
    return str(
        cache.name_in_cache(folder) if isinstance(parse_name(name_or_path), HubName) else folder
    )


def locate(name_or_path: Name) -> Path | None:
    """As `fetch`, but None for a model that would have to be downloaded."""
    name = parse_name(name_or_path)
    return cache.find_cached(name) if isinstance(name, HubName) else fetch(name_or_path)


def local_model(name: LocalName) -> Path:
    """A folder's own weights come before any GGUF files that were made from them."""
    path = name.path
    if not os.path.isdir(path):  # noqa: PTH112 (pathlib's raises if it may not look)
        if path.suffix in (".safetensors", ".json") or not os.path.isfile(path):  # noqa: PTH113
            raise ModelError(
                f"{path} is not a folder or a GGUF file. Name the folder that holds the model's "
                "config.json and weights."
            )
        return path
    if name.label is None and weight_file(files.names_in(saved := latest_checkpoint(path))):
        return saved
    paths = labels.gguf_paths_in(path)
    models = labels.gguf_models(paths)
    if name.label is None and len(models) > 1:
        offer = labels.offer_labels(models, str(path))
        raise ModelError(f"{path} holds {len(models)} GGUF models. {offer}")
    if name.label is None and not models:
        return path
    return path / labels.choose_gguf(paths, name.label, str(path)).files[0]


def pinned_name(name_or_path: Name) -> str:
    """A name that means the same files on a node with another working folder or an older cache."""
    if parts := split_adapted(name_or_path):
        return f"{pinned_name(parts[0])}+{pinned_adapter_name(parts[1])}"
    name = parse_name(name_or_path)
    if isinstance(name, OllamaName):
        return str(name)
    path = fetch(name_or_path)
    pinned = str(path)
    if isinstance(name, HubName) and (exact := cache.name_in_cache(path)):
        # A file's own name may hold a character that a label cannot.
        parses = parse_hub_name(str(exact)) == exact
        pinned = str(exact if parses else replace(name, revision=exact.revision))
    if path.is_dir() and is_adapter(path):
        return f"{pinned_name(named_base(AdapterFiles.find(path)))}+{pinned}"
    return pinned


def fetch_code(folder: Path, config: Mapping[str, Any]) -> None:
    """Add a model's Python files to its download. Only for a model that the operator trusts."""
    classes = config.get("auto_map")
    # As "module.Class", or "owner/name--module.Class", which transformers fetches by itself.
    named = [name for name in classes.values() if name] if isinstance(classes, dict) else []
    modules = [name.split(".")[0] for name in named if isinstance(name, str) and "--" not in name]
    name = cache.name_in_cache(folder)
    if name and not name.label and not all((folder / f"{m}.py").is_file() for m in modules):
        from skipstone.checkpoint.hub.download import download_code
        from skipstone.checkpoint.hub.remote import Repository

        download_code(Repository.look_up(name), last=modules)


def _merge_with_named_base(adapter: AdapterFiles, resolve: Callable[[Name], Path]) -> Path:
    name, folder = named_base(adapter), adapter.config.parent
    try:
        # Adapters that name each other as bases would never end.
        if split_adapted(name) or ((path := locate(name)) and path.is_dir() and is_adapter(path)):
            raise ModelError("That is an adapter too.")
        base = resolve(name)
    except ModelError as error:
        raise ModelError(
            f"The adapter in {folder} was trained on {str(name)!r:.200}, which cannot be loaded. "
            f"{error} {another_base(folder)}"
        ) from error
    return _merge(base, adapter)


def _merge(base: Path, adapter: AdapterFiles) -> Path:
    parts = (base, adapter.config.parent)
    names = (cache.name_in_cache(part) or display_name(part.resolve()) for part in parts)
    return merged_folder(base, adapter, "+".join(map(str, names)))


def _gguf_name(path: Path) -> str:
    """One name for a file however it was reached, since each name has its own derived folder."""
    path = path.parent.resolve() / path.name
    first = path.with_name(shard_names(path.name)[0])
    if (name := cache.name_in_cache(first)) and name.label:
        return str(HubName(name.repo, labels.quantization_label(name.label) or name.label))
    return str(first)


def _ollama_folder(model: ollama.OllamaModel) -> Path:
    from skipstone.checkpoint.gguf.folder import gguf_folder

    generation = model.generation_config()
    folder = gguf_folder(model.weights(), name=str(model.name), generation=generation)
    has_template = bool(files.read_json(folder / files.TOKENIZER_CONFIG).get("chat_template"))
    for warning in model.unused_parts(has_template):
        _warn_once(folder, warning)
    return folder


@lru_cache(maxsize=1024)  # A model's name is resolved several times in one start.
def _warn_once(folder: Path, warning: str) -> None:
    logging.getLogger("skipstone").warning("%s", warning)


def _what_is_here(name: HubName) -> str:
    """What may have been meant by a name that the Hub cannot give."""
    for meant in map(parse_ollama_name, (str(name), f"hf.co/{name}")):
        if found := meant and ollama.stored_name(meant):
            return f" Ollama has a model of this name: write {found}."
    others = (replace(name, label=label) for label in cache.gguf_labels(name.repo))
    cached = [str(other) for other in others if cache.find_cached(other)]
    return f" The cache has {', '.join(cached)}." if cached else ""
