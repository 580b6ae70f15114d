"""The folder's files: damage, privacy, the size limit, a full disk and killed writers."""

import errno
import fcntl
import os
import resource
import signal
import subprocess
import sys
import time
from itertools import count

import pytest

from skipstone import ConfigError
from skipstone.cache.disk import format as file_format
from skipstone.cache.disk import writer
from skipstone.cache.disk.folder import SUBFOLDER, PrefixFolder
from tests.cache.disk.fakes import FILE_BYTES, PAGE, cached_after_start, files, prompt, started

PROMPT = prompt(0, 10)


def flip(at):
    return lambda data, _: data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


# Each gives the new contents, from the file's own and another page's.
DAMAGE = {
    "empty": lambda data, _: b"",
    "cut in the header": lambda data, _: data[:20],
    "cut in the data": lambda data, _: data[:-1],
    "longer": lambda data, _: data + b"\0",
    "zeroed by a power cut": lambda data, _: data[:-16] + bytes(16),
    "another page": lambda _, other: other,
    "another page's data": lambda data, other: data[:-16] + other[-16:],
    "magic": flip(0),
    "version": flip(8),
    "name": flip(12),
    "length": flip(51),
    "checksum": flip(52),
    "data": flip(FILE_BYTES - 2),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damaged_files_are_misses_and_are_all_written_again(tmp_path, kind):
    cached_after_start(tmp_path, PROMPT)
    first, *rest = files(tmp_path)
    for file in rest[2:]:
        file.write_bytes(DAMAGE[kind](file.read_bytes(), first.read_bytes()))
    with started(tmp_path) as driver:
        assert driver.cached(PROMPT) == 3 * PAGE
        assert driver.disk.stats.damaged_files == 1
    assert cached_after_start(tmp_path, PROMPT) == 40


@pytest.mark.parametrize("kind", ["folder", "pipe", "link"])
def test_what_is_not_a_plain_file_is_a_miss_and_is_left_alone(tmp_path, kind):
    cached_after_start(tmp_path, PROMPT)
    file = files(tmp_path)[3]
    moved = file.rename(tmp_path / "moved")
    {"folder": os.mkdir, "pipe": os.mkfifo, "link": lambda at: at.symlink_to(moved)}[kind](file)
    before = file.lstat()
    assert cached_after_start(tmp_path, PROMPT) == 3 * PAGE
    assert file.lstat()[:2] == before[:2]


def test_another_versions_files_are_misses_and_are_evicted(tmp_path, monkeypatch):
    cached_after_start(tmp_path, PROMPT)
    old = set(files(tmp_path))
    monkeypatch.setattr(file_format, "FORMAT_VERSION", 2)
    assert cached_after_start(tmp_path, PROMPT, limit_bytes=10 * FILE_BYTES) == 0
    assert not old & set(files(tmp_path))


def test_only_its_user_can_read_it(tmp_path):
    shared, umask = tmp_path / "shared", os.umask(0)
    try:
        (shared / SUBFOLDER).mkdir(parents=True)
        for path in (tmp_path / "new", shared):
            cached_after_start(path, PROMPT)
            assert (path / SUBFOLDER).stat().st_mode & 0o777 == 0o700
            assert {file.stat().st_mode & 0o777 for file in files(path)} == {0o600}
    finally:
        os.umask(umask)
    assert [path.stat().st_mode & 0o777 for path in (tmp_path / "new", shared)] == [0o700, 0o777]


def test_a_folder_that_cannot_be_used_is_refused(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    (tmp_path / SUBFOLDER).symlink_to(tmp_path)
    for path in (tmp_path / "file", tmp_path / "file" / "below", tmp_path / "\0", tmp_path):
        with pytest.raises(ConfigError, match="Cannot keep the prefix cache in"):
            PrefixFolder(path, 10**6)
    with pytest.raises(ConfigError, match=f"`prefix_cache_dir_size` is 20 bytes.* {FILE_BYTES}"):
        cached_after_start(tmp_path / "small", PROMPT, limit_bytes=20)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(ConfigError, match="belongs to another user"):
        PrefixFolder(tmp_path / "theirs", 10**6)


def test_eviction_shortens_the_least_recently_used_prompt_from_its_end(tmp_path):
    used, unused, new = prompt(1, 10), prompt(2, 10), prompt(3, 6)
    with started(tmp_path, limit_bytes=20 * FILE_BYTES) as driver:
        for tokens in (used, unused, used, new):  # The second use is a hit in memory.
            driver.cached(tokens)
            driver.disk.writer.flush()
    assert driver.disk.stats.used_bytes == len(files(tmp_path)) * FILE_BYTES == 20 * FILE_BYTES
    assert [cached_after_start(tmp_path, tokens) for tokens in (used, unused, new)] == [40, 16, 24]


def test_a_prompt_larger_than_the_folder_keeps_its_start(tmp_path):
    hits = [cached_after_start(tmp_path, PROMPT, limit_bytes=6 * FILE_BYTES) for _ in range(3)]
    assert hits == [0, 24, 24]


def test_files_dated_by_a_wrong_clock_do_not_stay_for_ever(tmp_path):
    cached_after_start(tmp_path, prompt(1, 10))
    for file in files(tmp_path):
        os.utime(file, (time.time() + 10**7,) * 2)
    hits = [cached_after_start(tmp_path, PROMPT, limit_bytes=10 * FILE_BYTES) for _ in range(2)]
    assert hits == [0, 40]


def test_a_start_removes_what_is_over_the_limit_or_abandoned_and_nothing_else(tmp_path):
    cached_after_start(tmp_path, PROMPT)
    name, inner = files(tmp_path)[0].name, tmp_path / SUBFOLDER
    abandoned, live = (inner / f"{name}.{digit * 16}.partial" for digit in "01")
    others = [tmp_path / name, inner / "notes.page", inner / f"{name}.bak", inner / "a.partial"]
    for file in (abandoned, live, *others):
        file.write_bytes(bytes(1000))
        os.utime(file, (0, 0))
    with live.open("rb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with started(tmp_path, limit_bytes=4 * FILE_BYTES):
            pass
    assert not abandoned.exists()
    assert all(file.exists() for file in (live, *others))
    assert cached_after_start(tmp_path, PROMPT) == 3 * PAGE  # It also made room for the next file.


def test_the_folder_may_be_deleted_while_it_is_in_use(tmp_path):
    with started(tmp_path / "dir") as driver:
        driver.cached(PROMPT)
        driver.disk.writer.flush()
        (tmp_path / "dir").rename(tmp_path / "gone")
        assert driver.cached(PROMPT) == 40
    assert cached_after_start(tmp_path / "dir", PROMPT) == 40


def test_a_full_disk_stops_the_writing_and_nothing_else(tmp_path, monkeypatch, caplog):
    cached_after_start(tmp_path, PROMPT)
    monkeypatch.setattr(writer, "_RETRY_S", 0)
    monkeypatch.setattr("logging.root.handlers", [caplog.handler])  # The others write to files.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with started(tmp_path) as driver:
        resource.setrlimit(resource.RLIMIT_FSIZE, (FILE_BYTES - 3, limits[1]))
        try:
            hits = [driver.cached(tokens) for tokens in (prompt(1, 5), prompt(2, 5), PROMPT)]
            driver.disk.writer.flush()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert hits == [0, 0, 40]
        assert len(list((tmp_path / SUBFOLDER).iterdir())) == 10
        assert driver.disk.stats.skipped_files == 10
        driver.cached(prompt(1, 5))  # There is room again.
    (record,) = caplog.records
    assert os.strerror(errno.EFBIG) in record.message
    assert cached_after_start(tmp_path, prompt(1, 5)) == 20


def write_for_ever(path, start):
    with started(path) as driver:
        for seed in count(start):
            driver.run(prompt(seed, 100), max_tokens=1)
            print(seed, flush=True)


@pytest.mark.parametrize("rounds", [1, pytest.param(10, marks=pytest.mark.slow)])
def test_killed_writers_leave_nothing_that_is_read_wrong(tmp_path, pytestconfig, rounds):
    """Two processes write the same prompts at once."""
    for start in range(0, 100 * rounds, 100):
        script = (
            "import sys, pathlib; from tests.cache.disk.test_folder import write_for_ever; "
            f"write_for_ever(pathlib.Path(sys.argv[1]), {start})"
        )
        before = len(files(tmp_path))
        command, root = [sys.executable, "-c", script, tmp_path], pytestconfig.rootpath
        writers = [subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE) for _ in range(2)]
        try:
            while len(files(tmp_path)) < before + 250:
                assert all(process.poll() is None for process in writers)
                time.sleep(0.01)
        finally:
            for process in writers:
                process.kill()
        last = max(int([start, *process.communicate()[0].split()][-1]) for process in writers)
        assert {process.returncode for process in writers} == {-signal.SIGKILL}
        with started(tmp_path) as driver:
            hits = [driver.cached(prompt(seed, 100)) for seed in range(start, last + 2)[:10]]
        assert any(hits)
        assert not driver.disk.stats.damaged_files
        assert not list((tmp_path / SUBFOLDER).glob("*.partial"))
