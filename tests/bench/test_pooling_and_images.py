"""The benchmarks of embeddings and of images. Figures are checked, but never times."""

import json
import operator
import os
from functools import partial

import numpy as np
import psutil
import pytest
from PIL import Image

from skipstone.bench import images, machine
from skipstone.bench.embed import sharing
from skipstone.bench.embed.engines import Workload, compare_engines, correlation, cosines
from skipstone.bench.embed.passages import make_passages
from skipstone.bench.embed.peers import Timed
from skipstone.bench.harness.children import run_child
from skipstone.bench.harness.results import BenchError
from skipstone.cli.bench import print_tables
from tests.tiny import write_tiny_model
from tests.tiny_encoders import WORDS, write_tiny_encoder


@pytest.fixture
def bench(cli, capsys, monkeypatch):
    """Gives a benchmark's JSON, and the table that is drawn from it."""
    monkeypatch.setattr(machine, "_READ_BYTES", 1 << 24)
    monkeypatch.setattr(sharing, "_ALONE_S", 0.01)

    def run(*arguments):
        status, out, err = cli("bench", *arguments, "--json")
        assert status == 0, err
        print_tables(report := json.loads(out))
        return report, capsys.readouterr().out

    return run


def test_passages_have_20_to_120_words_and_are_the_same_on_every_run(tmp_path):
    words = [f"w{at}" for at in range(5000)]
    (file := tmp_path / "texts.txt").write_text(f"Too short.\n{' '.join(words)}\n")
    for source in (None, file):
        passages = make_passages(source, None, 50)
        assert passages == make_passages(source, None, 50)
        assert len(set(passages)) == 50
        assert all(20 <= len(passage.split()) <= 120 for passage in passages)
    assert all(passage in file.read_text() for passage in passages)
    file.write_text("Too short.")
    with pytest.raises(BenchError, match="20 words"):
        make_passages(file, None, 50)


def test_a_peer_gets_its_best_batch_size_and_leads_are_above_one():
    def engine(seconds, vector):
        return lambda texts, size: Timed(
            seconds(size) * len(texts), np.array([vector] * len(texts))
        )

    engines = {
        "Skipstone": engine(lambda _: 1, [3, 4]),
        "PyTorch": engine(lambda size: 2 + abs(size - 16), [0, 1]),
    }
    workload = Workload(
        name="", items="a" * 40, tokens=400, request_size=8, queries=["a"], compare=cosines
    )
    ours, theirs = compare_engines(engines, workload, 1, lambda *_: None).values()
    assert (ours["tokens_per_s"]["median"], ours["mean_cosine"]) == (10, 0.8)
    assert theirs["batch_size"] == 16
    assert theirs["rate_ratio"]["median"] == theirs["latency_ratio"]["median"] == 2
    assert correlation(np.array([1, 2, 3]), np.array([1, 3, 2])) == {"correlation": 0.5}
    assert correlation(np.array([1]), np.array([1])) == {}


def test_a_child_reports_its_failures_and_ends_with_its_block():
    with run_child("The peer", partial, operator.call) as call:
        child = psutil.Process(call(os.getpid))
        with pytest.raises(BenchError, match="The peer failed: ZeroDivisionError"):
            call(operator.truediv, 1, 0)
    assert not child.is_running()
    with run_child("It", partial, os._exit) as call, pytest.raises(BenchError, match="It ended"):
        call(1)


def test_three_models_are_measured_in_one_server(bench, tmp_path):
    embedder = write_tiny_encoder(tmp_path / "embedder")
    reranker = write_tiny_encoder(tmp_path / "reranker", labels=1)
    chat = write_tiny_model(tmp_path / "chat", max_position_embeddings=32768)
    (file := tmp_path / "texts.txt").write_text(f"{' '.join(WORDS * 2)[4:]}\n" * 70)
    flags = ["--reranker", reranker, "--chat-model", chat, "--texts", file, "--peers", "none"]
    report, table = bench("embed", embedder, *flags, "--rounds", 1, "--threads", 1)
    passages = make_passages(file, None, 256)
    words = [len(passage.split()) for passage in passages]
    assert report["embedder"]["tokens"] == sum(words) + 2 * 70  # With [CLS] and [SEP].
    assert report["reranker"]["tokens"] == sum(words[:35]) + 35 * (8 + 3)  # And the query.
    alone, together = (report["sharing"][name] for name in ("alone", "together"))
    kept = together["bulk_tokens_per_s"]["median"] / alone["bulk_tokens_per_s"]["median"]
    assert report["sharing"]["rate_kept"]["median"] == kept
    assert table.count("of the machine's limit") == 2
    assert f"{kept:.0%}" in table


def test_a_peer_that_cannot_run_is_refused_first(cli, monkeypatch):
    monkeypatch.setattr("skipstone.bench.harness.children.find_spec", lambda _: None)
    assert "pip install onnxruntime" in cli("bench", "embed", "absent", "--peers", "onnx")[2]
    monkeypatch.setattr("skipstone.bench.harness.children.find_spec", lambda _: True)
    assert "Give --onnx" in cli("bench", "embed", "absent", "--peers", "onnx")[2]
    assert "no file a.onnx" in cli("bench", "embed", "absent", "--onnx", "a.onnx")[2]


@pytest.mark.slow
def test_the_peers_compute_what_skipstone_does(bench):
    reranker = "cross-encoder/ms-marco-MiniLM-L6-v2"
    report, table = bench("embed", "--reranker", reranker, "--passages", 16, "--rounds", 1)
    engines = report["embedder"]["engines"]
    assert engines["Skipstone"]["least_cosine"] > 0.995
    assert 0.95 < engines["ONNX Runtime"]["least_cosine"] < 0.9999
    assert report["reranker"]["engines"]["Skipstone"]["correlation"] > 0.99
    assert "Correlation" in table


@pytest.mark.parametrize("file_format", ["PNG", "JPEG"])
def test_no_part_of_a_rounds_picture_is_in_another_round(file_format):
    blank = Image.new("RGB", (16, 16), "white")
    assert len({images._variant(blank, file_format, bits) for bits in range(12)}) == 12


def test_a_picture_is_asked_about_three_times(bench, vision_model, cli, tmp_path):
    model = vision_model("idefics3")
    report, table = bench("images", model, "--peers", "none", "--rounds", 2, "--threads", 1)
    cases = report["cases"]
    assert [len(case["seconds"]["rounds"]) for case in cases.values()] == [2, 2, 2]
    assert cases["new"]["prompt_tokens"] == cases["repeated"]["prompt_tokens"]
    assert "1280 by 720" in table
    assert "Cannot read the picture" in cli("bench", "images", "--image", tmp_path)[2]


@pytest.mark.slow
def test_transformers_gets_the_same_prompt(bench):
    cases = bench("images", "--rounds", 1)[0]["cases"]
    assert cases["new"]["prompt_tokens"] == cases["transformers"]["prompt_tokens"]
