"""Stands in for llama-perplexity with a model that finds all tokens equally likely.

It reads the reference file byte by byte, and shares no code with its writer. `--shift` makes it
score against the wrong tokens.
"""

import argparse
import math
import struct
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--shift", type=int, default=0)
parser.add_argument("--kl-divergence", action="store_true", required=True)
parser.add_argument("--kl-divergence-base", type=Path, required=True)
parser.add_argument("--ctx-size", type=int, required=True)
for flag in ("--model", "--flash-attn", "--threads", "--threads-batch", "--n-gpu-layers"):
    parser.add_argument(flag)
args = parser.parse_args()

with args.kl_divergence_base.open("rb") as stream:

    def read(layout):
        return struct.unpack(layout, stream.read(struct.calcsize(layout)))

    magic, context, vocab, windows = read("8s3i")
    assert (magic, context) == (b"_logits_", args.ctx_size)
    losses, divergences = [], []
    for tokens in [read(f"{context}i") for _ in range(windows)]:
        for position in range(context // 2, context - 1):
            scale, floor, *codes = read(f"2f{2 * ((vocab + 1) // 2)}H")
            logprobs = [floor + scale * code for code in codes[:vocab]]
            losses.append(-logprobs[tokens[position + 1 - args.shift]])
            divergences.append(
                sum(math.exp(x) * (x + math.log(vocab)) for x in logprobs if x > -16)
            )
    assert stream.read() == b""

print(f"Mean PPL(base)                : {math.exp(sum(losses) / len(losses)):10.6f} ±   0.100000")
print(f"Mean    KLD: {sum(divergences) / len(divergences):10.6f} ±   0.001000")
print("Same top p: 12.500 ± 0.100 %")
