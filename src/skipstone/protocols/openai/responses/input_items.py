"""A page of the items that a stored response answered."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

import msgspec

from skipstone.errors import RequestError
from skipstone.protocols.openai.responses.store import StoredItem
from skipstone.protocols.wire import Json

_LIMITS = {str(count): count for count in range(1, 101)}


class ItemList(TypedDict):
    object: Literal["list"]
    data: list[dict[str, Any]]
    first_id: str | None
    last_id: str | None
    has_more: bool


def list_items(items: Sequence[StoredItem], query: Mapping[str, str]) -> ItemList:
    if (limit := _LIMITS.get(query.get("limit", "20"))) is None:
        raise RequestError("`limit` must be a whole number from 1 to 100.", "limit")
    if (order := query.get("order", "desc")) not in ("asc", "desc"):
        raise RequestError('`order` must be "asc" or "desc".', "order")
    ordered, start = items if order == "asc" else items[::-1], 0
    if after := query.get("after"):
        start = next((place for place, item in enumerate(ordered, 1) if item.id == after), 0)
        if not start:
            raise RequestError("`after` must be the id of an item in this list.", "after")
    page = ordered[start : start + limit]
    return ItemList(
        object="list",
        data=[_in_full(msgspec.json.decode(item.json)) for item in page],
        first_id=page[0].id if page else None,
        last_id=page[-1].id if page else None,
        has_more=start + limit < len(ordered),
    )


def _in_full(item: Json) -> Json:
    """A request may leave out fields that a listed item must have."""
    item = item | {
        "type": item.get("type") or "message",
        "status": item.get("status") or "completed",
    }
    if item["type"] == "message" and isinstance(text := item.get("content"), str):
        part: Json = {"type": "input_text", "text": text}
        if item["role"] == "assistant":
            part.update(type="output_text", annotations=[])
        item["content"] = [part]
    return item
