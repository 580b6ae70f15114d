"""A published decoder as an embedder. tests/models/test_real_encoders.py has the encoders."""

import numpy as np
import pytest
import torch
from transformers import AutoModel

pytestmark = pytest.mark.slow

QUERIES = ["What is the capital of France?", "why do tides happen", "sort a list in python"]
TEXTS = [
    "Paris is the capital of France, and its largest city.",
    "The Moon's gravity pulls on the oceans, which rise and fall about twice a day.",
    "  Call `sorted(items, key=len)`, or `items.sort()` to do it in place.\n",
    "Die Hauptstadt Frankreichs liegt an der Seine.",
    "潮汐是由月球的引力引起的。",
    "Invoice #4471: 3 x 19.99 EUR, due 2031-04-01 🙂",
]


def cosines(found, expected):
    return (found * expected).sum(1) / np.linalg.norm([found, expected], axis=2).prod(0)


def test_a_chat_model_that_is_asked_to_embed(smol_135m, load):
    llm, texts = load(smol_135m, task="embed", quantization=None), [*QUERIES, *TEXTS]
    reference = AutoModel.from_pretrained(smol_135m, dtype=torch.float32)
    with torch.no_grad():
        outputs = [reference(torch.tensor([llm.tokenize(text)])) for text in texts]
    expected = np.stack([output.last_hidden_state[0, -1] for output in outputs])
    assert cosines(llm.embed(texts), expected).min() > 0.995
