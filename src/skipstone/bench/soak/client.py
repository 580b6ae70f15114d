"""Sending the soak's requests, and reducing each reply to what must never vary."""

import asyncio
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil

from skipstone.bench.harness.servers import ServerProcess
from skipstone.bench.soak.requests import RESPONSES, Json, SoakRequest

_TIMEOUT_S = 600  # Only so that a hang is reported.
_ID_KEYS = frozenset({"id", "call_id", "index"})  # Random, or only a stream has them.
_USAGE_KEYS = ("prompt_tokens", "completion_tokens", "input_tokens", "output_tokens")
_COMPARED_KEYS = ("choices", "output", "status", "prompt_token_ids", "prompt_logprobs", "error")


@dataclass(frozen=True)
class SoakReply:
    """`status` is 0 if no whole reply came, and 500 if a stream ended with an error."""

    status: int
    content: Any


class SoakClient:
    def __init__(self, server: ServerProcess) -> None:
        self._server = server
        self._http = httpx.AsyncClient(
            base_url=f"http://{server.address.host}:{server.address.port}",
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=8),
            timeout=None,
            trust_env=False,
            verify=False,  # There is no TLS, and loading the certificates is slow.
        )

    async def aclose(self) -> None:
        await self._http.aclose()

    async def send(self, request: SoakRequest) -> SoakReply:
        return await self.post(request.route, json.dumps(request.body).encode())

    async def post(self, route: str, body: bytes) -> SoakReply:
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                response = await self._http.post(route, content=body)
            if response.status_code == 429 and "retry-after" not in response.headers:
                return SoakReply(0, "a 429 without Retry-After")
            if response.headers.get("content-type", "").startswith("text/event-stream"):
                reply = _merge_stream(route, response.text)
                return SoakReply(500 if reply.get("error") else 200, _comparable(reply))
            return SoakReply(response.status_code, _comparable(response.json()))
        except (httpx.HTTPError, OSError, ValueError, LookupError, TypeError) as error:
            return SoakReply(0, repr(error))

    async def hang_up(self, request: SoakRequest, *, share_sent: float, after_s: float) -> None:
        """Send some or all of a request, and leave without reading."""
        body, address = json.dumps(request.body), self._server.address
        head = f"POST {request.route} HTTP/1.1\r\nHost: {address.host}\r\n"
        message = f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()
        try:
            _, writer = await asyncio.open_connection(address.host, address.port)
        except OSError:
            return  # The requests that wait for replies will report it.
        writer.write(message[: round(share_sent * len(message))])
        await asyncio.sleep(after_s)
        writer.transport.abort()

    def resident_bytes(self) -> int | None:
        """None once the server has ended."""
        try:
            return self._server.process.memory_info().rss or None  # A zombie has none.
        except psutil.Error:
            return None

    async def metrics(self) -> dict[str, float]:
        """Each metric without its prefix, summed over its labels. Empty if the server has gone."""
        from prometheus_client.parser import text_string_to_metric_families

        try:
            text = (await self._http.get("/metrics", timeout=_TIMEOUT_S)).raise_for_status().text
        except httpx.HTTPError:
            return {}
        totals: dict[str, float] = {}
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                name = sample.name.partition(":")[2]
                totals[name] = totals.get(name, 0) + sample.value
        return totals


def _merge_stream(route: str, text: str) -> Json:
    """The unstreamed reply that a stream stands for, made without any of the server's code."""
    data = [line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: ")]
    if route == RESPONSES:
        events = [json.loads(line) for line in data]
        reply: Json = events[-1]["response"]
        deltas = [each["delta"] for each in events if each["type"] == "response.output_text.delta"]
        messages = [item for item in reply["output"] if item["type"] == "message"]
        if "".join(deltas) != "".join(p["text"] for item in messages for p in item["content"]):
            raise ValueError("the stream's deltas do not add up to its text")
        return reply
    if data.pop() != "[DONE]":
        raise ValueError("the stream ended without [DONE]")
    reply = {}
    choices: dict[int, Json] = {}
    for chunk in map(json.loads, data):
        for choice in chunk.pop("choices", ()):
            if "delta" in choice:
                choice["message"] = choice.pop("delta")
                # The pieces of one call share its index.
                calls = choice["message"].get("tool_calls", ())
                choice["message"]["tool_calls"] = {call.pop("index"): call for call in calls}
            index = choice.pop("index")
            choices[index] = _concatenate(choices.get(index), choice)
        reply |= {key: value for key, value in chunk.items() if value is not None}
    for choice in choices.values():
        if message := choice.get("message"):
            message["tool_calls"] = list(message["tool_calls"].values())
    return reply | {"choices": [choices[index] for index in sorted(choices)]}


def _concatenate(before: Any, after: Any) -> Any:
    if before is None or after is None:
        return after if before is None else before
    if isinstance(before, dict):
        return {key: _concatenate(before.get(key), after.get(key)) for key in before | after}
    return before + after


def _comparable(reply: Json) -> Any:
    kept = {key: reply.get(key) for key in _COMPARED_KEYS}
    kept["usage"] = {key: (reply.get("usage") or {}).get(key) for key in _USAGE_KEYS}
    if exported := reply.get("kv_transfer_params"):
        file = Path(exported["hidden_states_path"])
        kept["hidden_states"] = hashlib.sha256(file.read_bytes()).hexdigest()
        file.unlink()
        Path(f"{file}.lock").unlink()
    return _prune(kept)


def _prune(value: Any) -> Any:
    """Drop ids, and the empty fields that streams and whole replies spell differently."""
    if isinstance(value, list):
        return [_prune(item) for item in value]
    if isinstance(value, dict):
        fields = ((key, _prune(item)) for key, item in value.items() if key not in _ID_KEYS)
        return {key: item for key, item in fields if item not in (None, "", [], {})}
    return value
