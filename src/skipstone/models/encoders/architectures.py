"""The table of text encoders: which function builds each `model_type`."""

from collections.abc import Callable, Mapping
from typing import Any

from skipstone.checkpoint.config import Config
from skipstone.errors import ModelError
from skipstone.graph.encoder.values import TextEncoder
from skipstone.models.encoders.bert import bert, electra, roberta
from skipstone.models.encoders.distilbert import distilbert
from skipstone.models.encoders.modernbert import modernbert
from skipstone.models.encoders.mpnet import mpnet
from skipstone.models.encoders.nomic_bert import nomic_bert

_ARCHITECTURES: dict[str, Callable[[Config], TextEncoder]] = {
    "bert": bert,
    "camembert": roberta,
    "distilbert": distilbert,
    "electra": electra,
    "modernbert": modernbert,
    "mpnet": mpnet,
    "nomic_bert": nomic_bert,
    "roberta": roberta,
    "xlm-roberta": roberta,
}


def build_text_encoder(config: Mapping[str, Any]) -> TextEncoder:
    """From its config.json alone."""
    settings = Config(config)
    kind = settings.text("model_type")
    if kind not in _ARCHITECTURES:
        raise ModelError(
            f"The encoder architecture {kind!r:.80} is not supported. Choose a model whose "
            f"config.json has one of the model_types {', '.join(_ARCHITECTURES)}, such as "
            "sentence-transformers/all-MiniLM-L6-v2."
        )
    return _ARCHITECTURES[kind](settings)
