"""Encodes the tiles that prefills are about to reach, in steps of its own between the passes.

A tile may take a minute. So it is encoded a slice at a time on the engine's thread, with all of the
cores, and streams, new requests and cancellations are served in between.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from skipstone.backends.protocol import TileEncoding, Vision
from skipstone.cache.image_rows import RowsKey
from skipstone.cache.images import ImageRun, overlapping
from skipstone.engine.decoding.base import ChoiceState
from skipstone.engine.events import EngineCounters
from skipstone.engine.request import RequestState
from skipstone.engine.scheduler import SchedulerLimits

_MAX_SLICE_S = 0.5


@dataclass(slots=True)
class _Job:
    key: RowsKey
    run: ImageRun
    request: RequestState  # The first request that waits for this tile.
    encoding: TileEncoding | None = None  # None until its first slice.


class ImageEncoder:
    def __init__(self, vision: Vision, limits: SchedulerLimits, counters: EngineCounters) -> None:
        self._vision, self._limits, self._counters = vision, limits, counters
        self._job: _Job | None = None
        self._pass_s: float | None = None  # The time of the last step, if that was a pass.

    @property
    def request(self) -> RequestState | None:
        """The one whose tile the next slice works on."""
        return self._job.request if self._job else None

    @property
    def is_due(self) -> bool:
        """Whether the next step should encode. Such steps alternate with the decoder's passes."""
        return self._job is not None and self._pass_s is not None

    def is_ready(self, choice: ChoiceState) -> bool:
        """Whether every tile that its next span could reach is encoded."""
        return all(key in self._vision.cache for key in self._tiles_ahead(choice))

    def update(self, running: Sequence[ChoiceState]) -> None:
        """Keep the rows that the next spans need, and choose the tile to encode, if any."""
        cache, job = self._vision.cache, self._job
        needed: dict[RowsKey, _Job] = {}  # In the order of the sequences.
        has_rows_to_run = False
        for choice in running:
            if choice.images and not choice.restoring and (tiles := self._tiles_ahead(choice)):
                for key, run in tiles.items():
                    needed.setdefault(key, _Job(key, run, choice.request))
                has_rows_to_run |= all(key in cache for key in tiles)
        cache.pin(needed.keys())
        if job and job.key in needed and job.key not in cache:
            job.request = needed[job.key].request  # The first may have been cancelled.
        elif has_rows_to_run and cache.pinned_bytes >= cache.limit_bytes:
            self._job = None  # Otherwise a tower that outruns the decoder would fill the memory.
        else:
            self._job = next((each for key, each in needed.items() if key not in cache), None)

    def observe_pass(self, seconds: float) -> None:
        self._pass_s = seconds

    def run_slice(self) -> None:
        """Encode for the time that the last pass left of a step, as a prefill would.

        After a long pass it runs as long as that pass did, so that the tower is not starved.
        """
        job, pass_s = self._job, self._pass_s or 0.0
        assert job is not None
        self._job = self._pass_s = None  # If the tower fails, the job is gone.
        job.request.encoding_at = job.request.encoding_at or time.perf_counter()
        job.encoding = job.encoding or self._vision.tower.start(job.run.tile)
        slice_s = min(max(self._limits.step_ms / 1000 - pass_s, pass_s), _MAX_SLICE_S)
        if (rows := job.encoding.advance(slice_s)) is None:
            self._job = job
        else:
            self._vision.cache.add(job.key, rows)
            job.request.counters.encoded_tiles += 1
            self._counters.image_tiles_encoded += 1

    def _tiles_ahead(self, choice: ChoiceState) -> dict[RowsKey, ImageRun]:
        start, rows = choice.num_computed, max(self._limits.max_rows, choice.max_decode_rows)
        runs = overlapping(choice.images, start, start + rows)
        return {(choice.cache_key.salt, run.key): run for run in runs}
