"""The blocks that Llama-like decoders are made of, under the names that transformers gives them."""

from skipstone.models.config import Config
from skipstone.models.graph import (
    Attention,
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


class Decoder:
    def __init__(self, config: Config, max_model_len: int | None, head_norms: bool = False) -> None:
        self.hidden, self.inner = config.size("hidden_size"), config.size("intermediate_size")
        self.layers = config.size("num_hidden_layers")
        if self.layers > _MOST_LAYERS:
            raise config.error("num_hidden_layers", f"must be at most {_MOST_LAYERS}")
        self.heads = _read_heads(config)
        self.rope = read_frequencies(config, self.heads.dim, max_model_len)
        self.eps = config.number("rms_norm_eps", 1e-6)
        if config.text("hidden_act", "silu") not in ("silu", "swish"):
            raise config.error("hidden_act", "must be silu")
        self._attention_bias = config.flag("attention_bias", False)
        self._mlp_bias = config.flag("mlp_bias", False)
        self._head_norms = head_norms

    def norm(self, x: Value, name: str, width: int | None = None) -> Value:
        return RmsNorm(x, Tensor(f"{name}.weight", (width or self.hidden,)), self.eps)

    def attention(
        self, n: Value, layer: str, *, inputs: int | None = None, window: int = 0, first: int = 0
    ) -> Value:
        """Wo Attention(RoPE(Wq n), RoPE(Wk n), Wv n)"""
        name, heads, bias = f"{layer}.self_attn", self.heads, self._attention_bias
        q, k, v = (
            linear(n, f"{name}.{part}_proj", inputs or self.hidden, count * heads.dim, bias)
            for part, count in (("q", heads.queries), ("k", heads.kv), ("v", heads.kv))
        )
        if self._head_norms:
            q = self.norm(q, f"{name}.q_norm", heads.dim)
            k = self.norm(k, f"{name}.k_norm", heads.dim)
        attended = Attention(Rope(q, self.rope), Rope(k, self.rope), v, heads, window, first)
        return linear(attended, f"{name}.o_proj", heads.queries * heads.dim, self.hidden, bias)

    def mlp(self, n: Value, layer: str) -> Value:
        """Wdown (SiLU(Wgate n) * Wup n)"""
        name, bias = f"{layer}.mlp", self._mlp_bias
        gate = Silu(linear(n, f"{name}.gate_proj", self.hidden, self.inner, bias))
        up = linear(n, f"{name}.up_proj", self.hidden, self.inner, bias)
        return linear(gate * up, f"{name}.down_proj", self.inner, self.hidden, bias)


def linear(x: Value, name: str, inputs: int, outputs: int, biased: bool = False) -> Value:
    bias = Tensor(f"{name}.bias", (outputs,)) if biased else None
    return Linear(x, Projection(Tensor(f"{name}.weight", (outputs, inputs)), bias))


def _read_heads(config: Config) -> Heads:
    queries = config.size("num_attention_heads")
    kv = config.size("num_key_value_heads", queries)
    dim = config.size("head_dim", config.size("hidden_size") // queries)
    if queries % kv:
        raise config.error("num_key_value_heads", f"must divide the {queries} attention heads")
    if dim % 2:
        raise config.error("head_dim", "must be even")
    return Heads(queries, kv, dim)
