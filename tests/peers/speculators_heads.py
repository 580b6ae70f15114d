"""Run in speculators' environment: saves random heads, and their logits over three steps.

Arguments: the verifier's folder, a folder to write to, and the heads' settings as JSON.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from speculators.models.eagle3 import Eagle3DraftModel
from transformers import AutoConfig, AutoModelForCausalLM

verifier, out, cases = sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3])
torch.manual_seed(0)
torch.set_grad_enabled(False)
target = AutoModelForCausalLM.from_pretrained(verifier, dtype=torch.float32)
size = target.config.vocab_size
tokens = torch.randint(size, (1, 48))
states = target(tokens, output_hidden_states=True).hidden_states
np.save(out / "tokens.npy", tokens[0].numpy())

for name, case in cases.items():
    layer = {**target.config.to_dict(), "num_hidden_layers": 1, **case.pop("layer", {})}
    vocabulary, taps = case.pop("vocabulary", 120), [2, 0, 1]
    kept = torch.randperm(size)[:vocabulary].sort().values
    head = Eagle3DraftModel.from_training_args(
        AutoConfig.for_model(**layer),
        t2d=torch.zeros(size, dtype=torch.bool).index_fill(0, kept, True),
        d2t=kept - torch.arange(vocabulary),
        draft_vocab_size=vocabulary,
        target_layer_ids=taps,
        verifier_name_or_path=verifier,
        draft_attn_impl="eager",
        ttt_steps=3,
        **{"norm_before_residual": False, **case},
    ).float()
    for key, weight in head.named_parameters():
        if weight.ndim == 1:
            weight.uniform_(0.5, 1.5)
        elif "embed" not in key:
            weight.normal_(0, 1.5 / weight.shape[1] ** 0.5)
    head.save_pretrained(out / name)

    steps = []
    head.lm_head.register_forward_hook(lambda _m, _x, y, steps=steps: steps.append(y[0].numpy()))
    joined = torch.cat([states[tap] for tap in taps], dim=-1)
    head(joined[:, :-1], tokens[:, 1:], torch.zeros_like(tokens[:, 1:]))
    np.save(out / f"{name}.npy", np.array(steps))
