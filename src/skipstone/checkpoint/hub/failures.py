"""The cause and the remedy for whatever the Hub's client raises."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from huggingface_hub import constants, errors

from skipstone.checkpoint.hub.cache import hub_cache
from skipstone.checkpoint.hub.names import MAIN, HubName
from skipstone.errors import ModelError, SkipstoneError

_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"
_KEPT = "the files that have arrived are kept"
_MAX_REASON_CHARS = 400
# The library for Xet downloads gives a status only as text.
_STATUS_IN_TEXT = re.compile(
    r"\b([45]\d\d) (?:Unauthorized|Forbidden|Too Many|Internal|Bad G|Serv)"
)


@contextmanager
def translate_errors(name: HubName) -> Iterator[None]:
    try:
        yield
    except SkipstoneError:
        raise
    except Exception as error:
        raise ModelError(_explain(_causes(error), name)) from error


def _causes(error: BaseException) -> list[BaseException]:
    """The client reports many of the Hub's answers as a missing file, with the answer as cause."""
    chain = [error]
    while (cause := chain[-1].__cause__) and cause not in chain:
        chain.append(cause)
    return chain


def _explain(causes: list[BaseException], name: HubName) -> str:
    repo, cache = name.repo, hub_cache()
    for error in causes:
        if isinstance(error, errors.HfHubHTTPError):
            return _explain_answer(error, name)
        if isinstance(error, errors.HFValidationError):
            return _not_found(repo)
        if isinstance(error, errors.OfflineModeIsEnabled):
            return (
                f"{name} is not a folder here, and HF_HUB_OFFLINE is set, so the Hub cannot be "
                f"asked for it. Unset that to download or update the model in {cache}."
            )
    text = " ".join(map(str, causes))
    codes = {error.errno for error in causes if isinstance(error, OSError)}
    detail = _plain(str(causes[0] if len(causes) == 1 else causes[1]) or type(causes[0]).__name__)
    if codes & {errno.ENOSPC, errno.EDQUOT} or "No space left" in text:
        return (
            f"The disk of {cache} filled up while downloading {repo}. Free some space, or set "
            "HF_HOME to a folder on another disk."
        )
    if codes & {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST}:
        return f"Cannot write {repo} to {cache} ({detail}). Set HF_HOME to a writable folder."
    if status := _STATUS_IN_TEXT.search(text):
        return _explain_status(int(status[1]), repo, reason="", wait=None)
    remedy = "Check the connection"
    if "CERTIFICATE_VERIFY_FAILED" in text:
        remedy = "If a proxy signs your traffic, set SSL_CERT_FILE to its certificate,"
    elif any(type(error).__name__ == "ProxyError" for error in causes):
        remedy = "Check the proxy that HTTPS_PROXY names"
    elif constants.ENDPOINT != "https://huggingface.co":
        remedy = "Check the connection and HF_ENDPOINT,"
    return (
        f"{repo} is not a folder here, and downloading it failed ({detail}). {remedy} and start "
        f"again: {_KEPT}."
    )


def _explain_answer(error: Any, name: HubName) -> str:
    repo, response = name.repo, error.response
    status, said = response.status_code, _plain(error.server_message or "")
    reason = f' It says: "{said}".' if said else ""
    sent_token = "authorization" in response.request.headers
    if isinstance(error, errors.GatedRepoError):
        remedy = f"then {_LOG_IN}."
        if sent_token:
            remedy = "with the account whose token this is (`hf auth whoami` shows it)."
        return (
            f"{repo} is gated, and the Hub answered {status}.{reason} Ask for access on its page "
            f"on the Hub, {remedy}"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        revision = name.revision or MAIN
        return f"{repo} has no revision {revision!r}. Name a branch, a tag or a commit."
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return f"{repo} lacks a file that it needs ({response.url}). Use another revision."
    if isinstance(error, errors.DisabledRepoError) or status in (410, 451):
        return f"The Hub no longer offers {repo} ({status}).{reason} Choose another model."
    # So as not to reveal private models, the Hub answers 401 for any that a stranger cannot see.
    if status == 404 or (status == 401 and not sent_token):
        return _not_found(repo)
    reset = re.search(r"\bt=(\d+)", response.headers.get("RateLimit", ""))
    wait = response.headers.get("Retry-After") or (reset and reset[1])
    return _explain_status(status, repo, reason, wait)


def _explain_status(status: int, repo: str, reason: str, wait: str | None) -> str:
    if status == 401:
        return (
            f"The Hub refused your token for {repo} (401).{reason} Run `hf auth login` again, or "
            "correct HF_TOKEN, which comes first if it is set. A public model needs no token."
        )
    if status == 403:
        return (
            f"The Hub denied access to {repo} (403).{reason} If the model is gated or private, "
            f"{_LOG_IN}, with a token that may read it: a fine-grained one needs that permission."
        )
    if status == 429:
        when = f"in {wait} seconds" if wait and re.fullmatch("[0-9]{1,6}", wait) else "later"
        return (
            f"The Hub is limiting your requests (429).{reason} Start again {when}; {_KEPT}. For a "
            f"higher limit, {_LOG_IN}."
        )
    if status >= 500:
        return (
            f"The Hub failed to serve {repo} ({status}).{reason} The fault is on its side, so "
            f"start again later; {_KEPT}."
        )
    return (
        f"The request for {repo} was refused ({status}).{reason} Check the name, and HF_ENDPOINT "
        "and any proxy if you use them."
    )


def _not_found(repo: str) -> str:
    return (
        f"{repo} is neither a folder here nor a model on the Hugging Face Hub. Check the "
        f"spelling; if the model is private, {_LOG_IN}."
    )


def _plain(text: str) -> str:
    """One short line that cannot steer a terminal, and shows no token."""
    line = re.sub(r"hf_[A-Za-z0-9]{16,}", "hf_...", " ".join(text.split()))[:_MAX_REASON_CHARS]
    return "".join(char if char.isprintable() else "?" for char in line).rstrip(".")
