"""What a request has cost so far."""

import time
from dataclasses import dataclass, field


@dataclass(slots=True)
class UsageCounters:
    """Each token is charged a pass unless it is counted here as saved or as forced."""

    saved: int = 0  # Drawn from a pass that had already given a token, thanks to a draft.
    forced: int = 0
    backtracked: int = 0
    drafted: int = 0
    accepted: int = 0
    first_mask_at: float | None = None
    mask_times_ms: list[float] = field(default_factory=list)
    mask_overheads_ms: list[float] = field(default_factory=list)

    def count_unpaid(self, *, drawn: bool) -> None:
        self.saved += drawn
        self.forced += not drawn

    def count_mask(self, spent_s: float, unhidden_s: float) -> None:
        self.first_mask_at = self.first_mask_at or time.perf_counter()
        self.mask_times_ms.append(spent_s * 1000)
        self.mask_overheads_ms.append(unhidden_s * 1000)
