"""Watches one request's updates, for the metrics, the access log and the traffic log."""

import time
from collections import defaultdict
from typing import TYPE_CHECKING

from skipstone.frontend.events import Update
from skipstone.frontend.generation import Generation
from skipstone.frontend.summary import Summary, sampled_sequences
from skipstone.server.metrics.totals import Metrics
from skipstone.types import Usage

if TYPE_CHECKING:
    from skipstone.datafiles.traffic import TrafficLog


class RequestMonitor:
    def __init__(self, generation: Generation, metrics: Metrics, log: "TrafficLog | None") -> None:
        self._generation = generation
        self._metrics = metrics[generation.model.name]
        self._token_gaps = self._metrics.histograms["inter_token_latency"]
        self._last_token_at: dict[int, float] = {}  # By choice.
        self._n = generation.requests[0].params.n
        self._generated = [0] * len(generation.requests)  # By prompt.
        self._unfinished = self._n * len(generation.requests)
        self._summary: Summary | None = None
        # The log holds tokens alone, from which training could not recompute a reply to an image.
        self._log = None if any(request.images for request in generation.requests) else log
        self._logged_tokens: defaultdict[int, list[int]] = defaultdict(list)  # By choice.

    def add(self, update: Update) -> None:
        now, choice, delta = time.perf_counter(), update.index, update.delta
        if delta.token_ids and (last := self._last_token_at.get(choice)) is not None:
            self._token_gaps.observe(now - last)
        self._last_token_at[choice] = now
        # A prompt's usage also counts the `best_of` candidates that lost, so it corrects the count.
        usage, seen = delta.usage, self._generated[choice // self._n]
        count = len(delta.token_ids) if usage is None else max(0, usage.completion_tokens - seen)
        self._generated[choice // self._n] += count
        self._metrics.counters["generation_tokens"] += count
        if self._log:
            tokens = self._logged_tokens[choice]
            tokens += delta.token_ids
            if tokens and delta.finish_reason is not None:
                self._log.add(self._generation.model.name, update.prompt.token_ids, tokens)
        if delta.finish_reason is not None:
            self._unfinished -= 1
            self._metrics.finished[delta.finish_reason] += 1
        if usage is not None:
            self._summary = update.summary
            self._observe(usage)

    def close(self, failed: bool) -> dict[str, object]:
        """Count the choices that never finished, and give the fields for the access log."""
        fields: dict[str, object] = {
            "prompt_tokens": sum(len(prompt.token_ids) for prompt in self._generation.prompts),
            "completion_tokens": sum(self._generated),
        }
        if summary := self._summary:
            fields["cached_tokens"] = summary.cached_tokens
            fields["ttft_s"] = f"{summary.ttft_s:.3f}"
            fields["decode_tok_s"] = f"{summary.decode_tokens_per_s:.1f}"
        else:
            fields["ended"] = reason = "error" if failed else "abort"
            self._metrics.finished[reason] += self._unfinished
        return fields

    def _observe(self, usage: Usage) -> None:
        self._metrics.counters.update(
            prompt_tokens=usage.prompt_tokens,
            prefix_cache_queries=usage.prompt_tokens,
            prefix_cache_hits=usage.cached_tokens,
        )
        ttft_s = self._generation.setup_s + usage.queue_s + usage.prefill_s
        seconds = {
            "time_to_first_token": ttft_s,
            "e2e_request_latency": ttft_s + usage.decode_s,
            "request_queue_time": usage.queue_s,
            "request_prefill_time": usage.prefill_s,
            "request_decode_time": usage.decode_s,
        }
        sequences = sampled_sequences(self._generation.requests[0])
        if (steps := usage.completion_tokens / sequences - 1) > 0:
            seconds["request_time_per_output_token"] = usage.decode_s / steps
        for name, value in seconds.items():
            self._metrics.histograms[name].observe(value)
