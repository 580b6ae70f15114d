"""Qwen3.5's tower: a vision transformer for tiles of any shape, with RoPE on rows and columns."""

import math

from skipstone.checkpoint.tower import TowerFiles
from skipstone.graph import values as g
from skipstone.graph.encoder import values as e
from skipstone.models.blocks import linear, projection
from skipstone.models.vision.blocks import (
    MAX_LAYERS,
    POSITION_EMBEDDINGS,
    POSITIONS,
    Tower,
    TowerBuilder,
)

_MAX_FRAMES, _MAX_HEAD_DIM = 16, 4096


def qwen3_5(files: TowerFiles, width: int) -> Tower:
    config, shape = files.vision, files.tile_shape
    b = TowerBuilder(config, "num_heads", 1e-6)
    if b.dim % 4 or b.dim > _MAX_HEAD_DIM:
        raise config.error("num_heads", "must give heads whose size is a small multiple of 4")
    cells = config.size("num_position_embeddings")
    if math.isqrt(cells) ** 2 != cells:
        raise config.error("num_position_embeddings", "must be a square")
    theta, pairs = config.section("rope_parameters").number("rope_theta", 10_000.0), b.dim // 4
    inv_freq = tuple(theta ** (-pair / pairs) for pair in range(pairs))

    def rope(x: g.Value) -> g.Value:
        return e.AxialRope(x, POSITIONS, inv_freq * 2, (0,) * pairs + (1,) * pairs)

    frames = config.size("temporal_patch_size", maximum=_MAX_FRAMES)
    embedded = b.embed("visual.patch_embed.proj", 3 * frames * shape.patch**2)
    x = embedded + e.Input(POSITION_EMBEDDINGS, b.hidden)
    for index in range(config.size("depth", maximum=MAX_LAYERS)):
        layer = f"visual.blocks.{index}"
        n = b.norm(x, f"{layer}.norm1")
        fused = projection(f"{layer}.attn.qkv", b.hidden, 3 * b.hidden, True)
        q, k, v = (g.Linear(n, part) for part in fused.split(*[b.hidden] * 3))
        x = x + b.attention((rope(q), rope(k), v), f"{layer}.attn.proj")
        n = b.norm(x, f"{layer}.norm2")
        x = x + b.mlp(n, f"{layer}.mlp.linear_fc1", f"{layer}.mlp.linear_fc2")
    x = e.Merge(b.norm(x, "visual.merger.norm"), shape.merge**2, "concat")
    merged = shape.merge**2 * b.hidden
    x = e.ExactGelu(linear(x, "visual.merger.linear_fc1", merged, merged, True))
    return Tower(
        output=linear(x, "visual.merger.linear_fc2", merged, width, True),
        patch_embedding=embedded.projection.weight,
        mean=(0.48145466, 0.4578275, 0.40821073),
        std=(0.26862954, 0.26130258, 0.27577711),
        frames=frames,
        position_grid=g.Tensor("visual.pos_embed.weight", (cells, b.hidden)),
    )
