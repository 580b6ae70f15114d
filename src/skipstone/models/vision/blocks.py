"""What the vision towers share: their inputs, and the layers of a vision transformer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from skipstone.checkpoint.config import Config
from skipstone.graph import values as g
from skipstone.graph.encoder import values as e
from skipstone.graph.encoder.plan import make_encoder_plan
from skipstone.graph.values import Tensor, Value
from skipstone.models.blocks import linear, projection

# A tower's inputs, which have a row for each patch. The patches of one token come together, in
# reading order, so that every way of making a token from a square of patches is a `Merge`.
PIXELS = "pixels"  # Normalised, and ordered by channel, frame, row and column.
PATCH_IDS = "patch_ids"  # The patch's number in its tile's reading order.
POSITIONS = "positions"  # Its row and its column.
POSITION_EMBEDDINGS = "position_embeddings"

MAX_LAYERS = 1024
_ACTIVATIONS = {"gelu_pytorch_tanh": g.Gelu, "gelu_new": g.Gelu, "gelu": e.ExactGelu}


@dataclass(frozen=True, kw_only=True)
class Tower:
    output: Value  # A row for each token, as wide as the language model's hidden states.
    patch_embedding: Tensor
    # What each channel is normalised with, unless the preprocessor's config says otherwise.
    mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    std: tuple[float, float, float] = (0.5, 0.5, 0.5)
    frames: int = 1  # A tower that also reads video takes this many copies of an image.
    # A square grid of embeddings that is stretched over each tile, to give POSITION_EMBEDDINGS.
    # With it comes POSITIONS, and without it PATCH_IDS.
    position_grid: Tensor | None = None

    def tensors(self) -> Iterator[Tensor]:
        """Everything that the checkpoint must hold."""
        yield from make_encoder_plan(self.output).tensors()
        if self.position_grid:
            yield self.position_grid


class TowerBuilder:
    """Builds the parts of a vision transformer, with the sizes that its config gives."""

    def __init__(self, config: Config, heads_key: str, eps: float) -> None:
        self.hidden = config.size("hidden_size")
        self.heads = config.size(heads_key)
        if self.hidden % self.heads:
            raise config.error(heads_key, f"must divide the hidden_size, {self.hidden}")
        self.dim = self.hidden // self.heads
        self.eps = eps
        self._inner = config.size("intermediate_size")
        if (act := config.text("hidden_act", "gelu_pytorch_tanh")) not in _ACTIVATIONS:
            raise config.error("hidden_act", f"must be one of {', '.join(_ACTIVATIONS)}")
        self._act = _ACTIVATIONS[act]

    def embed(self, name: str, values: int) -> g.Linear:
        return g.Linear(e.Input(PIXELS, values), projection(name, values, self.hidden, True))

    def norm(self, x: Value, name: str) -> Value:
        weight, bias = (Tensor(f"{name}.{part}", (self.hidden,)) for part in ("weight", "bias"))
        return e.LayerNorm(x, weight, bias, self.eps)

    def square(self, x: Value, name: str) -> Value:
        return linear(x, name, self.hidden, self.hidden, True)

    def attention(self, qkv: Sequence[Value], out: str) -> Value:
        q, k, v = qkv
        return self.square(e.SelfAttention(q, k, v, self.heads, self.dim), out)

    def mlp(self, n: Value, up: str, down: str) -> Value:
        inner = self._act(linear(n, up, self.hidden, self._inner, True))
        return linear(inner, down, self._inner, self.hidden, True)
