"""Run in speculators' environment: loads a drafter, and saves its logits over three steps.

Arguments: the drafter's folder, a .npy of token ids, and the .npy to write.
"""

import sys

import numpy as np
import torch
from speculators import SpeculatorModel, SpeculatorModelConfig
from transformers import AutoModelForCausalLM

folder, tokens_file, out = sys.argv[1:]
torch.set_grad_enabled(False)
config = SpeculatorModelConfig.from_pretrained(folder)
config.transformer_layer_config._attn_implementation = "eager"  # The default needs a compiler.
head = SpeculatorModel.from_pretrained(folder, config=config).float()
verifier = config.speculators_config.verifier.name_or_path
target = AutoModelForCausalLM.from_pretrained(verifier, dtype=torch.float32)
tokens = torch.from_numpy(np.load(tokens_file)).long()[None]
states = target(tokens, output_hidden_states=True).hidden_states
joined = torch.cat([states[tap] for tap in head.target_layer_ids], dim=-1)

steps = []
head.lm_head.register_forward_hook(lambda _m, _x, y: steps.append(y[0].numpy()))
head(joined[:, :-1], tokens[:, 1:], torch.zeros_like(tokens[:, 1:]))
np.save(out, np.array(steps))
