"""Writes a head as a drafter, in the format of speculators."""

import json
from pathlib import Path

import torch
from safetensors.torch import save

from skipstone.train.files import write_whole
from skipstone.train.head import Eagle3Head


def save_drafter(head: Eagle3Head, folder: Path) -> None:
    # The format lets the embedding be left out. But speculators then takes the target's only if
    # the memory that it set aside happens to hold a NaN, and otherwise drafts from rubbish.
    weights = head.weights | {"embed_tokens": head.embedding}
    tensors = {f"{name}.weight": weight.detach().bfloat16() for name, weight in weights.items()}
    token_ids, vocab_size = head.token_ids.cpu(), len(head.embedding)
    if len(token_ids) < vocab_size:
        tensors["d2t"] = token_ids - torch.arange(len(token_ids))
        tensors["t2d"] = torch.zeros(vocab_size, dtype=torch.bool).index_fill_(0, token_ids, True)
    stored = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    # A run never changes its config, so the pair is consistent at every moment.
    write_whole(folder / "model.safetensors", save(stored, {"format": "pt"}))
    write_whole(folder / "config.json", json.dumps(head.config, indent=2).encode() + b"\n")
