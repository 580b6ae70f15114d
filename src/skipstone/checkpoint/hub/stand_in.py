"""A local stand-in for a model on the Hub, which the usual checks can run on before a download.

It has the model's JSON files. Each safetensors file has its real header and its real length, but is
sparse, so it takes no room and its tensors read as zeros.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from skipstone.checkpoint.hub.cache import hub_cache
from skipstone.checkpoint.hub.failures import translate_errors
from skipstone.checkpoint.hub.remote import Repository
from skipstone.checkpoint.reader import Checkpoint
from skipstone.checkpoint.source import Encoding, TensorSource
from skipstone.errors import ModelError
from skipstone.graph.values import Tensor

_MAX_JSON_BYTES = 100_000_000  # The safetensors library's limit on a header.
_PARALLEL_REQUESTS = 8
_ADVICE_TO_RETRY = re.compile(r"download [a-z ]{2,20} again", re.IGNORECASE)


class StandIn:
    def __init__(self, repository: Repository, folder: Path) -> None:
        self._repository, self.folder = repository, folder

    def add(self, name: str) -> Path:
        """Copy a JSON file."""
        if self._repository.files[name].size > _MAX_JSON_BYTES:
            raise ModelError(f"{self.folder / name} is too large to be a model's {name}.")
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        with self._repository.open(name) as stream:
            (self.folder / name).write_bytes(stream.read())
        return self.folder / name

    def add_headers(self, names: Sequence[str]) -> bool:
        """False if they do not fit, as on a disk that has no sparse files."""
        try:
            with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
                list(pool.map(self._add_header, names))
        except OSError:
            for name in names:
                (self.folder / name).unlink(missing_ok=True)
            return False
        return True

    def _add_header(self, name: str) -> None:
        size, file = self._repository.files[name].size, self.folder / name
        with self._repository.open(name) as stream:
            header = stream.read(8)
            if (length := int.from_bytes(header, "little")) <= min(size, _MAX_JSON_BYTES):
                header += stream.read(length)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(header)
        os.truncate(file, size)


@contextmanager
def stand_in_for(repository: Repository) -> Iterator[StandIn]:
    """An error from inside is reworded to speak of the repository, as nothing has been fetched."""
    with translate_errors(repository.name):
        folder = _scratch_folder()
    try:
        yield StandIn(repository, folder)
    except ModelError as error:
        sentences = re.split(r"(?<=\.) (?=[A-Z])", str(error))
        kept = [each for each in sentences if not _ADVICE_TO_RETRY.search(each)]
        if kept != sentences:
            kept.append("It is so on the Hub, so choose another revision or another model.")
        raise ModelError(" ".join(kept).replace(str(folder), repository.name.repo)) from error
    except BrokenPipeError:  # From printing a verdict.
        raise
    except OSError as error:
        raise ModelError(
            f"Cannot check {repository.name} before its download: {error.strerror} "
            f"({error.filename or folder}). Set TMPDIR to a folder that you may write."
        ) from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _scratch_folder() -> Path:
    try:
        folder = tempfile.mkdtemp(prefix="skipstone-")
    except OSError:  # In a read-only container, only the volume for downloads can be written.
        hub_cache().mkdir(parents=True, exist_ok=True)
        folder = tempfile.mkdtemp(prefix="skipstone-", dir=hub_cache())
    return Path(folder).resolve()


class AssumedCheckpoint(Checkpoint):
    """For a model that has no stand-in. It is assumed to hold what its config implies, in bf16."""

    def __init__(self, name: str, config: dict[str, Any], file_bytes: int, root: Path) -> None:
        """`root` holds whichever of its JSON files have been fetched."""
        self.folder, self.root, self.name, self._file_bytes = Path(name), root, name, file_bytes
        self.config, self.generation_config, self.purpose = config, {}, None
        self.lacks_head = self._refuses_head = False
        self.tensors = _AssumedTensors(self.folder, config)

    @property
    def file_bytes(self) -> int:
        return self._file_bytes


class _AssumedTensors(TensorSource):
    @staticmethod
    def find_files(folder: Path, with_vision: bool = False) -> list[Path]:
        return []

    def has(self, name: str) -> bool:
        return False  # Only optional tensors are asked after.

    def encoding(self, tensor: Tensor) -> Encoding:
        return "bf16"

    def _unknown(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("the weights have not been downloaded")

    shape = read = read_integers = _unknown
