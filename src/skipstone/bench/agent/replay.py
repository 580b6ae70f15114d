"""Replaying the conversation on one server, with a restart in the middle."""

import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from skipstone.bench.agent.turns import Turn
from skipstone.bench.harness.results import BenchError
from skipstone.bench.harness.rounds import track
from skipstone.bench.harness.servers import ServerAddress, run_server
from skipstone.bench.harness.streams import stream_completions
from skipstone.client.result import first_number
from skipstone.types import Progress

CACHE_MARK = "{cache}"
_SLOT_FLAG = "--slot-save-path"


@dataclass(frozen=True)
class Server:
    """`{cache}` in the command stands for a folder that starts empty and outlives the restart."""

    name: str
    command: Sequence[str]

    @property
    def saves_slot(self) -> bool:
        """llama.cpp's server keeps its KV cache over a restart only if a client asks it to."""
        return _SLOT_FLAG in self.command


class TimedTurn(NamedTuple):
    prefill_s: float
    decode_s: float
    cached_tokens: float | None  # None if the server does not say.
    text: str


class Replay(NamedTuple):
    turns: list[TimedTurn]
    restart_s: float


def turns_before_restart(turns: int) -> int:
    return turns // 2


def replay(
    server: Server, turns: Sequence[Turn], sampling: dict[str, Any], progress: Progress
) -> dict[str, Replay]:
    """The results by row. A server that saves its slot has a row with that, and one without."""
    half = turns_before_restart(len(turns))
    remaining = track(turns, server.name, progress)
    with tempfile.TemporaryDirectory(prefix="skipstone-bench-") as folder:
        command = [word.replace(CACHE_MARK, folder) for word in server.command]
        with run_server(server.name, command) as running:
            before = [_run_turn(running.address, next(remaining), sampling) for _ in range(half)]
            save_s = _slot_action(running.address, "save") if server.saves_slot else 0.0
            stopping_at = time.perf_counter()
        with run_server(server.name, command) as running:
            restart_s = time.perf_counter() - stopping_at
            if not server.saves_slot:
                after = [_run_turn(running.address, turn, sampling) for turn in remaining]
                return {server.name: Replay([*before, *after], restart_s)}
            # Only this turn depends on the restore, since it fills the cache for the rest.
            unrestored = _run_turn(running.address, turns[half], sampling)
        with run_server(server.name, command) as running:
            restore_s = _slot_action(running.address, "restore")
            after = [_run_turn(running.address, turn, sampling) for turn in remaining]
    return {
        server.name: Replay([*before, unrestored, *after[1:]], restart_s),
        f"{server.name}, slot restored": Replay([*before, *after], save_s + restart_s + restore_s),
    }


def _run_turn(address: ServerAddress, turn: Turn, sampling: dict[str, Any]) -> TimedTurn:
    body = {**sampling, "prompt": turn.prompt, "max_tokens": len(turn.reply)}
    [reply] = stream_completions(address, [body])
    ended_at = time.perf_counter()
    asked = {"prompt_tokens": len(turn.prompt), "completion_tokens": len(turn.reply)}
    for field, count in asked.items():
        if reply.usage.get(field) != count:
            raise BenchError(
                f"{address.label} reported {reply.usage.get(field)!r} as `{field}`, not {count}, "
                "so it did other work than it was given. It must take token ids, honour "
                "`ignore_eos`, stream with usage and have room for the whole conversation."
            )
    first_at = reply.chunks[0][0] if reply.chunks else ended_at
    return TimedTurn(
        prefill_s=first_at - reply.sent_at,
        decode_s=ended_at - first_at,
        cached_tokens=first_number(reply.usage.get("prompt_tokens_details"), "cached_tokens"),
        text="".join(text for _, text in reply.chunks),
    )


def _slot_action(address: ServerAddress, action: str) -> float:
    """Returns the seconds that it took."""
    started_at = time.perf_counter()
    status, body = address.fetch(f"/slots/0?action={action}", {"filename": "slot.bin"})
    if status != 200:
        raise BenchError(
            f"{address.label} did not {action} its slot (HTTP status {status}: "
            f"{body[:200].decode(errors='replace')!r}). Give it `{_SLOT_FLAG} {CACHE_MARK} "
            f"--parallel 1`, or leave {_SLOT_FLAG} out."
        )
    return time.perf_counter() - started_at
