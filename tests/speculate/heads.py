"""Random EAGLE-3 heads for the tiny model, and a way to read any head's logits."""

import json

import numpy as np
from safetensors.numpy import save_file

from skipstone.cache.store import Span
from tests.tiny import CONFIG, tiny_weights

TAPS = [0, 1, 2]


def write_head(folder, *, vocabulary=120, layer=None, tensors=None, **overrides):
    """`layer` and `overrides` go into config.json, and `tensors` beside or over the weights."""
    folder.mkdir(parents=True)
    sizes = {**CONFIG, "num_hidden_layers": 1, **(layer or {})}
    config = {
        "speculators_model_type": "eagle3",
        "transformer_layer_config": sizes,
        "draft_vocab_size": vocabulary,
        "eagle_aux_hidden_state_layer_ids": TAPS,
        **overrides,
    }
    (folder / "config.json").write_text(json.dumps(config))
    rng, hidden = np.random.default_rng(1), sizes["hidden_size"]
    weights = {name.removeprefix("model."): w for name, w in tiny_weights(sizes, 1).items()}
    del weights["embed_tokens.weight"]
    for part in "qkv":
        name = f"layers.0.self_attn.{part}_proj.weight"
        weights[name] = rng.normal(0, hidden**-0.5, (len(weights[name]), 2 * hidden))
    weights["layers.0.hidden_norm.weight"] = rng.uniform(0.5, 1.5, hidden)
    weights["fc.weight"] = rng.normal(0, hidden**-0.5, (hidden, 3 * hidden))
    weights["lm_head.weight"] = weights["lm_head.weight"][:vocabulary]
    weights = {name: weight.astype(np.float32) for name, weight in weights.items()}
    if vocabulary < sizes["vocab_size"]:
        kept = np.sort(rng.choice(sizes["vocab_size"], vocabulary, replace=False))
        weights["d2t"] = kept - np.arange(vocabulary)
    save_file(weights | (tensors or {}), folder / "model.safetensors")
    return folder


def draft_logits(backend, tokens, computed, steps=3, images=()):
    """The drafter's logits at `steps` positions, when the target has run only those before."""
    store, drafter = backend.state, backend.drafter
    state, cached = store.create(tokens[:computed], images=images)
    assert store.reserve(state, computed + steps)
    if cached < computed:
        backend.forward([Span(state, cached, tokens[cached:computed], 0)])
    store.commit(state, tokens, computed)
    start = drafter.num_cached(state, computed)
    hidden = drafter.prefill([Span(state, start, tokens[start : computed + 1], 1)])
    rows = [drafter.logits(hidden)[0]]
    for position in range(computed + 1, computed + steps):
        hidden = drafter.decode([Span(state, position, [tokens[position]], 1)], hidden)
        rows.append(drafter.logits(hidden)[0])
    store.free(state)
    return np.array(rows)
