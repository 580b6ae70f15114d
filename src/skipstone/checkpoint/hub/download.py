"""Downloads files from the Hugging Face Hub, and records those that were not there before."""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import Timeout
from huggingface_hub import hf_hub_download
from huggingface_hub.utils.tqdm import tqdm

from skipstone.checkpoint.hub import cache
from skipstone.checkpoint.hub.failures import translate_errors
from skipstone.checkpoint.hub.names import MAIN
from skipstone.checkpoint.hub.pending import PendingModel
from skipstone.checkpoint.hub.record import DownloadRecord, is_recordable, repository_lock
from skipstone.checkpoint.hub.remote import Repository
from skipstone.checkpoint.hub.selection import select_files
from skipstone.errors import ModelError
from skipstone.machine import free_disk_bytes
from skipstone.progress import DOWNLOADING, size_text
from skipstone.storage.atomic import atomic_path
from skipstone.types import Progress


def download_model(
    repository: Repository,
    progress: Progress | None,
    vet: Callable[[PendingModel], object] | None,
    with_vision: bool | None,
) -> Path:
    """Fetch whatever the cache lacks, and return the snapshot's folder or the GGUF file in it."""
    name = repository.name
    selection = select_files(repository, with_vision, vet or (lambda _: None))
    path = repository.snapshot / (selection.paths[0] if selection.label else "")
    with _recording(repository, progress) as record:
        _fetch_all(repository, selection.paths, record, progress or (lambda *_: None))
        for label in (name.label, selection.label):
            key = cache.record_key(replace(name, label=label))
            record.names[key] = path.relative_to(record.root).as_posix()
        # The branch moves last, so an update that fails leaves the earlier commit in use.
        if (revision := name.revision or MAIN) != repository.commit:
            ref = record.root / "refs" / revision
            ref.parent.mkdir(parents=True, exist_ok=True)
            with atomic_path(ref, record.root / "skipstone-ref.partial") as partial:
                partial.write_text(repository.commit)
    return path


def download_code(repository: Repository, last: Collection[str]) -> None:
    """Fetch a repository's Python files. Having the `last` modules proves that all have arrived."""
    names = [name for name in repository.files if name.endswith(".py") and "/" not in name]
    names.sort(key=lambda name: name.removesuffix(".py") in last)
    with _recording(repository, None) as record:
        _fetch_all(repository, names, record, lambda *_: None)


@contextmanager
def _recording(repository: Repository, progress: Progress | None) -> Iterator[DownloadRecord]:
    """Keeps `skipstone rm`, and other downloads from this repository, out until the end."""
    with translate_errors(repository.name):
        root = cache.repo_folder(repository.name.repo)
        lock, waited = repository_lock(root), False
        while not lock.is_locked:
            try:
                lock.acquire(timeout=1)
            except Timeout:
                if not waited:
                    message = "Waiting for another download from %s."
                    logging.getLogger("skipstone").warning(message, repository.name.repo)
                waited = True
                if progress:  # A server that is stopping raises from here.
                    progress("Waiting", 0, 0)
        try:
            yield (record := DownloadRecord.read(root))
            record.save()
        finally:
            lock.release()


def _fetch_all(
    repository: Repository, paths: list[str], record: DownloadRecord, progress: Progress
) -> None:
    total, free = repository.missing_bytes(paths), free_disk_bytes(record.root)
    if total > free:
        raise ModelError(
            f"{repository.name} needs {size_text(total)}, but the disk of {cache.hub_cache()} has "
            f"{size_text(free)} free. Free some space, or set HF_HOME to a folder on another disk."
        )
    done = size = 0

    def report(count: int) -> None:
        progress(DOWNLOADING, done + min(count, size), total)

    for path in paths:
        if not (repository.snapshot / path).is_file():
            size = repository.missing_bytes([path])
            _fetch(repository, path, record, report)
            report(size)
            done += size


def _fetch(
    repository: Repository, path: str, record: DownloadRecord, report: Callable[[int], None]
) -> None:
    transferred = False  # The client only makes a link if it finds the blob in the cache.

    class Bar(tqdm):
        """Draws nothing, and passes on how many of the file's bytes have arrived."""

        def __init__(self, *args: Any, **options: Any) -> None:
            nonlocal transferred
            super().__init__(*args, **{**options, "disable": True})  # type: ignore[no-untyped-call]
            self.written = self.received = options.get("initial", 0)
            transferred = True

        def update(self, n: float | None = 1) -> None:
            self.written += int(n or 0)
            report(max(self.written, self.received))

        # Xet downloads write in large bursts, and count received bytes apart. Without these two
        # methods the client would open a second bar for them, and the count would jump about.
        def update_transfer(self, n: float | None = 1) -> None:
            self.received += int(n or 0)
            report(max(self.written, self.received))

        def set_transfer_postfix_str(self, *_: Any, **__: Any) -> None:
            pass

    link, blob = repository.snapshot / path, f"blobs/{repository.files[path].blob}"
    relative = link.relative_to(record.root).as_posix()
    if is_recordable(relative) and is_recordable(blob):
        record.begun[relative] = blob
        record.save()
    # The client makes an empty file without a transfer.
    is_new_and_empty = repository.files[path].size == 0 and not (record.root / blob).exists()
    where = {"revision": repository.commit, "cache_dir": record.root.parent}
    hf_hub_download(repository.name.repo, path, tqdm_class=Bar, **where)  # type: ignore[call-overload]
    record.add(link)
    if (transferred or is_new_and_empty) and link.is_symlink():
        record.add(record.root / "blobs" / link.readlink().name)
    if relative in record.begun:
        for leftover in record.leftovers(relative):
            leftover.unlink(missing_ok=True)
        del record.begun[relative]
    record.save()
