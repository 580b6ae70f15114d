"""The blocks that Llama-like decoders are made of, under the names that transformers gives them."""

from collections.abc import Sequence
from functools import cached_property

from skipstone.checkpoint.config import Config
from skipstone.graph.values import (
    Attention,
    Embed,
    Frequencies,
    Gelu,
    Graph,
    Heads,
    Linear,
    Projection,
    RmsNorm,
    Rope,
    Silu,
    Tensor,
    Value,
)
from skipstone.models.rope import read_frequencies

_MOST_LAYERS = 4096  # A graph is built before any tensor is looked for.
FULL, SLIDING = "full_attention", "sliding_attention"


class Decoder:
    def __init__(
        self,
        config: Config,
        max_model_len: int | None,
        *,
        head_norms: bool = False,
        norm_offset: float = 0.0,  # Added to every norm's weight.
        gelu: bool = False,
    ) -> None:
        self.config = config
        self.hidden = config.size("hidden_size")
        self.layers = config.size("num_hidden_layers")
        if self.layers > _MOST_LAYERS:
            raise config.error("num_hidden_layers", f"must be at most {_MOST_LAYERS}")
        self.heads = _read_heads(config)
        self.rope = read_frequencies(config, self.heads.dim, max_model_len)
        self.eps = config.number("rms_norm_eps", 1e-6)
        self._head_norms = head_norms
        self._norm_offset = norm_offset
        self._gelu = gelu

    @cached_property
    def inner(self) -> int:
        return self.config.size("intermediate_size")

    @cached_property
    def embedding(self) -> Tensor:
        return Tensor("model.embed_tokens.weight", (self.config.size("vocab_size"), self.hidden))

    def embed(self, scale: float = 1.0) -> Value:
        return Embed(self.embedding, scale)

    def norm(self, x: Value, name: str, width: int | None = None) -> Value:
        weight = Tensor(f"{name}.weight", (width or self.hidden,))
        return RmsNorm(x, weight.plus(self._norm_offset), self.eps)

    def qkv(self, layer: str, biased: bool, inputs: int | None = None) -> list[Projection]:
        return [
            projection(f"{layer}.self_attn.{part}_proj", inputs or self.hidden, width, biased)
            for part, width in zip("qkv", self.qkv_widths, strict=True)
        ]

    @property
    def qkv_widths(self) -> list[int]:
        heads = self.heads
        return [count * heads.dim for count in (heads.queries, heads.kv, heads.kv)]

    def attention(
        self,
        n: Value,
        layer: str,
        *,
        qkv: Sequence[Projection] | None = None,
        out: Projection | None = None,
        rope: Frequencies | None = None,
        inputs: int | None = None,
        window: int = 0,
        first: int = 0,
        scale: float | None = None,
    ) -> Value:
        """Wo Attention(RoPE(Wq n), RoPE(Wk n), Wv n). What is left out is as in Llama."""
        name, heads, rope = f"{layer}.self_attn", self.heads, rope or self.rope
        biased = qkv is None and self.config.flag("attention_bias", False)
        q: Value
        k: Value
        q, k, v = (Linear(n, part) for part in qkv or self.qkv(layer, biased, inputs))
        if self._head_norms:
            q = self.norm(q, f"{name}.q_norm", heads.dim)
            k = self.norm(k, f"{name}.k_norm", heads.dim)
        attended = Attention(Rope(q, rope), Rope(k, rope), v, heads, window, first, scale)
        out = out or projection(f"{name}.o_proj", heads.queries * heads.dim, self.hidden, biased)
        return Linear(attended, out)

    def mlp(self, n: Value, layer: str) -> Value:
        """Wdown (act(Wgate n) * Wup n)"""
        name, biased = f"{layer}.mlp", self.config.flag("mlp_bias", False)
        gate = linear(n, f"{name}.gate_proj", self.hidden, self.inner, biased)
        up = linear(n, f"{name}.up_proj", self.hidden, self.inner, biased)
        return linear(self.act(gate) * up, f"{name}.down_proj", self.inner, self.hidden, biased)

    def fused_mlp(self, n: Value, gate_up: str, down: str) -> Value:
        """The same, from a checkpoint that stacks Wgate on Wup."""
        both = projection(gate_up, self.hidden, 2 * self.inner)
        gate, up = (Linear(n, part) for part in both.split(self.inner, self.inner))
        return linear(self.act(gate) * up, down, self.inner, self.hidden)

    def act(self, x: Value) -> Value:
        if self._gelu:
            return Gelu(x)
        if self.config.text("hidden_act", "silu") not in ("silu", "swish"):
            raise self.config.error("hidden_act", "must be silu")
        return Silu(x)

    def windows(self, usual: Sequence[bool]) -> list[int]:
        """Each layer's window, or 0. `usual` tells which slide if the config does not list them."""
        kinds = self.config.items("layer_types", str) or [SLIDING if s else FULL for s in usual]
        if len(kinds) != self.layers or not {FULL, SLIDING}.issuperset(kinds):
            rule = f"must list {FULL} or {SLIDING} for each of the {self.layers} layers"
            raise self.config.error("layer_types", rule)
        return [self.config.size("sliding_window") if kind == SLIDING else 0 for kind in kinds]

    def graph(self, states: Sequence[Value]) -> Graph:
        """Ends the model with logits = Whead Norm(x)."""
        tied = self.config.flag("tie_word_embeddings", False)
        head = self.embedding if tied else Tensor("lm_head.weight", self.embedding.shape)
        logits = Linear(self.norm(states[-1], "model.norm"), Projection(head))
        return Graph(states, logits, self.rope.context)


def projection(name: str, inputs: int, outputs: int, biased: bool = False) -> Projection:
    bias = Tensor(f"{name}.bias", (outputs,)) if biased else None
    return Projection(Tensor(f"{name}.weight", (outputs, inputs)), bias)


def linear(x: Value, name: str, inputs: int, outputs: int, biased: bool = False) -> Value:
    return Linear(x, projection(name, inputs, outputs, biased))


def _read_heads(config: Config) -> Heads:
    queries = config.size("num_attention_heads")
    kv = config.size("num_key_value_heads", queries)
    dim = config.size("head_dim", config.size("hidden_size") // queries)
    if queries % kv:
        raise config.error("num_key_value_heads", f"must divide the {queries} attention heads")
    if dim % 2:
        raise config.error("head_dim", "must be even")
    return Heads(queries, kv, dim)
