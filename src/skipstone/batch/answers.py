"""Answering rows with the server's own routes, called in process and with no socket."""

import asyncio
import hashlib
import json
import logging
from collections.abc import Callable, Iterable

import httpx
import msgspec
from starlette.types import Receive, Scope, Send

from skipstone.batch.job import FORMAT_VERSION, VERSION_KEY, Job
from skipstone.batch.rows import COMPLETIONS, RESPONSES, Row
from skipstone.batch.states import States
from skipstone.errors import EngineError
from skipstone.export.file import ExportError
from skipstone.loaded import LoadedModel
from skipstone.server.app import create_app
from skipstone.server.constraints.fields import ConstrainedBody
from skipstone.server.http import wire
from skipstone.server.http.wire import Json
from skipstone.server.pool.served import ServedModels
from skipstone.server.settings import Settings

logger = logging.getLogger(__name__)

# Rows in the engine at once: enough that a seat never stays empty.
AT_ONCE = 128
_UNLIMITED = 2**40  # `AT_ONCE` bounds what the server's limits would.
_OVERRULED = ("model", "stream", "stream_options")
_FORMS = frozenset({*ConstrainedBody.__struct_fields__, "text"})
_EXPORT = "kv_transfer_params"
_ENGINE_FAILED, _DISK_FULL = 503, 507
# An engine tests itself in the step after a failure, which a second try may share. So only a third
# is sure to find it dead, if the fault is the engine's and not the row's.
_TRIES = 3


class Answerer:
    """A row's line depends on the job and the row alone: not on when or where it is answered."""

    def __init__(self, model: LoadedModel, job: Job) -> None:
        model.name = job.model_name
        model.chat.configure(job.chat)
        self._model, self._job = model, job
        self._states = States(job) if job.hidden_states_dir else None
        exporter = self._states.exporter() if self._states else None
        settings = Settings(max_body_bytes=_UNLIMITED, max_queue=_UNLIMITED, exporter=exporter)
        self._app = create_app(ServedModels(model), settings)
        self._transport = httpx.ASGITransport(self._serve)

    async def answer_all(
        self, rows: Iterable[Row], keep: Callable[[bytes], None], at_once: int = AT_ONCE
    ) -> None:
        """Start the rows in order, and give `keep` each one's line as it ends."""
        remaining = iter(rows)

        async def work() -> None:
            for row in remaining:
                keep(await self._answer(row))
                await asyncio.sleep(0)  # A run of unreadable rows would not let Ctrl-C in.

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(at_once):
                    group.create_task(work())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except Exception:  # The app has sent its 500, which is that row's error.
            logger.exception("A row failed.")

    async def _answer(self, row: Row) -> bytes:
        row_id = self._job.row_id(row.number)
        line: Json = {"id": row_id, "custom_id": row.custom_id, "response": None, "error": None}
        if row.problem is not None:
            message = row.problem[:1].upper() + row.problem[1:]
            line["error"] = {"code": "invalid_row", "message": message}
        else:
            *earlier, (status, body) = await self._converse(row)
            line["response"] = {"status_code": status, "request_id": row_id, "body": body}
            if error := body.get("error"):
                code = error["code"] or error["type"]
                line["error"] = {"code": code, "message": error["message"]}
            if earlier:
                line["earlier_turns"] = [body for _, body in earlier]
        return wire.json_line(line | {"line": row.line, VERSION_KEY: FORMAT_VERSION})

    async def _converse(self, row: Row) -> list[tuple[int, Json]]:
        body, replies = self._body(row), []
        for turn, follow_up in enumerate((*row.follow_ups, None)):
            status, reply = await self._post(row, body, turn, is_last=follow_up is None)
            replies.append((status, reply))
            if follow_up is None or status != 200:
                break
            answer = {
                "role": "assistant",
                "content": reply["choices"][0]["message"]["content"] or "",
            }
            body["messages"] = [*body["messages"], answer, {"role": "user", "content": follow_up}]
        return replies

    def _body(self, row: Row) -> Json:
        own = {name: value for name, value in row.body.items() if value is not None}
        defaults = self._job.defaults
        if not _FORMS.isdisjoint(own):  # Two forms would be an error.
            defaults = {name: value for name, value in defaults.items() if name not in _FORMS}
        # OpenAI's 16 tokens would cut a plain prompt short, where a chat has the whole context.
        whole = {"max_tokens": _UNLIMITED} if row.url == COMPLETIONS and row.is_plain else {}
        body = whole | defaults | own
        return {name: value for name, value in body.items() if name not in _OVERRULED}

    async def _post(self, row: Row, body: Json, turn: int, *, is_last: bool) -> tuple[int, Json]:
        if body.get("seed") in (None, -1):
            key = hashlib.sha256(f"{self._job.seed} {row.number} {turn}".encode()).digest()
            body = body | {"seed": int.from_bytes(key[:7])}
        if self._states and row.url != RESPONSES and isinstance(body.get(_EXPORT, {}), dict):
            wanted = {"export_hidden_states": True} | body.get(_EXPORT, {})
            body = body | {_EXPORT: wanted if is_last else {"export_hidden_states": False}}
        request_id = self._job.row_id(row.number) + ("" if is_last else f"_{turn}")
        request = httpx.Request(
            "POST",
            f"http://localhost{row.url}",
            headers={"x-request-id": request_id},
            content=json.dumps(body),
        )
        for _ in range(_TRIES):
            response = await self._transport.handle_async_request(request)
            if response.status_code != _ENGINE_FAILED:
                break
        status, reply = response.status_code, msgspec.json.decode(await response.aread())
        # These are no fault of the row, which a later run must answer.
        if status != 200 and not self._model.alive:
            raise EngineError(f"{reply['error']['message']} The same command goes on from here.")
        if status == _DISK_FULL or (status == 500 and self._states and not self._states.writable):
            raise ExportError(f"{reply['error']['message']} The same command goes on from here.")
        if self._states and (saved := reply.get(_EXPORT)):
            saved["hidden_states_path"] = self._states.keep(saved["hidden_states_path"], row.number)
        return status, _repeatable(reply, request_id)


def _repeatable(reply: Json, request_id: str) -> Json:
    """The reply without what differs between runs: times, cache hits and random ids."""
    for name in ("mtplx_stats", "token_usage", "detail"):
        reply.pop(name, None)
    reply.update({name: 0 for name in ("created", "created_at", "completed_at") if reply.get(name)})
    for details in (reply.get("usage") or {}).values():
        if isinstance(details, dict) and "cached_tokens" in details:
            details["cached_tokens"] = 0
    choices = reply.get("choices", ())
    for traced in (reply, *choices):
        for token in traced.get("trace", ()):
            origin = {"cached": "input", "drafted": "generated"}.get(token["origin"])
            token.update(latency_ms=0, origin=origin or token["origin"])
    calls = [call for choice in choices for call in choice.get("message", {}).get("tool_calls", ())]
    for index, item in enumerate([*calls, *reply.get("output", ())]):
        for name in item.keys() & {"id", "call_id"}:
            kind, mark, drawn = item[name].rpartition("_")
            derived = hashlib.sha256(f"{request_id} {index} {name}".encode()).hexdigest()
            item[name] = kind + mark + derived[: len(drawn)]
    return reply
