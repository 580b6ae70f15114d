import errno
import os
import threading
import time

import numpy as np
import pytest
from safetensors import safe_open

from skipstone import ConfigError
from skipstone.export.file import ExportError, HiddenStatesSpec
from skipstone.export.folder import ExportFolder, NoRoomError, PendingFile

SOURCE = HiddenStatesSpec(model='a "🦊"', quantization="q8", layers=(2, 0), hidden_size=3)
STATES = np.arange(5 * 2 * 3, dtype=np.float32).reshape(5, 2, 3)


def saved(folder, size):
    pending = PendingFile(folder)
    pending.reserve(size)
    pending.write([b"x" * size])
    return pending


def test_the_library_reads_the_file_and_its_versioned_metadata(tmp_path):
    pending = PendingFile(ExportFolder(tmp_path, 10**6))
    pending.write(SOURCE.encode([9, 8, 7, 6, 5], 4, [STATES[:2], STATES[2:]]))
    assert pending.path.stat().st_size == SOURCE.file_bytes(5)
    with safe_open(pending.path, "np") as file:
        assert np.array_equal(file.get_tensor("hidden_states"), STATES)
        token_ids = file.get_tensor("token_ids")
        assert (token_ids.dtype, token_ids.tolist()) == (np.int64, [9, 8, 7, 6, 5])
        assert file.metadata() == {
            "format": "pt",
            "skipstone_hidden_states_version": "1",
            "model": 'a "🦊"',
            "quantization": "q8",
            "layers": "[2, 0]",
            "prompt_tokens": "4",
        }


@pytest.mark.parametrize("states", [STATES[:4], STATES + np.inf])
def test_missing_or_infinite_rows_leave_no_file(tmp_path, states):
    with pytest.raises(ExportError):
        PendingFile(ExportFolder(tmp_path, 10**6)).write(SOURCE.encode([1] * 5, 5, [states]))
    assert list(tmp_path.iterdir()) == []


def test_a_file_has_its_name_only_once_it_is_whole(tmp_path):
    pending = PendingFile(ExportFolder(tmp_path, 100))

    def pieces():
        yield b"a"
        assert list(tmp_path.glob("*.safetensors")) == []
        yield b"b"

    pending.write(pieces())
    assert pending.path.read_bytes() == b"ab"
    assert sorted(file.name for file in tmp_path.iterdir()) == [
        pending.path.name,
        f"{pending.path.name}.lock",
    ]


def test_the_budget_counts_files_and_reservations_until_they_go(tmp_path):
    (tmp_path / "hs_0.safetensors").write_bytes(b"x" * 100)  # A client's own.
    first = saved(ExportFolder(tmp_path, 100), 40)
    folder = ExportFolder(tmp_path, 100)  # After a restart.
    waiting = PendingFile(folder)
    waiting.reserve(40)
    with pytest.raises(NoRoomError, match="80 of the budget of 100"):
        saved(folder, 21)
    waiting.discard()
    saved(folder, 60)
    with pytest.raises(NoRoomError):
        saved(folder, 1)
    first.path.rename(tmp_path / "hs_1.safetensors")
    saved(folder, 40)


@pytest.mark.parametrize("steps", ["discard reserve write", "reserve write discard"])
def test_a_discarded_pending_leaves_nothing_whatever_the_order(tmp_path, steps):
    folder = ExportFolder(tmp_path, 100)
    pending, arguments = (
        PendingFile(folder),
        {"reserve": [100], "write": [[b"x" * 100]], "discard": []},
    )
    for step in steps.split():
        getattr(pending, step)(*arguments[step])
    assert list(tmp_path.iterdir()) == []
    saved(folder, 100)


def test_a_discard_stops_a_write_that_has_begun(tmp_path):
    pending = PendingFile(ExportFolder(tmp_path, 100))
    discarding = threading.Thread(target=pending.discard)

    def pieces():
        yield b"a"
        discarding.start()
        while not pending._discarded:
            time.sleep(0.001)
        yield b"b"
        pytest.fail("The write went on.")

    pending.write(pieces())
    assert list(tmp_path.iterdir()) == []
    discarding.join()


def test_a_full_disk_leaves_nothing_and_returns_the_room(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    folder = ExportFolder(tmp_path, 100)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(NoRoomError, match="No space left"):
            saved(folder, 100)
    assert list(tmp_path.iterdir()) == []
    saved(folder, 100)


def test_only_a_crashs_old_leftovers_are_cleared(tmp_path):
    old, fresh = (tmp_path / f".states-{digit * 32}.partial" for digit in "01")
    kept = [fresh, tmp_path / "notes.partial", tmp_path / f"states-{'2' * 32}.safetensors"]
    for file in (old, *kept):
        file.touch()
        if file != fresh:
            os.utime(file, (time.time() - 10**5,) * 2)
    ExportFolder(tmp_path, 1)
    assert set(tmp_path.iterdir()) == set(kept)


def test_a_folder_that_was_removed_comes_back(tmp_path):
    folder = ExportFolder(tmp_path / "a/b", 100)
    folder.path.rmdir()
    assert saved(folder, 1).path.exists()


def test_a_file_is_no_folder(tmp_path):
    (tmp_path / "a").touch()
    with pytest.raises(ConfigError, match="Name a folder"):
        ExportFolder(tmp_path / "a", 1)
