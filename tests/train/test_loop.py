"""The whole loop, as a user runs it."""

import json
import shlex
import shutil

import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from skipstone import LLM
from skipstone.cli.train import _summary
from skipstone.train.options import TrainOptions
from tests.batch.jobs import write_lines
from tests.tiny import write_tiny_model
from tests.train.runs import examples, questions, run, write_prompts


def report_of(out):
    return json.loads((out / "report.json").read_text())


@pytest.fixture
def tame_model(tmp_path):
    """The tiny model writes noise. With weaker layers, its habits carry over to new prompts."""
    folder = write_tiny_model(tmp_path / "model", dtype="f32", seed=1)
    weights = load_file(folder / "model.safetensors")
    weights |= {n: w / 8 for n, w in weights.items() if "o_proj" in n or "down_proj" in n}
    save_file(weights, folder / "model.safetensors")
    return folder


def test_one_command_trains_a_drafter_that_is_accepted_and_changes_no_answer(
    cli, tame_model, prompts, tmp_path
):
    out, small = tmp_path / "my drafter", ("--max-tokens", 32, "--epochs", 6, "--threads", 1)
    status, stdout, stderr = cli("train", tame_model, "--prompts", prompts, "--out", out, *small)
    assert status == 0, stderr
    assert "warning: 60 distinct prompts are too few" in stderr
    assert "Collecting: 100%" in stderr
    assert "Training: 100%" in stderr
    served = ["skipstone", "serve", str(tame_model), "--speculate", str(out)]
    assert shlex.split(stdout.splitlines()[-1]) == served

    with safe_open(out / "model.safetensors", "numpy") as drafter:
        assert drafter.get_slice("embed_tokens.weight").get_shape() == [301, 96]  # For speculators.

    report = report_of(out)
    lengths = [point["length"] for point in report["curve"]]
    assert lengths[0] < 1.1
    assert lengths[-1] > max(2, lengths[1])
    assert min(report["speed"]["tokens_per_s"].values()) > 0
    assert "Acceptance length" in (out / report["plot"]).read_text()

    def answers(speculate):
        with LLM(tame_model, speculate=speculate, threads=1) as llm:
            chats = ([{"role": "user", "content": text}] for text in questions(8, seed=1))
            return [llm.chat(chat, max_tokens=32, temperature=0).choices for chat in chats]

    assert answers(str(out)) == answers("off")


@pytest.mark.parametrize(
    ("speed", "length", "verdict"),
    [
        ({"helps": True}, 1.1, "Serve it with"),
        ({"helps": False}, 3.0, "no faster than serving without it"),
        (None, 1.1, "unlikely to help"),
        (None, 2.0, "Serve it with"),
    ],
)
def test_a_drafter_that_would_not_help_is_reported_as_such(trained, speed, length, verdict):
    report = report_of(trained)
    report["speed"] = speed and speed | {"tokens_per_s": {"off": 1, "lookup": 1, "drafter": 1}}
    report["curve"][-1]["length"] = length
    assert verdict in "\n".join(_summary(report, TrainOptions(model="m", out=trained)))


def test_training_goes_on_from_an_earlier_drafter(tiny_model, trained, prompts, tmp_path):
    report = run(tiny_model, tmp_path / "out", prompts, init=str(trained))
    earlier = report_of(trained)["curve"]
    assert earlier[-1]["length"] > earlier[0]["length"] + 0.1
    assert report["curve"][0]["length"] == pytest.approx(earlier[-1]["length"], abs=0.05)


def test_a_finished_run_goes_further_when_given_more(tiny_model, trained, prompts, tmp_path):
    out = shutil.copytree(trained, tmp_path / "out")
    before = report_of(out)
    assert run(tiny_model, out, prompts, epochs=4)["training"] == before["training"]
    after = run(tiny_model, out, prompts, epochs=5)
    assert after["training"]["epochs"] == 5
    assert after["curve"][: len(before["curve"])] == before["curve"]


def test_a_finished_run_learns_prompts_that_are_added(tiny_model, trained, tmp_path, caplog):
    out = shutil.copytree(trained, tmp_path / "out")
    after = run(tiny_model, out, write_prompts(tmp_path / "more.jsonl", 80), epochs=4)
    assert after["training"]["steps"] > report_of(trained)["training"]["steps"]
    assert "new since training began" in caplog.text


def test_the_time_budget_ends_both_stages(tiny_model, tmp_path, monkeypatch, caplog):
    def a_second_a_look(clock):
        clock._seconds += 1
        return clock._seconds

    monkeypatch.setattr("skipstone.train.clock.Stopwatch.seconds", a_second_a_look)
    monkeypatch.setattr("skipstone.train.clock.Stopwatch._tick", lambda _: None)
    monkeypatch.setattr("skipstone.train.data.collector._MAX_SEQS", 2)
    file = write_prompts(tmp_path / "prompts.jsonl", 100)
    report = run(tiny_model, tmp_path / "out", file, minutes=2, epochs=1000)
    assert 0 < report["data"]["examples"] < 90
    assert 110 < report["data"]["seconds"] + report["training"]["seconds"] <= 120
    assert "--minutes let" in caplog.text


def test_the_states_stay_within_the_disk_budget(tiny_model, prompts, tmp_path, caplog):
    run(tiny_model, tmp_path / "out", prompts, disk_budget=500_000)
    assert 400_000 < sum(file.stat().st_size for file in examples(tmp_path / "out")) <= 500_000
    assert "--disk-budget" in caplog.text


def test_bad_input_is_refused_in_one_line(cli, tiny_model, trained, prompts, tmp_path):
    def refusal(*flags, model=tiny_model, out=tmp_path / "out"):
        status, _, stderr = cli("train", model, "--out", out, "--no-measure", *flags)
        assert status in (1, 2)
        assert "Traceback" not in stderr
        return stderr.splitlines()[-1]

    given = ("--prompts", prompts)
    same = write_lines(tmp_path / "same.jsonl", [{"prompt": "Hello"}] * 50)
    foreign = write_lines(tmp_path / "ids.jsonl", [{"input_ids": [5], "output_ids": [9000]}])
    other = write_tiny_model(tmp_path / "other", seed=1)
    assert "Give --prompts FILE or --states DIR" in refusal()
    assert "missing.jsonl" in refusal("--prompts", tmp_path / "missing.jsonl")
    assert "1 distinct prompts" in refusal("--prompts", same)
    assert "not among this model's 301" in refusal("--prompts", foreign)
    assert "holds no hidden states" in refusal("--states", tmp_path)
    assert "not a number above 0" in refusal(*given, "--minutes", "nan")
    assert "from 0 to 3" in refusal(*given, "--layers", 1, 7)
    assert "Try --device cpu" in refusal(*given, "--device", "abacus")
    assert "only from an EAGLE-3 head" in refusal(*given, "--init", other)
    assert not (tmp_path / "out").exists()
    assert "Raise --minutes, --disk-budget" in refusal(*given, "--disk-budget", "1kB")
    assert "would be overwritten" in refusal(*given, out=other)
    assert "Cannot write in" in refusal(*given, out=same)
    assert "began on other weights" in refusal(*given, model=other, out=trained)
    assert "has collected the layers" in refusal(*given, "--layers", 1, out=trained)
