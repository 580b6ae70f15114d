"""The flags for images in chats. Each sets the field of `LoadOptions` that has its name."""

import argparse
from pathlib import Path
from typing import Any

from skipstone.cli.options.common import positive_int
from skipstone.cli.options.server import json_object, name_list
from skipstone.images.limits import DEFAULT_MAX_IMAGES


class _ExtendNames(argparse.Action):
    def __call__(self, parser: object, args: object, lists: Any, flag: object = None) -> None:
        names = [name for names in lists for name in names]
        setattr(args, self.dest, [*(getattr(args, self.dest) or ()), *names])


def _limits(text: str) -> dict[str, Any]:
    """JSON, or vLLM's older `image=4,video=0`."""
    pairs = [pair.strip().partition("=") for pair in text.split(",")]
    if all(count.isdecimal() for _, _, count in pairs):
        return {kind: int(count) for kind, _, count in pairs}
    return json_object(text)


def _folder(text: str) -> str:
    """Absolute, since each of Ray's workers has a working folder of its own."""
    return text and str(Path(text).expanduser().absolute())


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    """For a command whose requests name their own images."""
    group = parser.add_argument_group("images", "By default, only `data:` URLs are read.")
    add = group.add_argument
    add(
        "--allowed-media-domains",
        nargs="+",
        type=name_list,
        action=_ExtendNames,
        metavar="HOST",
        help="download images from these hosts; HOST:PORT allows only that port",
    )
    add(
        "--allowed-local-media-path",
        type=_folder,
        metavar="DIR",
        help="read images from files in this folder",
    )
    add(
        "--limit-mm-per-prompt",
        type=_limits,
        metavar="JSON",
        help=f'the most images in a request (default: {{"image": {DEFAULT_MAX_IMAGES}}})',
    )
    _add_size_argument(group)


def add_file_arguments(parser: argparse.ArgumentParser, meaning: str) -> None:
    """For a command whose user names the files."""
    group = parser.add_argument_group("images")
    group.add_argument(
        "--image", action="append", type=Path, metavar="FILE", help=f"{meaning}; may be repeated"
    )
    _add_size_argument(group)


def _add_size_argument(group: "argparse._ArgumentGroup") -> None:
    group.add_argument(
        "--max-image-tokens",
        type=positive_int,
        metavar="N",
        help="scale down an image that would take more tokens (default: by the model)",
    )
