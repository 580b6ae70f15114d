"""The part of answering that is the same for any model: running rows, and making their lines."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, TypeAlias

from skipstone.batch.job import FORMAT_VERSION, VERSION_KEY, BatchJob
from skipstone.batch.rows import Row
from skipstone.errors import SkipstoneError
from skipstone.protocols import wire
from skipstone.protocols.errors import ApiError
from skipstone.protocols.openai.errors import error_details
from skipstone.protocols.wire import Json

logger = logging.getLogger(__name__)

CONCURRENCY = 128  # Rows in the engine at a time: enough to keep its batch full.
_IMAGE_CONCURRENCY = 16  # Of those, rows with images. Each image may take over 10 MB once decoded.

Reply: TypeAlias = tuple[int, Any]  # The status and the body that the server would send.


class RowAnswerer(ABC):
    """A row's line depends on the job and the row alone: not on when or where it is answered."""

    _job: BatchJob

    async def answer_all(
        self, rows: Iterable[Row], on_line: Callable[[bytes], None], concurrency: int = CONCURRENCY
    ) -> None:
        """Start the rows in order, and give `on_line` each one's line as it ends."""
        remaining = iter(rows)
        with_images = asyncio.Semaphore(_IMAGE_CONCURRENCY)

        async def work() -> None:
            for row in remaining:
                async with with_images if self._has_images(row) else nullcontext():
                    on_line(await self._answer(row))
                await asyncio.sleep(0)  # A run of unreadable rows would not let Ctrl-C in.

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(concurrency):
                    group.create_task(work())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _answer(self, row: Row) -> bytes:
        row_id = self._job.row_id(row.number)
        line: Json = {"id": row_id, "custom_id": row.custom_id, "response": None, "error": None}
        if row.problem is not None:
            message = row.problem[:1].upper() + row.problem[1:]
            line["error"] = {"code": "invalid_row", "message": message}
        else:
            *earlier, (status, body) = await self._answer_turns(row)
            line["response"] = {"status_code": status, "request_id": row_id, "body": body}
            if isinstance(body, dict) and (error := body.get("error")):
                code = error["code"] or error["type"]
                line["error"] = {"code": code, "message": error["message"]}
            if earlier:
                line["earlier_turns"] = [body for _, body in earlier]
        return wire.json_line(line | {"line": row.line, VERSION_KEY: FORMAT_VERSION})

    def _has_images(self, row: Row) -> bool:
        return False

    @abstractmethod
    async def _answer_turns(self, row: Row) -> list[Reply]:
        """A reply for each of the row's turns, up to the first that fails."""


def failure_reply(error: Exception) -> Reply:
    """Even a bug spoils only its row."""
    if not isinstance(error, SkipstoneError):
        logger.error("A row failed.", exc_info=error)
    failure = ApiError.of(error)
    return failure.status, {"error": error_details(failure)}
