"""When a choice's step callback is due, and what it is told."""

from skipstone.engine.decoding.decided import DecidedTokens
from skipstone.types import StepContext, Steps, fold_captures


class StepTracker:
    def __init__(self, steps: Steps, decided: DecidedTokens, index: int, healed_bytes: int) -> None:
        self._every = steps.every
        self._triggers = [trigger.encode() for trigger in steps.triggers]
        self._decided = decided
        self._index = index
        self._healed_bytes = healed_bytes  # Bytes at the start that belong to the prompt.
        self._calls = 0
        self._step_start = 0  # How many tokens were decided at the last call.
        self._scan_from = healed_bytes  # No trigger starts before this.

    def held_from(self) -> int:
        """Where the text starts that is a trigger, or may grow into one."""
        text = self._decided.text
        at = min(self._scan_from, len(text)) if self._triggers else len(text)
        while at < len(text) and not any(
            trigger.startswith(text[at : at + len(trigger)]) for trigger in self._triggers
        ):
            at += 1
        self._scan_from = max(at, self._healed_bytes)
        return at

    def match(self) -> tuple[int, bytes] | None:
        """The first whole trigger since the last call, and where it starts."""
        text = self._decided.text
        matches = ((text.find(trigger, self._scan_from), trigger) for trigger in self._triggers)
        return min((found for found in matches if found[0] >= 0), default=None)

    def due_call(self) -> StepContext | None:
        decided, match = self._decided, self.match()
        entries = decided.entries[self._step_start :]
        if not (match or (self._every and len(entries) >= self._every)):
            return None
        start = max(entries[0].start, self._healed_bytes) if entries else len(decided.text)
        return StepContext(
            index=self._index,
            step=self._calls,
            trigger=match[1].decode() if match else None,
            text=decided.text[start:].decode(errors="ignore"),
            token_ids=tuple(entry.token for entry in entries),
            all_text=decided.text[self._healed_bytes :].decode(errors="ignore"),
            all_token_ids=tuple(entry.token for entry in decided.entries),
            captures=fold_captures(decided.captures()),
        )

    def start_next_step(self) -> None:
        """Injected text belongs to no step, so it cannot fire a callback."""
        self._calls += 1
        self._step_start, self._scan_from = len(self._decided.entries), len(self._decided.text)

    def on_backtrack(self) -> None:
        self._step_start = min(self._step_start, len(self._decided.entries))
        self._scan_from = max(self._healed_bytes, min(self._scan_from, len(self._decided.text)))
