"""The names of a text encoder's tensors, however it was saved."""

from collections.abc import Mapping

from skipstone.checkpoint.stored import StoredTensor

# By model_type: what the base model's tensors start with if it was saved with a head.
_PREFIXES = {
    "bert": ("bert.",),
    "camembert": ("roberta.",),
    "distilbert": ("distilbert.",),
    "electra": ("electra.",),
    "modernbert": ("model.",),
    "mpnet": ("mpnet.",),
    "nomic_bert": ("nomic_bert.", "bert."),
    "roberta": ("roberta.",),
    "xlm-roberta": ("roberta.",),
}
_TENSORFLOW_NAMES = {"gamma": "weight", "beta": "bias"}


def with_encoder_names(
    tensors: Mapping[str, StoredTensor], model_type: object
) -> dict[str, StoredTensor]:
    """As a base model saves them today. Any other model's tensors keep their names."""
    if not isinstance(model_type, str) or model_type not in _PREFIXES:
        return dict(tensors)
    renamed = {}
    for name, stored in tensors.items():
        plain = name.partition(".")[2] if name.startswith(_PREFIXES[model_type]) else name
        layer, dot, part = plain.rpartition(".")
        renamed[layer + dot + _TENSORFLOW_NAMES.get(part, part)] = stored
    return renamed
