"""The Llama architecture: Llama 2 and 3, SmolLM2, TinyLlama and their fine-tunes."""

from skipstone.models.config import Config
from skipstone.models.decoder import Decoder
from skipstone.models.graph import Embed, Graph, Linear, Projection, Tensor, Value


def llama(config: Config, max_model_len: int | None) -> Graph:
    d = Decoder(config, max_model_len)
    embedding = Tensor("model.embed_tokens.weight", (config.size("vocab_size"), d.hidden))
    x: Value = Embed(embedding)
    states = [x]
    for index in range(d.layers):
        layer = f"model.layers.{index}"
        x = x + d.attention(d.norm(x, f"{layer}.input_layernorm"), layer)
        x = x + d.mlp(d.norm(x, f"{layer}.post_attention_layernorm"), layer)
        states.append(x)

    tied = config.flag("tie_word_embeddings", False)
    head = embedding if tied else Tensor("lm_head.weight", embedding.shape)
    return Graph(states, Linear(d.norm(x, "model.norm"), Projection(head)), d.rope.context)
