"""`skipstone rm`."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING

from skipstone.cli.terminal import print_table
from skipstone.progress import size_text

if TYPE_CHECKING:
    from skipstone.manage.removal import Item


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models", nargs="+", metavar="MODEL", help="a name that `skipstone list` shows"
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="say what would be removed, and remove nothing"
    )


def run(args: argparse.Namespace) -> None:
    from skipstone.manage.removal import remove

    removal = remove(args.models, dry_run=args.dry_run)
    if removal.removed:
        _report("Would remove" if args.dry_run else "Removed", removal.removed)
    else:
        print("There is nothing to remove: Skipstone has made and downloaded none of these files.")
    if removal.left:
        _report("Would leave" if args.dry_run else "Left", removal.left)


def _report(verb: str, items: Sequence["Item"]) -> None:
    print(f"{verb} {size_text(sum(item.nbytes for item in items))}:")
    print_table([("", size_text(item.nbytes), item.what, str(item.path)) for item in items], {1})
