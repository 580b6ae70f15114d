"""One commit of a repository on the Hub: what it holds, and parts of its files."""

import io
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
    def __init__(self, repository: Repository, path: str) -> None:
        self._name, self._size = repository.name, repository.files[path].size
        self._url = hf_hub_url(repository.name.repo, path, revision=repository.commit)
        self._position = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        start, stop = self._position, min(self._position + len(buffer), self._size)
        if start >= stop:
            return 0
        headers = build_hf_headers()
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with (
            translate_errors(self._name),
            http_stream_backoff(
                "GET", self._url, headers=headers, max_retries=_RETRIES, timeout=_TIMEOUT_S
            ) as response,
        ):
            hf_raise_for_status(response)
            skip = 0 if response.status_code == 206 else start  # A mirror may ignore the range.
            data = bytearray()
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) > skip + stop - start:
                    break
            if len(data) < skip + stop - start:
                raise ConnectionError("a file ended before the size that the Hub lists for it")
        buffer[: stop - start] = data[skip : skip + stop - start]
        self._position = stop
        return stop - start


def _stays_inside(path: str) -> bool:
    parts = PurePosixPath(path).parts
    return path.isprintable() and "\\" not in path and not {"/", ".."} & set(parts)
