"""The sync and async clients. They differ only in how they wait."""

import asyncio
import contextlib
import json
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self, cast

import httpx

from skipstone.client.errors import APIError, AttemptTimeoutError
from skipstone.client.response import Json, ParsedBody, RawResponse, not_openai, read_body
from skipstone.client.result import Result, to_result
from skipstone.client.retries import MAX_RETRIES, with_retries
from skipstone.errors import ConfigError, RequestError

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class HttpCall(NamedTuple):
    """One HTTP request, as either client sends it."""

    route: str
    content: bytes | None  # None for a GET.
    # Also gets the time of sending. Its errors may be retried.
    parse: Callable[[ParsedBody, float], Any]
    timeout_s: float | None


class OpenAIClient:
    """`base_url` is a server's root or its `/v1`. Threads may share one client.

    `timeout_s` bounds each attempt as a whole, not each read; None waits for ever.
    """

    def __init__(
        self, base_url: str, api_key: str | None = None, timeout_s: float | None = 600
    ) -> None:
        self._timeout_s = check_timeout(timeout_s)
        self._http = httpx.Client(**_httpx_options(base_url, api_key))

    def complete(
        self,
        payload: Mapping[str, Any],
        stream: bool | None = None,
        *,
        max_retries: int = MAX_RETRIES,
    ) -> Result:
        """Send a chat if `payload` has `messages`, and a completion if it has a `prompt`."""
        call = HttpCall(*_prepare(payload, stream), to_result, self._timeout_s)
        return cast(Result, self._send(call, max_retries=max_retries))

    def models(self, *, max_retries: int = MAX_RETRIES) -> list[str]:
        """The names that the server lists. Its default is usually the first."""
        call = HttpCall("models", None, _model_names, self._timeout_s)
        return cast(list[str], self._send(call, max_retries=max_retries))

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @with_retries
    def _send(self, call: HttpCall) -> Any:
        route, content, parse, timeout_s = call
        method = "GET" if content is None else "POST"
        with (
            _record(self._http.base_url, timeout_s) as raw,
            self._http.stream(method, route, content=content, timeout=timeout_s) as response,
            _deadline(response, timeout_s and raw.sent_at + timeout_s),
        ):
            _record_headers(raw, response)
            for piece in response.iter_bytes():
                raw.pieces.append((time.perf_counter(), piece))
        return parse(read_body(raw), raw.sent_at)


class AsyncOpenAIClient:
    """`OpenAIClient` for one event loop. Cancelling a call hangs up on the server."""

    def __init__(
        self, base_url: str, api_key: str | None = None, timeout_s: float | None = 600
    ) -> None:
        self._timeout_s = check_timeout(timeout_s)
        self._http = httpx.AsyncClient(**_httpx_options(base_url, api_key))

    async def complete(
        self,
        payload: Mapping[str, Any],
        stream: bool | None = None,
        *,
        max_retries: int = MAX_RETRIES,
    ) -> Result:
        """Send a chat if `payload` has `messages`, and a completion if it has a `prompt`."""
        call = HttpCall(*_prepare(payload, stream), to_result, self._timeout_s)
        return cast(Result, await self._send(call, max_retries=max_retries))

    async def models(self, *, max_retries: int = MAX_RETRIES) -> list[str]:
        """The names that the server lists. Its default is usually the first."""
        call = HttpCall("models", None, _model_names, self._timeout_s)
        return cast(list[str], await self._send(call, max_retries=max_retries))

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @with_retries
    async def _send(self, call: HttpCall) -> Any:
        route, content, parse, timeout_s = call
        method = "GET" if content is None else "POST"
        with _record(self._http.base_url, timeout_s) as raw:
            async with (
                asyncio.timeout(timeout_s),
                self._http.stream(method, route, content=content, timeout=None) as response,
            ):
                _record_headers(raw, response)
                async for piece in response.aiter_bytes():
                    raw.pieces.append((time.perf_counter(), piece))
        return parse(read_body(raw), raw.sent_at)


def check_timeout(timeout_s: object) -> float | None:
    if timeout_s is None or timeout_s == float("inf"):
        return None
    if isinstance(timeout_s, int | float) and 0 < timeout_s < threading.TIMEOUT_MAX:
        return timeout_s
    raise ConfigError(f"The timeout must be a number of seconds above 0, not {timeout_s!r}.")


def encode(payload: Mapping[str, Any]) -> bytes:
    try:
        return json.dumps(payload, allow_nan=False).encode()
    except (TypeError, ValueError) as error:
        raise RequestError(f"The payload cannot be sent as JSON: {error}.") from None


def _httpx_options(base_url: str, api_key: str | None) -> Json:
    try:
        url = httpx.URL(base_url)
        valid = url.scheme in ("http", "https") and bool(url.host) and (url.port or 0) < 65536
    except (httpx.InvalidURL, TypeError, ValueError):
        valid = False
    if not valid:
        raise ConfigError(
            f"{base_url!r} is not a server's URL. Give one like http://127.0.0.1:8000."
        )
    if url.userinfo or url.query or url.fragment:  # Messages and reports quote the URL.
        raise ConfigError("The URL must end with its path, and hold no password. Use `api_key`.")
    headers = {"content-type": "application/json", "accept-encoding": "identity"}
    if api_key is not None:
        key = api_key.strip() if isinstance(api_key, str) else "\0"
        if not (key.isascii() and key.isprintable()):
            raise ConfigError("The API key must be one line of ASCII text. Copy it again.")
        headers |= {"authorization": f"Bearer {key}"} if key else {}
    return {
        "base_url": url.copy_with(path=url.path.rstrip("/") or "/v1"),
        "headers": headers,
        # A request that waited for a connection would be timed as a slow server.
        "limits": httpx.Limits(max_connections=None, keepalive_expiry=2),
        "trust_env": url.host not in _LOOPBACK,  # A proxy's loopback is not this machine's.
    }


def _prepare(payload: Mapping[str, Any], stream: bool | None) -> tuple[str, bytes]:
    if not isinstance(payload, Mapping) or ("messages" in payload) == ("prompt" in payload):
        raise RequestError("The payload must be a mapping with either `messages` or `prompt`.")
    prompt = payload.get("prompt")
    batched = (
        isinstance(prompt, list | tuple) and len(prompt) > 1 and not isinstance(prompt[0], int)
    )
    if batched or payload.get("n") not in (None, 1):
        raise RequestError(
            "A result holds one choice. Make a call for each.", "prompt" if batched else "n"
        )
    body = {**payload, "stream": bool(payload.get("stream") if stream is None else stream)}
    options = body.pop("stream_options", None)  # OpenAI refuses them outside a stream.
    if body["stream"]:
        body["stream_options"] = {"include_usage": True} if options is None else options
    return "chat/completions" if "messages" in body else "completions", encode(body)


def _model_names(body: ParsedBody, _sent_at: float) -> list[str]:
    try:
        return [str(entry["id"]) for entry in body.objects[0][1]["data"]]
    except (LookupError, TypeError):
        raise not_openai([value for _, value in body.objects[:1]]) from None


def _record_headers(raw: RawResponse, response: httpx.Response) -> None:
    raw.status = response.status_code
    raw.retry_after = response.headers.get("retry-after", "")


@contextlib.contextmanager
def _record(url: httpx.URL, timeout_s: float | None) -> Iterator[RawResponse]:
    try:
        yield RawResponse(time.perf_counter())
    except (TimeoutError, httpx.TimeoutException) as error:
        raise AttemptTimeoutError.after(timeout_s) from error
    except httpx.RequestError as error:
        raise APIError(
            f"The connection to {url} failed ({str(error) or type(error).__name__}). Check that "
            "the server is running."
        ) from error


@contextlib.contextmanager
def _deadline(response: httpx.Response, at: float | None) -> Iterator[None]:
    """Hang up at time `at`. httpx times each read alone, so a trickling server never times out."""
    if at is None:
        yield
        return
    connection = response.extensions["network_stream"].get_extra_info("socket")
    expired = threading.Event()

    def hang_up() -> None:
        expired.set()
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)

    timer = threading.Timer(at - time.perf_counter(), hang_up)
    timer.daemon = True
    timer.start()
    try:
        yield
    except httpx.RequestError:
        if not expired.is_set():
            raise
    finally:
        timer.cancel()
    if expired.is_set():
        raise TimeoutError
