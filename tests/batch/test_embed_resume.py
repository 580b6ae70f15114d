"""`skipstone embed` is stopped in every way, and must go on to the same bytes."""

import fcntl
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from skipstone.batch.embed.job import EmbedJob
from skipstone.batch.embed.journal import VectorJournal, open_journal
from skipstone.batch.embed.output import VectorFiles
from skipstone.batch.embed.texts import TextFile
from skipstone.batch.files import partial_of
from skipstone.errors import SkipstoneError
from tests.batch.jobs import rows_of, write_lines
from tests.tiny_encoders import WORDS, write_tiny_encoder


def records(count):
    rng = random.Random(0)
    return [{"id": at, "text": " ".join(rng.choices(WORDS, k=30))} for at in range(count)]


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture(params=["v.jsonl", "v.npy"])
def job(request, cli, tiny_embedder, tmp_path, monkeypatch):
    """Runs a job of 5 chunks, which can be told to stop as Ctrl-C would stop it."""
    monkeypatch.setattr("skipstone.batch.embed.texts.CHUNK_ROWS", 4)
    model = shutil.copytree(tiny_embedder, tmp_path / "model")
    source = write_lines(tmp_path / "in.jsonl", records(20))
    (folder := tmp_path / "out").mkdir()
    add = VectorJournal.add

    def run(*flags, stop_at=None):
        def stopping(self, chunk):
            if self.done == stop_at:
                raise KeyboardInterrupt
            add(self, chunk)

        monkeypatch.setattr(VectorJournal, "add", stopping)
        status, _, err = cli("embed", model, source, run.output, "--threads", 1, *flags)
        return status, err

    run.model, run.source, run.folder, run.output = model, source, folder, folder / request.param
    run.partial = partial_of(run.output)
    return run


@pytest.mark.slow
def test_signals_and_a_full_disk_do_not_change_the_bytes(cli, tiny_embedder, tmp_path):
    source = write_lines(tmp_path / "in.jsonl", records(8000))
    for name in ("unbroken", "broken"):
        (tmp_path / name).mkdir()
    assert (
        cli("embed", tiny_embedder, source, tmp_path / "unbroken/v.jsonl", "--threads", 2)[0] == 0
    )
    output = tmp_path / "broken/v.jsonl"
    argv = [sys.executable, "-m", "skipstone", "embed", tiny_embedder, source, output]
    argv, partial = [*argv, "--threads", "1"], partial_of(output)

    def saved():
        return partial.read_bytes().count(b"\n") if partial.exists() else 0

    def heed_ctrl_c():  # A shell's background job inherits SIG_IGN.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    for signum, status in ((signal.SIGKILL, -9), (signal.SIGINT, 130)):
        before = saved()
        with subprocess.Popen(argv, stderr=subprocess.PIPE, preexec_fn=heed_ctrl_c) as process:
            while saved() < before + 2:
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.002)
            process.send_signal(signum)
            assert b"Traceback" not in process.stderr.read()
        assert (process.returncode, output.exists()) == (status, False)

    # A limit on a file's size stands in for the disk: first the journal meets it, then the output.
    for size in (partial.stat().st_size + 1000, (tmp_path / "unbroken/v.jsonl").stat().st_size - 9):
        done = subprocess.run(
            argv,
            capture_output=True,
            preexec_fn=lambda size=size: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)),
        )
        assert (done.returncode, b"run the same command again" in done.stderr) == (1, True)
        assert list(output.parent.iterdir()) == [partial]
    status, _, err = cli(*argv[3:])
    assert (status, "8,000 of 8,000 rows are done" in err) == (0, True)
    assert contents(tmp_path / "broken") == contents(tmp_path / "unbroken")


def test_it_goes_on_from_a_journal_that_ends_anywhere(job):
    assert job(stop_at=12)[0] == 130
    partial = job.partial.read_bytes()
    assert "12 of 20 rows are done" in job()[1]
    whole, lines = contents(job.folder), partial.splitlines(keepends=True)
    header = len(lines[0])
    damaged = [partial[:end] for end in (0, 9, header - 1, header, header + 9, -1)]
    damaged += [partial[: header + 99] + bytes(64) + partial[header + 163 :]]
    damaged += [b"".join(lines[at] for at in order) for order in ((0, 1, 1, 2), (0, 1, 3))]
    for data in damaged:
        for file in job.folder.iterdir():
            file.unlink()
        job.partial.write_bytes(data)
        assert (job()[0], contents(job.folder)) == (0, whole)
    job.output.unlink()  # For an array, this is a kill between its two files.
    assert (job()[0], contents(job.folder)) == (0, whole)
    job.partial.write_bytes(partial)  # A kill before the journal was removed.
    status, err = job()
    assert (status, "already has" in err, "Embedding" in err) == (0, True, False)
    assert contents(job.folder) == whole


def test_skipped_rows_are_skipped_once(job):
    write_lines(job.source, [*records(3), *[{"text": ""}] * 6, {"text": "a " * 999}, *records(9)])
    job("--skip-bad-rows", stop_at=12)
    for _ in range(2):
        status, err = job("--skip-bad-rows")
        assert (status, "12 vectors" in err, "Skipped 7 of 19" in err) == (0, True, True)
    [ids] = job.folder.glob("*.jsonl")
    assert [row["line"] for row in rows_of(ids)] == [1, 2, 3, *range(11, 20)]


@pytest.mark.parametrize("stop_at", [8, None])
def test_another_job_leaves_its_vectors_alone(job, stop_at):
    job(stop_at=stop_at)
    before = contents(job.folder)

    def refused(named, *flags):
        status, err = job(*flags)
        assert (status, contents(job.folder)) == (1, before)
        assert (named if stop_at else "another input, model or settings") in err

    refused("another --prompt", "--prompt", "query ")
    refused("another --dimensions", "--dimensions", 4)
    refused("another --normalize", "--normalize")
    refused("context length", "--max-model-len", 100)
    refused("other engine flags", "--quantization", "none")
    settings = (pooling := job.model / "1_Pooling/config.json").read_text()
    pooling.write_text('{"word_embedding_dimension": 64, "pooling_mode": "cls"}')
    refused("other model files")
    pooling.write_text(settings)
    write_tiny_encoder(job.model, seed=1)
    refused("other model files")
    write_lines(job.source, records(21))
    refused("another input")


def test_an_output_that_was_cut_short_is_not_called_finished(job):
    job()
    job.output.write_bytes(cut := job.output.read_bytes()[:-20])
    status, err = job()
    assert (status, "cut short or edited" in err, job.output.read_bytes()) == (1, True, cut)


def test_a_file_that_takes_the_name_meanwhile_is_kept(job, monkeypatch):
    write = VectorFiles.write
    monkeypatch.setattr(
        VectorFiles, "write", lambda *args: job.output.write_text("x") and write(*args)
    )
    assert (job()[0], job.output.read_text(), job.partial.exists()) == (1, "x", True)


def test_two_jobs_cannot_share_an_output(job):
    with job.partial.open("wb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "Another job is writing" in job()[1]


def test_an_input_that_changes_stops_the_job(tmp_path):
    source = TextFile(write_lines(tmp_path / "in.txt", ["a", "b"]), None, None, skip_bad_rows=False)
    write_lines(tmp_path / "in.txt", ["a", "bc"])
    with pytest.raises(SkipstoneError, match="changed while"):
        next(source.chunks())


@pytest.mark.parametrize("name", ["vectors.jsonl", "vectors.npy"])
def test_the_stored_samples_of_version_1_open(tmp_path, name):
    stored = Path(__file__).with_name("sample")
    header = rows_of(stored / "vectors.partial")[0]
    assert header.pop("skipstone_embed_version") == 1
    job, files = EmbedJob(**header), VectorFiles(stored / name)
    assert files.exist(job)
    files.check_whole(job, 2, 4)
    files = VectorFiles(tmp_path / name)
    shutil.copy(stored / "vectors.partial", partial_of(files.path))
    with open_journal(files.path, job) as journal:
        files.write(job, journal, 4)
        journal.remove()
    assert contents(tmp_path).items() <= contents(stored).items()
    assert (tmp_path / name).exists()
