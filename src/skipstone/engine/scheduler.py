"""Which sequences run in the next pass, and how far. It reads no clock, text or tensor.

There are no phases: each sequence has `known` tokens and `computed` ones, and a step narrows the
gap. A prompt, the token sampled last, the tokens that a grammar forces and the replay after a
preemption are all just gaps.
"""

from bisect import bisect_right, insort
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Generic, TypeVar

from skipstone.cache.store import Span, StateId, StateStore
from skipstone.engine.cost import StepCost
from skipstone.errors import ConfigError, EngineError


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_running: int = 64  # Sequences. One request with more choices than this runs alone.
    # Rows a step for the gaps wider than one token. More would not read a prompt any faster, and
    # would keep a request that arrives meanwhile waiting for longer.
    max_rows: int = 128
    min_rows: int = 8  # What the oldest of those gets, whatever it costs.
    step_ms: float = 80.0  # The time to aim for while replies are streaming.

    def __post_init__(self) -> None:
        if min(self.max_running, self.max_rows, self.min_rows) < 1 or not self.step_ms > 0:
            raise ConfigError(f"Every limit must be positive: {self}.")


@dataclass(eq=False, slots=True, kw_only=True)
class SequenceState:
    """A sequence, as the scheduler sees it."""

    rank: tuple[int, int, int]  # Priority, arrival, choice. Lower goes first and is kept longer.
    tokens: list[int]  # The known tokens.
    salt: str | None = None
    # Positions that `state` holds. Only a beam that waits for its siblings has no gap.
    computed: int = 0
    state: StateId | None = None  # None while it waits.
    started: bool = False  # Whether `state` has been through a pass.
    seats: int = 1  # Its share of `max_running`: itself, and the choices that will fork from it.
    # The next tokens, where they are certain but each needs the logits before it; then guesses at
    # those that follow. Both run past the known tokens if there is room.
    forced: Sequence[int] = ()
    draft: Sequence[int] = ()
    stride: int = 1  # A gap up to this wide is closed in one step, whatever it costs.
    asleep: bool = False  # It gets no rows, and keeps its pages until another needs them.
    # Rows from here on must come from a pass, since somebody reads what the cache does not keep.
    unread: int | None = None
    scored: bool = False  # Whether those rows need logits.

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.computed


T = TypeVar("T", bound=SequenceState)
_rank = attrgetter("rank")


@dataclass
class Scheduler(Generic[T]):
    store: StateStore
    limits: Limits
    running: list[T] = field(default_factory=list)  # Both in order of rank.
    waiting: list[T] = field(default_factory=list)
    preemptions: int = 0
    # The first in line did not fit, and asking again costs a look-up of its whole prompt.
    _blocked: bool = False

    def add(self, track: T) -> None:
        if not track.asleep:
            insort(self.waiting, track, key=_rank)
            self._blocked &= self.waiting[0] is not track

    @property
    def idle(self) -> bool:
        if self.waiting or (self.running and not self.running[0].asleep):  # The quick, usual case.
            return False
        return all(track.asleep for track in self.running)

    def fork(self, parent: T, child: T) -> None:
        """Start `child`, on one of its parent's seats, from all that the parent has computed."""
        if parent.state is None:  # A beam that lost its pages while it waited.
            self.add(child)
            return
        child.state = self.store.fork(parent.state)
        child.computed, child.started = parent.computed, True
        parent.seats = max(1, parent.seats - 1)
        insort(self.running, child, key=_rank)

    def advance(self, track: T, computed: int) -> None:
        """After a pass: the first `computed` positions hold known tokens. Drop any beyond."""
        assert track.state is not None
        if computed >= track.computed:
            self.store.commit(track.state, track.tokens, computed)
        if track.draft or computed < track.computed:
            self.store.truncate(track.state, computed)
            track.draft = ()
        track.computed, track.started = computed, True

    def remove(self, track: T) -> None:
        """Forget a sequence, wherever it is."""
        if track.state is not None:
            self.running.remove(track)
            self._detach(track)
        elif track in self.waiting:
            self.waiting.remove(track)
        self._blocked = False

    def plan(self, cost: Callable[[], StepCost], reach: int | None = None) -> list[tuple[T, Span]]:
        """The next pass, with its room reserved. It is empty only if the scheduler is idle.

        `cost` is trusted for up to `reach` rows.
        """
        self._make_room()
        if self.waiting:
            self._admit()
        plan: list[tuple[T, Span]] = []
        wide: list[T] = []
        for track in self.running:
            if not (gap := track.gap) or track.asleep:
                continue
            # Replies get their next token whatever it costs: holding one back would save next to
            # nothing, since the pass reads the weights anyway.
            if gap <= track.stride:
                plan.append((track, self._span(track, gap)))
            else:
                wide.append(track)
        if wide:
            shares = self._share(wide, [span for _, span in plan], cost, reach)
            plan += [(track, self._span(track, rows)) for track, rows in shares.items()]
        return plan

    def _make_room(self) -> None:
        """Reserve room for every known token, at the expense of the lowest ranks."""
        index = 0
        while index < len(self.running):
            track = self.running[index]
            assert track.state is not None
            if self.store.reserve(track.state, len(track.tokens)):
                index += 1
            else:
                self._preempt_last()

    def _admit(self) -> None:
        """Start waiting sequences strictly in order, so that a large one cannot starve."""
        while self.waiting and not (self._blocked and self._busy()):
            track = self.waiting[0]
            seats = sum(other.seats for other in self.running)
            seated = not seats or seats + track.seats <= self.limits.max_running
            # A spare page for each of the others keeps it from being preempted at once.
            if seated and self._attach(track, spare=seats * self.store.stats().page_size):
                self._blocked = False
                insort(self.running, self.waiting.pop(0), key=_rank)
            elif not self.running:
                raise EngineError(f"the KV cache cannot hold {len(track.tokens)} tokens")
            elif self.running[-1].rank[0] > track.rank[0] or not self._busy():
                self._preempt_last()
            else:
                self._blocked = True

    def _busy(self) -> bool:
        """False if all that run are asleep, or are beams that wait for their siblings."""
        return any(track.gap and not track.asleep for track in self.running)

    def _share(
        self, wide: list[T], narrow: list[Span], fit: Callable[[], StepCost], reach: int | None
    ) -> dict[T, int]:
        """Divide a step among the wide gaps, and give each one's rows."""
        rows_left = self.limits.max_rows
        if narrow:
            cost, rows_left = fit(), min(rows_left, reach or rows_left)
            spent_s = cost.base_s + sum(
                cost.span_s(s.start, len(s.tokens), s.outputs) for s in narrow
            )
            # Where the replies alone use up the step, prompts still get half of the machine.
            left_s = max(self.limits.step_ms / 1000 - spent_s, spent_s)
        else:  # Nobody is kept waiting for a next token, so only the rows are limited.
            cost, left_s = StepCost(0, 0, 0, 0), 0.0
        shares: dict[T, int] = {}

        def grant(track: T, part: float, at_least: int = 0) -> None:
            nonlocal rows_left, left_s
            had = shares.get(track, 0)

            def price_s(rows: int) -> float:
                return cost.span_s(track.computed + had, rows, rows if track.scored else 0)

            if not at_least and (not rows_left or price_s(1) > left_s):
                return
            if not track.started and not had:
                self._look_up_again(track)
            most = min(track.gap - had, rows_left)
            affordable = bisect_right(range(1, most + 1), left_s * part, key=price_s)
            if rows := min(most, max(at_least, min(affordable, int(rows_left * part)))):
                shares[track] = had + rows
                rows_left -= rows
                left_s -= price_s(rows)

        # Half goes to the oldest, so that it always advances, and the rest to the smallest gaps,
        # so that a short prompt does not wait for a long one.
        grant(wide[0], 0.5, at_least=self.limits.min_rows)
        for track in sorted(wide, key=lambda t: (t.rank[0], t.gap - shares.get(t, 0))):
            grant(track, 1.0)
        return shares

    def _span(self, track: T, rows: int) -> Span:
        assert track.state is not None
        start, stop = track.computed, track.computed + rows
        tokens = track.tokens[start:stop]
        outputs = whole = int(stop == len(track.tokens))
        if track.scored and track.unread is not None:
            outputs = max(0, stop - max(start, track.unread))
        if whole and track.forced and self.store.reserve(track.state, stop + len(track.forced)):
            tokens += track.forced
            outputs += len(track.forced)
        return Span(track.state, start, tokens, outputs)

    def _attach(self, track: T, spare: int) -> bool:
        """Give a sequence its cached prefix and room for the rest, if `spare` more would fit."""
        known = len(track.tokens)
        # The last token is always computed, since its logits are not cached.
        reusable = known - 1 if track.unread is None else track.unread
        track.state, track.computed = self.store.create(track.tokens[:reusable], track.salt)
        if self.store.room(track.state) >= known + spare:
            return self.store.reserve(track.state, known)
        self._detach(track)
        return False

    def _look_up_again(self, track: T) -> None:
        """While it waited for its first rows, another sequence may have computed its prefix."""
        self._detach(track)
        attached = self._attach(track, spare=0)
        assert attached, "the pages that it gave back are enough"

    def _detach(self, track: T) -> None:
        assert track.state is not None
        self.store.free(track.state)
        track.state, track.computed, track.started = None, 0, False

    def _preempt_last(self) -> None:
        """Take back the lowest rank's pages. It will recompute whatever the cache loses."""
        track = self.running.pop()
        # A sleeper queues when it wakes. A beam with no gap never does: its children will.
        if track.gap and not track.asleep:
            insort(self.waiting, track, key=_rank)
        self._detach(track)
        self.preemptions += 1
        self._blocked = False
