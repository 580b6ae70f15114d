"""The soak passes a sound server, and each of its checks fails a server that has that fault."""

import json
import sys
from pathlib import Path

import pytest

from skipstone.bench.soak import memory_growth
from skipstone.bench.soak.requests import FEATURES
from skipstone.cli import main
from skipstone.cli.bench import print_tables
from tests.tiny import write_tiny_model
from tests.tiny_pooling import write_embedder

FAULTS = {
    "wrong_reply": "wrong",
    "server_error": "5xx",
    "leaked_page": "leaked_pages",
    "leaked_memory": "memory_growth",
    "no_refusal": "refused",
    "lost_seat": "recovered",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("soak"), max_position_embeddings=1024)


@pytest.fixture
def soak(model, monkeypatch, capsys):
    faulty = sys.executable, str(Path(__file__).with_name("faulty_server.py"))
    monkeypatch.setattr("skipstone.bench.harness.model._SKIPSTONE", faulty)

    def start(faults="", *flags, seconds=6):
        monkeypatch.setenv("FAULTS", faults)
        status = main(
            ["bench", "soak", str(model), "--threads=1", f"--seconds={seconds}", "--json", *flags]
        )
        report = json.loads(capsys.readouterr().out)
        failed = {check["name"] for check in report["checks"] if not check["passed"]}
        assert status == bool(failed)
        return report, failed

    return start


@pytest.mark.slow
def test_a_sound_server_passes(soak, capsys, vision_model, tmp_path):
    others = f"--embedder={write_embedder(tmp_path)}", f"--vision-model={vision_model('idefics3')}"
    report, failed = soak("", *others, seconds=20)
    assert failed <= {"memory_growth"}, report["examples"]  # It takes longer to warm up.
    assert report["replies"].keys() == {*FEATURES, "embeddings", "images"}
    assert all([*report["replies"].values(), *report["engine"].values()])
    assert report["hang_ups"] * report["bad_requests"] * report["streams"] * report["kills"]
    assert report["image_caches"][-1] > 0
    print_tables(report)
    assert "Leaked pages" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "check"), FAULTS.items())
def test_each_check_can_fail(soak, fault, check):
    report, failed = soak(fault)
    assert check in failed
    assert bool(report["examples"]) == (check in ("wrong", "5xx"))
    assert failed - {"memory_growth"} <= {check}


def test_a_server_that_dies_fails_the_soak(soak):
    report, failed = soak("crash", seconds=1)
    assert failed >= {"unanswered", "recovered"}
    assert report["examples"][0]["got"]["status"] == 0


def test_growth_is_counted_from_the_end_of_the_warm_up():
    def growth(sizes):
        return memory_growth(list(enumerate(sizes)))

    assert growth([50] * 40 + [100] * 60) == 0
    assert growth([100] * 98 + [900, 100]) == 0
    assert growth([100] * 80 + [106] * 20) == pytest.approx(0.06)
