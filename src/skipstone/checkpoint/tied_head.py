"""Whether a stored LM head is only a copy of the embedding.

Comparing them reads both, so the answer is noted in the cache folder for later starts.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from skipstone.checkpoint.fingerprint import fingerprint
from skipstone.checkpoint.stored import StoredTensor
from skipstone.storage.cache_dir import cache_dir

if TYPE_CHECKING:
    from numpy.typing import NDArray

_NOTE_VERSION = 1
_NOTES = {b"same\n": True, b"different\n": False}
_FIRST_ROWS, _CHUNK_ROWS = 4, 1024


def is_copy(
    head: StoredTensor, embedding: StoredTensor, load: Callable[[StoredTensor], "NDArray[Any]"]
) -> bool:
    if head == embedding:  # A pickle's two names for one storage.
        return True
    if head.shape != embedding.shape or len(head.shape) != 2:
        return False
    rows = range(head.shape[0])

    def same(part: range) -> bool:
        first, second = (load(stored.rows(part)) for stored in (head, embedding))
        if head.dtype == embedding.dtype and first.tobytes() == second.tobytes():
            return True  # Far quicker than converting them.
        return bool((first.astype("f4") == second.astype("f4")).all())

    if not same(rows[:_FIRST_ROWS]):
        return False
    if len(rows) <= _CHUNK_ROWS:
        return same(rows)
    key = fingerprint([_NOTE_VERSION, head.start, embedding.start], (head.file, embedding.file))
    note = cache_dir() / "tied-heads" / key
    with suppress(OSError, KeyError):
        return _NOTES[note.read_bytes()]
    # Every row counts, since training may have changed only those of a few added tokens.
    answer = all(same(rows[start : start + _CHUNK_ROWS]) for start in rows[::_CHUNK_ROWS])
    with suppress(OSError):  # The cache may be read-only, as in a container's image.
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_bytes(next(text for text, meaning in _NOTES.items() if meaning == answer))
    return answer
