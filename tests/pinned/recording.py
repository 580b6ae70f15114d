"""Adds the digests of new cases to a pinned file."""

import json
import os
import tempfile
from pathlib import Path


def record_new_cases(file, cases, digest):
    """`digest` takes a case and a folder for its model. No entry is ever replaced."""
    pinned = json.loads(file.read_text()) if file.exists() else {}
    with tempfile.TemporaryDirectory() as root:
        os.environ["SKIPSTONE_CACHE"] = str(Path(root) / "cache")
        for case in cases:
            if case not in pinned:
                pinned[case] = digest(case, Path(root) / case)
                print(f"Recorded {case}")
    file.write_text(json.dumps(pinned, indent=1, sort_keys=True) + "\n")
