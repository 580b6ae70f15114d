"""`skipstone bench agent`."""

import json
import shlex
import sys
from itertools import groupby, pairwise
from pathlib import Path

import jsonschema
import pytest

from skipstone.bench.agent.opening import TOOLS
from skipstone.bench.agent.replay import Server, replay
from skipstone.bench.agent.script import conversation
from skipstone.bench.agent.turns import Turn, copied_share, render_turns
from skipstone.bench.harness.results import BenchError
from skipstone.chat.prompt import PromptBuilder
from skipstone.chat.template import ChatTemplate
from skipstone.cli import main
from skipstone.cli.bench import print_tables
from skipstone.text.tokenizer import Tokenizer

PEER = [sys.executable, str(Path(__file__).with_name("mock_slot_peer.py")), "--port", "{port}"]
SAVING = ["--slot-save-path", "{cache}"]
TURNS = [Turn(list(range(10 * n)), [7] * n) for n in (1, 2, 3, 4)]


def run_peer(*options):
    server = Server("The peer", [*PEER, *map(str, options)])
    return replay(server, TURNS, {"seed": 3}, lambda *_: None)


def test_every_call_fits_its_tools_schema():
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}
    calls = [call["function"] for each in conversation() for call in each.get("tool_calls", ())]
    assert len(schemas) == 15
    assert {"read_file", "edit_file"} <= {call["name"] for call in calls}
    for call in calls:
        closed = schemas[call["name"]] | {"additionalProperties": False}
        jsonschema.validate(json.loads(call["arguments"]), closed)


@pytest.mark.slow
def test_each_prompt_extends_the_last_and_all_fit_in_8192_tokens(smol_135m):
    tokenizer = Tokenizer.load(smol_135m)
    turns = render_turns(PromptBuilder(ChatTemplate.load(smol_135m), tokenizer))
    assert len(turns) == 20
    assert 3900 < len(turns[0].prompt) < 4100
    assert len(turns[-1].prompt) + len(turns[-1].reply) < 8192
    assert all(tool["function"]["name"] in tokenizer.decode(turns[0].prompt) for tool in TOOLS)
    for (prompt, reply), following in pairwise(turns):
        assert following.prompt[: len(prompt) + len(reply)] == prompt + reply


@pytest.mark.parametrize(
    ("replies", "share"),
    [
        ([[20, 21, 22, 23]], 0),
        ([[0, 1, 2, 3, 4, 5]], 3 / 6),  # From the prompt.
        ([[20] * 8], 4 / 8),  # From itself.
        ([[20, 21, 22], [20, 21, 22]], 3 / 6),  # From a reply that no prompt holds.
        ([[]], 0),
    ],
)
def test_a_token_is_copied_if_it_ends_a_run_seen_before(replies, share):
    assert copied_share(Turn(list(range(10)), reply) for reply in replies) == share


def test_a_restart_halfway_loses_a_cache_that_is_not_saved():
    [result] = run_peer().values()
    assert [turn.cached_tokens for turn in result.turns] == [0, 10, 0, 30]


def test_a_peer_that_saves_its_slot_is_timed_without_the_restore_and_with_it(tmp_path):
    results = run_peer(*SAVING, "--log", tmp_path / "log")
    plain, restored = results["The peer"], results["The peer, slot restored"]
    assert [turn.cached_tokens for turn in plain.turns] == [0, 10, 0, 30]
    assert [turn.cached_tokens for turn in restored.turns] == [0, 10, 20, 30]
    assert restored.restart_s > plain.restart_s > 0
    log = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    processes = groupby(log, lambda entry: entry["pid"])
    assert [[entry["path"] for entry in entries] for _, entries in processes] == [
        ["/v1/completions", "/v1/completions", "/slots/0?action=save"],
        ["/v1/completions"],
        ["/slots/0?action=restore", "/v1/completions", "/v1/completions"],
    ]
    sent = [entry["body"] for entry in log if "prompt" in entry["body"]]
    assert [(body["prompt"], body["max_tokens"], body["seed"]) for body in sent] == [
        (TURNS[at].prompt, len(TURNS[at].reply), 3) for at in (0, 1, 2, 2, 3)
    ]


def test_a_peer_that_does_less_work_is_not_timed():
    with pytest.raises(BenchError, match="The peer reported 0 as `completion_tokens`, not 1"):
        run_peer("--short")


def test_a_slot_that_is_not_saved_is_an_error():
    with pytest.raises(BenchError, match=r"did not save its slot .*no such folder"):
        run_peer("--slot-save-path", "{cache}/missing")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--turns", "1"], "--turns must be from 2 to 20"),
        (["--turns", "21"], "--turns must be from 2 to 20"),
        ([], "20 turns need a context of"),
        (["--peer-command", "server --port 80"], "must hold {port}"),
    ],
)
def test_a_replay_that_cannot_work_is_refused(tiny_model, capsys, options, message):
    assert main(["bench", "agent", str(tiny_model), *options]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_skipstone_and_a_peer_that_saves_prefill_the_opening_once(smol_135m, capsys):
    peers = ["--peer-command", shlex.join(PEER + SAVING)]
    assert main(["bench", "agent", str(smol_135m), "--turns", "2", *peers, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    first, second = report["workload"]["prompt_tokens"]
    ours, forgetful, saving = report["servers"]
    assert second - 32 < ours["prefilled_tokens"]["median"] <= second + 32
    assert forgetful["prefilled_tokens"]["median"] == first + second
    assert saving["prefilled_tokens"]["median"] == second
    for row in report["servers"]:
        parts = [row[part]["median"] for part in ("prefill_s", "decode_s", "restart_s")]
        assert row["total_s"]["median"] == pytest.approx(sum(parts))
        assert row["ratio"]["median"] == row["total_s"]["median"] / ours["total_s"]["median"]
    print_tables(report)
    table = capsys.readouterr().out
    assert "Peer 1, slot restored" in table
    assert f"{first + second:,}" in table
    assert "Peer 1 copied more than the script" in table  # The mock repeats one word.
