"""The pacing benchmark's arithmetic, and a run of it. Figures are checked, but never times."""

import json

import pytest

from skipstone.bench import pacing
from skipstone.bench.harness.gaps import gaps_during
from skipstone.bench.harness.results import BenchError
from skipstone.cli import main
from skipstone.cli.bench import print_tables
from tests.tiny import write_tiny_model


def test_a_gap_counts_if_any_of_it_falls_in_the_prefill():
    assert gaps_during([0, 9, 12, 13, 20, 40], 10, 14) == [3, 1, 7]
    assert gaps_during([0, 50], 10, 14) == [50]


@pytest.mark.parametrize("arrivals", [[], [9, 13], [11, 15]])
def test_a_reply_that_misses_part_of_the_prefill_proves_nothing(arrivals):
    with pytest.raises(BenchError, match="did not last"):
        gaps_during(arrivals, 10, 14)


def test_a_short_context_is_refused(tiny_model, capsys):
    assert main(["bench", "pacing", str(tiny_model)]) == 1
    assert "needs a context of 4001" in capsys.readouterr().err


def test_the_share_is_taken_within_each_round(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(pacing, "_PROMPT_TOKENS", 300)
    model = write_tiny_model(tmp_path, max_position_embeddings=32768)
    assert main(["bench", "pacing", str(model), "--rounds", "2", "--threads", "1", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    alone, beside = (report[f"{side}_tokens_per_s"]["rounds"] for side in ("alone", "beside"))
    assert report["share"]["rounds"] == [beside[0] / alone[0], beside[1] / alone[1]]
    assert 0 < report["median_gap_s"]["min"] <= report["longest_gap_s"]["max"]

    report["share"]["median"] = 0.7
    report["longest_gap_s"] |= {"median": 0.1, "max": 0.2}
    print_tables(report)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [row[-1] for row in rows if {"met", "MISSED"} & set(row)] == ["met", "MISSED"]
