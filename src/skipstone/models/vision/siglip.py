"""The towers of SmolVLM and Gemma 3: SigLIP, and then each one's way of making tokens."""

from skipstone.checkpoint.tower import TowerFiles
from skipstone.graph import values as g
from skipstone.graph.encoder import values as e
from skipstone.graph.values import Tensor, Value
from skipstone.models.blocks import linear
from skipstone.models.vision.blocks import MAX_LAYERS, PATCH_IDS, Tower, TowerBuilder


def smolvlm(files: TowerFiles, width: int) -> Tower:
    """Its pixel shuffle sets the patches of a token side by side."""
    b, x, embedding = _siglip(files, "vision_model")
    patches = files.tile_shape.merge**2
    x = e.Merge(x, patches, "concat")
    x = linear(x, "connector.modality_projection.proj", patches * b.hidden, width)
    return Tower(output=x, patch_embedding=embedding)


def gemma3(files: TowerFiles, width: int) -> Tower:
    b, x, embedding = _siglip(files, "vision_tower")
    x = e.Merge(x, files.tile_shape.merge**2, "mean")
    weight = Tensor("multi_modal_projector.mm_soft_emb_norm.weight", (b.hidden,))
    x = g.RmsNorm(x, weight.plus(1), b.eps)
    x = linear(x, "multi_modal_projector.mm_input_projection", b.hidden, width)
    return Tower(output=x, patch_embedding=embedding)


def _siglip(files: TowerFiles, name: str) -> tuple[TowerBuilder, Value, Tensor]:
    config, patch = files.vision, files.tile_shape.patch
    b = TowerBuilder(config, "num_attention_heads", config.number("layer_norm_eps", 1e-6))
    patches = (config.size("image_size") // patch) ** 2
    table = Tensor(f"{name}.embeddings.position_embedding.weight", (patches, b.hidden))
    embedded = b.embed(f"{name}.embeddings.patch_embedding", 3 * patch * patch)
    x = embedded + e.Lookup(PATCH_IDS, table)
    for index in range(config.size("num_hidden_layers", maximum=MAX_LAYERS)):
        layer = f"{name}.encoder.layers.{index}"
        n = b.norm(x, f"{layer}.layer_norm1")
        qkv = [b.square(n, f"{layer}.self_attn.{part}_proj") for part in "qkv"]
        x = x + b.attention(qkv, f"{layer}.self_attn.out_proj")
        x = x + b.mlp(b.norm(x, f"{layer}.layer_norm2"), f"{layer}.mlp.fc1", f"{layer}.mlp.fc2")
    return b, b.norm(x, f"{name}.post_layernorm"), embedded.projection.weight
