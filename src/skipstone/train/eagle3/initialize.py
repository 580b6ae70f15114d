"""The head that training starts from: a new one fitted to the traffic, or an earlier drafter."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skipstone import __version__
from skipstone.backends.draft_plan import VERSION, VERSION_KEY, DrafterPlan
from skipstone.checkpoint.config import Config
from skipstone.checkpoint.reader import Checkpoint
from skipstone.errors import ModelError
from skipstone.train.eagle3.batch import collate
from skipstone.train.eagle3.head import ATTENTION, LAYER, MLP, Eagle3Head
from skipstone.train.examples import ExampleStore
from skipstone.train.target import TargetModel

# Each drafted token reads the whole LM head, so the draft vocabulary keeps only the tokens that
# make up this share of the traffic.
_COVERAGE, _MAX_VOCAB_SIZE = 0.992, 16_384
_HEAD_DIM, _ATTENTION_WIDTH, _MLP_WIDTH = 64, 2 / 3, 1.6  # The widths are in hidden sizes.
_SELF_ATTENDING_SHARE = 0.4  # The share of heads that start out attending to their own position.
_INITIAL_LOGIT_STD = 1.0


def new_head(
    target: TargetModel, taps: list[int], examples: ExampleStore, device: torch.device
) -> Eagle3Head:
    hidden, generator = target.hidden_size, torch.Generator().manual_seed(0)
    # transformers wants the heads to divide the hidden size, whatever their own width.
    max_heads = max(2, round(_ATTENTION_WIDTH * hidden / _HEAD_DIM))
    heads = max(count for count in range(1, max_heads + 1) if hidden % count == 0)
    width, intermediate = heads * _HEAD_DIM, 64 * max(1, round(_MLP_WIDTH * hidden / 64))

    def random(rows: int, columns: int) -> Tensor:
        return torch.randn(rows, columns, generator=generator) / math.sqrt(columns)

    q, k = random(width, 2 * hidden), random(width, 2 * hidden)
    # The newest token enters the hidden state only through attention to its own position. Heads
    # whose queries equal their keys attend there from the first step.
    tied = _HEAD_DIM * max(1, round(_SELF_ATTENDING_SHARE * heads))
    k[:tied] = q[:tied]
    counts = _token_counts(examples, target.vocab_size)
    token_ids = _choose_vocabulary(counts)
    embedding = target_embedding(target)
    weights = {
        "fc": random(hidden, len(taps) * hidden),
        f"{LAYER}.input_layernorm": _equalizing_gains(embedding[token_ids]),
        f"{LAYER}.hidden_norm": torch.ones(hidden),
        f"{ATTENTION}.q_proj": q,
        f"{ATTENTION}.k_proj": k,
        f"{ATTENTION}.v_proj": random(width, 2 * hidden),
        f"{ATTENTION}.o_proj": random(hidden, width),
        f"{LAYER}.post_attention_layernorm": torch.ones(hidden),
        f"{MLP}.gate_proj": random(intermediate, hidden),
        f"{MLP}.up_proj": random(intermediate, hidden),
        f"{MLP}.down_proj": torch.zeros(hidden, intermediate),
        "norm": torch.ones(hidden),
        "lm_head": _center_and_scale(_lm_head_rows(target, token_ids), counts[token_ids]),
    }
    keys = sorted(examples.rows)  # In the order of collection, the shortest would come first.
    sample = collate([examples.read(key) for key in keys[:16]], torch.device("cpu"))
    for index, states in enumerate(sample.states.unbind(1)):
        weights[f"fc_norm.{index}"] = _equalizing_gains(states)
    config = _config(target, taps, heads, intermediate) | {"draft_vocab_size": len(token_ids)}
    return Eagle3Head(config, weights, token_ids, embedding, device)


def check_trainable(earlier: DrafterPlan) -> None:
    names = [tensor.name for tensor in earlier.plan.tensors()]
    if (
        not earlier.taps
        or len(earlier.plan.attention_ops) > 1
        or any(".bias" in name for name in names)
    ):
        raise ModelError(
            f"Training can go on only from an EAGLE-3 head of one layer without biases, which "
            f"{earlier.checkpoint.folder} is not. Leave --init out."
        )


def load_head(
    earlier: DrafterPlan, target: TargetModel, examples: ExampleStore, device: torch.device
) -> Eagle3Head:
    """Load a trained drafter, and add the tokens that the new traffic needs to its vocabulary."""
    weights = {
        tensor.name.removesuffix(".weight"): _read(earlier.checkpoint, tensor.name)
        for tensor in earlier.plan.tensors()
    }
    known = torch.from_numpy(earlier.token_ids).long()
    wanted = _choose_vocabulary(_token_counts(examples, target.vocab_size))
    added = wanted[~torch.isin(wanted, known)]
    if len(added):
        # A head's output rows are close to an affine map of the target's, which extends to more.
        rows = _lm_head_rows(target, torch.cat([known, added])).double()
        old, new = torch.nn.functional.pad(rows, (0, 1), value=1).tensor_split([len(known)])
        gram = old.T @ old
        gram.diagonal().add_(1e-6 * gram.diagonal().mean())
        mapping = torch.linalg.solve(gram, old.T @ weights["lm_head"].double())
        weights["lm_head"] = torch.cat([weights["lm_head"], (new @ mapping).float()])
    token_ids, order = torch.cat([known, added]).sort()
    weights["lm_head"] = weights["lm_head"][order]
    config = earlier.checkpoint.config | _target_config(target, list(earlier.taps))
    config["draft_vocab_size"] = len(token_ids)
    return Eagle3Head(config, weights, token_ids, target_embedding(target), device)


def target_embedding(target: TargetModel) -> Tensor:
    return _read(target.checkpoint, target.plan.embedding.name)


def _read(checkpoint: Checkpoint, name: str) -> Tensor:
    return torch.from_numpy(checkpoint.tensor(name).astype(np.float32))


def _token_counts(examples: ExampleStore, vocab_size: int) -> Tensor:
    """How often the target would be expected to write each token."""
    counts = np.zeros(vocab_size)
    for key in sorted(examples.rows):
        shares = np.exp(examples.read_field(key, "top_logprobs"))
        np.add.at(counts, examples.read_field(key, "top_ids"), shares)
    return torch.from_numpy(counts)


def _choose_vocabulary(counts: Tensor) -> Tensor:
    ranked, order = counts.sort(descending=True, stable=True)
    needed = int((ranked.cumsum(0) < _COVERAGE * ranked.sum()).sum()) + 1
    return order[: min(-(-needed // 128) * 128, _MAX_VOCAB_SIZE)].sort().values


def _equalizing_gains(samples: Tensor) -> Tensor:
    """Gains that give every channel the same power after the norm.

    A few channels of a model's states are hundreds of times the rest, and would drown them.
    """
    unit = torch.nn.functional.normalize(samples.float(), dim=1)
    power = unit.square().mean(0) * samples.shape[1]
    return (power + 0.01 * power.median() + 1e-12).rsqrt()


def _lm_head_rows(target: TargetModel, token_ids: Tensor) -> Tensor:
    return _read(target.checkpoint, target.plan.head.name)[token_ids]


def _center_and_scale(rows: Tensor, counts: Tensor) -> Tensor:
    """The target's output rows, less the large part that they share and that softmax ignores.

    They keep what the target knows of which tokens are alike, so rare ones need few examples.
    """
    shares = (counts + 1).sqrt()[:, None]
    shares /= shares.sum()
    centred = rows - (shares * rows).sum(0)
    return (centred * _INITIAL_LOGIT_STD / (shares * centred.square()).sum().sqrt()).float()


def _config(target: TargetModel, taps: list[int], heads: int, intermediate: int) -> dict[str, Any]:
    return _target_config(target, taps) | {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_version": "0.9.0",
        "target_hidden_size": target.hidden_size,
        "embed_requires_grad": False,
        "fc_norm": True,
        "norm_before_fc": False,
        "norm_before_residual": True,
        "norm_output": False,
        "transformer_layer_config": {
            "model_type": "llama",
            "vocab_size": target.vocab_size,
            "hidden_size": target.hidden_size,
            "intermediate_size": intermediate,
            "num_hidden_layers": 1,
            "num_attention_heads": heads,
            "num_key_value_heads": heads,
            "head_dim": _HEAD_DIM,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
            "max_position_embeddings": target.plan.context,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
            "tie_word_embeddings": False,
        },
    }


def _target_config(target: TargetModel, taps: list[int]) -> dict[str, Any]:
    return {
        VERSION_KEY: VERSION,
        "skipstone_version": __version__,
        "eagle_aux_hidden_state_layer_ids": taps,
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 4}],
            "verifier": {
                "name_or_path": target.name,
                "architectures": Config(target.checkpoint.config).items("architectures", str),
            },
        },
    }
