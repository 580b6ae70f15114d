"""Tiny random text encoders in the Hugging Face format, which transformers loads too.

The weights come from a hash of each tensor's name, so they are the same on every machine.
"""

import hashlib
import json
import math
import string
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from skipstone.graph.encoder.plan import make_encoder_plan
from skipstone.models.encoders.architectures import build_text_encoder
from tests.tiny import DTYPES

# No size is a multiple of 16, so every kernel meets a ragged edge.
SIZES = {
    "vocab_size": 211,
    "hidden_size": 72,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 160,
}
_ROBERTA = {**SIZES, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
# By model_type: the name of its classes, the prefix of its base model's tensors, and its config.
ENCODERS = {
    "bert": ("Bert", "bert", SIZES),
    "roberta": ("Roberta", "roberta", _ROBERTA),
    "xlm-roberta": ("XLMRoberta", "roberta", _ROBERTA),
    "camembert": ("Camembert", "roberta", _ROBERTA),
    "electra": ("Electra", "electra", {**SIZES, "embedding_size": 40}),
    "mpnet": ("MPNet", "mpnet", SIZES),
    "distilbert": (
        "DistilBert",
        "distilbert",
        {"vocab_size": 211, "max_position_embeddings": 160}
        | {"dim": 72, "hidden_dim": 200, "n_layers": 2, "n_heads": 3},
    ),
    "modernbert": (
        "ModernBert",
        "model",
        SIZES | {"num_hidden_layers": 4, "local_attention": 22, "local_rope_theta": 100.0},
    ),
    "nomic_bert": ("NomicBert", "nomic_bert", SIZES),
}
CLS, PAD, SEP = 0, 1, 2
SPECIAL_TOKENS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"]
# Any other word is spelt with a token for each letter.
WORDS = ["the", "a", "and", "apple", "pie", "cat", "dog", "query", "passage", "hello", "world"]
_HEADS = ("classifier.", "pre_classifier.", "head.")


def write_tiny_encoder(folder, model_type="bert", *, labels=0, dtype="f32", seed=0, **overrides):
    """Write the model into `folder` and return it. With `labels`, it is a sequence classifier."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = encoder_config(model_type, labels=labels, **overrides)
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    model, prefix = build_text_encoder(config), ENCODERS[model_type][1]
    shapes = {
        tensor.source.name: tensor.source.shape
        for tensor in make_encoder_plan(model.logits or model.hidden).tensors()
    }
    weights = {}
    for name, shape in shapes.items():
        stored = f"{prefix}.{name}" if labels and not name.startswith(_HEADS) else name
        weights[stored] = draw_weights(name, shape, seed).astype(DTYPES[dtype])
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    typed = shapes.get("embeddings.token_type_embeddings.weight", [0])[0] > 1
    write_encoder_tokenizer(folder, model.context, typed)
    return folder


def encoder_config(model_type="bert", *, labels=0, **overrides):
    name, _, settings = ENCODERS[model_type]
    config = {
        "architectures": [name + ("ForSequenceClassification" if labels else "Model")],
        "model_type": model_type,
        **dict.fromkeys(("bos_token_id", "cls_token_id"), CLS),
        **dict.fromkeys(("eos_token_id", "sep_token_id"), SEP),
        "pad_token_id": PAD,
        **settings,
    }
    if labels:
        config["id2label"] = {str(index): f"LABEL_{index}" for index in range(labels)}
    return config | overrides


def draw_weights(name, shape, seed=0):
    """Float32, scaled so that attention is sharp and a mistake anywhere shows in the output."""
    stream = hashlib.shake_256(f"{seed} {name}".encode()).digest(4 * math.prod(shape))
    first, second = np.frombuffer(stream, "<i2").reshape(2, *shape) / 2**15  # From -1 to 1.
    if len(shape) == 1:
        values = first / 8 if name.endswith("bias") else 1 + first / 2
    elif name.endswith(("embeddings.weight", "attention_bias.weight")):
        values = (first + second) * (0.3 if "type" in name else 1)
    else:
        values = (first + second) * math.sqrt(2 / shape[-1])
    return values.astype(np.float32)


def write_encoder_tokenizer(folder, max_length=160, token_types=True):
    """Lower-casing WordPiece, which writes [CLS] a [SEP] b [SEP]."""
    letters = string.ascii_lowercase + string.digits
    pieces = [*string.punctuation, *letters, *(f"##{letter}" for letter in letters)]
    tokens = dict.fromkeys([*SPECIAL_TOKENS, *pieces, *WORDS])
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    second = int(token_types)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair=f"[CLS] $A [SEP] $B:{second} [SEP]:{second}",
        special_tokens=[("[CLS]", CLS), ("[SEP]", SEP)],
    )
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": max_length,
        "model_input_names": ["input_ids", *["token_type_ids"] * second, "attention_mask"],
        **{f"{token[1:-1].lower()}_token": token for token in SPECIAL_TOKENS},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
