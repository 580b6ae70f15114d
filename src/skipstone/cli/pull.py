"""`skipstone pull`."""

import argparse
import shlex
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, get_args

from skipstone.cli.options.common import (
    add_backend_arguments,
    add_task_argument,
    engine_options,
    token_count,
)
from skipstone.cli.terminal import print_table, printable
from skipstone.errors import SkipstoneError
from skipstone.load_options import LoadOptions
from skipstone.progress import size_text, terminal_progress
from skipstone.types import Quantization

if TYPE_CHECKING:
    from skipstone.backends.forecast import Forecast
    from skipstone.checkpoint.hub.pending import PendingModel

_FORCE_NOTE = " (--force downloads it anyway.)"


class _DryRunError(SkipstoneError):
    """Ends a dry run at the point where the download would start."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models",
        nargs="+",
        metavar="MODEL",
        help="a name on the Hugging Face Hub: owner/name, or owner/name:Q4_K_M for a GGUF file",
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="only say whether the model will run and fit"
    )
    parser.add_argument(
        "--force", action="store_true", help="download it even if it would not run or fit here"
    )
    group = parser.add_argument_group("engine", "How it would be served, to judge it by.")
    add_task_argument(group)
    add_backend_arguments(group)
    group.add_argument("--quantization", choices=get_args(Quantization), help="as for serve")
    group.add_argument("--max-model-len", type=token_count, metavar="N", help="as for serve")
    group.add_argument("--language-model-only", action="store_true", help="as for serve")


def run(args: argparse.Namespace) -> None:
    from skipstone.backends import registry

    options = LoadOptions(**engine_options(args))
    registry.check_options(options)
    for index, name in enumerate(args.models):
        if index:
            print()
        _pull(name, options, args)


def _pull(
    name: str, options: LoadOptions, args: argparse.Namespace, with_base: bool = True
) -> None:
    from skipstone.backends import registry
    from skipstone.checkpoint.hub import fetch, resolve_model
    from skipstone.checkpoint.hub.adapters import split_adapted
    from skipstone.checkpoint.hub.names import HubName, parse_name
    from skipstone.checkpoint.hub.pending import PendingModel
    from skipstone.checkpoint.reader import Checkpoint

    vet, with_vision = partial(_vet, options=options, args=args), registry.loads_vision(options)
    if parts := split_adapted(name):
        _pull(parts[0], options, args)
        if isinstance(parse_name(parts[1]), HubName):
            print()
            _pull(parts[1], options, args, with_base=False)
        return
    with suppress(_DryRunError):
        if isinstance(parse_name(name), HubName):
            with terminal_progress() as progress:
                vet = partial(vet, with_base=with_base)
                path = fetch(name, progress, vet, with_vision, update=True)
            print(f"It is in {printable(str(path))}")
            return
        with terminal_progress() as progress:  # An adapter's base may have to be downloaded.
            folder = resolve_model(name, progress, None, with_vision, vet=vet)
        checkpoint = Checkpoint(folder, pooling=True)
        size = checkpoint.file_bytes
        vet(PendingModel(name=name, file_bytes=size, download_bytes=0, checkpoint=checkpoint))


def _vet(
    pending: "PendingModel", options: LoadOptions, args: argparse.Namespace, with_base: bool = False
) -> None:
    from skipstone.backends.draft_plan import check_drafter_config
    from skipstone.backends.forecast import make_forecast, require_room
    from skipstone.checkpoint.files import SPECULATOR_KEY
    from skipstone.checkpoint.hub.names import parse_hub_name

    name, checkpoint = shlex.quote(pending.name), pending.checkpoint
    rows = {"Model": pending.name, "Download": _download_text(pending)}
    try:
        if pending.base and parse_hub_name(pending.base) and with_base:
            _pull(pending.base, options, args, with_base=False)
            print()
        if checkpoint is None:
            rows["Runs"] = f"as an adapter of {pending.base or 'a base that it does not name'}"
        elif SPECULATOR_KEY in checkpoint.config:
            check_drafter_config(checkpoint.config)
            rows["Runs"] = f"as a drafter: --speculate {name}"
        else:
            forecast = make_forecast(checkpoint, options, pending.packed_bytes)
            rows |= _forecast_rows(forecast)
            require_room(pending, forecast)
    except SkipstoneError as error:
        if not args.force:
            note = _FORCE_NOTE if pending.download_bytes else ""
            raise type(error)(str(error).removesuffix(_FORCE_NOTE) + note) from error
        rows["Runs"] = f"no. {error}"
    print_table(list(rows.items()))
    if args.dry_run:
        raise _DryRunError


def _download_text(pending: "PendingModel") -> str:
    from skipstone.checkpoint.hub import hub_cache
    from skipstone.machine import free_disk_bytes

    whole, missing = size_text(pending.file_bytes), pending.download_bytes
    if not missing:
        return f"nothing: all {whole} are here"
    part = whole if missing == pending.file_bytes else f"{size_text(missing)} of {whole}"
    return f"{part}, to a disk with {size_text(free_disk_bytes(hub_cache()))} free"


def _forecast_rows(forecast: "Forecast") -> dict[str, str]:
    from skipstone.backends.registry import BACKENDS
    from skipstone.machine import available_memory_bytes

    backend, reason = forecast.choice
    role = {"embed": " as an embedder", "score": " as a reranker"}.get(forecast.task, "")
    rows = {"Runs": f"yes,{role} on the {BACKENDS[backend].title} back end. {reason}".rstrip(". ")}
    if forecast.packed_bytes:
        rows["Packed"] = f"{size_text(forecast.packed_bytes)} more on disk, from its first start"
    available, full = available_memory_bytes(), forecast.full_bytes
    verdict = "fits"
    if forecast.min_bytes > available:
        verdict = "fits only once more is free"
    elif full and full > available:
        verdict = "fits with a shorter context"
    at_full = (
        f", or {size_text(full)} at its full context" if full and full > forecast.min_bytes else ""
    )
    needs = f"at least {size_text(forecast.min_bytes)}{at_full}"
    return rows | {"Memory": f"{verdict}: {needs}; {size_text(available)} is available"}
