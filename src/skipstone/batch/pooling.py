"""Answers rows with an embedder or a reranker, through the bodies that the server uses."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

from skipstone.batch.base import Reply, RowAnswerer, failure_reply
from skipstone.batch.job import BatchJob
from skipstone.batch.rows import Row
from skipstone.errors import EngineError
from skipstone.pooling.base import PoolingJob
from skipstone.pooling.worker import LoadedPooler
from skipstone.protocols.body import parse_body
from skipstone.protocols.pooling.base import PoolingBody, PoolingResult
from skipstone.protocols.pooling.paths import BODIES
from skipstone.protocols.pooling.tasks import able_tasks, wrong_task

_PLAIN_REMEDY = "Give the row a `url` and a `body`, or use `skipstone embed` on a file of texts."


class PoolingAnswerer(RowAnswerer):
    def __init__(self, model: LoadedPooler, job: BatchJob) -> None:
        self._model, self._job = model, job
        # One thread, so that the scratch memory of tokenizing is not multiplied.
        self._tokenizing = ThreadPoolExecutor(1, "skipstone-bulk")

    async def _answer_turns(self, row: Row) -> list[Reply]:
        model, loop = self._model, asyncio.get_running_loop()
        try:
            body, prepared = await loop.run_in_executor(self._tokenizing, self._prepare, row)
            values = await asyncio.wrap_future(model.submit(prepared))
        except EngineError as error:  # The row is not at fault, so a later run must answer it.
            raise EngineError(f"{error} The same command goes on from here.") from error
        except Exception as error:
            return [failure_reply(error)]
        row_id, tokens = self._job.row_id(row.number), prepared.num_tokens
        reply = body.reply(PoolingResult(model=model.name, id=row_id, values=values, tokens=tokens))
        if isinstance(reply, dict) and "created" in reply:
            reply["created"] = 0
        return [(200, reply)]

    def _prepare(self, row: Row) -> tuple[PoolingBody, PoolingJob]:
        model, kind = self._model, BODIES.get(row.url)
        if kind is None or model.info.task not in able_tasks(kind.TASK):
            remedy = _PLAIN_REMEDY if row.is_plain else "Run the row in a job with such a model."
            raise wrong_task(model.name, model.info.task, kind.TASK if kind else "generate", remedy)
        own = {name: value for name, value in row.body.items() if value is not None}
        # A row's field overrides a default, under any of its names. The row keeps its own names,
        # since on /rerank they choose the form of the reply.
        defaults, given = dict(self._job.defaults), dict(own)
        for fields in (defaults, given):
            kind.translate(fields)
        own |= {name: value for name, value in defaults.items() if name not in given}
        body = parse_body(json.dumps(own).encode(), kind)
        return body, body.prepare(model)
