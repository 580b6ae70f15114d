"""A coding agent's conversation, replayed on Skipstone and on peers, with a restart halfway."""

import shlex
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from typing import Any

from skipstone.bench.agent.opening import TOOLS
from skipstone.bench.agent.replay import CACHE_MARK, Replay, Server, replay, turns_before_restart
from skipstone.bench.agent.turns import COPIED_RUN, Turn, copied_share, render_turns
from skipstone.bench.harness.model import BenchSpec, PackedModel
from skipstone.bench.harness.results import BenchError, Report, new_report
from skipstone.bench.harness.rounds import group_by, interleave, ratio_spread, spread
from skipstone.bench.harness.servers import split_server_command
from skipstone.bench.harness.tables import Drawing, format_spread, new_table
from skipstone.chat.prompt import PromptBuilder
from skipstone.chat.template import ChatTemplate
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import Progress

_METHOD = (
    "Every server gets the same token ids, rendered once with the model's chat template, and "
    "writes as many tokens as the script's reply has, with the end token banned. The script's "
    "reply, not the server's, goes into the next prompt. Tools take no time.",
    "Servers run one at a time, each from an empty cache folder. Prefill is the time to each "
    "turn's first text, and decode is the rest. The restart runs from the end of a turn until a "
    "new process is ready, and includes saving and restoring a peer's slot. The first start is not "
    "timed. A ratio is a server's total over the first row's, within a round.",
    "A peer that saves its slot has two rows from one replay. The turn after the restart runs "
    "twice, in two new processes, without the restore and with it. The rows share the other turns.",
    f"Copied is the share of generated tokens that end a run of {COPIED_RUN} which an earlier "
    "prompt or reply holds. Replies that copy more than the script's own flatter n-gram lookup.",
)
_COPIED_MARGIN = 0.05
_PARTS = ("prefill_s", "decode_s", "restart_s", "total_s")


def measure(args: Namespace, progress: Progress) -> Report:
    spec = BenchSpec.from_args(args)
    servers = _servers(spec, args.speculate or ["auto"], args.peer_command)
    model = PackedModel(spec, progress)
    turns = _turns(model, args.turns)
    trials = {server.name: partial(replay, server, turns, progress=progress) for server in servers}
    samplings = [_sampling(model.tokenizer, args.temperature, seed) for seed in range(args.rounds)]
    replays = interleave(trials, samplings, "Rounds", lambda *_: None)
    rows = []
    for server in servers:
        rounds = replays[server.name]
        for name in rounds[0]:
            summary = _summarize([each[name] for each in rounds], turns, model.tokenizer)
            rows.append({"name": name, "command": shlex.join(server.command), **summary})
    for row in rows:
        row["ratio"] = ratio_spread(row["total_s"]["rounds"], rows[0]["total_s"]["rounds"])
    workload = {
        "tools": len(TOOLS),
        "temperature": args.temperature,
        "restart_after_turn": turns_before_restart(len(turns)),
        "prompt_tokens": [len(turn.prompt) for turn in turns],
        "reply_tokens": [len(turn.reply) for turn in turns],
        "copied_share": copied_share(turns),
    }
    results = {"rounds": args.rounds, "workload": workload, "servers": rows}
    return new_report("agent", _METHOD, **model.facts, **results)


def _servers(spec: BenchSpec, speculate: Sequence[str], peers: Sequence[str]) -> list[Server]:
    servers = [
        Server(
            "Skipstone" if value == "auto" else f"Skipstone, --speculate {value}",
            spec.serve_command("--speculate", value, "--prefix-cache-dir", CACHE_MARK),
        )
        for value in dict.fromkeys(speculate)
    ]
    for number, command in enumerate(peers, 1):
        servers.append(Server(f"Peer {number}", split_server_command(command)))
    return servers


def _turns(model: PackedModel, count: int) -> list[Turn]:
    turns = render_turns(PromptBuilder(ChatTemplate.load(model.folder), model.tokenizer))
    if not 2 <= count <= len(turns):
        raise BenchError(f"--turns must be from 2 to {len(turns)}, not {count}.")
    needed = max(len(turn.prompt) + len(turn.reply) for turn in turns[:count])
    if needed > model.info.max_model_len:
        raise BenchError(
            f"{count} turns need a context of {needed:,} tokens, and the model has "
            f"{model.info.max_model_len:,}. Use another model, or fewer --turns."
        )
    return turns[:count]


def _sampling(tokenizer: Tokenizer, temperature: float, seed: int) -> dict[str, Any]:
    # Under `ignore_eos` some servers ban the end token and others write past it, so ban it on all.
    banned = {} if tokenizer.eos_token_id is None else {tokenizer.eos_token_id: -100}
    # Servers have different defaults for these.
    truncation = {"top_k": 40, "top_p": 1.0, "min_p": 0.0}
    ending = {"ignore_eos": True, "logit_bias": banned}
    return {"temperature": temperature, "seed": seed, **truncation, **ending}


def _seconds(result: Replay) -> dict[str, float]:
    prefill_s = sum(turn.prefill_s for turn in result.turns)
    decode_s = sum(turn.decode_s for turn in result.turns)
    parts = (prefill_s, decode_s, result.restart_s)
    return dict(zip(_PARTS, (*parts, sum(parts)), strict=True))


def _summarize(
    replays: Sequence[Replay], turns: Sequence[Turn], tokenizer: Tokenizer
) -> dict[str, Any]:
    seconds = [_seconds(each) for each in replays]
    encode = partial(tokenizer.encode, add_special_tokens=False)
    copied = [
        copied_share(
            Turn(turn.prompt, encode(timed.text))
            for turn, timed in zip(turns, each.turns, strict=True)
        )
        for each in replays
    ]
    cached = [[turn.cached_tokens for turn in each.turns] for each in replays]
    prompt_tokens = sum(len(turn.prompt) for turn in turns)
    prefilled = [prompt_tokens - sum(filter(None, counts)) for counts in cached]
    reports_cache = any(count is not None for counts in cached for count in counts)
    return {
        **{part: spread([each[part] for each in seconds]) for part in _PARTS},
        "prefilled_tokens": spread(prefilled) if reports_cache else None,
        "copied_share": spread(copied),
        "turns": [[turn._asdict() for turn in each.turns] for each in replays],
    }


def draw(report: Report) -> Drawing:
    workload = report["workload"]
    prompts = workload["prompt_tokens"]
    yield (
        f"{len(prompts)} turns with {workload['tools']} tools, and a restart after turn "
        f"{workload['restart_after_turn']}. Prompts grow from {prompts[0]:,} to {prompts[-1]:,} "
        f"tokens. The script's replies have {sum(workload['reply_tokens']):,} tokens, of which "
        f"{workload['copied_share']:.0%} are copied."
    )
    headers = ("Prefill", "Decode", "Restart", "Total", "Ratio", "Tokens prefilled", "Copied")
    table = new_table("Seconds", *headers)
    for row in report["servers"]:
        prefilled = row["prefilled_tokens"]
        table.add_row(
            row["name"],
            *(f"{row[part]['median']:,.1f}" for part in _PARTS),
            format_spread(row["ratio"], ".2f"),
            f"{prefilled['median']:,.0f}" if prefilled else "-",
            f"{row['copied_share']['median']:.0%}",
        )
    yield table
    for command, rows in group_by(report["servers"], lambda row: row["command"]).items():
        yield f"{', and '.join(row['name'] for row in rows)}: {command}"
    for row in report["servers"]:
        if row["copied_share"]["median"] > workload["copied_share"] + _COPIED_MARGIN:
            yield (
                f"{row['name']} copied more than the script does, so n-gram lookup gains more than "
                "it would for this agent. Raise --temperature."
            )
