"""Warns of text that a protocol leaves behind when it turns its messages into a chat's."""

from collections.abc import Collection, Iterable

_NAMED_FIELDS = 8  # In one warning.


def unread_field_warnings(messages: Iterable[object], read: Collection[str]) -> list[str]:
    """Such a field is most often another protocol's, or a misspelt `content`."""
    unread = {
        name: None
        for message in messages
        if isinstance(message, dict)
        for name, value in message.items()
        if name not in read and value and isinstance(value, str | list)
    }
    names = ", ".join(f"`{name[:64]}`" for name in list(unread)[:_NAMED_FIELDS])
    more = " and others" if len(unread) > _NAMED_FIELDS else ""
    return [f"This route ignored {names}{more} in the messages."] if unread else []
