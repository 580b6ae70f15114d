"""A bare `skipstone bench`, beside mock peers whose rates are known."""

import json
import shlex
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from skipstone.bench import machine
from skipstone.bench.compare import peers, trials, workloads
from skipstone.bench.compare.results import ComparisonFile
from skipstone.bench.harness.results import new_report
from skipstone.cli import bench, main
from skipstone.cli.bench import flags
from tests.tiny import write_tiny_model

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), max_position_embeddings=4224)


@pytest.fixture
def run(model, tmp_path, monkeypatch, capsys):
    """Gives the model's summary and the tables; or the error, if it should fail."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(machine, "_READ_BYTES", 1 << 21)
    monkeypatch.setattr(trials, "settle", lambda: None)
    Path("m-Q8_0.gguf").write_text('{"rate": 100}')
    Path("m-Q4_0.gguf").write_text('{"rate": 300}')
    for name, command in {
        "llama-batched-bench": f'{shlex.quote(str(HERE / "mock_batched_bench.py"))} "$@"',
        "llama-perplexity": f'{shlex.quote(str(HERE / "mock_perplexity.py"))} "$@"',
    }.items():
        Path(name).write_text(f"#!/bin/sh\nexec {shlex.quote(sys.executable)} -S {command}\n")
        Path(name).chmod(0o755)

    def run(options, fails=False):
        usual = ["--threads", "1", "--quantization", "q8", "--output", "r.json"]
        status = main(["bench", str(model), *usual, *options.split()])
        output = capsys.readouterr()
        assert status == fails, output.err
        return output.err if fails else (saved()["models"][0], output.out)

    return run


def saved():
    return json.loads(Path("r.json").read_text())


def calls():
    return Path("calls").read_text().splitlines()


BOTH = "--llama-cpp . --ik-llama-cpp . --peer-model m-Q8_0.gguf"
ONE = "--llama-cpp . --flash-attention off --peer-model m-Q8_0.gguf"


def test_the_help_lists_what_exists():
    assert tuple(workload.name for workload in workloads.WORKLOADS) == flags.WORKLOADS
    assert tuple(check.name for check in workloads.CHECKS) == flags.ENGINE_CHECKS


@pytest.mark.parametrize("words", ["", "owner/model", "--threads 2", "gpt2 --json"])
def test_compare_is_the_default(words):
    assert bench.with_default(words.split()) == ["compare", *words.split()]


@pytest.mark.parametrize("word", ["machine", "machin", "qualty", "--help"])
def test_a_benchmark_or_its_misspelling_is_no_model(word):
    assert bench.with_default([word]) == [word]


def test_engines_alternate_and_one_far_behind_gets_one_round(run):
    summary, tables = run(f"{BOTH} m-Q4_0.gguf --workloads streams-16=3")
    order = [
        "llama on",
        "llama off",
        "ik on",
        "ik off",
        "ik off",
        "llama off",
        "llama off",
        "ik off",
    ]
    assert calls() == [f"{engine} 16 48 16" for engine in order]
    ours = [trial for trial in saved()["entries"] if trial["engine"] == "Skipstone"]
    assert [saved()["entries"].index(trial) for trial in ours] == [0, 7, 8]
    [row] = summary["ratios"]
    assert list(row["peer"].values()) == ["ik_llama.cpp", "Q8_0", "flash attention off"]
    assert row["ratio"]["rounds"] == [trial["tokens_per_s"] / 110 for trial in ours]
    assert f"{row['ratio']['median']:.2f}" in tables
    assert summary["speeds"][0]["share_of_limit"]["rounds"] == [
        trial["tokens_per_s"] / trial["limit_tokens_per_s"] for trial in ours
    ]


def test_one_run_gives_both_long_rows_and_each_has_its_own_best_setting(run):
    summary, _ = run("--llama-cpp . --peer-model m-Q8_0.gguf --workloads prompt-4096=1")
    assert calls() == ["llama on 4096 32 1", "llama off 4096 32 1"]
    assert [
        (r["workload"], r["peer"]["setting"], r["peer_tokens_per_s"]) for r in summary["ratios"]
    ] == [
        ("prompt-4096", "flash attention on", 2000),
        ("decode-4096", "flash attention off", 100),
    ]


def test_a_run_that_was_cut_short_goes_on_where_it_stopped(run):
    Path("m-Q8_0.gguf").write_text('{"rate": 100, "fails_at": 2}')
    assert "out of memory" in run(f"{ONE} --workloads prompt-512=2", fails=True)
    before = saved()["entries"]
    assert len(before) == 2
    run(f"{ONE} --workloads prompt-512=2")
    assert (saved()["entries"][:2], len(saved()["entries"]), len(calls())) == (before, 4, 3)


def test_timing_one_engine_again_keeps_the_other_and_says_so(run):
    first, tables = run(f"{ONE} --workloads decode=2")
    assert "different runs" not in tables
    second, tables = run("--workloads decode=1 --again")
    assert [len(row["tokens_per_s"]["rounds"]) for row in second["speeds"]] == [2, 1]
    assert second["speeds"][0] == first["speeds"][1]
    assert "different runs" in tables


def test_the_chart_shows_every_format_and_is_drawn_again_without_timing(run):
    Path("a.txt").write_text(" ".join(f"{n} and the apple {n * n}," for n in range(100)))
    options = (
        f"{ONE} m-Q4_0.gguf --workloads decode=1,quality --text a.txt --context 128 --tokens 256"
    )
    summary, tables = run(options)
    assert [row["format"] for row in summary["quality"]] == ["q8", "Q8_0", "Q4_0"]
    assert [row["peer"]["format"] for row in summary["ratios"]] == ["Q8_0"]
    chart = Path("r.svg").read_text()
    ElementTree.fromstring(chart)
    assert all(f"<!-- {label} -->" in chart for label in ("q8", "Q8_0", "Q4_0", "llama.cpp"))
    Path("llama-perplexity").unlink()
    assert run(options)[0] == summary
    assert run("--no-measure --plot again.svg")[1] == tables
    assert (Path("again.svg").read_text(), len(calls())) == (chart, 2)


def test_the_checks_give_their_figures(run):
    summary, tables = run("--workloads rows-8,shares,growth-streams --rounds 1")
    figures = {row["figure"]: row["value"]["median"] for row in summary["checks"]}
    assert 0 < figures["python"] < 1
    assert 0 < figures["sampling"] < 1
    assert figures["work_ratio"] == pytest.approx(64 / 6)
    assert figures["growth"] == figures["time_ratio"] / figures["work_ratio"]
    assert all(row["title"] in tables for row in summary["checks"])


def test_a_peers_server_is_compared_with_skipstones(run, capsys, model):
    peer = shlex.join([sys.executable, str(HERE / "mock_peer.py"), "{port}"])
    options = ["--workloads", "prompt-512=1", "--peer-command", peer, "--json"]
    assert main(["bench", "compare", str(model), *options]) == 0
    report = json.loads(capsys.readouterr().out)
    [row] = report["models"][0]["ratios"]
    assert row["setting"] == "over HTTP"
    assert row["ratio"]["rounds"] == [row["tokens_per_s"] / row["peer_tokens_per_s"]]
    [file] = Path().glob("bench-*.json")
    assert json.loads(file.read_text()) == report


@pytest.mark.slow
def test_the_pytorch_back_end_is_compared_and_cuts_no_peers_rounds(run, capsys, model):
    peer = shlex.join([sys.executable, str(HERE / "mock_peer.py"), "{port}"])
    options = ["--workloads", "decode=2", "--peer-command", peer, "--backend", "torch", "--json"]
    assert main(["bench", "compare", str(model), "--threads", "1", *options]) == 0
    [row] = json.loads(capsys.readouterr().out)["models"][0]["ratios"]
    assert (row["format"], len(row["ratio"]["rounds"])) == ("on PyTorch", 2)
    assert "native" in run("--backend torch", fails=True)  # It asks for q8.


def test_a_small_format_is_set_against_the_fastest_in_each_small_format(tmp_path):
    rates = {
        ("Skipstone", "q4"): [2, 5, 9],
        ("a", "Q4_0"): [2, 1, 3],
        ("b", "Q4_0"): [1.5],
        ("b", "Q4_K_M"): [1],
        ("b", "Q8_0"): [7],
    }
    results = ComparisonFile.resume(tmp_path / "r", new_report("compare", [], isa="", threads=1))
    same = {"model": "m", "workload": "decode", "setting": "", "run": ""}
    same |= {"limit_tokens_per_s": 10, "limited_by": "memory"}
    results.add(
        same | {"engine": engine, "format": name, "small": "4" in name, "tokens_per_s": rate}
        for (engine, name), each in rates.items()
        for rate in each
    )
    rows = ComparisonFile.read(tmp_path / "r").report["models"][0]["ratios"]
    assert [(row["peer"]["engine"], row["ratio"]["rounds"]) for row in rows] == [
        ("a", [1, 5, 3]),
        ("b", [2]),
    ]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("SmolLM2-1.7B-Q4_K_M.gguf", ("Q4_K_M", True)),
        ("Qwen3-0.6B.q8_0.gguf", ("Q8_0", False)),
        ("a-IQ4_XS.gguf", ("IQ4_XS", True)),
        ("a-bf16.gguf", ("BF16", False)),
        ("a-int4", ("INT4", True)),
    ],
)
def test_a_format_is_read_from_the_name(name, expected):
    assert peers.parse_format(Path(name)) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--llama-cpp .", "Give both"),
        ("--llama-cpp none --peer-model m-Q8_0.gguf", "no program llama-batched-bench"),
        ("--llama-cpp . --peer-model x-Q8_0.gguf", "There is no x-Q8_0.gguf"),
        ("--llama-cpp . --peer-model calls", "does not say its format"),
        ("--workloads growth-prompt", "needs a context of 8001"),
        ("--workloads quality", "--text"),
        ("--text none.txt", "Cannot read"),
        ("--no-measure", "Cannot read r.json"),
        ("--plot a.doc", "Cannot plot"),
        ("--output none/r.json", "Cannot write"),
    ],
)
def test_a_run_that_cannot_work_is_refused_before_any_trial(run, options, message):
    assert message in run(options, fails=True)
    assert not Path("r.json").exists()


def test_a_peer_that_skips_the_work_gets_no_figure(run):
    Path("m-Q8_0.gguf").write_text("{}")
    assert "gave no rate" in run(f"{ONE} --workloads decode=1", fails=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"threads": 64}, "was measured on"),
        ({"format_version": 2}, "another benchmark or version"),
        ({"entries": [{}]}, "does not hold"),
    ],
)
def test_results_of_another_kind_are_left_alone(run, change, message):
    run("--workloads rows-8=1")
    Path("r.json").write_text(text := json.dumps(saved() | change))
    assert message in run("--workloads decode", fails=True)
    assert Path("r.json").read_text() == text
