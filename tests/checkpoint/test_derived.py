"""Folders in the cache that stand for a user's file."""

import os
import time

import pytest

from skipstone.checkpoint.derived import derive_folder, derived_folders, display_name, read_marker
from skipstone.errors import ConfigError, ModelError


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("SKIPSTONE_CACHE", str(tmp_path / "cache"))
    (file := tmp_path / "my model.bin").write_text("one")
    return file


def derive(file, version=1, **settings):
    def write(folder):
        (folder / "config.json").write_text(f"{file.read_text()} {version} {settings}")

    return derive_folder("test", version, str(file), [file], write, settings)


def never(folder):
    raise ModelError("It was written again.")


def test_it_is_written_once_and_names_the_users_file(file):
    folder = derive(file)
    assert derive_folder("test", 1, str(file), [file], never) == folder
    assert read_marker(folder).inputs == [file]
    assert (display_name(folder), display_name(file.parent)) == (str(file), str(file.parent))


def test_any_change_rebuilds_it_in_place(file):
    config = derive(file) / "config.json"
    stat = file.stat()
    file.write_text("two")
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert derive(file) == config.parent
    assert config.read_text() == "two 1 {}"
    derive(file, 2)
    assert config.read_text() == "two 2 {}"
    derive(file, 2, a=1)
    assert config.read_text() == "two 2 {'a': 1}"


def test_a_failure_leaves_nothing(file):
    with pytest.raises(ModelError, match="written again"):
        derive_folder("test", 1, "name", [file], never)
    assert [path.name for path in (file.parent / "cache/derived").glob("*/")] == []


def test_only_a_long_unread_folder_of_a_missing_file_is_removed(file):
    files = {name: file.with_name(name) for name in ("old and gone", "old", "gone")}
    folders = {}
    for name, path in files.items():
        path.touch()
        folders[name] = derive(path)
    for name, path in files.items():
        if "old" in name:
            os.utime(folders[name] / "config.json", (time.time() - 8 * 24 * 3600,) * 2)
        if "gone" in name:
            path.unlink()
    new = derive(file)
    assert {folder for folder, _ in derived_folders()} == {new, folders["old"], folders["gone"]}


def test_errors_name_the_cause(file, monkeypatch):
    with pytest.raises(ModelError, match=r"Cannot read .*absent: No such file"):
        derive(file.with_name("absent"))
    monkeypatch.setenv("SKIPSTONE_CACHE", str(file))
    with pytest.raises(ConfigError, match="set SKIPSTONE_CACHE"):
        derive(file)
