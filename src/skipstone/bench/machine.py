"""The machine's measured limits, and the token rates that they allow a model."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Final

from skipstone import machine
from skipstone.backends.cpu.runtime import open_runtime
from skipstone.bench.harness.results import Report, new_report

if TYPE_CHECKING:
    from skipstone.bench.harness.workloads import Load

_MAC_KINDS: Final = ("int8", "int16", "float32")
# Several times any CPU's last cache, so that the reads come from memory.
_READ_BYTES = 1 << 30
QUICK_READ_BYTES = 1 << 29  # For probes between turns.

METHOD = (
    "The machine's rates are the best of several rounds of the engine's own read and multiply-add "
    "loops, on the engine's threads and instruction set."
)


@dataclass(frozen=True)
class Limits:
    threads: int
    isa: str
    read_bytes_per_s: float
    macs_per_s: dict[str, float]  # By the type of the operands.

    def best(self, other: "Limits") -> "Limits":
        """Noise only ever slows a loop down, so the higher reading is the truer."""
        return Limits(
            self.threads,
            self.isa,
            max(self.read_bytes_per_s, other.read_bytes_per_s),
            {kind: max(rate, other.macs_per_s[kind]) for kind, rate in self.macs_per_s.items()},
        )


@dataclass(frozen=True, kw_only=True)
class ModelCost:
    """The least work that a model asks of the machine."""

    weight_bytes_per_step: int
    kv_bytes_per_token: int
    layer_macs_per_token: int
    head_macs_per_token: int
    attention_macs_per_pair: int  # Of one query position and one key position, over all layers.
    product_kind: str  # The type that the matrix products run in.
    attention_kind: str


@dataclass(frozen=True)
class Bound:
    """The least time for some tokens, by each of the machine's limits."""

    tokens: int
    memory_s: float
    compute_s: float

    @property
    def tokens_per_s(self) -> float:
        return self.tokens / max(self.memory_s, self.compute_s)

    @property
    def by(self) -> str:
        return "memory" if self.memory_s > self.compute_s else "compute"


def bound(cost: ModelCost, limits: Limits, load: "Load", phase: str) -> Bound:
    if phase == "prompt":
        return prompt_bound(cost, limits, load.prompt_tokens)
    return decode_bound(cost, limits, load.streams, load.prompt_tokens + load.new_tokens / 2)


def prompt_bound(cost: ModelCost, limits: Limits, tokens: int) -> Bound:
    """A prompt needs one row of logits, and could do with one read of the weights."""
    return _bound(
        cost,
        limits,
        tokens,
        read_bytes=cost.weight_bytes_per_step,
        product_macs=tokens * cost.layer_macs_per_token + cost.head_macs_per_token,
        pairs=tokens * (tokens + 1) / 2,
    )


def decode_bound(cost: ModelCost, limits: Limits, streams: int, context: float) -> Bound:
    """A step reads the weights once, and each stream's keys and values."""
    return _bound(
        cost,
        limits,
        streams,
        read_bytes=cost.weight_bytes_per_step + streams * context * cost.kv_bytes_per_token,
        product_macs=streams * (cost.layer_macs_per_token + cost.head_macs_per_token),
        pairs=streams * context,
    )


def _bound(
    cost: ModelCost,
    limits: Limits,
    tokens: int,
    *,
    read_bytes: float,
    product_macs: float,
    pairs: float,
) -> Bound:
    memory_s = read_bytes / limits.read_bytes_per_s
    compute_s = (
        product_macs / limits.macs_per_s[cost.product_kind]
        + pairs * cost.attention_macs_per_pair / limits.macs_per_s[cost.attention_kind]
    )
    return Bound(tokens, memory_s, compute_s)


def measure_limits(threads: int | None, rounds: int, read_bytes: int | None = None) -> Limits:
    runtime = open_runtime(threads)
    read_bytes = min(read_bytes or _READ_BYTES, machine.available_memory_bytes() // 2)
    read_rate = 0.0
    mac_rates: dict[str, float] = dict.fromkeys(_MAC_KINDS, 0.0)
    for _ in range(rounds):
        read_rate = max(read_rate, runtime.measure_read_rate(read_bytes))
        for kind in _MAC_KINDS:
            mac_rates[kind] = max(mac_rates[kind], runtime.measure_mac_rate(kind))
    return Limits(runtime.threads, runtime.isa, read_rate, mac_rates)


def bench_machine(threads: int | None, rounds: int) -> Report:
    limits = measure_limits(threads, rounds)
    return new_report("machine", [METHOD], rounds=rounds, limits=vars(limits))
