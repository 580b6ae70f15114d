"""The totals and the engines' state, in Prometheus's text format and under vLLM's names."""

from collections.abc import Iterator, Mapping
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from skipstone.cache.store import WindowStats
from skipstone.engine.events import EngineStats
from skipstone.pooling.worker import PoolingStats
from skipstone.server.metrics.totals import BUCKETS_S, ModelMetrics

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_GAUGES = {
    "vllm:num_requests_running": "Sequences in the running batch.",
    "vllm:num_requests_waiting": "Sequences that wait for a place in it.",
    "vllm:kv_cache_usage_perc": "The share of the KV cache that live requests hold, from 0 to 1.",
    "skipstone:kv_cache_pages_used": "Pages that live requests hold.",
    "skipstone:kv_cache_pages_cached": "Pages that only the prefix cache holds.",
    "skipstone:kv_cache_pages_free": "Pages that nothing holds.",
}
# By their fields in `WindowStats`. They are left out unless a model has window pages.
_WINDOW_GAUGES = {
    "pages_used": "Sliding layers' pages that live requests hold.",
    "pages_cached": "Sliding layers' pages that only the prefix cache holds.",
    "pages_free": "Sliding layers' pages that nothing holds.",
}
_COUNTERS = {
    "prompt_tokens": "Tokens of prompts, cached ones included.",
    "generation_tokens": "Tokens generated.",
    "prefix_cache_queries": "Prompt tokens that were looked for in the prefix cache.",
    "prefix_cache_hits": "Prompt tokens that were found there.",
}
# The engine keeps these, each in the field named, so they start again when a model is reloaded.
_ENGINE_COUNTERS = {
    "num_preemptions": ("preemptions", "Sequences set aside for lack of pages."),
    "spec_decode_num_drafts": ("drafts", "Drafts checked."),
    "spec_decode_num_draft_tokens": ("draft_tokens", "Tokens in those drafts."),
    "spec_decode_num_accepted_tokens": ("accepted_tokens", "Tokens of those that were kept."),
}
# By their fields in `DiskStats`. They are left out unless a model has a prefix cache on disk.
_DISK_GAUGES = {
    "used_bytes": "The size of the prefix cache's folder.",
    "limit_bytes": "The most that it may hold.",
}
_DISK_COUNTERS = {
    "restored_tokens": "Tokens whose KV cache was read from the folder.",
    "written_bytes": "Bytes written to it.",
    "evicted_bytes": "Bytes removed to keep it within its limit.",
    "damaged_files": "Files that could not be read back, and counted as misses.",
    "skipped_files": "Files not written, for want of room or because the disk failed or lagged.",
}
# By their fields in `EngineStats`. They are left out until a model has encoded or reused a tile.
_IMAGE_GAUGES = {"image_bytes_cached": "Memory in the caches of decoded and of encoded tiles."}
_IMAGE_COUNTERS = {
    "image_tiles_encoded": "Tiles of images that went through the vision tower.",
    "image_tiles_reused": "Tiles that the prefix cache or an earlier encoding supplied.",
}
# By their fields in `PoolingStats`. They are left out unless an embedder or a reranker is loaded.
_POOLING_COUNTERS = {
    "passes": "Passes of an embedder or a reranker.",
    "texts": "Texts or pairs in those passes.",
    "tokens": "Tokens in those passes.",
}
_HISTOGRAMS = {
    "time_to_first_token": "From a request's arrival to its first token.",
    "inter_token_latency": "Between one token of a choice and the next.",
    "e2e_request_latency": "From a request's arrival to its last token.",
    "request_time_per_output_token": "A request's mean time between tokens.",
    "request_queue_time": "From a request's submission to its first pass.",
    "request_prefill_time": "From a request's first pass to its first token.",
    "request_decode_time": "From a request's first token to its last.",
}
_MODEL = ["model_name"]


class Exposition(Collector):
    def __init__(
        self,
        totals: Mapping[str, ModelMetrics],
        engines: Mapping[str, EngineStats],
        poolers: Mapping[str, PoolingStats] | None = None,
    ) -> None:
        self._totals = totals
        self._engines = engines
        self._poolers = poolers or {}

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield from self._engine_state()
        yield from self._windows()
        yield from self._engine_counters()
        yield from self._disk()
        yield from self._images()
        yield from self._pooling()
        yield from self._counters()
        yield from self._histograms()

    def _engine_state(self) -> Iterator[Metric]:
        gauges = [GaugeMetricFamily(name, text, labels=_MODEL) for name, text in _GAUGES.items()]
        for model in dict.fromkeys([*self._engines, *self._poolers]):  # It may be in both.
            stats, pooler = self._engines.get(model), self._poolers.get(model, PoolingStats())
            values: list[float] = [pooler.running, pooler.waiting]
            if stats:
                values = [pooler.running + stats.running, pooler.waiting + stats.waiting]
                values += [stats.kv_cache_usage, stats.pages_used]
                values += [stats.pages_cached, stats.pages_free]
            for gauge, value in zip(gauges, values, strict=False):
                gauge.add_metric([model], value)
        yield from gauges

    def _windows(self) -> Iterator[Metric]:
        pools = {
            model: s.windows for model, s in self._engines.items() if s.windows != WindowStats()
        }
        return _families("kv_cache_window_", _WINDOW_GAUGES, {}, pools)

    def _engine_counters(self) -> Iterator[Metric]:
        for name, (field, text) in _ENGINE_COUNTERS.items():
            counter = CounterMetricFamily(f"vllm:{name}", text, labels=_MODEL)
            for model, stats in self._engines.items():
                counter.add_metric([model], getattr(stats, field))
            yield counter
        by_position = CounterMetricFamily(
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Tokens kept, by their position in the draft.",
            labels=[*_MODEL, "position"],
        )
        for model, stats in self._engines.items():
            for position, count in enumerate(stats.accepted_by_position or [0]):
                by_position.add_metric([model, str(position)], count)
        yield by_position

    def _disk(self) -> Iterator[Metric]:
        disks = {model: s.disk for model, s in self._engines.items() if s.disk}
        return _families("prefix_cache_disk_", _DISK_GAUGES, _DISK_COUNTERS, disks)

    def _images(self) -> Iterator[Metric]:
        seen = {
            model: s
            for model, s in self._engines.items()
            if s.image_tiles_encoded or s.image_tiles_reused
        }
        return _families("", _IMAGE_GAUGES, _IMAGE_COUNTERS, seen)

    def _pooling(self) -> Iterator[Metric]:
        return _families("pooling_", {}, _POOLING_COUNTERS, self._poolers)

    def _counters(self) -> Iterator[Metric]:
        for name, text in _COUNTERS.items():
            counter = CounterMetricFamily(f"vllm:{name}", text, labels=_MODEL)
            for model, totals in self._totals.items():
                counter.add_metric([model], totals.counters[name])
            yield counter
        finished = CounterMetricFamily(
            "vllm:request_success", "Choices that ended.", labels=[*_MODEL, "finished_reason"]
        )
        for model, totals in self._totals.items():
            for reason in ("stop", "length", "abort", "error"):
                finished.add_metric([model, reason], totals.finished[reason])
        yield finished

    def _histograms(self) -> Iterator[Metric]:
        edges = [*map(str, BUCKETS_S), "+Inf"]
        for name, text in _HISTOGRAMS.items():
            family = HistogramMetricFamily(f"vllm:{name}_seconds", text, labels=_MODEL)
            for model, totals in self._totals.items():
                histogram = totals.histograms[name]
                buckets = list(zip(edges, accumulate(histogram.counts), strict=True))
                family.add_metric([model], buckets, histogram.sum)
            yield family


def _families(
    prefix: str, gauges: dict[str, str], counters: dict[str, str], by_model: Mapping[str, object]
) -> Iterator[Metric]:
    """A metric for each named field of the models' stats. There are none without a model."""
    for field, text in (gauges | counters).items() if by_model else ():
        kind = GaugeMetricFamily if field in gauges else CounterMetricFamily
        family = kind(f"skipstone:{prefix}{field}", text, labels=_MODEL)
        for model, stats in by_model.items():
            family.add_metric([model], getattr(stats, field))
        yield family
