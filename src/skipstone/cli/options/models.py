"""The models that `serve` keeps loaded, and the names and options that each has of its own."""

import argparse
from dataclasses import fields
from typing import Any, NamedTuple

from skipstone.cli.options.common import MODEL_HELP
from skipstone.cli.options.server import json_object
from skipstone.errors import ConfigError
from skipstone.load_options import LoadOptions

_NAMES = "served_model_name"


class ModelFlags(NamedTuple):
    source: str
    names: list[str]  # What requests call it. With none, that is `source`.
    options: dict[str, Any]  # Fields of `LoadOptions`, which come before the flags.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help=f"{MODEL_HELP} (default: load models on demand)"
    )
    parser.add_argument(
        "more_models",
        nargs="*",
        default=[],
        metavar="MODEL",
        help="more chat models, embedders and rerankers. --quantization and --max-model-len "
        "apply to those of the first MODEL's kind: chat models, or else embedders and rerankers",
    )
    parser.add_argument(
        "--model-options",
        nargs=2,
        action="append",
        metavar=("MODEL", "JSON"),
        help='settings for one MODEL alone, such as \'{"quantization": "none", '
        f'"{_NAMES}": "embedder"}}\'',
    )


def model_flags(args: argparse.Namespace) -> list[ModelFlags]:
    """For each MODEL, in order."""
    sources = [] if args.model is None else [args.model, *args.more_models]
    own: dict[str, dict[str, Any]] = {source: {} for source in sources}
    if len(own) < len(sources):
        twice = max(sources, key=sources.count)
        raise ConfigError(f"{twice} is given twice. Give it once, with as many names as it needs.")
    for source, text in args.model_options or ():
        if source not in own:
            raise ConfigError(
                f"--model-options names {source!r}, which is no MODEL. Spell it as it is there."
            )
        own[source] |= _read_options(text)
    if args.served_model_name:
        own[args.model].setdefault(_NAMES, args.served_model_name)
    models = [ModelFlags(source, _names(each), each) for source, each in own.items()]
    owners: dict[str, str] = {}
    for source, names, options in models:
        LoadOptions(**options)  # Only to check them, before any download.
        for name in [each for each in names if each != "*"] or [source]:
            if owners.setdefault(name, source) != source:
                raise ConfigError(f"{owners[name]} and {source} are both {name!r}. Rename one.")
    return models


def _read_options(text: str) -> dict[str, Any]:
    try:
        options = {key.lstrip("-").replace("-", "_"): v for key, v in json_object(text).items()}
    except argparse.ArgumentTypeError as error:
        raise ConfigError(f"--model-options: {error}.") from None
    known = [_NAMES, *(field.name for field in fields(LoadOptions))]
    if unknown := options.keys() - {*known}:
        raise ConfigError(f"--model-options has no {min(unknown)!r}. It has {', '.join(known)}.")
    return options


def _names(options: dict[str, Any]) -> list[str]:
    """Takes them out of `options`."""
    given = options.pop(_NAMES, [])
    names = given if isinstance(given, list) else [given]
    if not all(isinstance(name, str) and name for name in names):
        raise ConfigError(f"`{_NAMES}` must be a name or a list of names, not {given!r}.")
    return names
