"""Which linear ops of a q4 or q6 model get more bits than the rest.

The ranking comes from quantizing one group of ops at a time and measuring KL divergence. For its
bytes, the MLP loses the most, its down projection above all, and mostly in the outer layers.
"""

from skipstone.checkpoint.source import QuantType
from skipstone.graph.ops import LinearOp, TapOp
from skipstone.graph.plan import Plan

# In q4, at most this share of the layers' weights is q6: the least that was measured to halve the
# divergence of llama.cpp's Q4_0 on every text. The layers then average 4.1 bits, and Q4_0 4.5.
_MAX_Q6_SHARE = 0.05
# A down projection ranks before a gate that is this many times closer to the first or last layer.
_DOWN_PREFERENCE = 2


def choose_quant_types(plan: Plan, embedding: LinearOp, base: QuantType) -> dict[str, QuantType]:
    """By the op's name. An op that is left out stays in floats."""
    layers = [op for op in plan.linears[:-1] if not op.unquantized]
    types = dict.fromkeys((op.name for op in layers), base)
    if base == "q4":
        budget = _MAX_Q6_SHARE * sum(op.num_weights for op in layers)
        for op in _rank_by_sensitivity(plan):
            if op.num_weights <= budget:
                types[op.name] = "q6"
                budget -= op.num_weights
    # No later layer averages out the LM head's errors, and every layer inherits the embedding's.
    types[plan.head.name] = types[embedding.name] = "q6" if base == "q4" else "q8"
    return types


def _rank_by_sensitivity(plan: Plan) -> list[LinearOp]:
    """Experts are left out: they are most of a model's bytes, and each matters little."""
    layer, layers, ranked = 0, plan.output.id, []
    for op in plan.layer_ops:
        if isinstance(op, TapOp):
            layer = op.id
        elif isinstance(op, LinearOp) and not op.unquantized:
            rank = 1 + min(layer, layers - 1 - layer)
            if op.source.role != "gated":  # Not a down projection. Attention's come last of all.
                rank = rank * _DOWN_PREFERENCE + (0 if op.gated else 2 * layers)
            ranked.append((rank, op))
    return [op for _, op in sorted(ranked, key=lambda pair: pair[0])]
