"""The flags of `serve` that turn on hidden-state export, in Skipstone's spelling and vLLM's."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skipstone.cli.options.common import byte_size
from skipstone.cli.options.server import json_object
from skipstone.errors import ConfigError

if TYPE_CHECKING:
    from skipstone.frontend.export import Exporter

_METHOD = "extract_hidden_states"
_CONNECTOR = "ExampleHiddenStatesConnector"
_LAYERS_KEY = "draft_model_config.hf_config.eagle_aux_hidden_state_layer_ids"
_FOLDER_KEY = "kv_connector_extra_config.shared_storage_path"
_BUDGET_BYTES = 10 * 10**9


def add_folder_arguments(group: "argparse._ArgumentGroup") -> None:
    add = group.add_argument
    add("--hidden-states-dir", metavar="DIR", help="save each request's hidden states here")
    add(
        "--hidden-states-layers",
        type=_layer_ids,
        metavar="I,J",
        help="the layers whose input is saved; N is the output (default: 2,N/2,N-3,N)",
    )


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("hidden-state export")
    add_folder_arguments(group)
    add = group.add_argument
    add(
        "--hidden-states-budget",
        type=byte_size,
        metavar="SIZE",
        help="the most that files left in DIR may take (default: 10GB)",
    )
    add(
        "--kv-transfer-config",
        type=json_object,
        metavar="JSON",
        help=f"vLLM's way to name DIR, with its {_CONNECTOR}",
    )


def translate(args: argparse.Namespace) -> None:
    """Turn vLLM's flags into Skipstone's, and take `--speculative-config` if it is about export."""
    if (transfer := args.kv_transfer_config) is not None:
        if transfer.get("kv_connector") != _CONNECTOR:
            raise ConfigError(f"--kv-transfer-config must have the `kv_connector` {_CONNECTOR}.")
        if not isinstance(folder := _dig(transfer, _FOLDER_KEY), str | None):
            raise ConfigError(f"`{_FOLDER_KEY}` must be a folder's path, not {folder!r}.")
        _merge(args, "hidden_states_dir", folder, "--kv-transfer-config")
    extracting = (args.speculative_config or {}).get("method") == _METHOD
    if extracting:
        layers, args.speculative_config = _dig(args.speculative_config, _LAYERS_KEY), None
        if layers is not None and not (
            isinstance(layers, list) and all(type(layer) is int for layer in layers)
        ):
            raise ConfigError(f"`{_LAYERS_KEY}` must be a list of layer ids, not {layers!r}.")
        _merge(args, "hidden_states_layers", layers, "--speculative-config")
    given = (transfer, args.hidden_states_dir, args.hidden_states_layers, args.hidden_states_budget)
    if (extracting or any(value is not None for value in given)) and not args.hidden_states_dir:
        raise ConfigError(
            f"Exporting needs a folder. Give --hidden-states-dir, or `{_FOLDER_KEY}` in "
            "--kv-transfer-config."
        )


def exporter_from(args: argparse.Namespace) -> "Exporter | None":
    if not args.hidden_states_dir:
        return None
    from skipstone.export.folder import ExportFolder
    from skipstone.frontend.export import Exporter

    folder = ExportFolder(Path(args.hidden_states_dir), args.hidden_states_budget or _BUDGET_BYTES)
    return Exporter(folder, args.hidden_states_layers)


def _layer_ids(text: str) -> list[int]:
    words = text.strip("[]").replace(",", " ").split()
    if not words or not all(word.isdecimal() for word in words):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of layer ids, such as 2,16,29,32")
    return [int(word) for word in words]


def _dig(config: Any, dotted_key: str) -> Any:
    for key in dotted_key.split("."):
        config = config.get(key) if isinstance(config, dict) else None
    return config


def _merge(args: argparse.Namespace, name: str, value: object, flag: str) -> None:
    if value is None:
        return
    if getattr(args, name) not in (None, value):
        raise ConfigError(f"--{name.replace('_', '-')} and {flag} disagree. Give one of them.")
    setattr(args, name, value)
