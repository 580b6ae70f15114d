"""Keeps the constraints made from requests' schemas, which an agent sends again on every turn."""

import hashlib
import json
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from skipstone.grammar.compiler import MAX_CACHED_GRAMMARS
from skipstone.loaded import LoadedModel

T = TypeVar("T")

# By each key's digest, least recently used first. A constraint's size limit bounds each entry.
_entries: WeakKeyDictionary[LoadedModel, OrderedDict[bytes, Any]] = WeakKeyDictionary()
_lock = threading.Lock()


def remembered(model: LoadedModel, key: object, make: Callable[[], T]) -> T:
    """What `make` returned for an equal key, which holds JSON values. Do not change the result."""
    digest = hashlib.sha256(json.dumps(key, default=repr, skipkeys=True).encode()).digest()
    with _lock:
        entries = _entries.setdefault(model, OrderedDict())
        if digest in entries:
            entries.move_to_end(digest)
            found: T = entries[digest]
            return found
    made = make()
    with _lock:
        entries[digest] = made
        while len(entries) > MAX_CACHED_GRAMMARS:
            entries.popitem(last=False)
    return made
