"""Where a client may load LoRA adapters from. This is the only place where it chooses a path."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from skipstone.checkpoint.peft.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, AdapterFiles

_MAX_PATH_CHARS = 4096


@dataclass(frozen=True)
class AdapterFolders:
    """The adapters inside `roots`, and the operator's own, which may be loaded again."""

    roots: Sequence[Path] = ()  # Absolute.
    known: Sequence[Path] = ()  # Absolute. Their files may be links to anywhere.
    max_rank: int | None = None

    def find(self, given: str) -> AdapterFiles | None:
        """None for a path that is not allowed, and so that it says no more, for one that is absent.

        A relative path starts in a root, or in the working folder. It is never a Hub name. Nothing
        is looked up on disk unless its text lies in a root, and then its links must stay in one.
        """
        if len(given) > _MAX_PATH_CHARS or not given.isprintable() or ".." in Path(given).parts:
            return None
        real_roots = [Path(os.path.realpath(root)) for root in self.roots]
        for folder in (*(root / given for root in self.roots), Path(given).absolute()):
            is_known = folder in self.known
            if not (is_known or _is_inside(folder, (*self.roots, *real_roots))):
                continue
            paths = [folder, *(folder / name for name in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS))]
            real = [Path(os.path.realpath(path)) for path in paths]
            if is_known or all(_is_inside(path, real_roots) for path in real):
                # os.path, since pathlib raises for a name that is too long.
                config, *weights = (os.path.isfile(path) and path for path in paths[1:])  # noqa: PTH113
                if config and (best := next(filter(None, weights), None)):
                    return AdapterFiles(config, best)
        return None


def _is_inside(path: Path, roots: Sequence[Path]) -> bool:
    return any(path.is_relative_to(root) for root in roots)
