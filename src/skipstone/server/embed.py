"""Answers a route that embeds or scores, in any protocol, while the client listens."""

import asyncio
import time

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from skipstone.backends.protocol import Floats
from skipstone.pooling.base import PoolingJob
from skipstone.pooling.worker import LoadedPooler
from skipstone.protocols.pooling.base import PoolingBody, PoolingResult
from skipstone.server.http.exchange import Exchange, hold_pooler, run_in_thread, while_connected
from skipstone.server.http.responses import JsonResponse

_MAX_INLINE_VALUES = 8192  # Of a reply that the event loop renders, in under a millisecond.


async def answer_with_pooler(http: Request, body: PoolingBody) -> Response:
    exchange = Exchange.of(http.scope)
    model = await hold_pooler(http, body.model, body.TASK)
    load_s = time.perf_counter() - exchange.started
    exchange.cleanup.callback(exchange.state.trim_heap_soon)
    job = await run_in_thread(http, lambda: body.prepare(model))
    exchange.acquire(exchange.state.texts, len(job.texts))
    tokens = job.num_tokens
    exchange.log_fields |= {"texts": len(job.texts), "prompt_tokens": tokens}
    metrics, ended = exchange.state.metrics[model.name], "error"
    try:
        values = await while_connected(_run(model, job), http.receive)
        ended = "stop"
    except ClientDisconnect:
        ended = "abort"
        raise
    finally:
        metrics.finished[ended] += 1
        if ended != "stop":
            exchange.log_fields["ended"] = ended
    total_s = time.perf_counter() - exchange.started
    metrics.counters["prompt_tokens"] += tokens
    metrics.histograms["e2e_request_latency"].observe(total_s)
    result = PoolingResult(
        model=model.name,
        id=exchange.reply_id(body.ID_PREFIX),
        values=values,
        tokens=tokens,
        total_s=total_s,
        load_s=load_s,
    )

    def render() -> Response:
        return JsonResponse(body.reply(result))

    return render() if values.size <= _MAX_INLINE_VALUES else await asyncio.to_thread(render)


async def _run(model: LoadedPooler, job: PoolingJob) -> Floats:
    return await asyncio.wrap_future(model.submit(job))  # Cancelling this cancels the job.
