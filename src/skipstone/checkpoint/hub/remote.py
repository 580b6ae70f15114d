"""One commit of a repository on the Hub: what it holds, and parts of its files."""

import io
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple, Self

from huggingface_hub import HfApi, hf_hub_url
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
)

from skipstone.checkpoint.hub.cache import COMMIT, repo_folder
from skipstone.checkpoint.hub.failures import translate_errors
from skipstone.checkpoint.hub.names import MAIN, HubName

_TIMEOUT_S = 60
_RETRIES = 2
_PARTIAL_CONTENT = 206
_SMALLEST_READ = 2**16  # It holds most safetensors headers, so that they take one request.


class RemoteFile(NamedTuple):
    size: int
    blob: str  # The hash that names it in the cache.


@dataclass(frozen=True)
class Repository:
    name: HubName
    commit: str  # It pins every file, even if the branch moves during a download.
    files: dict[str, RemoteFile]

    @classmethod
    def look_up(cls, name: HubName) -> Self:
        with translate_errors(name):
            # The other calls retry for half a minute. This one reports having no network at once.
            api, revision = HfApi(), name.revision or MAIN
            commit = api.model_info(name.repo, revision=revision, timeout=_TIMEOUT_S).sha
            if not (commit and COMMIT.fullmatch(commit)):
                raise ValueError("the answer names no commit")
            listing = api.list_repo_tree(name.repo, revision=commit, recursive=True)
            files = {
                entry.path: RemoteFile(entry.size, entry.lfs.sha256 if entry.lfs else entry.blob_id)
                for entry in listing
                if isinstance(entry, RepoFile) and _stays_inside(entry.path)
            }
        return cls(name, commit, files)

    @property
    def snapshot(self) -> Path:
        return repo_folder(self.name.repo) / "snapshots" / self.commit

    def missing_bytes(self, paths: list[str]) -> int:
        """What a download of these has to transfer. Another commit may have left the same blob."""
        blobs = repo_folder(self.name.repo) / "blobs"
        absent = {self.files[path] for path in paths if not (self.snapshot / path).is_file()}
        return sum(size for size, blob in absent if not (blobs / blob).is_file())

    def open(self, path: str) -> BinaryIO:
        """A stream that requests only the parts that are read, or the cache's copy of the file."""
        if (cached := self.snapshot / path).is_file():
            return cached.open("rb")
        return io.BufferedReader(_RangeReader(self, path), _SMALLEST_READ)


class _RangeReader(io.RawIOBase):
    """Reads from the start of a file, with one request for each read.

    A mirror or a proxy may ignore or refuse ranges. One answer then serves every read, and is
    dropped unfinished when the stream closes.
    """

    def __init__(self, repository: Repository, path: str) -> None:
        self._name, self._size = repository.name, repository.files[path].size
        self._url = hf_hub_url(repository.name.repo, path, revision=repository.commit)
        self._position = 0
        self._answer = ExitStack()  # Closes the answer that `_chunks` come from.
        self._chunks: Iterator[bytes] = iter(())
        self._unread = b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._size - self._position)
        if count <= 0:
            return 0
        with translate_errors(self._name):
            data = self._unread or next(self._chunks, b"") or self._request(count)
        data, self._unread = data[:count], data[count:]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._answer.close()
        super().close()

    def _request(self, count: int) -> bytes:
        """The first chunk of an answer that holds the next `count` bytes."""
        status = None
        with suppress(Exception):  # Any cause but the range shows again, below.
            status = self._get({"Range": f"bytes={self._position}-{self._position + count - 1}"})
        skip = 0 if (status or self._get({})) == _PARTIAL_CONTENT else self._position
        for chunk in self._chunks:
            if len(chunk) > skip:
                return chunk[skip:]
            skip -= len(chunk)
        raise ConnectionError("a file ended before the size that the Hub lists for it")

    def _get(self, headers: dict[str, str]) -> int:
        self._answer.close()
        headers = build_hf_headers() | {"Accept-Encoding": "identity"} | headers
        response = self._answer.enter_context(
            http_stream_backoff(
                "GET", self._url, headers=headers, max_retries=_RETRIES, timeout=_TIMEOUT_S
            )
        )
        hf_raise_for_status(response)
        self._chunks = response.iter_bytes()
        return response.status_code


def _stays_inside(path: str) -> bool:
    parts = PurePosixPath(path).parts
    return path.isprintable() and "\\" not in path and not {"/", ".."} & set(parts)
