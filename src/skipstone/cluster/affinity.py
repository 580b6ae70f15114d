"""Which replica should get a request: by the prefix that it has cached, then by its load."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import count, takewhile
from typing import Generic, TypeVar

from skipstone.cluster.order import Order
from skipstone.types import Request

BLOCK_TOKENS = 16
# Each block that a replica has cached is worth one more sequence of load, up to this. So a chat
# stays where its history is, and a prompt that everybody shares soon spreads to every replica.
MAX_LEAD = 8

Key = TypeVar("Key", bound=Hashable)


@dataclass
class _Replica:
    # Those of the prompts that it was sent, least recently first: a guess at what its cache holds.
    blocks: OrderedDict[int, None] = field(default_factory=OrderedDict)
    orders: list[Order] = field(default_factory=list)
    chosen_at: int = 0

    def load(self, beside: Order) -> int:
        """Sequences in flight. An order that is being routed again has left this replica."""
        self.orders = [order for order in self.orders if not (order.ended or order is beside)]
        params = (order.request.params for order in self.orders)
        return sum(each.beam_width or each.best_of or each.n for each in params)


class Affinity(Generic[Key]):
    def __init__(self, cache_tokens: int) -> None:
        self._capacity = max(1, cache_tokens // BLOCK_TOKENS)
        self._replicas: dict[Key, _Replica] = {}
        self._clock = count(1)

    def rank(self, keys: Sequence[Key], order: Order) -> list[Key]:
        """The live replicas, best first. The first is taken to get the order."""
        replicas = self._replicas = {key: self._replicas.get(key) or _Replica() for key in keys}
        blocks = _blocks(order.request)
        held = {
            key: len(list(takewhile(replica.blocks.__contains__, blocks)))
            for key, replica in replicas.items()
        }
        most = max(held.values())

        def cost(key: Key) -> tuple[int, int, int]:
            lacking = most - held[key]
            return (
                replicas[key].load(order) + min(lacking, MAX_LEAD),
                lacking,
                replicas[key].chosen_at,
            )

        ranked = sorted(keys, key=cost)
        chosen = replicas[ranked[0]]
        chosen.orders.append(order)
        chosen.chosen_at = next(self._clock)
        for block in reversed(blocks):  # As in the cache, a prompt's end goes before its start.
            chosen.blocks[block] = None
            chosen.blocks.move_to_end(block)
        while len(chosen.blocks) > self._capacity:
            chosen.blocks.popitem(last=False)
        return ranked


def _blocks(request: Request) -> list[int]:
    """A hash for each block and all that precedes it. A collision costs only a cache miss."""
    prompt, hashes = request.prompt, [hash(request.cache_salt)]
    for end in range(BLOCK_TOKENS, len(prompt) + 1, BLOCK_TOKENS):
        hashes.append(hash((hashes[-1], *prompt[end - BLOCK_TOKENS : end])))
    return hashes[1:]
