"""Loads the models of `skipstone serve`, each with the flags that apply to it."""

import argparse
import logging
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from skipstone import loaded, machine
from skipstone.backends import registry
from skipstone.checkpoint.reader import Checkpoint
from skipstone.cli.options import common, server
from skipstone.cli.options.models import ModelFlags, model_flags
from skipstone.cli.warm import warm_hint
from skipstone.engine.host.cores import SharedCores
from skipstone.errors import ConfigError
from skipstone.load_options import DEFAULT_PREFIX_CACHE_DIR_SIZE, LoadOptions, ModelTask
from skipstone.pooling.worker import LoadedPooler
from skipstone.progress import terminal_progress
from skipstone.protocols.pooling.tasks import CHAT, KINDS, Kind, ServedModel
from skipstone.server.pool.catalog import Catalog
from skipstone.server.pool.kinds import fetch_any, model_kind
from skipstone.server.pool.memory import divide_gpu_memory, divide_memory, memory_need
from skipstone.server.pool.models import ANY_NAME, ModelPool
from skipstone.speculate.loading import find_drafter
from skipstone.types import Progress

logger = logging.getLogger(__name__)

_EITHER_KIND: tuple[ModelTask, ModelTask] = ("generate", "embed")


class _Resident(NamedTuple):
    flags: ModelFlags
    folder: Path
    kind: Kind
    options: dict[str, Any]  # The fields of its `LoadOptions`.


class _Loader:
    """Loads models that take turns on the same cores."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._chat = server.chat_settings(args)
        self._cores = SharedCores()

    def chat_model(
        self, source: str | Path, progress: Progress, **options: Any
    ) -> loaded.LoadedModel:
        model = loaded.load_model(source, progress=progress, cores=self._cores, **options)
        model.chat.configure(self._chat)
        return model

    def pooler(self, source: str | Path, progress: Progress, **options: Any) -> LoadedPooler:
        from skipstone.pooling.loading import load_pooler

        pooler = load_pooler(source, LoadOptions(**options), progress=progress)
        return LoadedPooler(str(source), pooler, cores=self._cores)


def open_models(args: argparse.Namespace) -> ModelPool:
    loader, given = _Loader(args), common.engine_options(args)
    registry.check_options(LoadOptions(**given))
    pools = args.runner == "pooling"
    if args.model is None and args.speculate not in ("auto", "off"):
        raise ConfigError("A drafter needs the MODEL that it drafts for. Name it first.")
    if args.model is None and (pools or args.task != "auto"):
        raise ConfigError("A task needs the MODEL that it is for. Name it first.")
    residents = _fetch(args, given)
    if residents:
        _check_first(args, residents[0])
    elif args.prefix_cache_dir is not None:
        from skipstone.cache.disk.folder import PrefixFolder

        # Refuses an unusable folder now. Otherwise the server would start, and fail every load.
        PrefixFolder(Path(args.prefix_cache_dir), DEFAULT_PREFIX_CACHE_DIR_SIZE)
    on_demand = args.model is None or args.allowed_models
    catalog = (
        _catalog(args, loader, given, residents[0].kind if residents else CHAT)
        if on_demand
        else None
    )
    residents = _sized(residents)
    with ExitStack() as on_failure:
        models = [on_failure.enter_context(closing(_load(loader, r))) for r in residents]
        on_failure.pop_all()
    pool = ModelPool(
        models[0] if models else None,
        aliases=residents[0].flags.names if residents else (),
        catalog=catalog,
        idle_timeout_s=args.model_timeout,
    )
    for model, resident in zip(models[1:], residents[1:], strict=True):
        pool.add_resident(model, resident.flags.names)
    for model, (flags, _, kind, options) in zip(models, residents, strict=True):
        if kind.also_generates:
            pool.add_generator(model.name, partial(loader.chat_model, flags.source, **options))
    return pool


def _inherited(given: dict[str, Any], first: Kind, task: ModelTask) -> dict[str, Any]:
    """The flags describe the first MODEL. These are the ones that a later model gets too.

    A chat model's `--quantization q4` or `--max-model-len 32K` would harm an embedder or fail on
    it, and the reverse. A drafter and a task fit one model.
    """
    if first == CHAT and task != "generate":
        return {"threads": given["threads"]}
    options = given | {
        "speculate": "off" if given["speculate"] == "off" else "auto",
        "task": "auto",
    }
    if first != CHAT and not first.also_generates and task == "generate":
        options |= {"quantization": None, "max_model_len": None}
    return options


def _fetch(args: argparse.Namespace, given: dict[str, Any]) -> list[_Resident]:
    """Download each, and find out what it is, before any takes minutes to pack."""
    residents: list[_Resident] = []
    for flags in model_flags(args):
        for_chat, for_pooling = (
            (_inherited(given, residents[0].kind, task) if residents else given) | flags.options
            for task in _EITHER_KIND
        )
        asked, pooling = LoadOptions(**for_chat), LoadOptions(**for_pooling)
        with terminal_progress() as progress:
            if asked.speculate not in ("auto", "off"):  # A mistake there should cost no download.
                find_drafter(asked.speculate, progress)
            folder = fetch_any(flags.source, asked, pooling, progress)
        kind = model_kind(folder, pooling)
        if not residents and args.runner == "pooling":
            kind = Kind("embed" if kind == CHAT else kind.task)
        elif not residents and kind.also_generates and _needs_engine_at_start(args):
            kind = CHAT
        options = for_chat if kind == CHAT else for_pooling
        if not kind.also_generates:
            options = options | {"task": kind.task}
        residents.append(_Resident(flags, folder, kind, options))
    return residents


def _needs_engine_at_start(args: argparse.Namespace) -> bool:
    """With such flags, a decoder that could also embed or score is served as a chat model."""
    lora = args.lora_modules or args.allowed_lora_dirs or args.enable_lora
    has_drafter = args.speculate not in ("auto", "off")
    return bool(lora or has_drafter or args.replicas or args.ray or args.hidden_states_dir)


def _check_first(args: argparse.Namespace, first: _Resident) -> None:
    """Refuse the flags that need the first MODEL to be a chat model."""
    chat_only = {
        "--replicas": args.replicas,
        "--ray": args.ray,
        "--speculate": args.speculate not in ("auto", "off"),
    }
    if first.kind != CHAT and (flag := next(filter(chat_only.get, chat_only), None)):
        raise ConfigError(
            f"{flag} is for a chat model, and {first.flags.source} is {KINDS[first.kind.task]}. "
            "Leave it out, or name a chat model first."
        )


def _sized(residents: list[_Resident]) -> list[_Resident]:
    """Each model's default KV cache would count on memory that the others need."""
    if len(residents) < 2:
        return residents
    needs = [
        memory_need(each.flags.source, each.folder, each.kind.task, LoadOptions(**each.options))
        for each in residents
    ]
    on_gpu = [index for index, each in enumerate(residents) if _is_native_on_gpu(each)]
    on_host = [index for index in range(len(residents)) if index not in on_gpu]
    found = divide_memory([needs[index] for index in on_host], machine.available_memory_bytes())
    sizes = dict(zip(on_host, found, strict=True))
    if on_gpu:
        share = LoadOptions(**residents[on_gpu[0]].options).gpu_memory_utilization
        found = divide_gpu_memory([needs[index] for index in on_gpu], share)
        sizes |= zip(on_gpu, found, strict=True)
    return [
        each._replace(options=each.options | {"kv_cache_bytes": size}) if size else each
        for each, (_, size) in zip(residents, sorted(sizes.items()), strict=True)
    ]


def _is_native_on_gpu(resident: _Resident) -> bool:
    if (options := LoadOptions(**resident.options)).device != "cuda":
        return False
    if resident.kind != CHAT:
        return options.backend != "torch"
    return registry.choose_backend(Checkpoint(resident.folder).config, options).backend == "native"


def _load(loader: _Loader, resident: _Resident) -> ServedModel:
    load = loader.chat_model if resident.kind == CHAT else loader.pooler
    with terminal_progress() as progress:
        model = load(resident.flags.source, progress=progress, **resident.options)
    if isinstance(model, loaded.LoadedModel) and (hint := warm_hint(model)):
        logger.info("%s", hint)
    model.name = next((name for name in resident.flags.names if name != ANY_NAME), model.name)
    return model


def _catalog(
    args: argparse.Namespace, loader: _Loader, given: dict[str, Any], first: Kind
) -> Catalog:
    for_chat, for_pooling = (_inherited(given, first, task) for task in _EITHER_KIND)
    catalog = Catalog(
        allowed=args.allowed_models or (),
        whole_cache=not args.allowed_models,
        loader=lambda folder, **more: loader.chat_model(folder, **for_chat | more),
        options=LoadOptions(**for_chat),
        pooling_loader=lambda folder, **more: loader.pooler(folder, **for_pooling | more),
        pooling_options=LoadOptions(**for_pooling),
    )
    if catalog.allowed:
        return catalog
    default = common.DEFAULT_MODEL
    kinds = {name: catalog.kind(name) or CHAT for name in catalog.names()}
    cached = [name for name, kind in kinds.items() if kind == CHAT]
    cached += [name for name, kind in kinds.items() if kind.also_generates]
    if not cached:
        # A first start. The wait belongs here, with its progress, and not in the first request.
        with terminal_progress() as progress:
            catalog.loader(default, progress=progress).close()
    return replace(catalog, allowed=[cached[0] if cached and default not in cached else default])
