"""An EAGLE-3 head, in the format that speculators saves.

At position p it reads token p and a state that stands for all before it: the target's own at
p - 1 where the target has been, and after that its own last output. So position 0 is empty.
"""

from dataclasses import replace

from skipstone.checkpoint.config import Config
from skipstone.graph.values import Embed, Graph, Input, Join, Tensor, Value
from skipstone.models.blocks import Decoder, linear

EMBEDDING = "embed_tokens.weight"
_MOST_LAYERS = 32  # The planner recurses through them all, since no state between is tapped.


def eagle3(config: Config, taps: int, target_embedding: Tensor | None) -> Graph:
    """The head over `taps` of the target's states. It borrows `target_embedding` if given."""
    sizes = config.section("transformer_layer_config")
    kind = sizes.text("model_type", "qwen3")
    if kind not in ("llama", "qwen3"):
        raise sizes.error("model_type", "must be llama or qwen3")
    d = Decoder(sizes, None, head_norms=kind == "qwen3")
    if d.layers > _MOST_LAYERS:
        raise sizes.error("num_hidden_layers", f"must be at most {_MOST_LAYERS}")
    vocabulary = sizes.size("vocab_size")
    table = Tensor(EMBEDDING, (vocabulary, d.hidden))
    if target_embedding:
        table = replace(target_embedding, borrowed=True)

    # The first layer attends from the token and the state side by side, and adds to the state.
    state = Input(d.hidden)
    normed = d.norm(state, "layers.0.hidden_norm")
    x = normed if config.flag("norm_before_residual", False) else state
    n: Value = Join((d.norm(Embed(table), "layers.0.input_layernorm"), normed))
    for index, window in enumerate(_windows(sizes, d.layers)):
        layer = f"layers.{index}"
        if index:
            n = d.norm(x, f"{layer}.input_layernorm")
        inputs = d.hidden if index else 2 * d.hidden
        x = x + d.attention(n, layer, inputs=inputs, window=window, first=1)
        x = x + d.mlp(d.norm(x, f"{layer}.post_attention_layernorm"), layer)

    n = d.norm(x, "norm")
    logits = linear(n, "lm_head", d.hidden, config.size("draft_vocab_size", 32_000))
    output = n if config.flag("norm_output", False) else x
    return Graph([output], logits, d.rope.context, intake=_fuse(config, d, taps))


def _fuse(config: Config, d: Decoder, taps: int) -> Value:
    """The state that the head reads, from the target's states at one position."""
    width = config.size("target_hidden_size", d.hidden)
    parts: list[Value] = [Input(width) for _ in range(taps)]
    each, whole = config.flag("fc_norm", False), config.flag("norm_before_fc", False)
    if each and whole:
        raise config.error("fc_norm", "must be false when norm_before_fc is true")
    if each:
        parts = [d.norm(part, f"fc_norm.{index}", width) for index, part in enumerate(parts)]
    joined: Value = Join(parts)
    if whole:
        joined = d.norm(joined, "input_norm", taps * width)
    return linear(joined, "fc", taps * width, d.hidden)


def tapped_layers(config: Config, target_layers: int) -> list[int]:
    key = "eagle_aux_hidden_state_layer_ids"
    return config.items(key, int) or [2, target_layers // 2, target_layers - 3]


def _windows(sizes: Config, layers: int) -> list[int]:
    kinds = sizes.items("layer_types", str)
    return [
        sizes.size("sliding_window") if kinds[index : index + 1] == ["sliding_attention"] else 0
        for index in range(layers)
    ]
