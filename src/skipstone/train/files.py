"""Writing a training run's files."""

from pathlib import Path

from skipstone.errors import ConfigError
from skipstone.storage.atomic import atomic_path


def write_atomic(file: Path, content: bytes) -> None:
    try:
        with atomic_path(file) as partial:
            partial.write_bytes(content)
    except OSError as error:
        raise ConfigError(
            f"Cannot write {file} ({error.strerror}). Make room or mend the folder, and run the "
            "same command to go on."
        ) from error
