"""Finished responses, kept in memory for later requests to retrieve or to build on.

Everything is held as encoded JSON, so its size is known and no request can change it.
"""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple
from uuid import uuid4

import msgspec

from skipstone.protocols.errors import ApiError
from skipstone.protocols.image_data import image_sizes
from skipstone.protocols.wire import Json

# What Python's own objects and tables take beside the JSON, so that the bound is on real memory.
_ITEM_OVERHEAD_BYTES = 400
_RESPONSE_OVERHEAD_BYTES = 800


class StoredItem(NamedTuple):
    id: str  # Always the server's own, so that no client can put an item in another's place.
    json: bytes
    image_sizes: tuple[int, ...] = ()  # What each of its images takes of `json`.

    @staticmethod
    def of_input(item: Json) -> "StoredItem":
        item_id = f"{'msg' if 'role' in item else 'item'}_{uuid4().hex}"
        if item.get("type") == "local_shell_call_output":  # Its `id` is that of its call.
            item = item | {"call_id": item.get("call_id") or item.get("id")}
        return StoredItem(
            item_id, _encode(item | {"id": item_id}), tuple(image_sizes("input", item))
        )


class Turn:
    """The items that one response added to a conversation. Later turns share it."""

    __slots__ = ("chain_bytes", "holders", "input_count", "items", "previous", "size")

    def __init__(
        self, previous: "Turn | None", inputs: Sequence[StoredItem], outputs: Sequence[StoredItem]
    ) -> None:
        self.previous = previous
        self.items = (*inputs, *outputs)
        self.input_count = len(inputs)
        self.size = sum(len(item.json) + _ITEM_OVERHEAD_BYTES for item in self.items)
        self.chain_bytes: int = self.size + (previous.chain_bytes if previous else 0)
        self.holders = 0  # Its own response, and the held turns that follow it directly.

    def conversation(self) -> list[StoredItem]:
        """Every item from the first turn's to this one's."""
        turns = [self]
        while previous := turns[-1].previous:
            turns.append(previous)
        return [item for turn in reversed(turns) for item in turn.items]

    def context(self) -> list[StoredItem]:
        """The items that its response answered."""
        earlier = self.previous.conversation() if self.previous else []
        return [*earlier, *self.items[: self.input_count]]


@dataclass(frozen=True, slots=True)
class StoredResponse:
    id: str
    api_key_id: int
    json: bytes
    turn: Turn

    @property
    def size(self) -> int:
        """Without its turn, which may outlive it."""
        return len(self.json) + _RESPONSE_OVERHEAD_BYTES


class ResponseStore:
    """Thread-safe. When full, it evicts the response that has gone unused the longest.

    To any API key but its own, a response is one that does not exist.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._used_bytes = 0
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()
        self._items: dict[str, tuple[StoredResponse, StoredItem]] = {}
        self._lock = threading.RLock()

    def save(
        self, api_key_id: int, previous: Turn | None, inputs: Sequence[StoredItem], response: Json
    ) -> bool:
        """False, and nothing is evicted, if even an empty store would have no room."""
        outputs = [StoredItem(item["id"], _encode(item)) for item in response["output"]]
        turn = Turn(previous, inputs, outputs)
        stored = StoredResponse(response["id"], api_key_id, _encode(response), turn)
        if stored.size + turn.chain_bytes > self._max_bytes:
            return False
        with self._lock:
            self._responses[stored.id] = stored
            self._items.update({item.id: (stored, item) for item in turn.items})
            self._used_bytes += stored.size
            self._hold(turn)
            while self._used_bytes > self._max_bytes:
                self._remove(next(iter(self._responses.values())))
        return True

    def response(self, api_key_id: int, response_id: str) -> StoredResponse | None:
        with self._lock:
            stored = self._responses.get(response_id)
            if stored is None or stored.api_key_id != api_key_id:
                return None
            self._responses.move_to_end(response_id)
            return stored

    def item(self, api_key_id: int, item_id: str) -> StoredItem | None:
        with self._lock:
            found = self._items.get(item_id)
            return found[1] if found and self.response(api_key_id, found[0].id) else None

    def delete(self, api_key_id: int, response_id: str) -> bool:
        with self._lock:
            if stored := self.response(api_key_id, response_id):
                self._remove(stored)
            return stored is not None

    def _hold(self, turn: Turn | None) -> None:
        """Earlier turns count again if they were evicted while this one was being generated."""
        while turn:
            turn.holders += 1
            if turn.holders > 1:
                return
            self._used_bytes += turn.size
            turn = turn.previous

    def _remove(self, stored: StoredResponse) -> None:
        del self._responses[stored.id]
        for item in stored.turn.items:
            del self._items[item.id]
        self._used_bytes -= stored.size
        turn: Turn | None = stored.turn
        while turn:
            turn.holders -= 1
            if turn.holders:
                return
            self._used_bytes -= turn.size
            turn = turn.previous


def not_stored(status: int, noun: str, given: object, param: str, code: str) -> ApiError:
    return ApiError(
        status,
        f"No {noun} with the id {str(given)[:80]!r} is stored for this API key. Responses are kept "
        "only in memory, until they are deleted, newer ones need the room or the server restarts, "
        "and never with `store: false`. To go on, send the earlier items in `input`.",
        param=param,
        code=code,
    )


def _encode(value: Json) -> bytes:
    """A copy, as the encoder's own result may keep the spare room of its buffer."""
    return bytes(memoryview(msgspec.json.encode(value)))
