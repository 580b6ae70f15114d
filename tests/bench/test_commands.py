"""`skipstone bench` from end to end, on the tiny model. Figures are checked, but never times."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from skipstone.bench import machine, quality, resources
from skipstone.cli import main
from skipstone.cli.bench import flags, print_tables

HERE = Path(__file__).parent


@pytest.fixture
def run(capsys, monkeypatch):
    """Gives a benchmark's JSON, and the table that is drawn from it."""
    monkeypatch.setattr(machine, "_READ_BYTES", 1 << 24)

    def run(*arguments):
        status = main(["bench", *map(str, arguments), "--json"])
        output = capsys.readouterr()
        assert status == 0, output.err
        report = json.loads(output.out)
        assert (report["format_version"], report["benchmark"]) == (1, arguments[0])
        print_tables(report)
        table = capsys.readouterr().out
        assert report["hardware"]["cpu"] in table
        return report, table

    return run


@pytest.fixture
def text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = Path("[red]\x1b.txt")
    file.write_text(" ".join(f"{n} and the apple {n * n}," for n in range(100)))
    return file


def test_the_help_lists_what_exists():
    assert tuple(resources.CHECKS) == flags.RESOURCE_CHECKS


def test_machine_reports_every_rate(run):
    report, table = run("machine", "--rounds", 1, "--threads", 1)
    rates = report["limits"]
    assert rates["threads"] == 1
    assert rates["macs_per_s"].keys() == {"int8", "int16", "float32"}
    assert f"{rates['read_bytes_per_s'] / 1e9:,.1f}" in table


@pytest.mark.slow
def test_compare_runs_every_workload_without_a_peer(run, smol_135m, tmp_path):
    options = ["--rounds", 1, "--quantization", "q8", "--output", tmp_path / "results.json"]
    report, table = run("compare", smol_135m, *options)
    [model] = report["models"]
    assert len(model["speeds"]) == 5
    assert {row["workload"] for row in model["checks"]} == set(flags.ENGINE_CHECKS)
    assert "Ratio" not in table


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compare", "--workloads", "decode-4096"], "needs a context of 4129"),
        (["compare", "--peer-command", "server --port 80"], "must hold {port}"),
        (["quality", "--text", "a", "--quantization", "none"], "--reference transformers"),
        (["quality", "--text", "a", "--context", "1024"], "--context must be from 4 to 512"),
    ],
)
def test_a_run_that_cannot_work_is_refused(tiny_model, capsys, arguments, message):
    assert main(["bench", arguments[0], str(tiny_model), *arguments[1:]]) == 1
    assert message in capsys.readouterr().err


def test_quality_ranks_the_formats_and_a_peer(run, tiny_model, text):
    peer = shlex.join([sys.executable, str(HERE / "mock_perplexity.py")])
    options = ["--tokens", 256, "--context", 128, "--quantization", "none,q8"]
    options += ["--reference", "transformers"]
    report, table = run("quality", tiny_model, "--text", text, *options, "--peer-command", peer)
    none, q8, uniform = report["results"]
    assert report["reference"] == "transformers"
    assert none["weight_bytes"] > q8["weight_bytes"] >= q8["step_bytes"] > 0
    assert none["positions"] == q8["positions"] == uniform["positions"] == 126
    assert 0 < none["kl"] < q8["kl"] < 0.1 < uniform["clipped_kl"]
    assert r"[red]\x1b.txt" in table


def test_each_kind_of_cache_is_scored(run, tiny_model, text):
    options = ["--text", text, "--context", 128, "--tokens", 128, "--kv-cache-dtype", "auto,int8"]
    wide, narrow = run("quality", tiny_model, *options)[0]["results"]
    assert (wide["engine"], narrow["engine"]) == ("Skipstone q8", "Skipstone q8 (int8 cache)")
    assert 0 < wide["kl"] != narrow["kl"] < 0.1


def test_a_kept_reference_is_used_again(run, tiny_model, text, tmp_path, monkeypatch):
    options = ["--text", text, "--context", 128, "--reference-dir", tmp_path / "kept"]
    first, table = run("quality", tiny_model, *options)
    assert "Reference: native" in table
    assert 0 < first["results"][0]["kl"] < 0.1
    run("quality", tiny_model, *options, "--tokens", 128)
    assert len(list((tmp_path / "kept").iterdir())) == 2
    monkeypatch.delattr(quality, "_open_reference")
    assert run("quality", tiny_model, *options)[0]["results"] == first["results"]


@pytest.mark.parametrize(
    ("checks", "names"),
    [
        ("logprobs,growth", ["logprobs", "settled", "growth"]),
        pytest.param(
            "start,memory,idle,health",
            ["ready", "answer", "memory", "idle", "health_quiet", "health_busy", "refusal"],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_resources_reports_each_check(run, tiny_model, checks, names):
    options = ["--checks", checks, "--idle-seconds", 1, "--requests", 32]
    report, table = run("resources", tiny_model, *options)
    assert [figure["name"] for figure in report["figures"]] == names
    assert all(figure["title"] in table for figure in report["figures"])
