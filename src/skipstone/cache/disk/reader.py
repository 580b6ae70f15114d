"""Restores prefixes from the folder, on a thread of its own, while other sequences run.

A sequence has reserved pages for its whole prompt by then, so a restore fills those and needs no
memory but one file's. Only data that has passed its checksum is copied in.
"""

import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from skipstone.cache.disk.folder import PrefixFolder
from skipstone.cache.disk.format import Bytes, Name, root_name
from skipstone.cache.disk.memory import CacheMemory, scatter, size_of
from skipstone.cache.store import RestoreStatus
from skipstone.types import CacheKey

logger = logging.getLogger(__name__)

# Most restores find nothing, at once. Waiting this long for that saves the request a whole step.
_QUICK_MISS_S = 0.002
_WAIT_S = 0.01  # How long an engine with nothing to run may leave its inbox unread.
_PATIENCE_S = 5.0  # While one file takes longer than this, prompts are computed instead.


@dataclass(eq=False, slots=True)
class Restore:
    """Lengths are in pages, from the sequence's start."""

    key: CacheKey
    tokens: Sequence[int]
    start: int  # What the sequence held already.
    pages: Sequence[int]  # Its page table, which is private from `start` on.
    # Private slots for the snapshots of as many pages in a row, which a hit needs at its end: one
    # recurrent state, or a sliding window's pages. Empty if the model has neither.
    ring: Sequence[int] = ()
    # The results, which are final after `stop`.
    end: int = 0
    snapshot_end: int | None = None  # Where the snapshots now in `ring` end, if they were read.
    status: RestoreStatus = "reading"

    def slot_for(self, index: int) -> int:
        """Where the snapshot of the page with that index is read to."""
        return self.ring[index % len(self.ring)]


class PrefixReader:
    """The store calls it from the engine's thread. Restores run one at a time, in order."""

    def __init__(
        self, folder: PrefixFolder, memory: CacheMemory, model_digest: str, page_size: int
    ) -> None:
        self._folder, self._memory = folder, memory
        self._model_digest, self._page_size = model_digest, page_size
        # Guards the queue, the restores, and copies into their pages. It is never held during I/O.
        self._changed = threading.Condition()
        self._queue: list[Restore] = []  # Those that are "reading".
        self._file_opened_at: float | None = None
        self._closed = False
        self._thread = threading.Thread(target=self._main, name="skipstone-read", daemon=True)
        self._thread.start()

    def start(self, restore: Restore) -> None:
        with self._changed:
            self._queue.append(restore)
            self._changed.notify_all()
            if len(self._queue) == 1:
                self._changed.wait_for(lambda: not self._queue, _QUICK_MISS_S)

    def status(self, restore: Restore) -> RestoreStatus:
        return "done" if self._stalled() else restore.status

    def wait(self) -> None:
        """Sleep until a restore ends, but only briefly."""
        with self._changed:
            if self._queue:
                self._changed.wait(_WAIT_S)

    def stop(self, restore: Restore) -> None:
        """After this, nothing more is written to the restore's pages or slots."""
        with self._changed:
            if restore.status == "done":
                # Prompts that share a prefix often arrive together, and it is read only once.
                for other in [each for each in self._queue if self._overtakes(restore, each)]:
                    self._end(other, "overtaken")
            self._end(restore, "done")
        usable = (restore.snapshot_end or restore.start) if restore.ring else restore.end
        self._folder.stats.restored_tokens += (usable - restore.start) * self._page_size

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for restore in self._queue.copy():
                self._end(restore, "done")
            self._changed.notify_all()
        self._thread.join(0 if self._stalled() else _PATIENCE_S)

    def _stalled(self) -> bool:
        opened_at = self._file_opened_at
        return opened_at is not None and time.monotonic() - opened_at > _PATIENCE_S

    def _overtakes(self, done: Restore, other: Restore) -> bool:
        """Whether `done` read the first page that `other` lacks."""
        length = (other.start + 1) * self._page_size
        wanted = done.start <= other.start < done.end and done.key == other.key
        return wanted and done.tokens[:length] == other.tokens[:length]

    def _end(self, restore: Restore, status: RestoreStatus) -> None:
        if restore.status == "reading":
            restore.status = status
            self._queue.remove(restore)
            self._changed.notify_all()

    def _main(self) -> None:
        while restore := self._next():
            try:
                self._restore(restore)
            except Exception:
                logger.exception("A prefix could not be restored, and is computed instead.")
            with self._changed:
                self._end(restore, "done")

    def _next(self) -> Restore | None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closed)
            return None if self._closed else self._queue[0]

    def _restore(self, restore: Restore) -> None:
        size, name = self._page_size, root_name(self._model_digest, restore.key)
        data = np.empty(size_of(self._memory.page(0)), np.uint8)
        found = []
        for index, page in enumerate(restore.pages):
            name = name.next_page(restore.tokens[index * size : (index + 1) * size])
            if index < restore.start:
                continue
            if not self._read(name, data):
                break
            with self._changed:
                if restore.status != "reading":
                    return
                scatter(data, self._memory.page(page))
                self._memory.on_page_restored(page)
                restore.end = name.depth
            found.append(name)
        if restore.ring:
            self._restore_snapshots(restore, found)

    def _restore_snapshots(self, restore: Restore, pages: Sequence[Name]) -> None:
        """Read the last run of snapshots that fills the ring, or reaches what memory holds."""
        data = np.empty(size_of(self._memory.snapshot(0)), np.uint8)
        end = restore.end
        for name in reversed(pages):
            index = name.depth - 1
            if not self._read(name.snapshot(), data):
                end = index
                continue
            with self._changed:
                if restore.status != "reading":
                    return
                scatter(data, self._memory.snapshot(restore.slot_for(index)))
                if end - index == len(restore.ring) or index == restore.start:
                    restore.snapshot_end = end
                    return

    def _read(self, name: Name, data: Bytes) -> bool:
        self._file_opened_at = time.monotonic()
        try:
            return self._folder.read(name, data)
        finally:
            self._file_opened_at = None
