"""A response as it arrived, and the JSON objects in it, whether or not it was a stream.

Reading only stamps bytes with the time. Parsing waits for the end, so that a client which shares
the server's cores takes little from it.
"""

import codecs
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from skipstone.client.errors import APIError, InvalidResponseError

Json: TypeAlias = dict[str, Any]

_MAX_QUOTED_CHARS = 4000


@dataclass
class RawResponse:
    """A response's bytes, in the pieces that arrived. Times are from `time.perf_counter`."""

    sent_at: float
    status: int = 0
    retry_after: str = ""
    pieces: list[tuple[float, bytes]] = field(default_factory=list)


@dataclass(frozen=True)
class ParsedBody:
    objects: list[tuple[float, Json]]  # Each with the time at which its last byte arrived.
    streamed: bool
    complete: bool  # False for a stream without `[DONE]`, which some servers never send.


def read_body(raw: RawResponse) -> ParsedBody:
    """Parse a response. An error in its HTTP status or in one of its events is raised."""
    whole = b"".join(piece for _, piece in raw.pieces).removeprefix(codecs.BOM_UTF8).strip()
    if not 200 <= raw.status < 300:
        raise _http_error(raw, whole)
    # Judge by the content, since servers mislabel streams, and some do not stream when asked to.
    if whole.startswith(b"{"):
        return ParsedBody([(raw.pieces[-1][0], _parse(whole))], streamed=False, complete=True)
    objects: list[tuple[float, Json]] = []
    for arrived_at, data in _sse_data(raw.pieces):
        if data == b"[DONE]":
            return ParsedBody(objects, streamed=True, complete=True)
        objects.append((arrived_at, _parse(data)))
    if not objects and not whole.startswith((b":", b"data:", b"event:")):
        raise not_openai(whole)
    return ParsedBody(objects, streamed=True, complete=False)


def not_openai(what: object) -> InvalidResponseError:
    return InvalidResponseError(
        f"The server sent a reply that is not OpenAI's: {what!r:.200}. Check the URL."
    )


def _sse_data(pieces: list[tuple[float, bytes]]) -> Iterator[tuple[float, bytes]]:
    """Each event's data. Servers put one value on a line, and not all leave a blank one after."""
    unfinished: list[bytes] = []
    for arrived_at, piece in pieces:
        *ends, rest = piece.replace(b"\r", b"\n").split(b"\n")
        for end in ends:
            line, unfinished = b"".join([*unfinished, end]).removeprefix(codecs.BOM_UTF8), []
            if line.startswith(b"data:") and (data := line[5:].strip()):
                yield arrived_at, data
        unfinished.append(rest)


def _parse(data: bytes) -> Json:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise not_openai(data)
    if error := value.get("error"):
        details = error if isinstance(error, dict) else {}
        status = details.get("code")
        if type(status) is not int:
            status = 400 if details.get("type") == "invalid_request_error" else 500
        raise APIError(f"The server failed after it began to answer: {_error_text(value)}", status)
    return value


def _http_error(raw: RawResponse, body: bytes) -> APIError | InvalidResponseError:
    try:
        text = _error_text(json.loads(body))
    except (ValueError, RecursionError):
        text = _error_text(body.decode(errors="replace"))
    message = f"The server answered with HTTP status {raw.status}: {text or '(no text)'}"
    if 300 <= raw.status < 400:  # Following it could hand the key to another host.
        return InvalidResponseError(f"{message} Redirects are not followed, so give the final URL.")
    seconds = raw.retry_after
    return APIError(message, raw.status, float(seconds) if seconds.isdecimal() else None)


def _error_text(value: object) -> str:
    """The words of an error, from where OpenAI, transformers and older vLLM put them."""
    while isinstance(value, dict):
        inner = value.get("error") or value.get("message") or value.get("detail")
        if not inner:
            break
        value = inner
    return str(value)[-_MAX_QUOTED_CHARS:]
