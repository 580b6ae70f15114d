"""GLM-4 as it was first published: the equations of `glm`, under ChatGLM's keys and names."""

from skipstone.checkpoint.config import Config
from skipstone.graph.values import Embed, Graph, Tensor, Value
from skipstone.models.blocks import GraphBuilder, linear, projection
from skipstone.models.glm import deinterleave_rope

# ChatGLM's code has other branches, which GLM-4 does not take.
_REQUIRED_FLAGS = {
    "rmsnorm": True,
    "post_layer_norm": True,
    "multi_query_attention": True,
    "add_bias_linear": False,
    "apply_residual_connection_post_layernorm": False,
}


def chatglm(config: Config, max_model_len: int | None) -> Graph:
    b = GraphBuilder(_translate_config(config), max_model_len)
    vocabulary, biased = config.size("padded_vocab_size"), config.flag("add_qkv_bias", False)
    x: Value = Embed(Tensor("transformer.embedding.word_embeddings.weight", (vocabulary, b.hidden)))
    states = [x]
    for index in range(b.layers):
        layer = f"transformer.encoder.layers.{index}"
        name, widths = f"{layer}.self_attention", b.qkv_widths
        qkv = projection(f"{name}.query_key_value", b.hidden, sum(widths), biased).split(*widths)
        out = projection(f"{name}.dense", widths[0], b.hidden)
        n = b.norm(x, f"{layer}.input_layernorm")
        x = x + b.attention(n, layer, qkv=deinterleave_rope(b, qkv), out=out)
        n = b.norm(x, f"{layer}.post_attention_layernorm")
        x = x + b.fused_mlp(n, f"{layer}.mlp.dense_h_to_4h", f"{layer}.mlp.dense_4h_to_h")
        states.append(x)
    n = b.norm(x, "transformer.encoder.final_layernorm")
    logits = linear(n, "transformer.output_layer", b.hidden, vocabulary)
    return Graph(states, logits, b.rope.context)


def _translate_config(config: Config) -> Config:
    for key, usual in _REQUIRED_FLAGS.items():
        if config.flag(key, usual) != usual:
            raise config.error(key, f"must be {str(usual).lower()}, as it is in GLM-4")
    if "pre_seq_len" in config:
        raise config.error("pre_seq_len", "must be null, since a tuned prefix is not supported")
    return config.replaced(
        num_hidden_layers=config.size("num_layers"),
        intermediate_size=config.size("ffn_hidden_size"),
        num_key_value_heads=config.size("multi_query_group_num"),
        head_dim=config.size("kv_channels"),
        rms_norm_eps=config.number("layernorm_epsilon", 1e-5),
        max_position_embeddings=config.size("seq_length"),
        rope_theta=10_000 * config.number("rope_ratio", 1),
        partial_rotary_factor=0.5,
    )
