"""The blocks that text encoders are made of. Tensors are named without the base model's prefix."""

from collections.abc import Callable, Sequence

from skipstone.checkpoint.config import Config
from skipstone.graph import values as g
from skipstone.graph.encoder import values as e
from skipstone.graph.encoder.values import RelativeBias, TextEncoder
from skipstone.graph.values import Linear, Projection, RopeFrequencies, Tensor, Value
from skipstone.models.blocks import linear, projection

_MAX_LAYERS = 1024  # The graph is built before any tensor can show a count to be wrong.
_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "gelu": e.ExactGelu,
    "gelu_python": e.ExactGelu,
    "gelu_new": g.Gelu,
    "gelu_fast": g.Gelu,
    "gelu_pytorch_tanh": g.Gelu,
    "relu": e.Relu,
}
_GATES: dict[str, Callable[[Value], Value]] = {
    **{name: function for name, function in _ACTIVATIONS.items() if name != "relu"},
    "silu": g.Silu,
    "swish": g.Silu,
}


class EncoderBuilder:
    """Builds the parts of an encoder, with the sizes that its config gives.

    `keys` gives the config's own spelling of any of BERT's keys.
    """

    def __init__(self, config: Config, eps: float = 1e-12, **keys: str) -> None:
        self.config, self._keys = config, keys
        self.hidden = config.size(self._key("hidden_size"))
        self.inner = config.size(self._key("intermediate_size"))
        self.layers = config.size(self._key("num_hidden_layers"), maximum=_MAX_LAYERS)
        self.heads = config.size(self._key("num_attention_heads"))
        self.eps = config.number(self._key("layer_norm_eps"), eps)
        if self.hidden % self.heads:
            rule = f"must divide the hidden size of {self.hidden}"
            raise config.error(self._key("num_attention_heads"), rule)
        self.head_dim = self.hidden // self.heads
        for key in ("is_decoder", "add_cross_attention"):
            if config.flag(key, False):
                raise config.error(key, "must be false, for the model to be an encoder")

    def tokens(self, name: str = "word_embeddings", width: int | None = None) -> Value:
        return self._lookup("token_ids", name, self.config.size("vocab_size"), width)

    def token_types(self, width: int | None = None) -> Value:
        types = self.config.size("type_vocab_size", 2)
        return self._lookup("token_types", "token_type_embeddings", types, width)

    def positions(self, width: int | None = None) -> Value:
        if self.config.text("position_embedding_type", "absolute") != "absolute":
            raise self.config.error("position_embedding_type", "must be absolute")
        return self._lookup("positions", "position_embeddings", self._positions, width)

    def norm(self, x: Value, name: str, biased: bool = True, width: int | None = None) -> Value:
        shape = (width or self.hidden,)
        bias = Tensor(f"{name}.bias", shape) if biased else None
        return e.LayerNorm(x, Tensor(f"{name}.weight", shape), bias, self.eps)

    def square(self, name: str, biased: bool = True) -> Projection:
        return projection(name, self.hidden, self.hidden, biased)

    def fused_qkv(self, name: str, biased: bool) -> list[Projection]:
        return projection(name, self.hidden, 3 * self.hidden, biased).split(*[self.hidden] * 3)

    def attention(
        self,
        x: Value,
        qkv: Sequence[Projection],
        out: Projection,
        *,
        rope: RopeFrequencies | None = None,
        radius: int | None = None,
        bias: RelativeBias | None = None,
    ) -> Value:
        """Wo Attention(Wq x, Wk x, Wv x)"""
        q: Value
        k: Value
        q, k, v = (Linear(x, part) for part in qkv)
        if rope:
            if 2 * len(rope.inv_freq) != self.head_dim or rope.factor != 1:
                rule = "must rotate all of each head, whose size is even, and not scale the scores"
                raise self.config.error("rope_parameters", rule)
            axes = (0,) * len(rope.inv_freq)
            q, k = (e.AxialRope(part, "positions", rope.inv_freq, axes) for part in (q, k))
        return Linear(e.SelfAttention(q, k, v, self.heads, self.head_dim, radius, bias), out)

    def mlp(self, x: Value, up: str, down: str) -> Value:
        """Wdown act(Wup x)"""
        inner = self.act(linear(x, up, self.hidden, self.inner, True))
        return linear(inner, down, self.inner, self.hidden, True)

    def gated_mlp(self, x: Value, gate: Projection, up: Projection, down: str, act: str) -> Value:
        """Wdown (act(Wgate x) * Wup x). `act` is the default for the config's."""
        gated = self._choose(_GATES, "hidden_act", act)(Linear(x, gate)) * Linear(x, up)
        return linear(gated, down, self.inner, self.hidden, up.bias is not None)

    def act(self, x: Value, key: str = "hidden_act") -> Value:
        return self._choose(_ACTIVATIONS, key, "gelu")(x)

    def first_token(self, hidden: Value, name: str) -> Value:
        """The dense layer that most classifiers apply to the first token's state."""
        return Linear(e.Pool(hidden, ("cls",)), self.square(name))

    def encoder(
        self, hidden: Value, head: Callable[[], Value], classifier: str, first_position: int = 0
    ) -> TextEncoder:
        """If the config names a classifier, logits = Wclassifier head()."""
        context = self._positions - first_position
        if context < 1:
            rule = f"must be over {first_position}, the first token's position"
            raise self.config.error(self._key("max_position_embeddings"), rule)
        classes = self.config.items("architectures", str)
        if not any(name.endswith("ForSequenceClassification") for name in classes):
            return TextEncoder(hidden, self.hidden, context, first_position)
        labels = len(list(self.config.section("id2label"))) or self.config.size("num_labels", 2)
        logits = linear(head(), classifier, self.hidden, labels, True)
        return TextEncoder(hidden, self.hidden, context, first_position, logits, labels)

    @property
    def _positions(self) -> int:
        return self.config.size(self._key("max_position_embeddings"), 512)

    def _key(self, key: str) -> str:
        return self._keys.get(key, key)

    def _lookup(self, ids: str, name: str, rows: int, width: int | None) -> Value:
        return e.Lookup(ids, Tensor(f"embeddings.{name}.weight", (rows, width or self.hidden)))

    def _choose(
        self, functions: dict[str, Callable[[Value], Value]], key: str, default: str
    ) -> Callable[[Value], Value]:
        if (name := self.config.text(self._key(key), default)) not in functions:
            raise self.config.error(self._key(key), f"must be one of {', '.join(functions)}")
        return functions[name]
