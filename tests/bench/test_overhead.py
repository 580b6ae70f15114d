import json

import pytest

from skipstone.bench import overhead
from skipstone.bench.harness import rounds
from skipstone.cli import main
from skipstone.cli.bench import print_tables


def test_the_order_alternates_and_the_warm_up_does_not_count(monkeypatch):
    monkeypatch.setattr(rounds, "settle", lambda: None)
    order = []

    def runner(name, *rates):
        return lambda index: order.append(name) or {"decode": rates[index]}

    runners = {"http": runner("h", 1, 90, 40), "in_process": runner("p", 1000, 100, 50)}
    row = overhead._summarize(rounds.interleave(runners, range(3), "", lambda *_: None))
    assert "".join(order) == "hpphhp"
    assert row["ratio"]["rounds"] == [0.9, 0.8]


@pytest.mark.slow
def test_both_paths_are_measured_at_one_stream_and_at_sixteen(smol_135m, capsys):
    assert main(["bench", "overhead", str(smol_135m), "--rounds", "1", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    rows = report["workloads"]
    assert [row["name"] for row in rows] == ["decode", "streams-16"]
    for row in rows:
        served, direct = (row[f"{key}_tokens_per_s"]["median"] for key in ("http", "in_process"))
        assert row["ratio"]["median"] == served / direct
    print_tables(report)
    assert f"{rows[0]['ratio']['median']:.3f}" in capsys.readouterr().out
