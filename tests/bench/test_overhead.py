import json

import pytest

from skipstone.bench import overhead
from skipstone.bench.harness.workloads import WORKLOADS
from skipstone.cli import main


def test_the_sides_take_turns_and_the_warm_up_does_not_count(monkeypatch):
    monkeypatch.setattr(overhead, "settle", lambda: None)
    order = []

    def side(name, *rates):
        left = list(rates)
        return lambda _: (order.append(name), left.pop(0))[1]

    sides = side("h", 1, 90, 40), side("p", 1000, 100, 50)
    row = overhead._compare(WORKLOADS[0], *sides, 2, lambda *_: None)
    assert "".join(order) == "hpphhp"
    assert row["ratio"]["rounds"] == [0.9, 0.8]


@pytest.mark.slow
def test_both_sides_are_measured_at_one_stream_and_at_sixteen(smol_135m, capsys):
    assert main(["bench", "overhead", str(smol_135m), "--rounds", "1", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["workloads"]
    assert [row["name"] for row in rows] == ["decode", "streams-16"]
    for row in rows:
        served, direct = (row[f"{side}_tokens_per_s"]["median"] for side in ("http", "in_process"))
        assert row["ratio"]["median"] == served / direct
