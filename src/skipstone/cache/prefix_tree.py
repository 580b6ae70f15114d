"""The prefix cache's index: a tree of full pages, with one root for each cache key."""

from bisect import bisect_left, insort
from typing import TypeAlias

from skipstone.types import CacheKey

_Tokens: TypeAlias = tuple[int, ...]
# What precedes a page: another page or, at the start of a sequence, its cache key.
_Parent: TypeAlias = int | CacheKey


class PrefixTree:
    """Full pages, keyed by their parent and their exact tokens, so that no hash can collide."""

    def __init__(self) -> None:
        self.nodes: dict[int, tuple[_Parent, _Tokens]] = {}
        # Sorted, which puts the longest match beside the place where a query would be inserted.
        self.children: dict[_Parent, list[tuple[_Tokens, int]]] = {}

    def match(self, parent: _Parent, tokens: _Tokens) -> tuple[int, int]:
        """The most leading `tokens` that a child of `parent` has, and that child."""
        children = self.children.get(parent, [])
        at = bisect_left(children, (tokens,))
        neighbours = children[max(0, at - 1) : at + 1]
        return max(
            ((_common_prefix_len(content, tokens), page) for content, page in neighbours),
            default=(0, -1),
        )

    def add(self, parent: _Parent, tokens: _Tokens, page: int) -> None:
        self.nodes[page] = (parent, tokens)
        insort(self.children.setdefault(parent, []), (tokens, page))

    def remove(self, leaf: int) -> None:
        parent, tokens = self.nodes.pop(leaf)
        siblings = self.children[parent]
        del siblings[bisect_left(siblings, (tokens,))]
        if not siblings:
            del self.children[parent]


def _common_prefix_len(a: _Tokens, b: _Tokens) -> int:
    if a == b:
        return len(a)
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), len(b))
