"""Flattens a graph into the fused steps that the native core runs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

from skipstone.models import graph as g
from skipstone.models.rope import Frequencies

Epilogue: TypeAlias = Literal["store", "add", "gated_silu"]


@dataclass(frozen=True)
class Buffer:
    role: str
    width: int


@dataclass(frozen=True)
class Lookup:
    table: g.Tensor
    out: Buffer


@dataclass(frozen=True)
class Product:
    """Projections that read one input, with the norm before them and what is done with them."""

    source: Buffer
    norm: g.RmsNorm | None
    projections: tuple[g.Projection, ...]
    epilogue: Epilogue
    out: Buffer

    @property
    def name(self) -> str:
        return self.projections[0].weight.name

    @property
    def multiply_adds(self) -> int:
        return self.source.width * sum(p.weight.shape[0] for p in self.projections)


@dataclass(frozen=True)
class Attend:
    layer: int
    heads: g.Heads
    frequencies: Frequencies
    qkv: Product
    out: Buffer


@dataclass(frozen=True)
class Tap:
    id: int
    source: Buffer


Step: TypeAlias = Lookup | Product | Attend | Tap


@dataclass(frozen=True)
class Plan:
    steps: tuple[Step, ...]  # The last is the tap that the head reads.
    head: Product
    context: int

    @property
    def products(self) -> list[Product]:
        return [step for step in (*self.steps, self.head) if isinstance(step, Product)]

    @property
    def attends(self) -> list[Attend]:
        return [step for step in self.steps if isinstance(step, Attend)]

    @property
    def tables(self) -> list[g.Tensor]:
        return [step.table for step in self.steps if isinstance(step, Lookup)]

    def tensors(self) -> Iterator[g.Tensor]:
        """Everything that the checkpoint must hold."""
        yield from self.tables
        for product in self.products:
            if product.norm:
                yield product.norm.weight
            for projection in product.projections:
                yield from filter(None, (projection.weight, projection.bias))


def make_plan(graph: g.Graph) -> Plan:
    planner = _Planner()
    for index, state in enumerate(graph.states):
        source = planner.compute(state)
        planner.steps.append(Tap(index, source))
    if not isinstance(graph.logits, g.Linear):
        raise NotImplementedError("the logits must come from a product")
    logits = Buffer("logits", graph.logits.projection.weight.shape[0])
    head = planner.product("store", logits, graph.logits)
    return Plan(tuple(planner.steps), head, graph.context)


class _Planner:
    """Matches each value against the fused ops. All layers reuse the same few buffers."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._places: dict[g.Value, Buffer] = {}
        self._contents: dict[Buffer, g.Value] = {}
        self._layers = 0

    def compute(self, value: g.Value) -> Buffer:
        if value not in self._places:
            step = self._step_for(value)
            self.steps.append(step)
            self._places[value] = step.out
            self._contents[step.out] = value
        if self._contents[self._places[value]] is not value:
            raise NotImplementedError("a value is used after its buffer has been overwritten")
        return self._places[value]

    def product(self, epilogue: Epilogue, out: Buffer, *parts: g.Linear) -> Product:
        x = parts[0].x
        if any(part.x is not x for part in parts):
            raise NotImplementedError("fused projections must read the same value")
        norm = x if isinstance(x, g.RmsNorm) else None
        source = self.compute(norm.x if norm else x)
        return Product(source, norm, tuple(part.projection for part in parts), epilogue, out)

    def _step_for(self, value: g.Value) -> Lookup | Product | Attend:
        match value:
            case g.Embed(table):
                return Lookup(table, Buffer("residual", table.shape[1]))
            case g.Add(x, g.Linear() as update):
                return self.product("add", self.compute(x), update)
            case g.Multiply(g.Silu(g.Linear() as gate), g.Linear() as up):
                out = Buffer("gated", up.projection.weight.shape[0])
                return self.product("gated_silu", out, gate, up)
            case g.Attention(
                g.Rope(g.Linear() as q, rope), g.Rope(g.Linear() as k, same), g.Linear() as v, heads
            ) if rope == same:
                width = (heads.queries + 2 * heads.kv) * heads.dim
                qkv = self.product("store", Buffer("qkv", width), q, k, v)
                self.steps.append(qkv)
                self._layers += 1
                out = Buffer("attended", heads.queries * heads.dim)
                return Attend(self._layers - 1, heads, rope, qkv, out)
        raise NotImplementedError(f"no native op computes this {type(value).__name__}")
