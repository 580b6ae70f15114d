"""A run that is stopped anywhere ends as one that never was, and does nothing twice."""

import json
import shutil
import signal
import subprocess
import sys
import time

import pytest
from filelock import FileLock

from skipstone.errors import ConfigError
from skipstone.train import clock, report
from skipstone.train.eagle3.trainer import Trainer
from tests.train.runs import examples, run

# The real command, which sends itself a signal halfway through writing its nth file of some name.
SELF_SIGNALLING = """
import os, signal, sys
from skipstone import cli

name, nth, number, *argv = sys.argv[1:]
fsync, left = os.fsync, [int(nth)]

def signalling_fsync(fd):
    path = os.readlink(f"/proc/self/fd/{fd}")
    left[0] -= name in path
    if not left[0]:
        left[0] = -1
        if int(number) == signal.SIGKILL:
            os.truncate(path, os.fstat(fd).st_size // 2)
        os.kill(os.getpid(), int(number))
    fsync(fd)

signal.signal(signal.SIGINT, signal.default_int_handler)
os.fsync = signalling_fsync
sys.exit(cli.main(argv))
"""


def stop(model, prompts, out, name, nth, number):
    flags = ["--max-tokens", 24, "--epochs", 4, "--threads", 1, "--device", "cpu", "--no-measure"]
    argv = [name, nth, int(number), "train", model, "--prompts", prompts, "--out", out, *flags]
    command = [sys.executable, "-c", SELF_SIGNALLING, *map(str, argv)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.skipif(sys.platform != "linux", reason="finds its files through /proc")
@pytest.mark.parametrize(
    ("name", "nth", "number", "steps_kept"),
    [
        ("training/examples/", 20, signal.SIGKILL, 0.0),
        ("checkpoint.safetensors", 6, signal.SIGKILL, 0.5),
        ("report.json", 1, signal.SIGKILL, 1.0),
        pytest.param("model.safetensors", 6, signal.SIGKILL, 0.5, marks=pytest.mark.slow),
        pytest.param("model.safetensors", 6, signal.SIGTERM, 0.6, marks=pytest.mark.slow),
        pytest.param("model.safetensors", 6, signal.SIGINT, 0.6, marks=pytest.mark.slow),
    ],
)
def test_a_stopped_run_resumes_to_the_same_drafter(
    tiny_model, prompts, trained, tmp_path, monkeypatch, name, nth, number, steps_kept
):
    out = tmp_path / "out"
    stopped = stop(tiny_model, prompts, out, name, nth, number)
    assert stopped.returncode == (130 if number == signal.SIGINT else -number), stopped.stderr
    finished = {file: file.stat().st_mtime_ns for file in examples(out)}
    assert len(finished) >= 19

    steps, step = [], Trainer._step
    monkeypatch.setattr(Trainer, "_step", lambda *args: steps.append(step(*args)))
    total = run(tiny_model, out, prompts, epochs=4)["training"]["steps"]
    assert len(steps) <= (1 - steps_kept) * total * 1.1
    assert {file: file.stat().st_mtime_ns for file in finished} == finished
    assert not list(out.rglob("*.partial"))
    for file in ("model.safetensors", "config.json"):
        assert (out / file).read_bytes() == (trained / file).read_bytes()


def test_a_timing_is_repeated_only_if_it_was_cut_short_or_would_differ(
    tiny_model, prompts, trained, tmp_path, monkeypatch
):
    out, outcomes = shutil.copytree(trained, tmp_path / "out"), [{"helps": True}, None]

    def measure(*_):
        if (outcome := outcomes.pop()) is None:
            raise KeyboardInterrupt
        return outcome

    monkeypatch.setattr(report, "_measure", measure)
    with pytest.raises(KeyboardInterrupt):
        run(tiny_model, out, prompts, epochs=4, measure=True)
    for _ in range(2):
        assert run(tiny_model, out, prompts, epochs=4, measure=True)["speed"] == {"helps": True}
    outcomes.append({"helps": False})
    sampled = run(tiny_model, out, prompts, epochs=4, measure=True, temperature=0.7)
    assert sampled["speed"] == {"helps": False}


def test_a_damaged_example_is_made_again(tiny_model, prompts, trained, tmp_path):
    out = shutil.copytree(trained, tmp_path / "out")
    file = next(out.glob("training/examples/*"))
    whole = file.read_bytes()
    file.write_bytes(whole[:-5])
    run(tiny_model, out, prompts, epochs=4)
    assert file.read_bytes() == whole


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.json", json.dumps({"version": 2}), "of version 2"),
        ("run.json", "[", "is damaged"),
        ("checkpoint.safetensors", "", "Delete it to train again"),
    ],
)
def test_a_run_that_cannot_be_read_is_refused(
    tiny_model, prompts, trained, tmp_path, name, content, message
):
    out = shutil.copytree(trained, tmp_path / "out")
    (out / "training" / name).write_text(content)
    with pytest.raises(ConfigError, match=message):
        run(tiny_model, out, prompts)


def test_a_folder_of_the_users_own_is_left_alone(tiny_model, prompts, tmp_path):
    for name in ("model.safetensors", "training/notes.partial"):
        out = tmp_path / name.replace("/", "-")
        (out / name).parent.mkdir(parents=True)
        (out / name).write_text("mine")
        with pytest.raises(ConfigError, match="Choose another --out"):
            run(tiny_model, out, prompts)
        assert (out / name).read_text() == "mine"


def test_only_the_owner_reads_the_examples(tiny_model, prompts, trained, tmp_path):
    out = shutil.copytree(trained, tmp_path / "out")
    (out / "training").chmod(0o755)
    run(tiny_model, out, prompts, epochs=4)
    assert [(each / "training").stat().st_mode & 0o077 for each in (trained, out)] == [0, 0]


def test_a_run_goes_on_with_a_new_copy_of_its_model(tiny_model, prompts, trained, tmp_path):
    out = shutil.copytree(trained, tmp_path / "out")
    copy = shutil.copytree(tiny_model, tmp_path / "model", copy_function=shutil.copyfile)
    assert run(copy, out, prompts, epochs=5)["training"]["epochs"] == 5


def test_two_runs_cannot_share_a_folder(tiny_model, prompts, trained):
    with FileLock(trained / "training/lock"), pytest.raises(ConfigError, match="Another run"):
        run(tiny_model, trained, prompts)


def test_a_suspension_does_not_spend_the_budget(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    watch = clock.Stopwatch(seconds=100)
    now[0] += 1
    assert watch.seconds() == 101
    now[0] += 3600
    assert watch.seconds() <= 103
