"""The traffic log, which the server writes only when asked to."""

import errno
import json
import os
import signal
from contextlib import closing

import pytest

from skipstone.datafiles.traffic import TrafficLog
from skipstone.errors import ConfigError
from tests.cli.test_serve import launched
from tests.server.harness import CHAT, COMPLETIONS, user


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_each_finished_reply_is_a_line_that_only_the_owner_reads(tiny_model, tmp_path):
    file, asked = tmp_path / "log.jsonl", {"max_tokens": 6, "return_token_ids": True, "seed": 1}
    with launched("-m", "skipstone", "serve", tiny_model, "--record", file) as (process, _, client):
        chat = client.post(CHAT, json={"messages": user("Hello"), **asked}).json()
        client.post(CHAT, json={"messages": user("Hello"), "stream": True, **asked})
        pair = client.post(COMPLETIONS, json={"prompt": [7, 8], "n": 2, **asked}).json()
        assert client.post(COMPLETIONS, json={"prompt": [9000]}).status_code == 400
        process.send_signal(signal.SIGTERM)
        process.wait(60)
    expected = [(chat["prompt_token_ids"], chat["choices"][0]["token_ids"])] * 2
    expected += [([7, 8], choice["token_ids"]) for choice in pair["choices"]]
    assert sorted((r["input_ids"], r["output_ids"]) for r in lines(file)) == sorted(expected)
    assert {record["model"] for record in lines(file)} == {str(tiny_model)}
    assert file.stat().st_mode & 0o077 == 0


def test_a_file_that_was_made_beforehand_becomes_private(tmp_path):
    (file := tmp_path / "log").touch()
    file.chmod(0o664)
    TrafficLog(file).close()
    assert file.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("torn_bytes", [3, 200_000])
def test_a_log_goes_on_after_the_last_whole_line(tmp_path, torn_bytes):
    file = tmp_path / "log"
    with closing(TrafficLog(file)) as log:
        log.add("m", [1], [2])
        log.add("m", [1] * 200_000, [3])
    file.write_bytes(file.read_bytes()[: file.read_bytes().index(b"\n") + torn_bytes])
    with closing(TrafficLog(file)) as log:
        log.add("m", [1], [4])
    assert [record["output_ids"] for record in lines(file)] == [[2], [4]]


def test_a_full_disk_loses_lines_and_spoils_none(tmp_path, monkeypatch, caplog):
    write = os.write

    def filling(fd, data):
        if b"666" not in data:
            return write(fd, data)
        write(fd, data[:20])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "write", filling)
    with closing(TrafficLog(tmp_path / "log")) as log:
        for token in (1, 666, 666, 2):
            log.add("m", [0], [token])
    assert [record["output_ids"] for record in lines(tmp_path / "log")] == [[1], [2]]
    assert caplog.text.count("No space left") == 1


def test_another_file_is_never_written_to(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(ConfigError, match="not a traffic log"):
        TrafficLog(tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "mine"
    with pytest.raises(ConfigError, match="Cannot record"):
        TrafficLog(tmp_path / "missing/log")
