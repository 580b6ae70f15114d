"""`skipstone serve`."""

import argparse
import gc
import json
import logging
import socket
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skipstone.cli.options import cluster, common, compat, export, images, lora, server
from skipstone.cli.terminal import printable
from skipstone.errors import ConfigError
from skipstone.load_options import DEFAULT_PREFIX_CACHE_DIR_SIZE, LoadOptions

if TYPE_CHECKING:
    from skipstone.loaded import LoadedModel
    from skipstone.server.pool.catalog import Catalog
    from skipstone.server.pool.models import ModelPool

logger = logging.getLogger(__name__)

Loader = Callable[..., "LoadedModel"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [MODEL] [options]"
    common.add_model_arguments(parser, default="load models on demand")
    server.add_server_arguments(parser)
    images.add_source_arguments(parser)
    lora.add_arguments(parser, serving=True)
    cluster.add_replica_arguments(parser)
    export.add_export_arguments(parser)
    compat.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from skipstone.machine import share_one_heap
    from skipstone.server.http import listener

    share_one_heap()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("skipstone").setLevel(args.log_level.upper())
    # Pillow warns of each damaged entry in a file, with which a client could fill the log.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    export.translate(args)
    compat.translate(args)
    lora.check_arguments(args)
    if on_ray := bool(args.replicas or args.ray):
        cluster.check_ray_arguments(args)
    # Start-up makes many objects and little garbage, so collecting as usual only slows it.
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)
    # The address and the settings come first: a mistake in them should not cost a download.
    with listener.claim(args.host, args.port) as sock, ExitStack() as stack:
        public = not listener.is_loopback(sock.getsockname()[0])
        settings = server.server_settings(args, public=public)
        settings = replace(
            settings,
            exporter=export.exporter_from(args),
            adapter_folders=lora.adapter_folders(args),
        )
        if public and not settings.api_keys:
            logger.warning(
                "Anybody who can reach this machine can use this server. Set --api-key, or leave "
                "--host out."
            )
        if args.record is not None:
            from skipstone.datafiles.traffic import TrafficLog

            log = stack.enter_context(closing(TrafficLog(args.record)))
            settings = replace(settings, traffic_log=log)
            logger.info("Every prompt and reply is recorded in %s.", printable(str(args.record)))
        with closing(_open_models(args)) as pool:
            from skipstone.server.app import create_app
            from skipstone.server.http.runner import HttpServer

            if settings.exporter and pool.resident:
                settings.exporter.spec(pool.resident)  # Refuses layers that the model lacks.
            if pool.resident:
                _add_adapters(args, pool, pool.resident)
            replicas = ""
            if on_ray and pool.resident:
                replicas = stack.enter_context(_replicas(args, pool.resident, sock))
            http_server = HttpServer(create_app(pool, settings), settings)
            # These objects are never freed. Without this, each full collection would walk them all
            # and stall every stream.
            gc.freeze()
            gc.set_threshold(*thresholds)
            listener.listen(sock)
            banner = _banner(pool, listener.url_of(sock), bool(settings.api_keys), replicas)
            print(banner, flush=True)
            http_server.run([sock])


@contextmanager
def _replicas(args: argparse.Namespace, model: "LoadedModel", sock: socket.socket) -> Iterator[str]:
    """Hand `model` over to replicas, and say how many. Loading it here has checked and sized it."""
    from skipstone.cluster.session import ray_session

    minimum, maximum = args.replicas or (None, None)
    options = common.engine_options(args)
    model.close()
    logger.info("Starting the replicas on Ray.")
    with ray_session(args.ray or "local", args.model, model, options, maximum) as spec:
        from skipstone.cluster.deploy import serve_on_replicas

        maximum = spec.share.engines
        minimum = minimum or maximum
        # No other live server has this address.
        name = "-".join(map(str, ("skipstone", socket.gethostname(), *sock.getsockname()[:2])))
        with serve_on_replicas(
            model, spec, name=name, min_replicas=minimum, max_queue=args.max_queue
        ):
            yield f"{maximum}" if minimum == maximum else f"{minimum} to {maximum}"


def _open_models(args: argparse.Namespace) -> "ModelPool":
    from skipstone.server.pool.models import ANY_NAME, ModelPool

    load = _loader(args)
    load_others = load
    if args.speculate not in ("auto", "off"):  # A drafter fits one model.
        if args.model is None:
            raise ConfigError("A drafter needs the MODEL that it drafts for. Name it first.")
        load_others = partial(load, speculate="auto")
    catalog = _catalog(args, load_others) if args.model is None or args.allowed_models else None
    resident, aliases = None, args.served_model_name or []
    if args.model is not None:
        resident = _load_now(load, args.model)
        resident.name = next((name for name in aliases if name != ANY_NAME), resident.name)
    elif args.prefix_cache_dir is not None:
        from skipstone.cache.disk.folder import PrefixFolder

        # Refuses an unusable folder now. Otherwise the server would start, and fail every load.
        PrefixFolder(Path(args.prefix_cache_dir), DEFAULT_PREFIX_CACHE_DIR_SIZE)
    return ModelPool(resident, aliases=aliases, catalog=catalog, idle_timeout_s=args.model_timeout)


def _add_adapters(args: argparse.Namespace, pool: "ModelPool", base: "LoadedModel") -> None:
    """In a function of its own, so that only the pool refers to them, and they can be unloaded."""
    for adapted, module in zip(lora.load_modules(args, base), args.lora_modules, strict=True):
        pool.add_adapter(adapted, module.path)


def _loader(args: argparse.Namespace) -> Loader:
    from skipstone.loaded import load_model

    chat = server.chat_settings(args)
    options = common.engine_options(args)

    def load(source: str | Path, **overrides: Any) -> "LoadedModel":
        model = load_model(source, **options | overrides)
        model.chat.configure(chat)
        return model

    return load


def _load_now(load: Loader, name: str) -> "LoadedModel":
    from skipstone.progress import terminal_progress

    with terminal_progress() as progress:
        return load(name, progress=progress)


def _catalog(args: argparse.Namespace, load: Loader) -> "Catalog":
    from skipstone.server.pool.catalog import Catalog

    catalog = Catalog(
        allowed=args.allowed_models or (),
        whole_cache=not args.allowed_models,
        loader=load,
        options=replace(LoadOptions(**common.engine_options(args)), speculate="auto"),
    )
    if catalog.allowed:
        return catalog
    default = common.DEFAULT_MODEL
    if not (cached := catalog.names()):
        # A first start. The wait belongs here, with its progress, and not in the first request.
        _load_now(load, default).close()
    return replace(catalog, allowed=[cached[0] if cached and default not in cached else default])


def _banner(pool: "ModelPool", url: str, needs_key: bool, replicas: str) -> str:
    model = pool.resident
    if model and model.template is None:
        route, body = "completions", json.dumps({"prompt": "The capital of France is"})
    else:
        question = {"role": "user", "content": "What is the capital of France?"}
        route, body = "chat/completions", json.dumps({"messages": [question]})
    about = "Each model loads when a request names it; /v1/models lists them."
    if model:
        info = model.info
        about = (
            f"Quantization {info.quantization}, {info.isa} kernels, "
            f"threads {info.threads}, context {model.max_model_len:,} tokens."
        )
    if pool.adapters:
        about += f" Adapters: {printable(', '.join(pool.adapters))}."
    if replicas:
        about = f"Replicas {replicas}. {about}"
    key = ' -H "Authorization: Bearer $SKIPSTONE_API_KEY"' if needs_key else ""
    return (
        f"Serving {printable(pool.default)} at {url}/v1\n{about} Ctrl-C stops it.\n\n"
        f"  curl {url}/v1/{route} -H 'Content-Type: application/json'{key} \\\n"
        f"    -d '{body}'\n"
    )
