import json
import threading

import numpy as np
import pytest

from skipstone.bench.serve import SentRequest, poisson_arrivals_s, summarize
from skipstone.cli import main
from skipstone.client import APIError
from tests.client.scripted import HELLO, delta, events
from tests.client.test_results import result
from tests.server.fakes import says
from tests.server.harness import user


@pytest.fixture
def bench(tmp_path, capsys):
    def run(url, *flags, lines=("a", "bb", "ccc")):
        (tmp_path / "prompts").write_text("\n".join(lines))
        status = main(
            ["bench", "serve", str(url), "--prompts", f"{tmp_path}/prompts", *map(str, flags)]
        )
        return status, *capsys.readouterr()

    return run


def test_a_run_prints_a_table_and_saves_results_and_a_plot(serve_fake, bench, tmp_path):
    url = serve_fake(script=says("Hello")).http.base_url
    files = "--output", tmp_path / "a.json", "--plot", tmp_path / "a.png"
    status, out, err = bench(url, "--concurrency", 2, "--requests", 4, "--max-tokens", 4, *files)
    assert status == 0, err
    assert "11 in prompts" in out
    assert "p99" in out
    assert "Requests: 100%" in err
    report = json.loads((tmp_path / "a.json").read_text())
    assert (report["format_version"], report["model"], report["repeated_prompts"]) == (1, "fake", 1)
    assert [
        (row["line"], row["prompt_tokens"], row["output_tokens"]) for row in report["results"]
    ] == [(1, 2, 4), (2, 3, 4), (3, 4, 4), (1, 2, 4)]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("flags", "together"), [(("--concurrency", 3), 3), (("--rate", 500), 6)])
def test_requests_overlap_as_the_pace_says(scripted, bench, flags, together):
    barrier, running, peaks = threading.Barrier(together, timeout=30), set(), []

    def answer(handler):
        running.add(handler)
        peaks.append(len(running))
        barrier.wait()
        running.remove(handler)
        handler.answer(200, HELLO)

    scripted.answers = [answer]
    assert bench(scripted.url, "--requests", 6, *flags)[0] == 0
    assert (len(peaks), max(peaks)) == (6, together)


def test_arrivals_are_a_seeded_poisson_process():
    times = poisson_arrivals_s(5000, rate_per_s=4, seed=1)
    assert times == poisson_arrivals_s(5000, rate_per_s=4, seed=1)
    assert [np.diff(times).mean(), np.diff(times).std()] == pytest.approx([0.25, 0.25], rel=0.05)


def test_each_kind_of_prompt_takes_its_route(scripted, bench):
    answered = [*user("b"), {"role": "assistant", "content": "c"}]
    records = [{"prompt": "a"}, {"messages": answered}, {"input_ids": [1, 2]}]
    flags = "--raw", "--extra-body", '{"top_k": 1}', "--api-key", "secret", "--json"
    status, out, _ = bench(scripted.url, *flags, lines=map(json.dumps, records))
    assert status == 0
    assert "secret" not in out
    bodies = [body for _, _, body in scripted.seen]
    assert [body.get("prompt") or body["messages"] for body in bodies] == ["a", user("b"), [1, 2]]
    assert {(b["model"], b["top_k"], b["max_tokens"]) for b in bodies} == {("first", 1, 128)}


def test_failures_are_counted_never_retried_and_fail_the_command(scripted, bench, tmp_path):
    scripted.answers = [HELLO, (503, b"busy\x1b[2J"), HELLO]
    status, out, err = bench(scripted.url, "--plot", tmp_path / "a.svg")
    assert (status, len(scripted.seen)) == (1, 3)
    assert "503: busy\\x1b[2J" in out
    assert "1 of 3 requests failed" in err
    assert (tmp_path / "a.svg").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--plot", "a.txt"), ".png"),
        (("--output", "no/such/a.json"), "Cannot write"),
        (("--output", "prompts"), "is the prompt file"),
        (("--extra-body", '{"n": 2}'), "sets `n` itself"),
        (("--extra-body", '{"top_p": NaN}'), "cannot be sent"),
        (("--field", "body"), "line 1"),
    ],
)
def test_a_mistake_is_found_before_the_run(scripted, bench, monkeypatch, tmp_path, flags, message):
    monkeypatch.chdir(tmp_path)
    status, _, err = bench(scripted.url, *flags)
    assert (status, scripted.seen) == (1, [])
    assert message in err


def test_the_figures_follow_from_the_times_of_the_chunks():
    word = events(delta(content="a"), done=False)
    end = events({"usage": {"prompt_tokens": 7, "completion_tokens": 5}})
    quick, slow = result(word, word, word + end), result(b"", word, b"", b"", b"", word + end)
    summary = summarize(
        [
            SentRequest(1, 0, 6, quick),
            SentRequest(2, 8, 20, slow),
            SentRequest(3, 0, 1, APIError("no")),
        ]
    )
    assert (summary["requests_per_s"], summary["output_tokens_per_s"]) == (2 / 20, 10 / 20)
    assert summary["errors"] == [{"message": "no", "count": 1}]
    assert {name: (got["p50"], got["max"]) for name, got in summary["latency"].items()} == {
        "ttft_s": (3, 4),
        "time_per_output_token_s": (1.5, 2),
        "chunk_gap_s": (2, 8),
        "wall_s": (9, 12),
    }
    assert summary["latency"]["ttft_s"]["p90"] == pytest.approx(3.8)
