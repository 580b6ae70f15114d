"""An embedder or a reranker that is ready for requests: it joins all callers' texts into passes."""

import logging
import threading
import time
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue

import numpy as np

from skipstone.backends.protocol import Floats
from skipstone.engine.host import watchdog
from skipstone.engine.host.cores import SharedCores, Turn
from skipstone.errors import EngineError, SkipstoneError
from skipstone.pooling.base import Pooler, PoolingJob, Slice
from skipstone.pooling.requests import EmbedRequest, ScoreRequest
from skipstone.pooling.scheduler import PoolingScheduler, QueuedTexts

logger = logging.getLogger(__name__)

_PATIENCE_S = 1.0  # Other models wait this long for a pass, or for a slice of a long one.


@dataclass(kw_only=True)
class PoolingStats:
    running: int = 0  # Jobs that have been in a pass, and are not finished.
    waiting: int = 0
    passes: int = 0  # This and the rest are totals since the model was loaded.
    texts: int = 0
    tokens: int = 0


class _QueuedJob(QueuedTexts):
    """Its future stays pending until the answer is ready, so it can be cancelled at any time."""

    def __init__(self, job: PoolingJob, width: int) -> None:
        super().__init__([len(text.token_ids) for text in job.texts])
        self.job = job
        self.rows = np.empty((len(job.texts), width), np.float32)
        self.future: Future[Floats] = Future()
        self._ending = threading.Lock()  # Taken once: a hung pass may end after its job has.

    @property
    def ended(self) -> bool:
        return self._ending.locked()

    def end(self, outcome: Floats | BaseException | None) -> None:
        """None is for a job that was cancelled."""
        if not self._ending.acquire(blocking=False):
            return
        if self.future.set_running_or_notify_cancel() and outcome is not None:
            if isinstance(outcome, BaseException):
                self.future.set_exception(outcome)
            else:
                self.future.set_result(outcome)


class LoadedPooler:
    """Takes over `pooler` and runs it on a thread of its own. Any thread may call it."""

    def __init__(self, name: str, pooler: Pooler, *, cores: SharedCores | None = None) -> None:
        self.name = name
        self.info = pooler.info
        self.tokenizer = pooler.tokenizer
        self.folder = pooler.folder
        self.max_model_len = pooler.info.max_model_len
        self._pooler = pooler
        self._turn = Turn(cores or SharedCores(), _PATIENCE_S)
        self._scheduler = PoolingScheduler[_QueuedJob](pooler.info)
        self._inbox: SimpleQueue[_QueuedJob | None] = SimpleQueue()  # None wakes the thread.
        self._totals = PoolingStats()
        self._idle = True
        self._ended: str | None = None  # Why no more jobs are taken.
        # A daemon, or the interpreter would wait for it before running the hook that closes it.
        self._thread = threading.Thread(target=self._main, name="skipstone-pooling", daemon=True)
        self._thread.start()
        self._watchdog = threading.Thread(target=self._watch, name="skipstone-watch", daemon=True)
        self._watchdog.start()

    @property
    def alive(self) -> bool:
        return self._ended is None and self._thread.is_alive()

    def stats(self) -> PoolingStats:
        jobs = [job for job in self._scheduler.jobs.copy() if not job.future.done()]
        running = sum(job.computed > 0 for job in jobs)
        waiting = len(jobs) - running + (self._inbox.qsize() if self.alive else 0)
        return replace(self._totals, running=running, waiting=waiting)

    def prepare(self, request: EmbedRequest | ScoreRequest) -> PoolingJob:
        """Check and tokenize a request. This takes time, so keep it off an event loop."""
        return self._pooler.prepare(request)

    def submit(self, job: PoolingJob) -> Future[Floats]:
        """Queue a job of any size. Cancelling the future drops the texts that have not run."""
        if not self.alive:
            raise EngineError(
                self._ended or "The model did not survive a fork. Load it in this process."
            )
        queued = _QueuedJob(job, self.info.width)
        self._inbox.put(queued)
        if self._ended:  # The thread may have emptied the inbox for the last time.
            self._fail_inbox()
        return queued.future

    def run(self, job: PoolingJob) -> Floats:
        """Submit a job and wait for its answer. An interrupt cancels it."""
        future = self.submit(job)
        try:
            return future.result()
        finally:
            future.cancel()

    def close(self) -> None:
        """Fail the jobs in flight and release the model."""
        self._ended = self._ended or "The model has been closed. Load it again to use it."
        self._inbox.put(None)
        if threading.current_thread() not in (self._thread, self._watchdog):
            self._watchdog.join()  # It ends when the model's thread ends or hangs.

    def _watch(self) -> None:
        def progress() -> tuple[int, int] | None:
            return None if self._idle else (self._totals.passes, self._pooler.ops_started())

        if watchdog.stalls(self._thread, progress, watchdog.OP_TICKS):
            seconds = watchdog.OP_TICKS * watchdog.TICK_S
            self._ended = f"The model has hung: a pass stood still for {seconds:g} s. Restart it."
            logger.error("%s It is at:\n%s", self._ended, watchdog.stack_of(self._thread))
            self._fail_all()

    def _main(self) -> None:
        scheduler = self._scheduler
        try:
            while self._ended is None:
                if scheduler.jobs:
                    self._turn.take()
                else:
                    self._turn.release()
                    self._idle = True
                    job = self._inbox.get()
                    self._idle = False
                    self._admit(job)
                    continue
                self._step()
        except BaseException as error:
            self._ended = f"The model's thread has died ({error!r}). Load it again."
            logger.exception("A pooling model's thread has died.")
        finally:
            self._turn.release()
            self._fail_all()
            self._pooler.close()

    def _step(self) -> None:
        """Take in what has arrived, drop what was cancelled, and run a pass."""
        scheduler = self._scheduler
        with suppress(Empty):
            while True:
                self._admit(self._inbox.get_nowait())
        for job in scheduler.jobs:
            if job.future.cancelled():
                job.end(None)
        scheduler.jobs = [job for job in scheduler.jobs if not job.ended]
        if scheduler.jobs:
            self._run_pass(scheduler.plan(self._budget().tokens))
            scheduler.jobs = [job for job in scheduler.jobs if not job.ended]

    def _budget(self) -> Slice:
        return self._scheduler.budget(short=self._turn.contended)

    def _admit(self, job: _QueuedJob | None) -> None:
        if job and job.texts_left:
            self._scheduler.jobs.append(job)
        elif job:
            self._finish(job)

    def _run_pass(self, plan: list[tuple[_QueuedJob, int]]) -> None:
        texts = [
            text
            for job, count in plan
            for text in job.job.texts[job.computed : job.computed + count]
        ]
        tokens = sum(job.tokens(count) for job, count in plan)
        started = time.perf_counter()

        def pause() -> Slice:
            nonlocal started
            if self._ended or all(job.future.cancelled() for job, _ in plan):
                raise CancelledError
            started -= time.perf_counter()  # The wait is no part of the pass's time.
            self._turn.take()
            started += time.perf_counter()
            return self._budget()

        try:
            sliced = self._scheduler.needs_slices(tokens, short=self._turn.contended)
            rows = self._pooler.run(texts, pause if sliced else None)
        except CancelledError:
            return
        except Exception as error:
            if len(plan) == 1:
                self._fail(plan[0][0], error)
                return
            logger.warning("A pass failed (%r); running its requests one by one.", error)
            for part in plan:
                self._run_pass([part])
            return
        self._scheduler.observe(tokens, time.perf_counter() - started)
        self._totals.passes += 1
        self._totals.texts += len(texts)
        self._totals.tokens += tokens
        for job, count in plan:
            job.rows[job.computed : job.computed + count], rows = rows[:count], rows[count:]
            job.computed += count
            if not job.texts_left:
                self._finish(job)

    def _finish(self, job: _QueuedJob) -> None:
        try:
            answer = job.job.finish(job.rows)
        except Exception as error:
            self._fail(job, error)
        else:
            job.end(answer)

    def _fail(self, job: _QueuedJob, error: Exception) -> None:
        if not isinstance(error, SkipstoneError):
            logger.error("A request failed.", exc_info=error)
            error = EngineError(f"The request failed ({error!r}). The log has the cause.")
        job.end(error)

    def _fail_all(self) -> None:
        for job in self._scheduler.jobs.copy():
            job.end(EngineError(self._ended))
        self._fail_inbox()

    def _fail_inbox(self) -> None:
        with suppress(Empty):
            while True:
                if job := self._inbox.get_nowait():
                    job.end(EngineError(self._ended))
        self._inbox.put(None)  # In case this took the one that was to wake the thread.
