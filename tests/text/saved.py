"""Small tokenizers in each of the forms that checkpoints have them."""

import base64
import io
import json
import random

import sentencepiece

from tests.text.test_tiktoken import RANKS
from tests.tiny import tiny_tokenizer

TEXTS = [
    "Hello, the apple pie!",
    "  two  spaces\n\nand 12345 é語🦊 e\u0301",
    "It's aab abc",
    " ",
    "",
]
MISTRAL_TOKENS = [
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    *("[TOOL_CONTENT]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]", "[MODEL_SETTINGS]"),
    *("[/MODEL_SETTINGS]", "<pad>", "[PREFIX]", "[MIDDLE]", "[SUFFIX]"),
]
NUM_SPECIAL = 30


def write_json(file, value):
    file.write_text(json.dumps(value))


def declare(**tokens):
    """`added_tokens_decoder`, from each token's name and id."""
    return {str(id_): {"content": f"<{name}>", "special": False} for name, id_ in tokens.items()}


def write_tekken(folder, version=13, **changed):
    vocab = [
        {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
        for token, rank in RANKS.items()
    ]
    config = {
        "pattern": r" ?\p{L}+|\p{N}|\s+|[^\s\p{L}\p{N}]+",
        "num_vocab_tokens": len(vocab),
        "default_vocab_size": NUM_SPECIAL + len(vocab) - 2,  # The last two are not used.
        "default_num_special_tokens": NUM_SPECIAL,
        "version": f"v{version}",
    }
    special = [
        {"rank": rank, "token_str": text, "is_control": True}
        for rank, text in enumerate(MISTRAL_TOKENS)
    ]
    saved = {"config": config, "vocab": vocab, "special_tokens": special if version > 7 else None}
    write_json(folder / "tekken.json", saved | changed)
    return folder


def write_sentencepiece(folder, config=None, **options):
    """Trained as Llama's was. Returns the library's own tokenizer."""
    rng, model = random.Random(0), io.BytesIO()
    words = " ".join(TEXTS).split(" ")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(" ".join(rng.choices(words, k=8)) for _ in range(100)),
        model_writer=model,
        **{
            "vocab_size": 300,
            "hard_vocab_limit": False,
            "model_type": "bpe",
            "byte_fallback": True,
            "normalization_rule_name": "identity",
            "remove_extra_whitespaces": False,
            "control_symbols": ["[control_3]"],
            "minloglevel": 2,
            "num_threads": 1,
            **options,
        },
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    settings = {"tokenizer_class": "LlamaTokenizer", **(config or {})}
    write_json(folder / "tokenizer_config.json", settings)
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def write_merges(folder, kind="Qwen2Tokenizer", **config):
    """As a slow tokenizer saves itself."""
    tiny_tokenizer().model.save(str(folder))
    ends = {"eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]}
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": kind, **ends, **config})
    return folder
