"""Which of a repository's files Skipstone needs, and what their headers say of the model."""

from collections.abc import Callable
from typing import NamedTuple

from skipstone.checkpoint import files
from skipstone.checkpoint.hub import labels
from skipstone.checkpoint.hub.names import HubName
from skipstone.checkpoint.hub.pending import WEIGHT_FILES, PendingModel
from skipstone.checkpoint.hub.remote import Repository
from skipstone.checkpoint.hub.stand_in import AssumedCheckpoint, StandIn, stand_in_for
from skipstone.checkpoint.kinds import check_kind
from skipstone.checkpoint.peft.config import AdapterConfig
from skipstone.checkpoint.peft.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from skipstone.checkpoint.quantized import MANIFEST
from skipstone.checkpoint.reader import Checkpoint
from skipstone.checkpoint.safetensors import WEIGHTS, shard_names
from skipstone.checkpoint.schemes.config import declared_quantization
from skipstone.checkpoint.sentence import modules
from skipstone.checkpoint.tower_reader import PROCESSOR_FILES, processor_files
from skipstone.errors import ModelError


class Selection(NamedTuple):
    paths: list[str]  # Weights come last, so that having them all proves a download finished.
    label: str | None = None  # Set for a GGUF model.


def select_files(
    repository: Repository, with_vision: bool | None, vet: Callable[[PendingModel], object]
) -> Selection:
    """Raises if the model cannot be read, or if `vet` does. It leaves nothing in the cache."""
    if repository.name.label:
        return _select_gguf(repository, vet)
    with stand_in_for(repository) as stand_in:
        module_files, prefix = _find_modules(repository, stand_in)
        # By their names in the folder of the config and the weights.
        present = {n.removeprefix(prefix) for n in repository.files if n.startswith(prefix)}
        forms = [name for name in WEIGHT_FILES if name in present]
        if not forms and labels.gguf_models(repository.files):
            return _select_gguf(repository, vet)
        if forms and forms[0] in ADAPTER_WEIGHTS and not prefix:
            return _select_adapter(repository, stand_in, forms[0], vet)
        if not forms:
            raise files.missing_file_error(repository.name.repo, WEIGHTS, present)
        _require(repository, prefix + files.CONFIG)
        config = files.read_config(stand_in.add(prefix + files.CONFIG).parent)
        check_kind(repository.name.repo, config, pooling=True)
        tokenizer = files.tokenizer_files(present)
        if not tokenizer and files.SPECULATOR_KEY not in config:
            raise files.missing_file_error(repository.name.repo, files.TOKENIZER, present)
        if tokenizer == (files.TIKTOKEN,) and config.get("model_type") == "chatglm":
            _require(repository, files.TOKENIZER_CONFIG)
            if not files.is_tiktoken(files.read_json(stand_in.add(files.TOKENIZER_CONFIG))):
                raise ModelError(
                    f"{repository.name} has the tokenizer of ChatGLM2 or ChatGLM3, whose special "
                    "tokens are only in the model's own code. Use GLM-4."
                )

        processor = [prefix + name for name in processor_files(config, present)]
        for name in processor:  # With these, the forecast counts the vision tower.
            stand_in.add(name)
        if with_vision is None and not processor:
            with_vision = False
        index, shards = _find_shards(repository, stand_in, prefix, forms, with_vision)
        manifest = [prefix + MANIFEST] if MANIFEST in present else []
        size, packed_bytes = _size(repository, shards), None
        if shards[0].endswith(".safetensors") and stand_in.add_headers(shards):
            for name in manifest:
                stand_in.add(name)
            checkpoint = Checkpoint(stand_in.folder, pooling=True)
        else:
            checkpoint = AssumedCheckpoint(str(repository.name), config, size, stand_in.folder)
            if manifest or declared_quantization(config) is not None:
                packed_bytes = size
        small = [prefix + name for name in (files.CONFIG, *tokenizer, *files.extra_files(present))]
        paths = [*small, *processor, *module_files, *manifest, *index, *shards]
        vet(_pending(repository, repository.name, paths, checkpoint, packed_bytes=packed_bytes))
    return Selection(paths)


def _find_modules(repository: Repository, stand_in: StandIn) -> tuple[list[str], str]:
    """Any sentence-transformers files, and what the paths of the Transformer's own start with."""
    present = repository.files
    if modules.MODULES not in present:
        return [], ""
    stand_in.add(modules.MODULES)
    try:
        listed = modules.read_modules(stand_in.folder)
    except ModelError:  # It may still generate text. If not, the check of its task refuses it.
        return [modules.MODULES], ""
    settings = modules.settings_files(listed, present)
    for name in settings[1:]:
        stand_in.add(name)
    first = listed[0]
    nested = first.kind == "Transformer" and first.path and first.file(files.CONFIG) in present
    return [*settings, *modules.weight_files(listed, present)], f"{first.path}/" if nested else ""


def _find_shards(
    repository: Repository,
    stand_in: StandIn,
    prefix: str,
    forms: list[str],
    with_vision: bool | None,
) -> tuple[list[str], list[str]]:
    """The index, if there is one, and the files of weights."""
    for form in forms:
        if not form.endswith(".index.json"):
            return [], [prefix + form]
        index = stand_in.add(prefix + form)
        text, whole = ([prefix + name for name in shard_names(index, v)] for v in (False, True))
        takes_tower = with_vision is None and repository.files.keys() >= set(whole)
        shards = whole if with_vision or takes_tower else text
        if form != forms[-1] and repository.files.keys().isdisjoint(shards):
            index.unlink()  # It is left over from another form of the weights.
            continue
        _require(repository, *shards or [WEIGHTS])
        break
    return [prefix + form], shards


def _select_gguf(repository: Repository, vet: Callable[[PendingModel], object]) -> Selection:
    from skipstone.checkpoint.gguf.folder import describe_gguf

    asked = repository.name
    model = labels.choose_gguf(list(repository.files), asked.label, asked.repo)
    name, paths = HubName(asked.repo, model.label, asked.revision), list(model.files)
    _require(repository, *paths)
    size, first_size = _size(repository, paths), _size(repository, paths[:1])
    with stand_in_for(repository) as stand_in:
        with repository.open(paths[0]) as stream:
            first = describe_gguf(stream, str(name), first_size)
        # The other shards are taken to pack to their own size. The first may hold no tensors.
        packed_bytes = first.weight_bytes + size - first_size
        checkpoint = AssumedCheckpoint(str(name), first.config, size, stand_in.folder)
        vet(_pending(repository, name, paths, checkpoint, packed_bytes=packed_bytes))
    return Selection(paths, model.label)


def _select_adapter(
    repository: Repository, stand_in: StandIn, weights: str, vet: Callable[[PendingModel], object]
) -> Selection:
    _require(repository, ADAPTER_CONFIG)
    config = AdapterConfig(stand_in.add(ADAPTER_CONFIG))
    base = f"{config.base}@{config.revision}" if config.base and config.revision else config.base
    present = repository.files
    small = [*files.tokenizer_files(present), *files.extra_files(present)]
    paths = [
        ADAPTER_CONFIG,
        *small,
        *(name for name in PROCESSOR_FILES if name in present),
        weights,
    ]
    vet(_pending(repository, repository.name, paths, base=base or None))
    return Selection(paths)


def _pending(
    repository: Repository,
    name: HubName,
    paths: list[str],
    checkpoint: Checkpoint | None = None,
    *,
    packed_bytes: int | None = None,
    base: str | None = None,
) -> PendingModel:
    return PendingModel(
        name=str(name),
        file_bytes=_size(repository, paths),
        download_bytes=repository.missing_bytes(paths),
        checkpoint=checkpoint,
        packed_bytes=packed_bytes,
        base=base,
    )


def _size(repository: Repository, paths: list[str]) -> int:
    return sum(repository.files[path].size for path in paths)


def _require(repository: Repository, *paths: str) -> None:
    repo = repository.name.repo
    for path in paths:
        if path == files.CONFIG and path not in repository.files:
            raise files.missing_file_error(repo, path, repository.files)
        if path not in repository.files:
            raise ModelError(f"{repo} lacks {path!r}, which it needs. Use another revision.")
