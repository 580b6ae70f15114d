"""The Llama architecture: Llama 2 and 3, SmolLM2, TinyLlama and their fine-tunes."""

from skipstone.models.config import Config
from skipstone.models.graph import (
    Attention,
    Embed,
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


def llama(config: Config, max_model_len: int | None) -> Graph:
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    heads = _read_heads(config)
    rope = read_frequencies(config, heads.dim, max_model_len)
    eps = config.number("rms_norm_eps", 1e-6)
    if config.text("hidden_act", "silu") not in ("silu", "swish"):
        raise config.error("hidden_act", "must be silu")

    def norm(x: Value, name: str) -> Value:
        return RmsNorm(x, Tensor(f"{name}.weight", (hidden,)), eps)

    def linear(x: Value, name: str, inputs: int, outputs: int) -> Value:
        biased = config.flag("mlp_bias" if ".mlp." in name else "attention_bias", False)
        bias = Tensor(f"{name}.bias", (outputs,)) if biased else None
        return Linear(x, Projection(Tensor(f"{name}.weight", (outputs, inputs)), bias))

    embedding = Tensor("model.embed_tokens.weight", (config.size("vocab_size"), hidden))
    x: Value = Embed(embedding)
    states = [x]
    q_width, kv_width = heads.queries * heads.dim, heads.kv * heads.dim
    for index in range(config.size("num_hidden_layers")):
        layer = f"model.layers.{index}"

        # x += Wo Attention(RoPE(Wq n), RoPE(Wk n), Wv n)
        n = norm(x, f"{layer}.input_layernorm")
        q = Rope(linear(n, f"{layer}.self_attn.q_proj", hidden, q_width), rope)
        k = Rope(linear(n, f"{layer}.self_attn.k_proj", hidden, kv_width), rope)
        v = linear(n, f"{layer}.self_attn.v_proj", hidden, kv_width)
        x = x + linear(Attention(q, k, v, heads), f"{layer}.self_attn.o_proj", q_width, hidden)

        # x += Wdown (SiLU(Wgate n) * Wup n)
        n = norm(x, f"{layer}.post_attention_layernorm")
        gate = Silu(linear(n, f"{layer}.mlp.gate_proj", hidden, inner))
        up = linear(n, f"{layer}.mlp.up_proj", hidden, inner)
        x = x + linear(gate * up, f"{layer}.mlp.down_proj", inner, hidden)
        states.append(x)

    tied = config.flag("tie_word_embeddings", False)
    head = embedding if tied else Tensor("lm_head.weight", embedding.shape)
    return Graph(states, Linear(norm(x, "model.norm"), Projection(head)), rope.context)


def _read_heads(config: Config) -> Heads:
    queries = config.size("num_attention_heads")
    kv = config.size("num_key_value_heads", queries)
    dim = config.size("head_dim", config.size("hidden_size") // queries)
    if queries % kv:
        raise config.error("num_key_value_heads", f"must divide the {queries} attention heads")
    if dim % 2:
        raise config.error("head_dim", "must be even")
    return Heads(queries, kv, dim)
