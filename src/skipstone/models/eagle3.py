"""An EAGLE-3 head, in the format that speculators saves.

At position p the head reads token p and a feature vector for position p - 1. That comes from the
target's hidden states where the target has run, and after that from the head's own last output.
So position 0 is empty.
"""

from dataclasses import replace

from skipstone.checkpoint.config import Config
from skipstone.graph.values import Concat, Embed, Graph, HiddenInput, Tensor, Value
from skipstone.models.blocks import SLIDING, GraphBuilder, linear

EMBEDDING = "embed_tokens.weight"
_MAX_LAYERS = 32  # Lowering recurses through them all, since no state between is tapped.


def eagle3(config: Config, taps: int, target_embedding: Tensor | None) -> Graph:
    """The head over `taps` of the target's hidden states. It uses `target_embedding` if given."""
    sizes = config.section("transformer_layer_config")
    kind = sizes.text("model_type", "qwen3")
    if kind not in ("llama", "qwen3"):
        raise sizes.error("model_type", "must be llama or qwen3")
    b = GraphBuilder(sizes, None, qk_norm=kind == "qwen3")
    vocabulary = sizes.size("vocab_size")
    table = Tensor(EMBEDDING, (vocabulary, b.hidden))
    if target_embedding:
        table = replace(target_embedding, from_target=True)

    # The first layer attends from the token and the state side by side, and adds to the state.
    state = HiddenInput(b.hidden)
    normed = b.norm(state, "layers.0.hidden_norm")
    x = normed if config.flag("norm_before_residual", False) else state
    n: Value = Concat((b.norm(Embed(table), "layers.0.input_layernorm"), normed))
    for index, window in enumerate(_windows(sizes)):
        layer = f"layers.{index}"
        if index:
            n = b.norm(x, f"{layer}.input_layernorm")
        inputs = b.hidden if index else 2 * b.hidden
        x = x + b.attention(n, layer, inputs=inputs, window=window, first_position=1)
        x = x + b.mlp(b.norm(x, f"{layer}.post_attention_layernorm"), layer)

    n = b.norm(x, "norm")
    logits = linear(n, "lm_head", b.hidden, config.size("draft_vocab_size", 32_000))
    output = n if config.flag("norm_output", False) else x
    return Graph([output], logits, b.rope.context, target_features=_fuse_features(config, b, taps))


def _fuse_features(config: Config, b: GraphBuilder, taps: int) -> Value:
    """The feature vector that the head reads, from the target's hidden states at one position."""
    width = config.size("target_hidden_size", b.hidden)
    parts: list[Value] = [HiddenInput(width) for _ in range(taps)]
    each, whole = config.flag("fc_norm", False), config.flag("norm_before_fc", False)
    if each and whole:
        raise config.error("fc_norm", "must be false when norm_before_fc is true")
    if each:
        parts = [b.norm(part, f"fc_norm.{index}", width) for index, part in enumerate(parts)]
    joined: Value = Concat(parts)
    if whole:
        joined = b.norm(joined, "input_norm", taps * width)
    return linear(joined, "fc", taps * width, b.hidden)


def tapped_layers(config: Config, target_layers: int) -> list[int]:
    key = "eagle_aux_hidden_state_layer_ids"
    return config.items(key, int) or [2, target_layers // 2, target_layers - 3]


def _windows(sizes: Config) -> list[int]:
    kinds = sizes.items("layer_types", str)
    layers = sizes.size("num_hidden_layers", maximum=_MAX_LAYERS)
    return [
        sizes.size("sliding_window") if kinds[index : index + 1] == [SLIDING] else 0
        for index in range(layers)
    ]
