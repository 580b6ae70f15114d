"""What one reply cost: counted as its deltas pass, for the reply, the metrics and the log."""

import mmap
import time
from collections.abc import Sequence
from pathlib import Path

from skipstone.loaded import LoadedModel
from skipstone.server.http.exchange import Exchange
from skipstone.server.http.wire import Json
from skipstone.types import Delta, Request, Usage


class Tally:
    """Make it just before the requests are submitted: the engine's times count from there."""

    def __init__(self, exchange: Exchange, model: LoadedModel, requests: Sequence[Request]) -> None:
        self.usages: list[Usage] = []
        self._exchange = exchange
        self._model = model
        self._requests = requests
        self._metrics = exchange.state.metrics[model.name]
        self._gaps = self._metrics.histograms["inter_token_latency"]
        self._lead_s = time.perf_counter() - exchange.started  # Reading, loading and tokenising.
        self._generated = [0] * len(requests)
        self._last_seen: dict[tuple[int, int], float] = {}
        self._choices = sum(request.params.n for request in requests)
        self._unfinished = self._choices
        self._log = exchange.state.settings.traffic_log
        self._replies: dict[tuple[int, int], list[int]] = {}  # Kept only for the log.

    @property
    def done(self) -> bool:
        return len(self.usages) == len(self._requests)

    def add(self, position: int, delta: Delta) -> None:
        now, choice = time.perf_counter(), (position, delta.index)
        if delta.token_ids and (last := self._last_seen.get(choice)) is not None:
            self._gaps.observe(now - last)
        self._last_seen[choice] = now
        # The usage has the last word, as it also counts the candidates that lost.
        usage, seen = delta.usage, self._generated[position]
        count = len(delta.token_ids) if usage is None else max(0, usage.completion_tokens - seen)
        self._generated[position] += count
        self._metrics.counters["generation_tokens"] += count
        if self._log:
            reply = self._replies.setdefault(choice, [])
            reply += delta.token_ids
            if reply and delta.finish_reason is not None:
                self._log.add(self._model.name, self._requests[position].prompt, reply)
        if delta.finish_reason is not None:
            self._unfinished -= 1
            self._metrics.finished[delta.finish_reason] += 1
        if usage is not None:
            self.usages.append(usage)
            self._observe(usage, self._requests[position])

    def close(self, failed: bool) -> None:
        prompt = sum(len(request.prompt) for request in self._requests)
        notes = self._exchange.notes
        notes.update(prompt_tokens=prompt, completion_tokens=sum(self._generated))
        if self.done:
            timings = self._timings()
            notes["cached_tokens"] = prompt - timings["new_prefill_tokens"]
            notes["ttft_s"] = f"{timings['ttft_s']:.3f}"
            notes["decode_tok_s"] = f"{timings['decode_tok_s']:.1f}"
        else:
            notes["ended"] = reason = "error" if failed else "abort"
            self._metrics.finished[reason] += self._unfinished

    def mtplx_stats(self) -> Json:
        """Call it once `done`."""
        counted, cached = self._model.memory()
        # The resident set has the buffers too, but lacks any weights that are still only mapped.
        active = max(counted, _resident_bytes() - cached)
        memory = {"active_memory_bytes": active, "cache_memory_bytes": cached}
        # Not in `usage`, which is the same however the reply was sped up.
        drafts = {
            "drafted_tokens": sum(usage.draft_tokens for usage in self.usages),
            "accepted_drafts": sum(usage.accepted_tokens for usage in self.usages),
        }
        return self._timings() | memory | drafts

    def _timings(self) -> Json:
        """The prompts of a batch overlap, so a phase runs from its first start to its last end."""
        usages = self.usages
        queue_s = min(usage.queue_s for usage in usages)
        firsts = [usage.queue_s + usage.prefill_s for usage in usages]
        end = max(first + usage.decode_s for first, usage in zip(firsts, usages, strict=True))
        prefill_s, decode_s = max(firsts) - queue_s, end - min(firsts)
        new = sum(usage.prompt_tokens - usage.cached_tokens for usage in usages)
        # Each sequence's first token comes out of the prefill, and takes none of the decode time.
        decoded = sum(self._generated) - sum(map(width, self._requests))
        decode_rate = decoded / decode_s if decoded > 0 and decode_s else 0.0
        return {
            "ttft_s": self._lead_s + min(firsts),
            "queue_s": queue_s,
            "new_prefill_tokens": new,
            "prefill_elapsed_s": prefill_s,
            "prompt_eval_time_s": prefill_s,
            "prefill_tok_s": new / prefill_s if prefill_s else 0.0,
            "decode_elapsed_s": decode_s,
            "decode_tok_s": decode_rate,
            "tok_s": decode_rate,
        }

    def _observe(self, usage: Usage, request: Request) -> None:
        self._metrics.counters.update(
            prompt_tokens=usage.prompt_tokens,
            prefix_cache_queries=usage.prompt_tokens,
            prefix_cache_hits=usage.cached_tokens,
        )
        ttft_s = self._lead_s + usage.queue_s + usage.prefill_s
        seconds = {
            "time_to_first_token": ttft_s,
            "e2e_request_latency": ttft_s + usage.decode_s,
            "request_queue_time": usage.queue_s,
            "request_prefill_time": usage.prefill_s,
            "request_decode_time": usage.decode_s,
        }
        if (steps := usage.completion_tokens / width(request) - 1) > 0:
            seconds["request_time_per_output_token"] = usage.decode_s / steps
        for name, value in seconds.items():
            self._metrics.histograms[name].observe(value)


def width(request: Request) -> int:
    """How many sequences a request's usage counts."""
    return max(request.params.n, request.params.best_of or 1)


def _resident_bytes() -> int:
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    except OSError:
        import psutil

        return psutil.Process().memory_info().rss
