"""Flattens a graph into the fused steps that the native core runs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from skipstone.graph import values as g
from skipstone.graph.values import Frequencies
from skipstone.types import KVCacheDtype

Epilogue: TypeAlias = Literal["store", "add", "gated_silu", "gated_gelu"]


@dataclass(frozen=True)
class Buffer:
    role: str
    width: int


@dataclass(frozen=True)
class Lookup:
    table: g.Tensor
    out: Buffer
    scale: float


@dataclass(frozen=True)
class Feed:
    out: Buffer


@dataclass(frozen=True)
class Copy:
    source: Buffer
    out: Buffer
    column: int


@dataclass(frozen=True)
class Normalize:
    """A norm whose result is needed as such. One that only feeds products is a part of them."""

    source: Buffer
    norm: g.RmsNorm
    out: Buffer
    epilogue: Literal["store", "add"] = "store"


@dataclass(frozen=True)
class Product:
    """Projections that read one input, with the norm before them and what is done with them."""

    source: Buffer
    norm: g.RmsNorm | None
    projections: tuple[g.Projection, ...]
    epilogue: Epilogue
    out: Buffer
    exact: bool = False  # It stays in floats, whatever the format.
    share: tuple[int, int] = (1, 1)  # An expert's is used so many times in so many, on average.

    @property
    def name(self) -> str:
        return self.projections[0].weight.name

    @property
    def borrowed(self) -> bool:
        return self.projections[0].weight.borrowed

    @property
    def gated(self) -> bool:
        """Its projections are pairs of a gate and what the gate multiplies."""
        return self.epilogue.startswith("gated")

    @property
    def multiply_adds(self) -> int:
        """For one token."""
        return self.used(self.source.width * sum(p.weight.shape[0] for p in self.projections))

    def used(self, amount: int) -> int:
        """The part of its bytes or its work that falls to one token."""
        return amount * self.share[0] // self.share[1]


@dataclass(frozen=True)
class Mix:
    """Adds to `out` a mixture of experts, whose products run only as a part of this step."""

    scores: Buffer
    gate_up: Product  # All the experts, so that they share one rounding of each token.
    downs: tuple[Product, ...]
    chosen: int
    renormalize: bool
    out: Buffer


@dataclass(frozen=True)
class Attend:
    layer: int
    heads: g.Heads
    frequencies: Frequencies
    qkv: Product
    out: Buffer
    head_norms: tuple[g.RmsNorm | None, g.RmsNorm | None]  # Of the queries and of the keys.
    window: int
    first: int
    scale: float


@dataclass(frozen=True)
class Gate:
    """Multiplies `out` by the sigmoid of the last projection of `gates`."""

    gates: Product
    out: Buffer


@dataclass(frozen=True)
class Recur:
    layer: int  # Among the recurrent ones.
    delta: g.GatedDelta
    inputs: Product
    out: Buffer


@dataclass(frozen=True)
class Tap:
    id: int
    source: Buffer


Step: TypeAlias = Lookup | Feed | Copy | Normalize | Product | Mix | Attend | Gate | Recur | Tap


@dataclass(frozen=True)
class Plan:
    steps: tuple[Step, ...]  # The last is the tap that the head reads.
    head: Product
    context: int
    intake: tuple[Step, ...] = ()  # A program of its own, which ends in tap 0.
    kv_cache_dtype: KVCacheDtype = "auto"

    @property
    def output(self) -> Tap:
        tap = self.steps[-1]
        assert isinstance(tap, Tap)
        return tap

    @property
    def products(self) -> list[Product]:
        """Those that its own checkpoint holds."""
        products = []
        for step in (*self.intake, *self.steps, self.head):
            if isinstance(step, Product) and not step.borrowed:
                products.append(step)
            elif isinstance(step, Mix):
                products += (step.gate_up, *step.downs)
        return products

    @property
    def multiply_adds(self) -> int:
        return sum(product.multiply_adds for product in self.products)

    @property
    def norms(self) -> list[g.RmsNorm]:
        """Those that are no part of a product."""
        alone = [step.norm for step in (*self.intake, *self.steps) if isinstance(step, Normalize)]
        return alone + [norm for step in self.attends for norm in step.head_norms if norm]

    @property
    def vectors(self) -> list[g.Tensor]:
        """The small tensors that are no part of a product. They are held flat, in float32."""
        recurrent = (tensor for step in self.recurs for tensor in step.delta.tensors)
        return [*(norm.weight for norm in self.norms), *recurrent]

    @property
    def recurs(self) -> list[Recur]:
        return [step for step in self.steps if isinstance(step, Recur)]

    @property
    def attends(self) -> list[Attend]:
        return [step for step in self.steps if isinstance(step, Attend)]

    @property
    def tables(self) -> list[g.Tensor]:
        """Those that its own checkpoint holds."""
        return [s.table for s in self.steps if isinstance(s, Lookup) and not s.table.borrowed]

    @property
    def embedding(self) -> g.Tensor:
        return next(step.table for step in self.steps if isinstance(step, Lookup))

    def tensors(self) -> Iterator[g.Tensor]:
        """Everything that the checkpoint must hold."""
        yield from self.tables
        yield from self.vectors
        for product in self.products:
            if product.norm:
                yield product.norm.weight
            for projection in product.projections:
                yield from filter(None, (projection.weight, projection.bias))


def make_plan(graph: g.Graph, kv_cache_dtype: KVCacheDtype = "auto") -> Plan:
    planner = _Planner()
    for index, state in enumerate(graph.states):
        source = planner.compute(state)
        planner.steps.append(Tap(index, source))
    if not isinstance(graph.logits, g.Linear):
        raise NotImplementedError("the logits must come from a product")
    logits = Buffer("logits", graph.logits.projection.weight.shape[0])
    head = planner.product("store", logits, graph.logits)
    intake = _Planner()
    if graph.intake:
        source = intake.compute(graph.intake)
        intake.steps.append(Tap(0, source))
    return Plan(tuple(planner.steps), head, graph.context, tuple(intake.steps), kv_cache_dtype)


class _Planner:
    """Matches each value against the fused ops. All layers reuse the same few buffers."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._places: dict[g.Value, Buffer] = {}
        self._contents: dict[Buffer, g.Value] = {}
        self._layers = 0
        self._inputs = 0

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
        norm = x if isinstance(x, g.RmsNorm) and x not in self._places else None
        source = self.compute(norm.x if norm else x)
        return Product(source, norm, tuple(part.projection for part in parts), epilogue, out)

    def _mix(self, x: g.Value, mixture: g.Mixture) -> Mix:
        n, experts = mixture.x, mixture.experts
        if not isinstance(mixture.scores, g.Linear):
            raise NotImplementedError("the experts' scores must come from a product")
        # Rounding the router would send some tokens to other experts.
        router = self.product("store", Buffer("scores", len(experts)), mixture.scores)
        self.steps.append(replace(router, exact=True))
        out, share = self.compute(x), (mixture.chosen, len(experts))
        inner = Buffer("expert", experts[0].up.weight.shape[0])
        pairs = (g.Linear(n, part) for expert in experts for part in (expert.gate, expert.up))
        gate_up = replace(self.product("gated_silu", inner, *pairs), share=share)
        downs = tuple(Product(inner, None, (e.down,), "store", out, share=share) for e in experts)
        return Mix(router.out, gate_up, downs, mixture.chosen, mixture.renormalize, out)

    def _project(self, *parts: g.Linear) -> Product:
        product = self.product("store", Buffer("qkv", sum(map(_width, parts))), *parts)
        self.steps.append(product)
        return product

    def _attend(self, attention: g.Attention, *gate: g.Linear) -> Attend:
        match attention:
            case g.Attention(
                g.Rope(queries, rope), g.Rope(keys, same), g.Linear() as v, heads, window, first
            ) if rope == same:
                (q, q_norm), (k, k_norm) = _under_norm(queries), _under_norm(keys)
                qkv = self._project(q, k, v, *gate)
                self._layers += 1
                out = Buffer("attended", heads.queries * heads.dim)
                norms, scale = (q_norm, k_norm), attention.scale or 1 / math.sqrt(heads.dim)
                return Attend(self._layers - 1, heads, rope, qkv, out, norms, window, first, scale)
        raise NotImplementedError("queries and keys must turn alike, and values be a product")

    def _step_for(
        self, value: g.Value
    ) -> Lookup | Feed | Copy | Normalize | Product | Mix | Attend | Gate | Recur:
        match value:
            case g.Embed(table):
                return Lookup(table, Buffer("residual", table.shape[1]), value.scale)
            case g.Input(width):
                self._inputs += 1
                return Feed(Buffer(f"input {self._inputs}", width))
            case g.Join(parts):
                out, column = Buffer("joined", sum(map(_width, parts))), 0
                for part in parts:  # Each is copied before the next may overwrite it.
                    source = self.compute(part)
                    self.steps.append(last := Copy(source, out, column))
                    column += source.width
                self.steps.pop()
                return last
            case g.RmsNorm(x):
                source = self.compute(x)
                return Normalize(source, value, Buffer("normed", source.width))
            case g.Linear():
                return self.product("store", Buffer("product", _width(value)), value)
            case g.Add(x, g.RmsNorm() as update):
                source = self.compute(update.x)
                return Normalize(source, update, self.compute(x), "add")
            case g.Add(x, g.Mixture() as mixture):
                return self._mix(x, mixture)
            case g.Add(x, g.Linear() as update):
                # The update first, since it may pass through the buffer in which x will be.
                self.compute(update.x.x if isinstance(update.x, g.RmsNorm) else update.x)
                return self.product("add", self.compute(x), update)
            case g.Multiply(
                g.Silu(g.Linear() as gate) | g.Gelu(g.Linear() as gate), g.Linear() as up
            ):
                out = Buffer("gated", up.projection.weight.shape[0])
                gelu = isinstance(value.left, g.Gelu)
                return self.product("gated_gelu" if gelu else "gated_silu", out, gate, up)
            case g.Attention():
                return self._attend(value)
            case g.Multiply(g.Attention() as attention, g.Sigmoid(g.Linear() as gate)):
                self.steps.append(attend := self._attend(attention, gate))
                return Gate(attend.qkv, attend.out)
            case g.Multiply(x, g.Sigmoid(g.Linear() as gate)):
                out = self.compute(x)
                return Gate(self._project(gate), out)
            case g.GatedDelta(
                [g.Linear() as qkv, g.Linear() as z, g.Linear() as b, g.Linear() as a]
            ):
                layer = sum(isinstance(step, Recur) for step in self.steps)
                return Recur(layer, value, self._project(qkv, z, b, a), Buffer("read", _width(z)))
        raise NotImplementedError(f"no native op computes this {type(value).__name__}")


def _under_norm(value: g.Value) -> tuple[g.Linear, g.RmsNorm | None]:
    match value:
        case g.Linear():
            return value, None
        case g.RmsNorm(g.Linear() as product):
            return product, value
    raise NotImplementedError("queries and keys must come from a product")


def _width(value: g.Value) -> int:
    match value:
        case g.Input(width):
            return width
        case g.Embed(table):
            return table.shape[1]
        case g.Linear(_, projection):
            return projection.weight.shape[0]
        case g.RmsNorm(x) | g.Add(_, x):
            return _width(x)
    raise NotImplementedError(f"the width of this {type(value).__name__} is unknown")
