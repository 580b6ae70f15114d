"""What the mixtures of experts share: their counts, and their tensors."""

from skipstone.graph.values import Expert
from skipstone.models.blocks import GraphBuilder, projection

_MAX_EXPERTS = 2**17  # In all layers. The graph is built before any tensor is checked.


def count_experts(b: GraphBuilder) -> int:
    key = "num_local_experts" if "num_local_experts" in b.config else "num_experts"
    count, maximum = b.config.count(key), _MAX_EXPERTS // b.layers
    if count > maximum:
        raise b.config.error(key, f"must be at most {maximum}")
    return count


def read_top_k(b: GraphBuilder, key: str, count: int, default: int | None = None) -> int:
    top_k = b.config.size(key, default)
    if top_k > count:
        raise b.config.error(key, f"must be at most the {count} experts")
    return top_k


def read_experts(
    b: GraphBuilder, owner: str, count: int, inner: int, biased: bool = False
) -> list[Expert]:
    return [
        Expert(
            projection(f"{owner}.experts.{index}.gate_proj", b.hidden, inner, biased),
            projection(f"{owner}.experts.{index}.up_proj", b.hidden, inner, biased),
            projection(f"{owner}.experts.{index}.down_proj", inner, b.hidden, biased),
        )
        for index in range(count)
    ]
