"""One retry policy, for the client and for its users' own functions."""

import asyncio
import functools
import inspect
import logging
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

from skipstone.client.errors import APIError, InvalidResponseError
from skipstone.errors import ConfigError, RequestError

logger = logging.getLogger(__name__)

T = TypeVar("T")

MAX_RETRIES = 3
_MAX_WAIT_S = 60.0
_RETRYABLE_4XX = (408, 429)  # Request Timeout and Too Many Requests.


def with_retries(function: Callable[..., T]) -> Callable[..., T]:
    """Give a sync or async function a `max_retries` keyword, 3 by default.

    A failed call is repeated after 2, 4, 8... seconds, and the last error is raised. An
    `InvalidResponseError` is raised at once, as is an HTTP client error other than 408 and 429.
    """

    @functools.wraps(function)
    def call(*args: Any, max_retries: int = MAX_RETRIES, **kwargs: Any) -> Any:
        _check_max_retries(max_retries)
        failures = 0
        while True:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                if (wait_s := _wait_s(error, failures, max_retries)) is None:
                    raise
            failures += 1
            time.sleep(wait_s)

    @functools.wraps(function)
    async def acall(*args: Any, max_retries: int = MAX_RETRIES, **kwargs: Any) -> Any:
        _check_max_retries(max_retries)
        failures = 0
        while True:
            try:
                return await cast(Any, function(*args, **kwargs))
            except Exception as error:
                if (wait_s := _wait_s(error, failures, max_retries)) is None:
                    raise
            failures += 1
            await asyncio.sleep(wait_s)

    is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
    return cast(Callable[..., T], acall if is_async else call)


def _check_max_retries(max_retries: object) -> None:
    if type(max_retries) is not int or max_retries < 0:
        raise ConfigError(f"`max_retries` must be a whole number from 0, not {max_retries!r}.")


def _wait_s(error: Exception, earlier_failures: int, max_retries: int) -> float | None:
    """How long to wait before the next attempt, or None if there is to be none."""
    if earlier_failures >= max_retries or _is_final(error):
        return None
    asked_s = error.retry_after_s if isinstance(error, APIError) else None
    wait_s = float(min(max(2 << earlier_failures, asked_s or 0), _MAX_WAIT_S))
    attempt, attempts = earlier_failures + 1, max_retries + 1
    logger.warning(
        "Attempt %d of %d failed: %r. Retrying in %g s.", attempt, attempts, error, wait_s
    )
    return wait_s


def _is_final(error: Exception) -> bool:
    if isinstance(error, InvalidResponseError | RequestError | ConfigError):
        return True
    # The status, as in this client and openai; in httpx and requests; in urllib and aiohttp.
    status = (
        getattr(error, "status_code", None)
        or getattr(getattr(error, "response", None), "status_code", None)
        or getattr(error, "status", None)
    )
    return isinstance(status, int) and 400 <= status < 500 and status not in _RETRYABLE_4XX
