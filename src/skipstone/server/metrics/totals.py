"""Running totals for `/metrics`.

They are plain numbers because importing prometheus_client takes 17 ms, 4% of start-up. It
is imported only to write them out.
"""

from bisect import bisect_left
from collections import Counter, defaultdict

# In seconds. One scale serves all: on a CPU a token takes milliseconds, and a prompt up to minutes.
BUCKETS_S = (
    *(0.001, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75),
    *(1.0, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0, 160.0, 640.0, 2560.0),
)


class Histogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(BUCKETS_S) + 1)
        self.sum = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKETS_S, seconds)] += 1
        self.sum += seconds


class ModelMetrics:
    """One model's totals, by vLLM's names. They outlive its unloading."""

    def __init__(self) -> None:
        self.counters: Counter[str] = Counter()
        self.finished: Counter[str] = Counter()  # Choices, by their reason.
        self.histograms: defaultdict[str, Histogram] = defaultdict(Histogram)


Metrics = defaultdict[str, ModelMetrics]  # By the model's name. Only the event loop uses it.
