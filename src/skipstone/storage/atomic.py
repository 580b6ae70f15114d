"""Files that are whole or absent, however the process or the machine stops."""

import os
from pathlib import Path

from skipstone.errors import ConfigError

PARTIAL = ".partial"


def write_whole(file: Path, content: bytes) -> None:
    partial = file.with_name(file.name + PARTIAL)
    try:
        with partial.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise ConfigError(
            f"Cannot write {file} ({error.strerror}). Make room or mend the folder, and run the "
            "same command to go on."
        ) from error
