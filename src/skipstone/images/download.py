"""Downloads an image from one of the hosts that the operator has named."""

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import httpx

from skipstone.images.limits import ImageError, check_file_size

MAX_REDIRECTS = 5
TIMEOUT_S = 10.0  # For one image, from the first connection to the last byte.

_DEFAULT_PORTS = {"http": 80, "https": 443}
# A compressed reply could unpack to any size, and some hosts refuse a library's own agent name.
_HEADERS = {"Accept": "image/*", "Accept-Encoding": "identity", "User-Agent": "skipstone"}


def download(url: str, allowed: Sequence[str], deadline: float) -> bytes:
    """`allowed` are hosts, each perhaps with a port. A refused host is not even looked up."""
    try:
        target = _checked(httpx.URL(url), allowed, "is")
        # Only a task can be stopped at a deadline, whatever it waits for. It gets a thread, as the
        # caller's may be running an event loop.
        with ThreadPoolExecutor(1, "skipstone-download") as thread:
            timeout_s = min(TIMEOUT_S, deadline - time.monotonic())
            return thread.submit(asyncio.run, _get(target, allowed, timeout_s)).result()
    except (httpx.InvalidURL, UnicodeError):
        raise ImageError("is not a valid URL, or redirects to none. Correct it.") from None
    except TimeoutError:
        raise ImageError("took too long to download. Send it as a `data:` URL.") from None
    except httpx.HTTPError as error:  # Its message may quote the URL, which may hold a secret.
        raise ImageError(
            f"cannot be downloaded ({type(error).__name__}). Check the URL, or send a `data:` URL."
        ) from None


def _checked(url: httpx.URL, allowed: Sequence[str], verb: str) -> httpx.URL:
    if url.scheme not in _DEFAULT_PORTS or not url.host or not 0 <= (url.port or 0) < 2**16:
        raise httpx.InvalidURL("")
    port = _DEFAULT_PORTS[url.scheme] if url.port is None else url.port
    host = f"[{url.host}]" if ":" in url.host else url.host
    # An international name has a second spelling, in ASCII.
    spellings = {host, host.replace(url.host, url.raw_host.decode("ascii"))}
    spellings |= {f"{name}:{port}" for name in spellings}
    if spellings.isdisjoint(name.lower() for name in allowed):
        named = host[:100] if url.port is None else f"{host[:100]}:{port}"
        raise ImageError(
            f"{verb} a URL on {named!a}, which is not an allowed host for images. Send a "
            "`data:` URL, or name the host in --allowed-media-domains (`allowed_media_domains`)."
        )
    return url


async def _get(url: httpx.URL, allowed: Sequence[str], timeout_s: float) -> bytes:
    async with asyncio.timeout(timeout_s), httpx.AsyncClient(timeout=None) as client:
        for _ in range(MAX_REDIRECTS + 1):
            async with client.stream("GET", url, headers=_HEADERS) as response:
                if response.next_request is None:
                    return await _body(response)
                url = _checked(response.next_request.url, allowed, "redirects to")
    raise ImageError(f"redirects more than {MAX_REDIRECTS} times. Send the image's own URL.")


async def _body(response: httpx.Response) -> bytes:
    if response.status_code != httpx.codes.OK:
        raise ImageError(
            f"cannot be downloaded: its host answered with the status {response.status_code}. "
            "Check the URL, or send a `data:` URL."
        )
    check_file_size(int(response.headers.get("content-length", 0)))
    data = bytearray()
    async for piece in response.aiter_raw():
        data += piece
        check_file_size(len(data))
    return bytes(data)
