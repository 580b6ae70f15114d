"""Follows a `$ref` within one document: by pointer, by anchor or by `$id`. Nothing is fetched."""

from typing import Any
from urllib.parse import urldefrag, urljoin

from skipstone.grammar.lengths import resolve_ref
from skipstone.grammar.simplify.result import Schema

_BASE = "https://schema.invalid/"  # For a document with no `$id`. Relative references need one.
_DATA_KEYWORDS = ("const", "enum", "default", "examples")
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


class References:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._named: dict[str, Schema] = {_BASE: root}
        self._bases: dict[int, str] = {}  # Of each subschema that has a `$ref`, by its `id`.
        self._index(root, _BASE)

    def target(self, schema: Schema) -> Any:
        """What the schema's `$ref` names, or None."""
        if not isinstance(reference := schema["$ref"], str):
            return None
        document, fragment = _locate(self._bases.get(id(schema), _BASE), reference)
        if fragment and not fragment.startswith("/"):
            return self._named.get(f"{document}#{fragment}")
        if document not in self._named:
            return None
        found = resolve_ref(self._named[document], f"#{fragment}")
        # Generators that copy a schema into another often keep its `$id`, and point from the root.
        if found is None and reference.startswith("#"):
            return resolve_ref(self._root, reference)
        return found

    def _index(self, node: Any, base: str) -> None:
        if isinstance(node, list):
            for item in node:
                self._index(item, base)
        if not isinstance(node, dict):
            return
        if isinstance(name := node.get("$id", node.get("id")), str):
            base, fragment = _locate(base, name)
            self._named.setdefault(f"{base}#{fragment}" if fragment else base, node)
        if isinstance(anchor := node.get("$anchor", node.get("$dynamicAnchor")), str):
            self._named.setdefault(f"{base}#{anchor}", node)
        if "$ref" in node:
            self._bases[id(node)] = base
        for keyword, value in node.items():
            if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
                self._index(list(value.values()), base)
            elif keyword not in _DATA_KEYWORDS:
                self._index(value, base)


def _locate(base: str, reference: str) -> tuple[str, str]:
    if reference.startswith("#"):  # `urljoin` knows no `urn:`.
        return base, reference[1:]
    try:
        document, fragment = urldefrag(urljoin(base, reference))
    except ValueError:
        return reference, ""
    return document, fragment
