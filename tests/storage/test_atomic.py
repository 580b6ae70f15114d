"""`atomic_path` leaves the old contents or the new, wherever the writer stops."""

import errno
import os
import subprocess
import sys

import pytest

from skipstone.storage.atomic import PARTIAL, atomic_path

KILLED_WHILE_WRITING = """
import os, pathlib, signal, sys
from skipstone.storage.atomic import atomic_path

with atomic_path(pathlib.Path(sys.argv[1])) as partial:
    partial.write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def write_file(path):
    path.write_text("new")


def write_folder(path):
    (path / "inner").mkdir(parents=True)
    write_file(path / "inner" / "file")


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {file.relative_to(folder).as_posix(): file.read_text() for file in files}


def test_the_old_file_stays_until_the_block_ends(tmp_path):
    target = tmp_path / "target"
    target.write_text("old")
    with atomic_path(target) as partial:
        write_file(partial)
        assert target.read_text() == "old"
    assert contents(tmp_path) == {"target": "new"}


def test_every_file_and_folder_is_synced_before_the_rename(tmp_path, monkeypatch):
    target, synced = tmp_path / "target", set()

    def note(descriptor):
        assert not target.exists()
        synced.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", note)
    with atomic_path(target, tmp_path / "own") as partial:
        write_folder(partial)
    assert contents(tmp_path) == {"target/inner/file": "new"}
    assert synced == {path.stat().st_ino for path in tmp_path.rglob("*")}


@pytest.mark.parametrize("write", [write_file, write_folder, lambda _: None])
@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_block_that_raises_changes_nothing(tmp_path, write, error):
    (tmp_path / "target").write_text("old")

    def fail():
        with atomic_path(tmp_path / "target") as partial:
            write(partial)
            raise error

    with pytest.raises(error):
        fail()
    assert [path.name for path in tmp_path.iterdir()] == ["target"]
    assert contents(tmp_path) == {"target": "old"}


@pytest.mark.parametrize("write", [write_file, write_folder])
def test_a_disk_that_is_found_full_at_the_sync_leaves_nothing(tmp_path, monkeypatch, write):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"), atomic_path(tmp_path / "target") as partial:
        write(partial)
    assert not list(tmp_path.iterdir())


def test_a_folder_with_contents_is_never_replaced(tmp_path):
    (tmp_path / "target").mkdir()
    (tmp_path / "target" / "file").write_text("old")
    with pytest.raises(OSError, match="target"), atomic_path(tmp_path / "target") as partial:
        write_folder(partial)
    assert contents(tmp_path) == {"target/file": "old"}


def test_the_next_writer_overwrites_what_a_killed_one_left(tmp_path):
    target = tmp_path / "target"
    target.write_text("old")
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, target]).returncode == -9
    assert contents(tmp_path) == {"target": "old", f"target{PARTIAL}": "half"}
    with atomic_path(target) as partial:
        write_file(partial)
    assert contents(tmp_path) == {"target": "new"}
