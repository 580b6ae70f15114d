"""How the scheduler shares slots, passes and pages, so that no request can hold up the others.

The unit is a *group*: all the sequences of one call to the API, over its prompts and its choices.
These rules decide only when a sequence runs, which changes none of its tokens.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import count
from typing import TypeVar

from skipstone.cache.store import Span, StoreStats
from skipstone.engine.sequence import SequenceState
from skipstone.types import Request

S = TypeVar("S", bound=SequenceState)

# A short request ends within a few steps, so letting it pass a queue costs the others little.
SHORT_PROMPT_TOKENS = 128
SHORT_REPLY_TOKENS = 16
_SLOTS_PER_EXPRESS_SLOT = 8


def is_short(request: Request) -> bool:
    params = request.params
    return (
        request.group is None
        and (params.beam_width or params.best_of or params.n) == 1
        and len(request.prompt) <= SHORT_PROMPT_TOKENS
        and (params.max_tokens or 0) <= SHORT_REPLY_TOKENS
    )


class Slots:
    """Counts the slots that the running sequences hold, and says whether another may start."""

    def __init__(self, running: Sequence[SequenceState], max_running: int) -> None:
        self._running, self._max_running = running, max_running
        self._by_group: Counter[Hashable] = Counter()
        self._express = 0
        for seq in running:
            if seq.express:
                self._express += 1
            else:
                self._by_group[seq.group] += seq.reserved_slots

    def admits(self, seq: SequenceState) -> bool:
        """Whether it fits in its group's equal share, or beside the requests that came before it.

        Later requests do not count against it, so a large one starts however many overtake it.
        """
        held = self._by_group[seq.group]
        share = self._max_running // (len(self._by_group) + (not held))
        if not share:
            return False
        if held + seq.reserved_slots <= share:
            return True
        request = seq.order[:2]
        earlier = sum(
            other.reserved_slots
            for other in self._running
            if other.order[:2] < request and not other.express
        )
        return not earlier or earlier + seq.reserved_slots <= self._max_running

    def admits_express(self, seq: SequenceState) -> bool:
        """Whether it may have one of the extra slots that only short requests use."""
        return seq.is_short and self._express < self._max_running // _SLOTS_PER_EXPRESS_SLOT

    def spare_pages(self, seq: SequenceState) -> int:
        """Pages to leave for the others to grow into, so that it is not preempted at once.

        A group's first sequence leaves one for each group, since larger groups are preempted first.
        """
        return self._by_group.total() if seq.group in self._by_group else len(self._by_group)


def is_hurried(running: Sequence[SequenceState], max_running: int) -> bool:
    """Whether a few short requests of the top priority run among the others."""
    short = sum(seq.is_short and seq.order[0] == running[0].order[0] for seq in running)
    return 0 < short <= max_running // _SLOTS_PER_EXPRESS_SLOT


def take_turns(
    decodes: list[tuple[S, Span]], limit: int, turns: Iterator[int], short_first: bool
) -> list[tuple[S, Span]]:
    """`limit` of the decodes: one from each group in turn, those that have waited longest first."""
    places: defaultdict[Hashable, count[int]] = defaultdict(count)

    def place(decode: tuple[S, Span]) -> tuple[int, ...]:
        seq = decode[0]
        return seq.order[0], not (short_first and seq.is_short), next(places[seq.group])

    chosen = sorted(sorted(decodes, key=lambda decode: decode[0].last_turn), key=place)[:limit]
    for seq, _ in chosen:
        seq.last_turn = next(turns)
    return chosen


def prefill_order(prefills: Sequence[S], granted: dict[S, int]) -> list[S]:
    """Shortest first, so that a short prompt waits neither for a long one nor for a batch."""
    sizes = Counter(seq.group for seq in prefills)

    def place(seq: S) -> tuple[int, ...]:
        rows_left = seq.num_uncomputed - granted.get(seq, 0)
        return seq.order[0], not seq.express, sizes[seq.group], rows_left

    return sorted(prefills, key=place)


def next_to_preempt(running: Sequence[S]) -> S:
    """Of the lowest priority, the newest sequence of the largest group."""
    sizes = Counter(seq.group for seq in running)
    return max(running, key=lambda seq: (seq.order[0], sizes[seq.group], seq.order))


def may_displace(seq: SequenceState, running: Sequence[SequenceState], cache: StoreStats) -> bool:
    """Whether `next_to_preempt` should give up its pages, so that `seq`'s group can start.

    The newcomer must fit in an equal share of the cache. The other group must keep more sequences
    that advance than the newcomer has.
    """
    groups = {other.group for other in running}
    cache_tokens = cache.pages_total * cache.page_size
    if not groups or seq.group in groups or len(seq.tokens) * (len(groups) + 1) > cache_tokens:
        return False
    victim = next_to_preempt(running)
    advancing = sum(
        other.group == victim.group and other.num_uncomputed > 0 and not other.suspended
        for other in running
    )
    return victim.order[0] >= seq.order[0] and advancing > seq.reserved_slots + 1
