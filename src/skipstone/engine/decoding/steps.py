"""When a reply's step callback is due, and what it is told."""

from skipstone.engine.decoding.decided import DecidedTokens
from skipstone.types import StepContext, Steps, fold_captures


class StepTracker:
    def __init__(self, steps: Steps, transcript: DecidedTokens, index: int, healed: int) -> None:
        self._every = steps.every
        self._triggers = [trigger.encode() for trigger in steps.triggers]
        self._transcript = transcript
        self._index = index
        self._healed = healed  # Bytes at the start that belong to the prompt.
        self._calls = 0
        self._mark = 0  # The entries up to the last call.
        self._scanned = healed  # No trigger starts before this.

    def held_from(self) -> int:
        """Where the text starts that is a trigger, or may grow into one."""
        text = self._transcript.text
        at = min(self._scanned, len(text)) if self._triggers else len(text)
        while at < len(text) and not any(
            trigger.startswith(text[at : at + len(trigger)]) for trigger in self._triggers
        ):
            at += 1
        self._scanned = max(at, self._healed)
        return at

    def match(self) -> tuple[int, bytes] | None:
        """The first whole trigger since the last call, and where it starts."""
        text = self._transcript.text
        places = ((text.find(trigger, self._scanned), trigger) for trigger in self._triggers)
        return min((place for place in places if place[0] >= 0), default=None)

    def due(self) -> StepContext | None:
        transcript, match = self._transcript, self.match()
        fresh = transcript.entries[self._mark :]
        if not (match or (self._every and len(fresh) >= self._every)):
            return None
        start = max(fresh[0].start, self._healed) if fresh else len(transcript.text)
        return StepContext(
            index=self._index,
            step=self._calls,
            trigger=match[1].decode() if match else None,
            text=transcript.text[start:].decode(errors="ignore"),
            token_ids=tuple(entry.token for entry in fresh),
            all_text=transcript.text[self._healed :].decode(errors="ignore"),
            all_token_ids=tuple(entry.token for entry in transcript.entries),
            captures=fold_captures(transcript.captures()),
        )

    def called(self) -> None:
        """Start the next step. Injected text belongs to neither, so it cannot fire a callback."""
        self._calls += 1
        self._mark, self._scanned = len(self._transcript.entries), len(self._transcript.text)

    def shortened(self) -> None:
        self._mark = min(self._mark, len(self._transcript.entries))
        self._scanned = max(self._healed, min(self._scanned, len(self._transcript.text)))
