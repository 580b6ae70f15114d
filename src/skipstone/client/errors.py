"""How a call to a server fails."""

from skipstone.errors import SkipstoneError


class InvalidResponseError(SkipstoneError):
    """The server answered, but not as the API says. Asking again would give the same."""


class APIError(SkipstoneError):
    """The server refused, failed, or could not be reached. In the last case there is no status."""

    def __init__(
        self, message: str, status_code: int | None = None, retry_after_s: float | None = None
    ) -> None:
        super().__init__(message)
        self.status_code = status_code
        self.retry_after_s = retry_after_s


class AttemptTimeoutError(APIError, TimeoutError):
    """One attempt ran out of time. Callers catch it as `APIError` or as `TimeoutError`."""

    @classmethod
    def after(cls, timeout_s: float | None) -> "AttemptTimeoutError":
        return cls(
            f"The server did not finish its reply within {timeout_s} s. Raise the timeout, or ask "
            "for fewer tokens."
        )
