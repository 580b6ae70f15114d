"""A job's hidden states: exported files, under speculators' names, `hs_ROW.safetensors`."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from skipstone.batch.job import BatchJob
from skipstone.errors import ConfigError
from skipstone.export.file import ExportError
from skipstone.export.folder import ExportFolder
from skipstone.frontend.export import Exporter

_NO_BUDGET_BYTES = 2**62
_HINT = "Name another folder with --hidden-states-dir."


class HiddenStatesFolder:
    """Files are written in a staging folder and then moved, so a kill leaves no stray file."""

    def __init__(self, job: BatchJob) -> None:
        assert job.hidden_states_dir is not None
        self.folder = Path(job.hidden_states_dir)
        self._staging = self.folder / f".batch-{job.digest}"
        self._layers = job.hidden_states_layers

    @contextmanager
    def claim(self, *, resuming: bool) -> Iterator[None]:
        """Lock the folder while the job runs. The staging folder marks the files as this job's."""
        ExportFolder(self.folder, _NO_BUDGET_BYTES)
        with _locked(self.folder):
            staged = set(self.folder.glob(".batch-*"))
            has_files = any(self.folder.glob("hs_*.safetensors"))
            if has_files and (staged - {self._staging} or not (staged or resuming)):
                raise ConfigError(f"{self.folder} holds the hidden states of another job. {_HINT}")
            # Those jobs saved nothing, and must not take this one's files for their own.
            for staging in staged - {self._staging}:
                shutil.rmtree(staging, ignore_errors=True)
            ExportFolder(self._staging, _NO_BUDGET_BYTES)
            yield
            shutil.rmtree(self._staging, ignore_errors=True)

    @property
    def writable(self) -> bool:
        return os.access(self._staging, os.W_OK)

    def exporter(self) -> Exporter:
        if not self._staging.is_dir():
            raise ConfigError(
                f"A worker does not see the job's {self.folder}. Give --hidden-states-dir a folder "
                "that all nodes share."
            )
        return Exporter(ExportFolder(self._staging, _NO_BUDGET_BYTES), self._layers)

    def keep(self, staged: str, number: int) -> str:
        kept = self.folder / f"hs_{number}.safetensors"
        try:
            Path(staged).replace(kept)
            Path(f"{staged}.lock").unlink()
        except OSError as error:
            raise ExportError(f"Cannot save {kept}: {error.strerror}. Check the folder.") from error
        return str(kept)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The lock dies with its process."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"Another job is saving hidden states in {folder}. {_HINT}") from None
        except OSError:
            pass  # Some shared file systems cannot lock a folder.
        yield
    finally:
        os.close(descriptor)
