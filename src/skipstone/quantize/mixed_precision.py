"""Which products of a q4 or q6 model get more bits than the rest.

The order comes from rounding one group of products at a time and measuring KL divergence. For its
bytes, the MLP loses the most, its down product above all, and most of that in the outer layers.
"""

from skipstone.checkpoint.source import QuantType
from skipstone.graph.plan import Plan, Product, Tap

# Of the layers' weights in q4, at most this share is q6: the least that was measured to halve the
# divergence of llama.cpp's Q4_0 on every text. They so average 4.1 bits, where Q4_0 takes 4.5.
_RAISED_SHARE = 0.05
# A down product comes before a gate that is this many times closer to the nearer end.
_DOWN_PREFERENCE = 2


def choose_codes(plan: Plan, table: Product, usual: QuantType) -> dict[str, QuantType]:
    """By name. A product that is left out stays in floats."""
    body = [product for product in plan.products[:-1] if not product.exact]
    codes = dict.fromkeys((product.name for product in body), usual)
    if usual == "q4":
        room = _RAISED_SHARE * sum(map(_weights, body))
        for product in _neediest_first(plan):
            if _weights(product) <= room:
                codes[product.name] = "q6"
                room -= _weights(product)
    # Nothing after the head can average its errors out, nor anything before the embedding.
    codes[plan.head.name] = codes[table.name] = "q6" if usual == "q4" else "q8"
    return codes


def _weights(product: Product) -> int:
    return sum(projection.weight.size for projection in product.projections)


def _neediest_first(plan: Plan) -> list[Product]:
    """Experts are not among them: they are most of a model's bytes, and each matters little."""
    layer, layers, ranked = 0, plan.output.id, []
    for step in plan.steps:
        if isinstance(step, Tap):
            layer = step.id
        elif isinstance(step, Product) and not step.exact:
            distance = 1 + min(layer, layers - 1 - layer)
            if step.source.role == "gated":
                ranked.append((distance, step))
            else:
                ranked.append(
                    (distance * _DOWN_PREFERENCE + (0 if step.gated else 2 * layers), step)
                )
    return [product for _, product in sorted(ranked, key=lambda pair: pair[0])]
