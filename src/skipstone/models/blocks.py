"""The blocks that Llama-like decoders are made of, under the names that transformers gives them."""

from collections.abc import Sequence
from functools import cached_property

from skipstone.checkpoint.config import Config
from skipstone.graph import values as g
from skipstone.graph.values import Graph, Heads, Linear, Projection, RopeFrequencies, Tensor, Value
from skipstone.models.rope import read_rope

_MAX_LAYERS = 4096  # The graph is built before any tensor can show a count to be wrong.
_GELU = "gelu_pytorch_tanh"
FULL, SLIDING = "full_attention", "sliding_attention"


class GraphBuilder:
    """Builds the parts of a decoder-only model, with the sizes that its config gives."""

    def __init__(
        self,
        config: Config,
        max_model_len: int | None,
        *,
        qk_norm: bool = False,
        norm_offset: float = 0.0,  # Added to every norm's weight.
        gelu: bool = False,
    ) -> None:
        self.config = config
        self.hidden = config.size("hidden_size")
        self.layers = config.size("num_hidden_layers", maximum=_MAX_LAYERS)
        self.heads = _read_heads(config)
        self.rope = read_rope(config, self.heads.dim, max_model_len)
        self.eps = config.number("rms_norm_eps", 1e-6)
        self._qk_norm = qk_norm
        self._norm_offset = norm_offset
        self._gelu = gelu

    @cached_property
    def inner(self) -> int:
        return self.config.size("intermediate_size")

    @cached_property
    def embedding(self) -> Tensor:
        return Tensor("model.embed_tokens.weight", (self.config.size("vocab_size"), self.hidden))

    def embed(self, scale: float = 1.0) -> Value:
        return g.Embed(self.embedding, scale)

    def norm(self, x: Value, name: str, width: int | None = None) -> Value:
        weight = Tensor(f"{name}.weight", (width or self.hidden,))
        return g.RmsNorm(x, weight.plus(self._norm_offset), self.eps)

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
        rope: RopeFrequencies | None = None,
        inputs: int | None = None,
        window: int = 0,
        first_position: int = 0,
        scale: float | None = None,
        sinks: Tensor | None = None,
        softcap: float = 0.0,
    ) -> Value:
        """Wo Attention(RoPE(Wq n), RoPE(Wk n), Wv n). The defaults are Llama's."""
        name, heads, rope = f"{layer}.self_attn", self.heads, rope or self.rope
        biased = qkv is None and self.config.flag("attention_bias", False)
        q: Value
        k: Value
        q, k, v = (Linear(n, part) for part in qkv or self.qkv(layer, biased, inputs))
        if self._qk_norm:
            q = self.norm(q, f"{name}.q_norm", heads.dim)
            k = self.norm(k, f"{name}.k_norm", heads.dim)
        q, k = g.Rope(q, rope), g.Rope(k, rope)
        attended = g.Attention(q, k, v, heads, window, first_position, scale, sinks, softcap)
        out = out or projection(f"{name}.o_proj", heads.queries * heads.dim, self.hidden, biased)
        return Linear(attended, out)

    def mlp(self, n: Value, layer: str, inner: int | None = None) -> Value:
        """Wdown (act(Wgate n) * Wup n)"""
        inner = inner or self.inner
        name, biased = f"{layer}.mlp", self.config.flag("mlp_bias", False)
        gate = linear(n, f"{name}.gate_proj", self.hidden, inner, biased)
        up = linear(n, f"{name}.up_proj", self.hidden, inner, biased)
        return linear(self.act(gate) * up, f"{name}.down_proj", inner, self.hidden, biased)

    def fused_mlp(self, n: Value, gate_up: str, down: str) -> Value:
        """The same, from a checkpoint that stacks Wgate on Wup."""
        both = projection(gate_up, self.hidden, 2 * self.inner)
        gate, up = (Linear(n, part) for part in both.split(self.inner, self.inner))
        return linear(self.act(gate) * up, down, self.inner, self.hidden)

    def act(self, x: Value) -> Value:
        if self._gelu:
            if self.config.text("hidden_activation", _GELU) != _GELU:
                raise self.config.error("hidden_activation", f"must be {_GELU}")
            return g.Gelu(x)
        if self.config.text("hidden_act", "silu") not in ("silu", "swish"):
            raise self.config.error("hidden_act", "must be silu")
        return g.Silu(x)

    def windows(self, slides: Sequence[bool]) -> list[int]:
        """Each layer's sliding window, or 0. `slides` is the default for `layer_types`."""
        kinds = read_layer_types(self.config, slides)
        return [self.config.size("sliding_window") if kind == SLIDING else 0 for kind in kinds]

    def softcap(self, key: str) -> float:
        """The limit that the config gives, or 0 for none."""
        return self.config.number(key) if key in self.config else 0.0

    def graph(self, states: Sequence[Value], softcap: float = 0.0) -> Graph:
        """Ends the model with logits = Whead Norm(x)."""
        tied = self.config.flag("tie_word_embeddings", False)
        head = self.embedding if tied else Tensor("lm_head.weight", self.embedding.shape)
        logits = Linear(self.norm(states[-1], "model.norm"), Projection(head))
        return Graph(states, g.Softcap(logits, softcap) if softcap else logits, self.rope.context)


def projection(name: str, inputs: int, outputs: int, biased: bool = False) -> Projection:
    bias = Tensor(f"{name}.bias", (outputs,)) if biased else None
    return Projection(Tensor(f"{name}.weight", (outputs, inputs)), bias)


def linear(x: Value, name: str, inputs: int, outputs: int, biased: bool = False) -> Value:
    return Linear(x, projection(name, inputs, outputs, biased))


def read_layer_types(config: Config, slides: Sequence[bool]) -> list[str]:
    """FULL or SLIDING for each layer. `slides` is the default."""
    kinds = config.items("layer_types", str) or [SLIDING if s else FULL for s in slides]
    if len(kinds) != len(slides) or not {FULL, SLIDING}.issuperset(kinds):
        rule = f"must list {FULL} or {SLIDING} for each of the {len(slides)} layers"
        raise config.error("layer_types", rule)
    return kinds


def _read_heads(config: Config) -> Heads:
    queries = config.size("num_attention_heads")
    kv = config.size("num_key_value_heads", queries)
    dim = config.size("head_dim", config.size("hidden_size") // queries)
    if queries % kv:
        raise config.error("num_key_value_heads", f"must divide the {queries} attention heads")
    if dim % 2:
        raise config.error("head_dim", "must be even")
    return Heads(queries, kv, dim)
