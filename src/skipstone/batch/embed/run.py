"""Takes a file's texts through the model and into the journal."""

from collections import deque
from concurrent.futures import Future
from dataclasses import replace

from skipstone.backends.protocol import Floats
from skipstone.batch.embed.job import EmbedJob
from skipstone.batch.embed.journal import FLOAT32, Chunk, VectorJournal
from skipstone.batch.embed.texts import BadRows, TextFile, TextRow
from skipstone.errors import ConfigError
from skipstone.pooling.base import PoolingJob
from skipstone.pooling.tokenizing import TextError, TextTooLongError
from skipstone.pooling.worker import LoadedPooler
from skipstone.types import Progress

# The model works on one chunk while this thread saves the last and tokenizes the next.
_CHUNKS_IN_FLIGHT = 3


class FileEmbedder:
    def __init__(self, model: LoadedPooler, job: EmbedJob, source: TextFile) -> None:
        self._model, self._job, self._source = model, job, source
        # This also finds the mistakes in the flags, which must not be blamed on a row.
        try:
            one_word = model.prepare(replace(job.request(["a"]), truncation=None))
        except TextTooLongError as error:
            raise ConfigError(
                f"With the prompt, a text of one word has {error.tokens:,} tokens, and the model "
                f"takes {error.limit:,}. Shorten --prompt, or raise --max-model-len."
            ) from None
        self.width: int = model.run(one_word).shape[1]

    def check(self, progress: Progress) -> BadRows:
        """Tokenize every row, so that one that is too long stops the job now, not hours later."""
        source, bad, done = self._source, BadRows(), 0
        for rows in source.chunks():
            bad.add(self._prepare(rows)[0])
            progress("Checking", done := done + len(rows), source.count)
        bad.check(source.path, source.count, allowed=self._job.skip_bad_rows)
        return bad

    def embed(self, journal: VectorJournal, progress: Progress) -> None:
        """Add the rows that the journal lacks."""
        in_flight: deque[tuple[list[TextRow], Future[Floats] | None]] = deque()

        def save_oldest() -> None:
            rows, future = in_flight.popleft()
            kept = [row for row in rows if not row.problem]
            vectors = future.result().astype(FLOAT32).tobytes() if future else b""
            ids, lines = [row.id for row in kept], [row.line for row in kept]
            journal.add(Chunk(journal.done, journal.done + len(rows), ids, lines, vectors))
            progress("Embedding", journal.done, self._source.count)

        progress("Embedding", journal.done, self._source.count)
        for chunk in self._source.chunks(journal.done):
            rows, prepared = self._prepare(chunk)
            in_flight.append((rows, self._model.submit(prepared) if prepared else None))
            if len(in_flight) == _CHUNKS_IN_FLIGHT:
                save_oldest()
        while in_flight:
            save_oldest()

    def _prepare(self, rows: list[TextRow]) -> tuple[list[TextRow], PoolingJob | None]:
        """The rows, with a `problem` on any that the model refuses, and the job for the others."""
        try:
            return rows, self._tokenize(rows)
        except TextError:
            rows = [self._checked(row) for row in rows]
            return rows, self._tokenize(rows)

    def _tokenize(self, rows: list[TextRow]) -> PoolingJob | None:
        texts = [row.text for row in rows if not row.problem]
        return self._model.prepare(self._job.request(texts)) if texts else None

    def _checked(self, row: TextRow) -> TextRow:
        try:
            self._tokenize([row])
        except TextError as error:
            # The reason advises truncation, so name the flag that gives it.
            reason = error.reason.replace("ask for truncation", "give --truncate")
            return replace(row, problem=f"the text {reason}")
        return row
