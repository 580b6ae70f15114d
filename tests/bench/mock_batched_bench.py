"""Stands in for llama-batched-bench. The model file is JSON that says how fast to claim to be.

It lists each call in `calls`, beside the model. Flash attention doubles its rate on prompts and
halves it in decoding.
"""

import argparse
import json
import sys
from pathlib import Path

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--model", type=Path, required=True)
parser.add_argument("--flash-attn", choices=("on", "off"), required=True)
parser.add_argument("-rtr", action="store_true")
for flag in (
    "--threads",
    "--threads-batch",
    "--n-gpu-layers",
    "--ctx-size",
    "-npp",
    "-ntg",
    "-npl",
):
    parser.add_argument(flag, type=int, required=True)
args = parser.parse_args()

model, log = json.loads(args.model.read_text()), args.model.with_name("calls")
with log.open("a") as stream:
    print("ik" if args.rtr else "llama", args.flash_attn, args.npp, args.ntg, args.npl, file=stream)
if len(log.read_text().splitlines()) == model.get("fails_at"):
    sys.exit("out of memory")
print("|    PP |     TG |    B |   N_KV |   T_PP s | S_PP t/s |   T_TG s | S_TG t/s |")
if args.npl * (args.npp + args.ntg) <= args.ctx_size and "rate" in model:
    rate, flash = model["rate"] * (1.1 if args.rtr else 1), 2 if args.flash_attn == "on" else 1
    decode = f"{rate / flash:8.2f}" if args.ntg else "    -nan"
    print(
        f"|{args.npp:6} | {args.ntg:6} | {args.npl:4} |      0 |    1.000 | "
        f"{10 * rate * flash:8.2f} |    1.000 | {decode} |    2.000 |     7.00 |"
    )
