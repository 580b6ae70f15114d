"""Hidden states from transformers, in float32."""

import numpy as np


def reference_states(folder, token_ids):
    """[tokens, layers + 1, hidden]. Its own last entry is after the norm, so catch the input."""
    import torch
    from transformers import AutoModel

    model, before_norm = AutoModel.from_pretrained(folder, dtype=torch.float32), []
    model.norm.register_forward_pre_hook(lambda _, inputs: before_norm.append(inputs[0]))
    with torch.no_grad():
        states = model(torch.tensor([token_ids]), output_hidden_states=True).hidden_states
    return torch.stack([*states[:-1], *before_norm], dim=2)[0].numpy()


def cosines(a, b):
    """[tokens, layers]."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    return (a * b).sum(-1) / (np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1))
