"""The flags for LoRA adapters beside a model, which are vLLM's."""

import argparse
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from skipstone.cli.options.common import positive_int
from skipstone.cli.options.server import json_object, name_list
from skipstone.errors import ConfigError

if TYPE_CHECKING:
    from skipstone.adapted import AdaptedModel
    from skipstone.loaded import LoadedModel
    from skipstone.server.pool.adapter_folders import AdapterFolders

logger = logging.getLogger(__name__)

RUNTIME_VARIABLE = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
_JSON_KEYS = ("name", "path", "base_model_name", "is_3d_lora_weight")
# These size or shard buffers that Skipstone does not have.
_IGNORED_VALUES = ("--max-loras", "--max-cpu-loras", "--lora-dtype", "--lora-extra-vocab-size")


class LoraModule(NamedTuple):
    name: str
    path: str


def _module(text: str) -> LoraModule:
    if text.lstrip().startswith("{"):
        fields = json_object(text)
        for key in sorted(fields.keys() - _JSON_KEYS):
            raise argparse.ArgumentTypeError(f"an adapter has a name and a path, and no {key!r}")
        name, path = fields.get("name"), fields.get("path")
    else:
        name, _, path = text.partition("=")
    if not (name and path and isinstance(name, str) and isinstance(path, str)):
        raise argparse.ArgumentTypeError(
            f'{text!r} is not NAME=PATH or {{"name": ..., "path": ...}}. Put MODEL first'
        )
    return LoraModule(name, path)


def add_arguments(parser: argparse.ArgumentParser, *, serving: bool) -> None:
    note = f"Accepted with no effect: --fully-sharded-loras, {', '.join(_IGNORED_VALUES)}."
    add = parser.add_argument_group("LoRA adapters", note).add_argument
    add(
        "--lora-modules",
        type=_module,
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=PATH",
        help="adapters of MODEL, each a folder or a Hub name; a request's `model` picks one",
    )
    add("--enable-lora", action=argparse.BooleanOptionalAction, help="the other flags imply it")
    add(
        "--max-lora-rank",
        type=positive_int,
        metavar="N",
        help="refuse an adapter of a higher rank (default: any rank)",
    )
    if serving:
        add(
            "--allowed-lora-dirs",
            type=name_list,
            action="extend",
            default=[],
            metavar="A,B",
            help="let requests load adapters from inside these folders, and unload any "
            "(default: they may do neither)",
        )
    hidden = argparse.SUPPRESS
    add("--fully-sharded-loras", action=argparse.BooleanOptionalAction, default=hidden, help=hidden)
    for flag in _IGNORED_VALUES:
        add(flag, default=hidden, help=hidden)


def check_arguments(args: argparse.Namespace) -> None:
    """Refuse what can be, before any model loads. This also sets `enable_lora`."""
    implied = bool(args.lora_modules or getattr(args, "allowed_lora_dirs", None))
    if implied and args.enable_lora is False:
        raise ConfigError("Adapters are named, but --no-enable-lora is given. Leave one out.")
    args.enable_lora = implied or args.enable_lora
    if args.enable_lora and args.model is None:
        raise ConfigError("Adapters need the MODEL that they were trained on. Name it first.")
    names = [module.name for module in args.lora_modules]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise ConfigError(f"--lora-modules has {twice!r} twice. Give each adapter its own name.")
    if args.lora_modules:
        from skipstone.checkpoint.hub import fetch_adapter
        from skipstone.progress import terminal_progress

        with terminal_progress() as progress:
            for module in args.lora_modules:
                fetch_adapter(module.path, progress)


def load_modules(args: argparse.Namespace, model: "LoadedModel") -> list["AdaptedModel"]:
    """One for each of --lora-modules, in their order."""
    if not args.enable_lora:
        return []
    from skipstone.adapted import AdaptedModel, load_adapter, require_adapters

    require_adapters(model)
    return [
        AdaptedModel(model, name, load_adapter(model, path, args.max_lora_rank))
        for name, path in args.lora_modules
    ]


def adapter_folders(args: argparse.Namespace) -> "AdapterFolders | None":
    """What requests may load from, or None if they may neither load nor unload."""
    by_variable = os.environ.get(RUNTIME_VARIABLE, "").strip().lower() in ("1", "true")
    if not (args.allowed_lora_dirs or (by_variable and args.enable_lora)):
        return None
    from skipstone.server.pool.adapter_folders import AdapterFolders

    roots = list(map(_absolute, args.allowed_lora_dirs))
    if missing := next((root for root in roots if not os.path.isdir(root)), None):  # noqa: PTH112
        raise ConfigError(f"--allowed-lora-dirs names {missing}, which is not a folder. Create it.")
    if not roots:
        logger.warning(
            "%s is set, but requests can load only the folders in --lora-modules. Name any others "
            "in --allowed-lora-dirs.",
            RUNTIME_VARIABLE,
        )
    known = filter(os.path.isdir, (_absolute(module.path) for module in args.lora_modules))
    return AdapterFolders(roots, list(known), args.max_lora_rank)


def _absolute(path: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111
