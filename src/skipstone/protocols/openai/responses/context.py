"""What one request takes from the store of responses, and its way back into it."""

from collections.abc import Callable, Iterable
from functools import partial

from skipstone.protocols.errors import ApiError
from skipstone.protocols.openai.responses.store import ResponseStore, StoredItem, Turn, not_stored
from skipstone.protocols.wire import Json


def is_reference(item: object) -> bool:
    """The API lets a reference leave out its type."""
    if not isinstance(item, dict):
        return False
    untyped = not item.get("type") and "id" in item and item.keys().isdisjoint(("role", "content"))
    return untyped or item.get("type") == "item_reference"


class StoredContext:
    """Looks everything up at once, so that no later eviction can fail the request."""

    def __init__(
        self, store: ResponseStore, api_key_id: int, previous_id: str | None, items: list[object]
    ) -> None:
        self._store = store
        self._api_key_id = api_key_id
        self._previous = None if previous_id is None else self._find_turn(previous_id)
        self.earlier = self._previous.conversation() if self._previous else []
        self.referenced = {  # By their places in `input`.
            index: self._find_item(item.get("id"), f"input[{index}]")
            for index, item in enumerate(items)
            if isinstance(item, dict) and is_reference(item)
        }
        stored = (*self.earlier, *self.referenced.values())
        self.size = sum(len(item.json) for item in stored)
        self.image_sizes = [size for item in stored for size in item.image_sizes]

    def saver(self, inputs: Iterable[Json]) -> Callable[[Json], bool]:
        """A function that stores the response to these items, and says if there was room."""
        stored = [StoredItem.of_input(item) for item in inputs]
        return partial(self._store.save, self._api_key_id, self._previous, stored)

    def _find_turn(self, response_id: str) -> Turn:
        if stored := self._store.response(self._api_key_id, response_id):
            return stored.turn
        code = "previous_response_not_found"
        raise not_stored(400, "response", response_id, "previous_response_id", code)

    def _find_item(self, item_id: object, where: str) -> StoredItem:
        if not isinstance(item_id, str):
            message = f"`{where}` is an `item_reference`, so it needs the `id` of an item."
            raise ApiError(400, message, param=where)
        if item := self._store.item(self._api_key_id, item_id):
            return item
        raise not_stored(400, "item", item_id, where, "item_not_found")
