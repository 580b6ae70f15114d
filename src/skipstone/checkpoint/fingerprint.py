"""A digest that tells large files apart without reading them whole."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

_SAMPLES, _SAMPLE_BYTES = 16, 4096


def fingerprint(settings: object, files: Iterable[Path], with_mtimes: bool = True) -> str:
    """Of some JSON settings, and of each file's name, size, time and a few of its pages."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for file in files:
        size, mtime = (stat := file.stat()).st_size, with_mtimes and stat.st_mtime_ns
        digest.update(repr((file.name, size, mtime)).encode())
        # A fine-tune has its base's size, and archives and images may fix every file's time.
        with file.open("rb", buffering=0) as stream:
            for index in range(_SAMPLES):
                stream.seek(size * index // _SAMPLES)
                digest.update(stream.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:32]
